"""Photos that a table holds in its cells: parquet's bytes, and VLMEvalKit's base64."""

import base64
import binascii
import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ict.data.fields import single
from ict.data.tables import TableRow, as_id
from ict.runs.cache import DiskCache

# How JPEG, PNG, GIF, WebP, BMP and TIFF files begin in base64.
_BASE64 = re.compile(r"(?:data:image/\w+;base64,)?((?:/9j/|iVBOR|R0lGO|UklGR|Qk|SUkq|TU0A)[\w+/=\s]{60,})")
_SHORTEST = 62  # characters of a text that `_BASE64` matches


@dataclass(frozen=True)
class EmbeddedPhoto:
    name: str  # as the table gives it, or else its hash
    path: Path | None  # in the cache, where it stays while this object is alive


def _bytes(value: Any) -> bytes | None:
    if isinstance(value, dict):
        value = value.get("bytes")
    if isinstance(value, str) and (match := _BASE64.fullmatch(value)):
        try:
            return base64.b64decode(match[1])
        except (binascii.Error, ValueError):
            return value.encode()  # cut short, which is reported when the photo is read
    return value if isinstance(value, bytes) else None


def unpack_photos(rows: Iterable[TableRow], store: bool = True) -> list[TableRow]:
    """The rows, with an EmbeddedPhoto for each cell that holds a photo. Without `store`, nothing is written."""
    cache = DiskCache("photos") if store else None

    def unpack(cell: Any) -> Any:
        if isinstance(cell, int | float) or (isinstance(cell, str) and len(cell) < _SHORTEST):
            return cell
        value = single(cell)
        if isinstance(value, list):
            return [unpack(one) for one in cell]
        file_name = value.get("path") if isinstance(value, dict) and "bytes" in value else None
        if not (data := _bytes(value)):
            return file_name or cell
        key, path = hashlib.sha256(data).hexdigest()[:32], None
        if cache:
            path = cache.path(key)
            path = path if path.exists() else cache.put(key, data)
        return EmbeddedPhoto(str(file_name or key), path)

    unpacked = [TableRow(row.where, {name: unpack(cell) for name, cell in row.cells.items()}) for row in rows]
    # VLMEvalKit stores a photo once. Its other rows give the index of the row that has it.
    by_index = {as_id(row.get("index")): row.get("image") for row in unpacked if row.text("index")}
    if not by_index:
        return unpacked
    for row in unpacked:
        if isinstance(shared := by_index.get(as_id(row.get("image"))), EmbeddedPhoto):
            row.cells["image"] = shared
    return unpacked
