"""Finding the photos below a folder, and counting those that are skipped."""

import os
from collections import Counter, deque
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from PIL import Image

from ict.data.names import SUFFIXES, NameIndex, may_be_one_photo, rivals
from ict.errors import IctError
from ict.runs import workers
from ict.runs.cache import cache_folder

OTHER_FORMATS = frozenset(
    ".jxl .jp2 .j2k .ppm .pgm .pbm .pnm .tga .pcx .ico .psd .svg .exr .hdr .dcm .mpo .apng .hif "  # noqa: SIM905
    ".raw .dng .cr2 .cr3 .nef .arw .orf .raf .rw2 .pef".split()
)
CONTACT_SHEET, CONTACT_SHEET_WIDTH = "pairs.jpg", 780  # the one picture that a run writes


def _is_contact_sheet(path: Path) -> bool:
    """By the list of pairs beside it, and by its width."""
    if path.name != CONTACT_SHEET:
        return False
    with suppress(OSError):
        if b'"pictured"' in path.with_suffix(".json").read_bytes():
            with Image.open(path) as sheet:
                return sheet.width == CONTACT_SHEET_WIDTH
    return False


class PhotoFolder:
    """The photos below a folder, by their paths there. What it skips is counted in `skipped`, and reported."""

    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise IctError(f"{root} is not a folder of photos.")
        self.root = root
        self.paths: dict[str, Path] = {}
        self.skipped = Counter[str]()  # by reason
        self._walked: dict[Path, Path] = {}  # by real path, each folder's path below the root
        self._walk()
        self.paths = dict(sorted(self.paths.items()))
        for reason, count in self.skipped.items():
            workers.say(f"Skipped in {root}, {reason}: {count:,}")

    @cached_property
    def _index(self) -> NameIndex:
        return NameIndex(self.paths, self.root)

    def _walk(self) -> None:
        """Links come last, so that a folder which is also linked to keeps its own name."""
        waiting, above, cache = deque([self.root]), self.root.resolve().parents, cache_folder().resolve()
        while waiting:
            folder = waiting.popleft()
            real = folder.resolve()
            if real in self._walked or real in above:
                self.skipped["links to a folder that is already searched"] += 1
                continue
            self._walked[real] = folder.relative_to(self.root)
            try:
                entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
            except OSError:
                self.skipped["folders that cannot be read"] += 1
                continue
            for entry in entries:
                path = Path(entry.path)
                if not os.path.isdir(path):
                    self._add(path)
                elif entry.name.startswith((".", "__MACOSX")):
                    self.skipped["hidden folders"] += 1
                elif real == cache and entry.name in ("edits", "photos", "features"):
                    self.skipped["folders of ict's cache"] += 1
                elif entry.is_symlink():
                    waiting.append(path)
                else:
                    waiting.appendleft(path)

    def _add(self, path: Path) -> None:
        suffix, hidden = path.suffix.lower(), path.name.startswith(".")
        if suffix not in SUFFIXES:
            if not hidden and (suffix in OTHER_FORMATS or not suffix):
                self.skipped[f"files in an unsupported format ({suffix or 'no extension'})"] += 1
        elif hidden:
            self.skipped["hidden files"] += 1
        elif not os.path.isfile(path):
            self.skipped["broken links"] += 1
        elif _is_contact_sheet(path):
            self.skipped["pictures that ict wrote"] += 1
        else:
            self.paths[path.relative_to(self.root).as_posix()] = path

    def find(self, name: str) -> str | None:
        """The key in `paths`. Letter case, accents' encoding, the extension and leading folders may differ."""
        if name in self.paths:
            return name
        if os.path.isfile(path := self.root / name):
            folder = self._walked.get(path.parent.resolve())
            if folder is None or (key := (folder / path.name).as_posix()) not in self.paths:
                return self._index.find(name)
            return key  # reached through a link, or by its absolute path
        return self._index.find(name)

    def find_all(self, names: Iterable[str]) -> dict[str, str]:
        """The keys of the names that are found. Names of different photos never share a key."""
        found = {name: key for name in dict.fromkeys(names) if (key := self.find(name))}
        for group in rivals(found):
            key = found[group[0]]
            path = os.path.abspath(self.paths[key])
            right = [name for name in group if may_be_one_photo(name, path) or os.path.isfile(self.root / name)]
            if not right:
                raise IctError(f"{key} in {self.root} could be {group[0]!r} or {group[1]!r}. Use the same paths there.")
            for name in set(group) - set(right):
                del found[name]
        return found
