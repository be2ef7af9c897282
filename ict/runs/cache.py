"""The cache on disk: image features, edited photos and photos unpacked from tables, within one bound."""

import math
import os
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Literal, get_args
from weakref import WeakValueDictionary

from ict.errors import IctError
from ict.runs.files import atomic

Kind = Literal["features", "edits", "photos"]
DEFAULT_GB = "10"
ENTRY = re.compile(r"[0-9a-f]{20,}(\.\w+)?")  # other files are not ict's, and are never removed


class _Entry(Path):
    """A path that can be referred to weakly."""


_in_use: WeakValueDictionary[str, Path] = WeakValueDictionary()
_room = Counter[tuple[Path, int]]()  # by folder and limit: the bytes that may be written before it is measured again


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ict")
    return Path(os.environ.get("ICT_CACHE") or default).expanduser()


def cache_limit() -> int:
    """In bytes."""
    text = os.environ.get("ICT_CACHE_GB", "").strip() or DEFAULT_GB
    with suppress(ValueError):
        gigabytes = float(text.upper().removesuffix("B").removesuffix("G"))
        if 0 <= gigabytes < math.inf:
            return int(gigabytes * 1e9)
    raise IctError(f"ICT_CACHE_GB is {text!r}, but must be a number of gigabytes, such as {DEFAULT_GB}.")


class DiskCache:
    """Files named by a hash. The least recently used go first, but never one whose path this process still holds."""

    def __init__(self, kind: Kind) -> None:
        self.folder, self.limit = cache_folder() / kind, cache_limit()
        self._bound = self.folder.parent, self.limit

    def path(self, name: str) -> Path:
        """Where the entry is or will be. Asking counts as a use."""
        path = _in_use.setdefault(str(self.folder / name), _Entry(self.folder / name))
        with suppress(OSError):
            os.utime(path)
        return path

    def put(self, name: str, data: bytes) -> Path:
        path = self.path(name)
        with atomic(path, durable=False) as temporary:
            temporary.write_bytes(data)
        _room[self._bound] -= len(data)
        if _room[self._bound] < 0:
            self._evict()
        return path

    def _evict(self) -> None:
        entries = []
        for kind in get_args(Kind):
            for path in self.folder.parent.glob(f"{kind}/*"):
                if ENTRY.fullmatch(path.name):
                    with suppress(FileNotFoundError):  # another process is evicting too
                        status = path.stat()
                        entries.append((status.st_mtime_ns, status.st_size, path))
        used = sum(size for _, size, _ in entries)
        for _, size, path in sorted(entries):
            if used > 0.9 * self.limit and str(path) not in _in_use:
                path.unlink(missing_ok=True)
                used -= size
        # What is in use may exceed the limit. Measuring after every file would then take quadratic time.
        _room[self._bound] = max(self.limit, used) // 10
