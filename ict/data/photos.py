"""Checking and opening photos."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError

from ict.data.pixels import as_shown, open_bytes
from ict.errors import IctError, refuse
from ict.runs.files import bytes_digest

MAX_PIXELS = 64_000_000
ORIENTATION = 0x0112  # the EXIF tag

Box = tuple[float, float, float, float]  # left, top, right, bottom, as fractions of the upright photo


@dataclass(frozen=True)
class Photo:
    path: Path | None  # None for an image in memory
    name: str  # what the user's files call it
    digest: str  # of the file's bytes, or of the pixels in memory
    fingerprint: str  # of its look: survives renaming, resizing and re-encoding
    size: tuple[int, int]  # as stored, before any EXIF rotation
    orientation: int = 1
    image: Image.Image | None = field(default=None, compare=False, repr=False)

    @classmethod
    def from_image(cls, image: Image.Image) -> "Photo":
        """A copy of an image in memory, so later changes to that image do not reach it."""
        with _decoding("The image"):
            _check_size(image)
            shown = as_shown(image)
        digest = bytes_digest(f"{image.mode} {shown.size}".encode() + shown.tobytes())
        return cls(None, f"image-{digest}", digest, fingerprint(shown), shown.size, image=shown)

    @property
    def location(self) -> str:
        """Its absolute path, for the record. Empty for an image in memory."""
        return str(self.path.resolve()) if self.path else ""

    def open(self) -> Image.Image:
        """The pixels that `digest` stands for, as a viewer shows them."""
        if self.image is not None:
            return self.image.copy()
        assert self.path is not None
        with _decoding(self.path):
            data = self.path.read_bytes()
            if bytes_digest(data) != self.digest:
                raise IctError(f"{self.path} has changed since this run read it. Run the command again.")
            return as_shown(open_bytes(data))


@contextmanager
def _decoding(source: Path | str) -> Iterator[None]:
    try:
        yield
    except IctError:
        raise
    except Image.DecompressionBombError:
        raise IctError(f"{source} has more than {MAX_PIXELS:,} pixels. Scale it down.") from None
    except FileNotFoundError:
        raise IctError(f"{source} does not exist.") from None
    except UnidentifiedImageError:
        raise IctError(f"{source} is not a whole photo in a supported format. Replace or remove it.") from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        raise IctError(f"{source} is not a whole photo ({str(error).strip()}). Replace or remove it.") from error


def _check_size(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if not image.width * image.height:
        raise ValueError("it has no pixels")


def open_photo(path: Path) -> Image.Image:
    """Whatever is at the path now, as a viewer shows it. Work that is stored under a digest uses `Photo.open`."""
    with _decoding(path):
        return as_shown(open_bytes(path.read_bytes()))


def fingerprint(image: Image.Image) -> str:
    """A 256-bit perceptual hash: which of the lowest cosine frequencies lie above their median."""
    grey = np.asarray(image.convert("L").resize((64, 64), Image.Resampling.BOX), dtype=float)
    basis = np.cos(np.pi * np.outer(np.arange(16), np.arange(64) + 0.5) / 64)
    spectrum = (basis @ grey @ basis.T).round(3)
    return np.packbits(spectrum > np.median(spectrum)).tobytes().hex()


def look_alikes(photos: Iterable[Photo], fingerprints: Iterable[str]) -> list[Photo]:
    """The photos within 32 bits of any fingerprint. Unrelated photos differ in about 128."""
    known = np.frombuffer(bytes.fromhex("".join(fingerprints)), dtype=np.uint64).reshape(-1, 4)
    return [
        photo
        for photo in photos
        if (np.bitwise_count(known ^ np.frombuffer(bytes.fromhex(photo.fingerprint), np.uint64)).sum(1) <= 32).any()
    ]


def read_photo(path: Path, name: str | None = None) -> Photo:
    with _decoding(path):
        data = path.read_bytes()
        stored = open_bytes(data)
        _check_size(stored)
        size, orientation = stored.size, stored.getexif().get(ORIENTATION, 1)
        stored.draft(None, (128, 128))  # a JPEG is still read to its end, but decoded small
        look = fingerprint(as_shown(stored))
    return Photo(path, name or path.name, bytes_digest(data), look, size, orientation)


def read_photos(paths: dict[str, Path]) -> dict[str, Photo]:
    """Read every photo to its end, and report all that are damaged at once."""

    def attempt(name: str) -> Photo | str:
        try:
            return read_photo(paths[name], name)
        except IctError as error:
            return str(error)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(attempt, paths))
    refuse("Some photos cannot be used:", [result for result in results if isinstance(result, str)])
    return {result.name: result for result in results if isinstance(result, Photo)}
