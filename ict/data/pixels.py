"""From a file's bytes to the picture that a viewer shows."""

import io

import numpy as np
from PIL import Image, ImageOps

HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"mif1", b"msf1")
WHITE_LEVELS = tuple(2**bits - 1 for bits in (8, 10, 12, 14, 16))


def open_bytes(data: bytes) -> Image.Image:
    if data[4:8] == b"ftyp" and data[8:12] in HEIF_BRANDS and b"avif" not in data[:40]:
        from pillow_heif import HeifImageFile  # not registered with Pillow, which would affect the whole process

        return HeifImageFile(io.BytesIO(data))
    image = Image.open(io.BytesIO(data))
    deep_colour = image.mode == "RGB" and ";16" in str(image.tile)  # Pillow keeps only the upper 8 of its 16 bits
    if deep_colour and 0 < np.asarray(Image.open(io.BytesIO(data))).max() < 16:
        raise ValueError("it has 12-bit colour in a 16-bit file, which would be nearly black; convert it to 8 bits")
    return image


def as_shown(stored: Image.Image) -> Image.Image:
    """Upright, 8-bit RGB, and on white where it is transparent."""
    image = ImageOps.exif_transpose(stored)
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to 255 instead of scaling them
        image = _to_8_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Files do not say how much of their range they use, so white is the lowest usual level that holds the data."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float64), posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    levels = (level for level in WHITE_LEVELS if high <= level)
    white = 1.0 if image.mode == "F" and high < 2 else next(levels, 0.0)
    if not white or low < -0.1 * white:  # no usual range, so stretch it
        values, white = values - low, (high - low) or 1
    return Image.fromarray((values * 255 / white).round().clip(0, 255).astype(np.uint8))
