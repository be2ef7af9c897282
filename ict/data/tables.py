"""Rows from JSON, parquet, xlsx, CSV or TSV."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from ict.errors import IctError
from ict.runs.files import read_text

HEADER_WITHIN = 50  # lines
ROW_LISTS = ("sentences", "logs", "samples", "results", "questions", "annotations", "data")  # in one JSON object
LMMS_NESTED = ("question_id", "question", "category", "image_id", "image_source")
_BETWEEN_VALUES = re.compile(r"[\s,]*")

Located = Iterable[tuple[str, Any]]  # what a file holds, each item with its place


@dataclass(frozen=True)
class TableRow:
    where: str
    cells: dict[str, Any]  # by normalised column name

    def get(self, name: str | None) -> Any:
        return None if name is None else self.cells.get(name)

    def text(self, name: str | None) -> str:
        value = self.get(name)
        return "" if value is None else str(value).strip()


@lru_cache(4096)
def column(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def cell(row: dict[str, Any], *names: str) -> Any:
    """The first of these columns that the row has."""
    return next((row[name] for name in names if row.get(name) is not None), None)


def as_id(value: Any) -> int | str:
    """7, 7.0, "7" and " 7" are one id."""
    text = str(value).strip()
    return int(text.partition(".")[0]) if re.fullmatch(r"(0|[1-9][0-9]{0,30})(\.0+)?", text) else text


def read_rows(path: Path, header: Collection[str]) -> Iterator[TableRow]:
    """`header` lists column names, one of which marks the header line of a table."""
    reader = {".parquet": _parquet, ".xlsx": _workbook}.get(path.suffix.lower(), _text)
    found = False
    for where, row in reader(path, header):
        if not isinstance(row, dict):
            raise IctError(f"{path}, {where}: expected an object with named fields, not {str(row)[:40]!r}.")
        if any(value not in (None, "") for value in row.values()):
            found = True
            cells = {column(name): value for name, value in row.items()}
            yield TableRow(where, _lmms_nested(cells) | cells)
    if not found:
        raise IctError(f"{path} has no rows.")


def _lmms_nested(cells: dict[str, Any]) -> dict[str, Any]:
    """lmms-eval keeps a question's own fields under `doc`, or under the name of a metric."""
    if "filtered_resps" not in cells:
        return {}
    parts = [part for part in (*cells.values(), cells.get("doc")) if isinstance(part, dict)]
    return {name: part[name] for part in parts for name in LMMS_NESTED if name in part}


def _parquet(path: Path, header: Collection[str]) -> Located:
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            rows = (row for batch in pyarrow.parquet.ParquetFile(file).iter_batches(64) for row in batch.to_pylist())
            yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except (OSError, pyarrow.ArrowException) as error:
        raise IctError(f"Cannot read {path} as parquet: {error}") from error


def _workbook(path: Path, header: Collection[str]) -> Located:
    """The one sheet that has a header."""
    import openpyxl

    try:
        sheets = {sheet.title: list(sheet.values) for sheet in openpyxl.load_workbook(path, data_only=True).worksheets}
    except (OSError, BadZipFile, KeyError, SyntaxError, ValueError) as error:
        raise IctError(f"Cannot read {path} as an Excel workbook: {error}") from error
    tables = {}
    for title, values in sheets.items():
        lines = [["" if value is None else str(value).strip() for value in line] for line in values]
        for start, line in enumerate(lines[:HEADER_WITHIN], 1):
            if names := _header(path, start, line, header):
                below = enumerate(lines[start:], start + 1)
                tables[title] = [(f"row {number}", dict(zip(names, cells, strict=False))) for number, cells in below]
                break
    if not tables:
        raise IctError(f"{path} has no sheet with a header that names a field such as question_id or question.")
    if len(tables) > 1:
        raise IctError(f"{path} has tables on the sheets {', '.join(tables)}. Save the right one as a file of its own.")
    return next(iter(tables.values()))


def _text(path: Path, header: Collection[str]) -> Located:
    text = read_text(path)
    if not text.strip():
        return []
    if path.suffix.lower() in (".csv", ".tsv") or text.lstrip()[0] not in "[{":
        return _delimited(path, text, header)
    values = list(_json_values(path, text))  # the official files are named .json whether they hold an array or lines
    if len(values) > 1:
        return values
    whole = values[0][1]
    if isinstance(whole, dict):
        lists = [whole[key] for key in ROW_LISTS if isinstance(whole.get(key), list)]
        whole = next((rows for rows in lists if rows and isinstance(rows[0], dict)), whole)
    return [(f"item {number}", row) for number, row in enumerate(whole, 1)] if isinstance(whole, list) else values


def _json_values(path: Path, text: str) -> Located:
    """One value after another, each on one line or on several."""
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            begun = f", in the value that starts on line {line}" if line != error.lineno else ""
            raise IctError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}){begun}.") from error
        yield f"line {line}", value


def _header(path: Path, number: int, cells: list[str], header: Collection[str]) -> list[str] | None:
    """The column names, if this line is the header."""
    names = [column(name) for name in cells]
    if sum(map(bool, names)) < 2 or set(names).isdisjoint(header):
        return None
    if twice := {name for name in names if name and names.count(name) > 1}:
        raise IctError(f"{path}, line {number}: the column {min(twice)!r} occurs twice. Rename one.")
    return names


def _delimited(path: Path, text: str, header: Collection[str]) -> Located:
    """The header is the first line that names a known column, under whichever separator makes it do so."""
    lines = list(io.StringIO(text))
    for start, line in enumerate(lines[:HEADER_WITHIN], 1):
        for separator in ",;\t|":
            cells = next(csv.reader([line[:9999]], delimiter=separator, skipinitialspace=True), [])
            if names := _header(path, start, cells, header):
                return _records(path, lines, start, separator, names)
    raise IctError(f"{path} is neither JSON nor a table with a header that names a field such as question_id or text.")


def _records(path: Path, lines: list[str], start: int, separator: str, names: list[str]) -> Located:
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    records = []
    limit = csv.field_size_limit(2**31 - 1)  # a cell may hold a whole photo
    try:
        for cells in reader:
            where, cells = f"line {start + reader.line_num}", [value.strip() for value in cells]
            if any(cells[len(names) :]):
                raise IctError(f"{path}, {where}: more cells than the header has. Quote text that holds {separator!r}.")
            records.append((where, dict(zip(names, cells, strict=False))))
    except csv.Error as error:
        raise IctError(f"{path}, line {start + reader.line_num}: {error}. Check its quotation marks.") from error
    finally:
        csv.field_size_limit(limit)
    return records
