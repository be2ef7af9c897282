"""The one rule for writing results: ict replaces only what it wrote itself and nobody has changed since.

Anything else stops the command before its work, or with `--replace` is moved to `earlier/N`. Nothing is deleted.
"""

import json
import os
from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

from ict.errors import IctError
from ict.runs.files import bytes_digest, file_digest, json_text, lines_text, write_bytes

LEDGER = ".ict-written"  # a line for each file that ict has written below the folder: [path, hash]
EARLIER = "earlier"


def check_folder(folder: Path) -> None:
    """Raise unless files can be created in the folder, which need not exist yet."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise IctError(f"Cannot write to {folder}: {existing} is not a folder.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise IctError(f"Cannot write to {folder}: {existing} is read-only.")


def check_file(path: Path) -> None:
    """Raise unless a file can be created at the path."""
    if path.is_dir():
        raise IctError(f"{path} is a folder, but --out must name a file.")
    check_folder(path.parent)


def rename_aside(path: Path) -> Path:
    """Give a result that stands alone the first free name NAME.earlier-N."""
    suffix = "" if path.is_dir() else path.suffix
    stem = path.name.removesuffix(suffix)
    names = (path.with_name(f"{stem}.earlier-{number}{suffix}") for number in count(1))
    return path.rename(next(name for name in names if not os.path.lexists(name)))


class Destination:
    """A folder that a command writes results into. Call `reserve` before the work, and `write` after it."""

    def __init__(self, folder: Path) -> None:
        check_folder(folder)
        self.folder = folder
        self._written: dict[str, set[str]] = {}  # each name's checksums
        if (folder / LEDGER).is_file():
            for line in (folder / LEDGER).read_bytes().splitlines():
                try:
                    name, checksum = json.loads(line)
                except ValueError:  # torn by a kill, before its file was written
                    continue
                self._written.setdefault(name, set()).add(checksum)

    def is_ours(self, name: str) -> bool:
        """Whether ict wrote this file, and it has not changed since."""
        path = self.folder / name
        return path.is_file() and not path.is_symlink() and file_digest(path) in self._written.get(name, ())

    def holds(self, name: str, data: bytes) -> bool:
        """Whether the file has this content, whoever wrote it."""
        return (self.folder / name).is_file() and file_digest(self.folder / name) == bytes_digest(data)

    def knows(self, name: str) -> bool:
        """Whether ict has recorded writing a file of this name."""
        return name in self._written

    def reserve(self, names: Iterable[str], replace: bool = False, unrecorded: Collection[str] = ()) -> None:
        """Make sure that writing these files, or anything in these subfolders, loses nothing.

        `unrecorded` names are known to come from ict, but may predate its ledger. They are no reason to stop, and
        `write` keeps their content if it differs.
        """
        for name in names:
            for file in self._files(name):
                if self.is_ours(file) or (name in unrecorded and not self.knows(file)):
                    continue
                if not replace:
                    why = "has changed since ict wrote it" if self.knows(file) else "exists, and ict did not write it"
                    raise IctError(
                        f"{self.folder / file} {why}. Choose another --out, "
                        f"or pass --replace to move it to {self.folder / EARLIER}."
                    )
                self.move_aside([file])
            if (self.folder / name).is_dir() and Path(name).suffix:
                raise IctError(f"{self.folder / name} is a folder, but a result has that name. Choose another --out.")

    def move_aside(self, names: Iterable[str]) -> None:
        for name in names:
            if os.path.lexists(self.folder / name):
                (self.earlier / name).parent.mkdir(parents=True, exist_ok=True)
                if os.path.lexists(self.earlier / name):
                    rename_aside(self.earlier / name)
                (self.folder / name).rename(self.earlier / name)

    @cached_property
    def earlier(self) -> Path:
        """The new folder that takes all that this command moves aside."""
        taken = [int(path.name) for path in self.folder.glob(f"{EARLIER}/*") if path.name.isdecimal()]
        return self.folder / EARLIER / str(max(taken, default=0) + 1)

    def write(self, name: str, data: bytes | str) -> Path:
        """Write a file whole. Other content that has appeared there since `reserve` is moved aside."""
        data = data.encode(errors="backslashreplace") if isinstance(data, str) else data
        self._make_room(name, bytes_digest(data))
        write_bytes(self.folder / name, data)
        return self.folder / name

    def move_in(self, name: str, source: Path) -> Path:
        """`write`, for content that is already in a file on the same disk."""
        self._make_room(name, file_digest(source))
        return source.replace(self.folder / name)

    def _make_room(self, name: str, checksum: str) -> None:
        """The ledger comes first, so that a kill leaves no file that looks like someone else's."""
        if checksum not in self._written.get(name, ()):
            self.folder.mkdir(parents=True, exist_ok=True)
            with (self.folder / LEDGER).open("a", encoding="ascii") as ledger:
                ledger.write("\n" + json.dumps([name, checksum]))
            self._written.setdefault(name, set()).add(checksum)
        if not self.is_ours(name):
            self.move_aside([name])

    def write_json(self, name: str, value: Any) -> Path:
        return self.write(name, json_text(value))

    def write_lines(self, name: str, rows: Iterable[Any]) -> Path:
        return self.write(name, lines_text(rows))

    def _files(self, name: str) -> list[str]:
        path = self.folder / name
        if path.is_dir() and not path.is_symlink():
            below = (file for file in path.rglob("[!.]*") if not file.is_dir())
            return sorted(file.relative_to(self.folder).as_posix() for file in below)
        return [name] if os.path.lexists(path) else []
