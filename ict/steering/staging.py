"""Building a folder of results so that it appears only when it is whole."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from ict.errors import IctError
from ict.runs.outputs import check_folder, rename_aside

UNFINISHED, LOCK, CONTENT = "export.unfinished", "ict-export.lock", "checkpoint"


def _is_empty(out: Path) -> bool:
    return out.is_dir() and all(path.name == UNFINISHED for path in out.iterdir())


def _workplace(out: Path) -> Path:
    """An empty folder is filled from inside, since it may be the current one or a mount point."""
    return out / UNFINISHED if _is_empty(out) else out.with_name(f"{out.name}.unfinished")


def check_destination(out: Path, replace: bool) -> None:
    """Raise unless `staged` can make this folder, given by its resolved path, without losing anything."""
    check_folder(out)
    if out.exists() and not _is_empty(out):
        if not replace:
            raise IctError(f"{out} exists and is not empty. Choose another --out, or pass --replace to move it aside.")
        if Path.cwd().is_relative_to(out):
            raise IctError(f"{out} holds the current folder, so it cannot be moved aside. Choose another --out.")
    work = _workplace(out)
    check_folder(work)
    found = {path.name for path in work.glob("*")}
    if found and (LOCK not in found or found - {LOCK, CONTENT}):
        raise IctError(f"{work} is in the way, and ict did not write it. Move it, or choose another --out.")


@contextmanager
def staged(out: Path, replace: bool, last: str) -> Iterator[Path]:
    """Yield a folder whose content becomes `out`, the file `last` last of all.

    A killed process leaves a folder named `*.unfinished` in plain sight, which the next attempt clears.
    """
    work = _workplace(out)
    content, lock = work / CONTENT, FileLock(work / LOCK)
    work.mkdir(parents=True, exist_ok=True)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise IctError(f"Another export is writing {out}.") from None
    try:
        shutil.rmtree(content, ignore_errors=True)
        content.mkdir()
        yield content
        check_destination(out, replace and work.parent != out)  # something may have appeared there meanwhile
        if _is_empty(out):
            for path in sorted(content.iterdir(), key=lambda path: path.name == last):
                path.rename(out / path.name)
        else:
            if out.exists():
                rename_aside(out)
            content.rename(out)
    finally:
        shutil.rmtree(work, ignore_errors=True)
        lock.release()
