"""Lists of photos, as papers publish their samples."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from ict.data.fields import IMAGES, KNOWN
from ict.data.tables import as_id, cell, column, read_rows
from ict.errors import IctError, refuse
from ict.runs import workers
from ict.runs.files import read_text

FIELDS = ("image_id", *IMAGES, "id")


def _listed(path: Path) -> list[Any]:
    text = read_text(path).strip()
    if not text.startswith(("[", "{")):
        lines = [line.strip().strip(',"') for line in text.splitlines() if line.strip()]
        return lines[1:] if lines and column(lines[0]) in FIELDS else lines
    with suppress(json.JSONDecodeError):  # JSON Lines, or an error that `read_rows` locates
        if isinstance(values := json.loads(text), list) and not any(isinstance(one, dict) for one in values):
            return values
    return [cell(row.cells, *FIELDS) for row in read_rows(path, KNOWN)]


def read_ids(path: Path) -> list[int | str]:
    """Image ids or file names, each once: from lines of text, a JSON list, or JSON rows with an `image_id`."""
    values = _listed(path)
    if not values:
        raise IctError(f"{path} lists no photos.")
    problems = [f"item {n}" for n, value in enumerate(values, 1) if not isinstance(value, str | int | float)]
    refuse(f"In {path}, these have no image_id or file name:", problems)
    ids = list(dict.fromkeys(map(as_id, values)))
    if len(ids) < len(values):
        workers.say(f"{path} lists some photos more than once. Each of its {len(ids):,} photos counts once.")
    return ids
