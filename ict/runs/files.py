"""Content hashes, and files that are either whole or absent."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ict.errors import IctError


def digest(*parts: Any) -> str:
    """A short stable hash of JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:20]


def seed_of(*parts: Any) -> int:
    """A seed that depends on the parts alone, never on what was drawn before."""
    return int(digest(*parts)[:15], 16)


def bytes_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:20]


@contextmanager
def atomic(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` once the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield temporary
        if durable:
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes) -> None:
    with atomic(path) as temporary:
        temporary.write_bytes(data)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))  # a file name need not be valid Unicode


def json_text(value: Any) -> str:
    return json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n"


def lines_text(rows: Iterable[Any]) -> str:
    return "".join(json.dumps(row, allow_nan=False) + "\n" for row in rows)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json_text(value))


def write_lines(path: Path, rows: Iterable[Any]) -> None:
    write_text(path, lines_text(rows))


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise IctError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    except OSError as error:
        raise IctError(f"Cannot read {path}: {error.strerror}.") from error


def read_json(path: Path, **options: Any) -> Any:
    try:
        return json.loads(read_text(path), **options)
    except json.JSONDecodeError as error:
        raise IctError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from error


class NewerFormat(IctError):
    """A file that a later release wrote."""


def check_version(path: Path, found: Any, newest: int) -> None:
    if found not in range(1, newest + 1):
        raise NewerFormat(f"{path} has format version {found}; this ict reads up to version {newest}. Upgrade ict.")
