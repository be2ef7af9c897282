"""The trusted/untrusted pairs of a photo."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from ict.calibration.split import Calibration
from ict.data.chats import Chat
from ict.data.folder import CONTACT_SHEET, CONTACT_SHEET_WIDTH
from ict.data.photos import Box
from ict.data.polling import rng_of
from ict.data.scenes import Scene
from ict.data.views import View
from ict.models.distort import render
from ict.runs.files import atomic, write_json

SMALLEST_AREA = 0.01  # of the photo: noise on less hardly changes what the model sees


@dataclass(frozen=True)
class Pair:
    """One prompt, on the clean photo and on an untrusted view of it."""

    level: str
    name: str | None  # of the object asked about; a user's own question may have none
    trusted: Chat
    view: View  # the untrusted one

    @property
    def untrusted(self) -> Chat:
        return self.trusted.with_views(lambda clean: self.view)


def pairs_of(calibration: Calibration, scene: Scene) -> list[Pair]:
    """Up to three image-level pairs, which share one noised view, and one object-level pair."""
    settings, wording, clean = calibration.settings, calibration.wording, View(scene.photo)

    def noised(boxes: tuple[Box, ...] | None = None) -> View:
        return View(scene.photo, settings.noise_steps, boxes, seed=settings.seed)

    rng = rng_of(scene.photo, "pairs", settings.seed)
    names = rng.sample(list(scene.boxes), len(scene.boxes))
    pairs = [Pair("image", name, wording.presence(clean, name), noised()) for name in names]
    rows = [row for row in scene.answered if row.answer is not False]  # ICT asks about what is there
    if not (pairs or rows):
        rows = list(scene.answered)
    pairs += [Pair("image", row.subject, wording.asking(clean, row), noised()) for row in rng.sample(rows, len(rows))]
    pairs = list(dict.fromkeys(pairs))[:3]
    if calibration.has_object_level and (boxed := [name for name in names if scene.boxes[name]]):
        large = max(boxed, key=lambda name: min(_area(scene.boxes[name]), SMALLEST_AREA))
        pairs.append(Pair("object", large, wording.presence(clean, large), noised(tuple(scene.boxes[large]))))
    return pairs


def _area(boxes: Sequence[Box]) -> float:
    return sum((right - left) * (bottom - top) for left, top, right, bottom in boxes)


def write_pairs(calibration: Calibration, folder: Path) -> None:
    """The pairs as JSON, for people and other tools, and a picture of a few."""

    def entry(scene: Scene, pairs: list[Pair]) -> dict[str, Any]:
        listed = [
            {"level": pair.level, "object": pair.name, "prompt": pair.trusted.questions[0], "boxes": pair.view.boxes}
            for pair in pairs
        ]
        return {"image": scene.photo.name, "digest": scene.photo.digest, "present": scene.boxes, "pairs": listed}

    boxed_first = sorted(calibration.paired, key=lambda scene: not scene.has_box)
    samples = [(scene, pairs_of(calibration, scene)) for scene in boxed_first[:4]]
    sheet = Image.new("RGB", (CONTACT_SHEET_WIDTH, len(samples) * 196), "white")
    for row, (scene, pairs) in enumerate(samples):
        views = [_picture(view) for view in dict.fromkeys(pair.view for pair in pairs)]
        for column, image in enumerate([scene.photo.open(), *views]):
            image.thumbnail((256, 192))
            sheet.paste(image, (column * 260 + (260 - image.width) // 2, row * 196 + (196 - image.height) // 2))
    with atomic(folder / CONTACT_SHEET) as temporary:
        sheet.save(temporary, "JPEG", quality=85)
    train = [entry(scene, pairs_of(calibration, scene)) for scene in calibration.train]
    held_out = [entry(scene, []) for scene in calibration.held_out + calibration.gate]
    pictured = [pairs[-1].name or pairs[-1].trusted.questions[0] for _, pairs in samples]
    write_json(
        folder / "pairs.json",
        {"counts": calibration.counts, "pictured": pictured, "train": train, "held_out": held_out},
    )


def _picture(view: View) -> Image.Image:
    """The view as it looks to a model whose pixels run from -1 to 1."""

    def process(image: Image.Image) -> dict[str, torch.Tensor]:
        image = image.copy()
        image.thumbnail((256, 192))
        return {"pixel_values": torch.tensor(np.asarray(image)) / 127.5 - 1}

    pixels = render(view, process)["pixel_values"]
    return Image.fromarray(((pixels + 1) * 127.5).clamp(0, 255).byte().numpy())
