"""AMBER's data folder."""

from collections.abc import Collection
from pathlib import Path

from ict.data.fields import KNOWN, parse_label
from ict.data.questions import Question, duplicate_ids
from ict.data.tables import as_id, read_rows
from ict.errors import IctError, refuse

GENERATIVE = "generative"
PARTS = {  # by an annotation's type
    "generative": GENERATIVE,
    "discriminative-hallucination": "existence",
    "discriminative-attribute-state": "state",
    "discriminative-attribute-number": "number",
    "discriminative-attribute-action": "action",
    "discriminative-relation": "relation",
    "relation": "relation",
}
DIMENSIONS = {
    GENERATIVE: (GENERATIVE,),
    "existence": ("existence",),
    "attribute": ("state", "number", "action"),
    "relation": ("relation",),
}


def _find(folder: Path, name: str) -> Path:
    """The release has data/annotations.json and data/query/query_all.json."""
    for place in ("", "query", "data", "data/query"):
        if (folder / place / name).is_file():
            return folder / place / name
    raise IctError(f"{folder} is not AMBER's data folder: it has no {name}.")


def read_amber(folder: Path, dimensions: Collection[str] = ()) -> dict[str, list[Question]]:
    """The questions of each part of these dimensions, or of all. Those that ask for a caption have no label."""
    queries, labels = _find(folder, "query_all.json"), _find(folder, "annotations.json")
    annotations = {as_id(row.get("id")): row for row in read_rows(labels, KNOWN)}
    parts: dict[str, list[Question]] = {part: [] for part in PARTS.values()}
    problems = []
    for row in read_rows(queries, KNOWN):
        key = as_id(row.get("id"))
        if not (isinstance(key, int) and row.text("image") and row.text("query")):
            problems.append(f"{row.where}: needs a whole number as id, an image and a query")
        elif key not in annotations or annotations[key].text("type") not in PARTS:
            problems.append(f"{row.where}: the id {key} has no annotation of a known type")
        else:
            part, label = PARTS[annotations[key].text("type")], parse_label(annotations[key].get("truth"))
            if (label is None) != (part == GENERATIVE):
                problems.append(f"{row.where}: the truth of the id {key} does not fit its type")
            parts[part].append(Question(key, row.text("image"), row.text("query"), label, where=row.where))
    problems += duplicate_ids((one.where, one.id) for found in parts.values() for one in found)
    refuse(f"Fix {queries} or {labels}:", problems)
    wanted = [part for dimension in dimensions or DIMENSIONS for part in DIMENSIONS[dimension]]
    if not (chosen := {part: found for part, found in parts.items() if found and part in wanted}):
        raise IctError(f"{queries} has no questions of {' or '.join(dimensions)}.")
    return chosen
