"""Matching the names that files give photos, without taking one photo for another."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath

from ict.errors import IctError

SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".heic", ".heif", ".bmp", ".tif", ".tiff", ".gif"}
)
Parts = tuple[str, ...]


def _folded(name: str) -> PurePosixPath:
    return PurePosixPath(unicodedata.normalize("NFC", name).casefold().replace("\\", "/"))


def name_parts(name: str) -> Parts:
    """The folders and the stem, whatever the letter case and the encoding of accents."""
    path = _folded(name)
    return (*path.parent.parts, path.stem if path.suffix in SUFFIXES else path.name)


def coco_id(name: str) -> int | None:
    """COCO's file names end in the image id, as 12 digits."""
    match = re.search(r"(?:^|_)([0-9]{12})$", name_parts(name)[-1])
    return int(match[1]) if match else None


def may_be_one_photo(one: str, other: str) -> bool:
    """Whether two names differ only in that one leaves out leading folders or the extension."""
    extensions = {_folded(name).suffix for name in (one, other)} & SUFFIXES
    pairs = zip(reversed(name_parts(one)), reversed(name_parts(other)), strict=False)
    return len(extensions) < 2 and all(a == b for a, b in pairs)


def rivals[T](found: Mapping[str, T]) -> list[list[str]]:
    """Groups of names that led to one place, although they name different photos."""
    groups = defaultdict(list)
    for name, place in found.items():
        groups[place].append(name)
    clashing = []
    for names in groups.values():
        if len(names) == 1:
            continue
        fullest = max(names, key=lambda name: (len(name_parts(name)), len(name)))
        if not all(may_be_one_photo(fullest, name) for name in names):
            clashing.append(names)
    return clashing


class NameIndex:
    """Finds a name although letter case, the encoding of accents, the extension or leading folders differ."""

    def __init__(self, names: Iterable[str], place: object) -> None:
        self.names, self.place = dict.fromkeys(names), place
        self._whole: dict[Parts, list[str]] = defaultdict(list)
        self._ending: dict[Parts, list[str]] = defaultdict(list)
        for name in self.names:
            parts = name_parts(name)
            self._whole[parts].append(name)
            for start in range(1, len(parts)):
                self._ending[parts[start:]].append(name)

    def find(self, name: str) -> str | None:
        if name in self.names:
            return name
        parts = name_parts(name)
        endings = (parts[start:] for start in range(len(parts)))
        longest = next((self._whole[ending] for ending in endings if ending in self._whole), [])
        found = self._ending.get(parts, [])
        if parts in self._whole or not found:
            found = longest + found
        found = [other for other in found if _folded(other).suffix == _folded(name).suffix] or found
        if len(found) > 1:
            raise IctError(f"{name!r} could be {found[0]} or {found[1]} in {self.place}. Give its whole path there.")
        return found[0] if found else None
