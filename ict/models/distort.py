"""Distortions of a photo: one copy, for the pairs and for contrast."""

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from PIL import Image, ImageOps
from torch import Tensor

from ict.data.photos import Box
from ict.data.views import View
from ict.runs.files import seed_of

_BETAS = torch.sigmoid(torch.linspace(-6, 6, 1000, dtype=torch.float64)) * (5e-3 - 1e-5) + 1e-5
ALPHA_BAR: list[float] = torch.cumprod(1 - _BETAS, 0).tolist()


def diffuse(pixels: Tensor, step: int, seed: int) -> Tensor:
    """Forward diffusion of normalised pixels, in closed form (Eq. 3 of ICT), on VCD's schedule."""
    noise = torch.randn(pixels.shape, generator=torch.Generator().manual_seed(seed))
    return math.sqrt(ALPHA_BAR[step]) * pixels + math.sqrt(1 - ALPHA_BAR[step]) * noise


def downsample(image: Image.Image, ratio: int) -> Image.Image:
    small = (max(1, image.width // ratio), max(1, image.height // ratio))
    return image.resize(small, Image.Resampling.BILINEAR).resize(image.size, Image.Resampling.BILINEAR)


def _in_pixels(box: Box, size: tuple[int, int]) -> tuple[int, int, int, int]:
    (left, top, right, bottom), (width, height) = box, size
    return int(left * width), int(top * height), math.ceil(right * width), math.ceil(bottom * height)


def stencil(size: tuple[int, int], boxes: Sequence[Box]) -> Image.Image:
    """White boxes on black."""
    image = Image.new("RGB", size)
    for box in boxes:
        image.paste("white", _in_pixels(box, size))
    return image


def _framed(image: Image.Image, view: View) -> Image.Image:
    image = image.crop(_in_pixels(view.crop, image.size)) if view.crop else image
    return ImageOps.mirror(image) if view.mirror else image


def render(view: View, process: Callable[[Image.Image], Any]) -> Any:
    """What `process` (a model's processor) makes of the view, with noise on its `pixel_values`."""
    whole = view.photo.open()
    image = _framed(whole, view)
    inputs = process(downsample(image, view.downsample) if view.downsample else image)
    if view.noise is not None:
        clean = inputs["pixel_values"]
        pixels = diffuse(clean, view.noise, seed_of(hashlib.sha256(image.tobytes()).hexdigest(), view.recipe))
        if view.boxes is not None:
            # The stencil goes through the processor too, so it is cropped, tiled and flattened like the photo.
            lit, dark = (process(_framed(stencil(whole.size, one), view))["pixel_values"] for one in (view.boxes, ()))
            pixels = torch.where(lit - dark > (lit - dark).max() / 2, pixels, clean)
        inputs["pixel_values"] = pixels
    return inputs
