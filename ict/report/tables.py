"""The comparison as a table of text, and that table as CSV, Markdown and LaTeX."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

from ict.scoring.comparison import Interval, Row
from ict.scoring.results import GREEDY, YES_BIAS

Table = list[list[str]]  # the header first
RATES = {
    "accuracy": "accuracy",
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
    "yes_ratio": "yes ratio",
    "auroc": "AUROC",
    "auroc_within_objects": "AUROC within objects",
    "false_yes_at_70_recall": "false yes at 70% recall",
    "official_accuracy": "accuracy, official rule",
    "official_f1": "F1, official rule",
    "chair_s": "CHAIR_s",
    "chair_i": "CHAIR_i",
    "invented_objects": "invents an object",
    "missed_objects": "objects missed",
    "repetition": "repetition",
}
FIGURES = {
    "pope": "accuracy precision recall f1 yes_ratio auroc auroc_within_objects false_yes_at_70_recall unparsed",
    "mme": "score existence count position color accuracy yes_ratio auroc unparsed",
    "chair": "chair_s chair_i recall length",
    "open": "length",
    "judge": "judged_accuracy judged_detail length unreadable",
}
DIFFERENCES = {
    "pope": "accuracy auroc auroc_within_objects false_yes_at_70_recall",
    "mme": "score accuracy auroc",
    "chair": "chair_s chair_i recall length",
    "open": "length",
    "judge": "judged_accuracy judged_detail",
}


def title(name: str) -> str:
    return RATES.get(name, name.replace("_", " "))


def figure(name: str, value: Any, sign: str = "") -> str:
    """Rates are shown as percentages."""
    if value is None or isinstance(value, int):
        return "" if value is None else str(value)
    return f"{round(value * (100 if name in RATES else 1), 1) + 0.0:{sign}.1f}"


def _interval(name: str, interval: Interval | None) -> str:
    return "{} ({} to {})".format(*(figure(name, value, "+") for value in interval)) if interval else ""


def figures_table(benchmark: str, rows: Sequence[Row]) -> Table:
    names = [name for name in FIGURES[benchmark].split() if any(row.figures.get(name) is not None for row in rows)]
    body = [[row.method, *(figure(name, row.figures.get(name)) for name in names)] for row in rows]
    return [["method", *map(title, names)], *body]


def differences_table(benchmark: str, rows: Sequence[Row]) -> Table:
    """Differences from the baseline, and in accuracy from the yes-bias, with their 95% intervals."""
    baseline = rows[0].method if benchmark == "judge" else GREEDY
    columns = [(baseline, name) for name in DIFFERENCES[benchmark].split()]
    columns.insert(1 + (benchmark == "mme"), (YES_BIAS, "accuracy"))
    columns = [
        (control, name) for control, name in columns if any(name in row.against.get(control, {}) for row in rows)
    ]
    body = [
        [row.method, *(_interval(name, row.against.get(control, {}).get(name)) for control, name in columns)]
        for row in rows
        if row.against
    ]
    return [["method", *(f"{title(name)} vs {control}" for control, name in columns)], *body] if body else []


def as_csv(tables: Sequence[tuple[str, Table]]) -> str:
    """One table with every column. Text that a spreadsheet would take for a formula gets an apostrophe."""
    records: dict[tuple[str, str], dict[str, str]] = {}
    for caption, (header, *body) in tables:
        for row in body:
            records.setdefault((caption, row[0]), {"evaluation": caption}).update(zip(header, row, strict=True))
    columns, output = list(dict.fromkeys(name for record in records.values() for name in record)), io.StringIO()
    for row in [columns, *([record.get(name, "") for name in columns] for record in records.values())]:
        csv.writer(output).writerow("'" + text if re.match(r"\s*[=+@-]|[\t\r]", text) else text for text in row)
    return output.getvalue()


def as_markdown(tables: Sequence[tuple[str, Table]]) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$#!]", r"\\\g<0>", " ".join(text.split()))

    parts = []
    for caption, (header, *body) in tables:
        lines = ["| " + " | ".join(map(escape, row)) + " |" for row in (header, *body)]
        parts.append(
            "\n".join([f"**{escape(caption)}**", "", lines[0], "|---|" + "--:|" * len(header[1:]), *lines[1:]])
        )
    return "\n\n".join(parts) + "\n"


def as_latex(tables: Sequence[tuple[str, Table]]) -> str:
    named = {
        "\\": "textbackslash",
        "~": "textasciitilde",
        "^": "textasciicircum",
        "<": "textless",
        ">": "textgreater",
        "|": "textbar",
    }
    escapes = {key: f"\\{name}{{}}" for key, name in named.items()} | {key: f"\\{key}" for key in "&%$#_{}"}
    escapes |= {key: f"{{{key}}}" for key in "[]*"}  # after a row's end, these would be read as its options

    def escape(text: str) -> str:
        return "".join(escapes.get(character, character) for character in " ".join(text.split()))

    parts = []
    for caption, (header, *body) in tables:
        lines = [" & ".join(map(escape, row)) + r" \\" for row in (header, *body)]
        start = [r"\begin{table}", rf"\caption{{{escape(caption)}}}", rf"\begin{{tabular}}{{l{'r' * len(header[1:])}}}"]
        parts.append("\n".join([*start, lines[0], r"\hline", *lines[1:], r"\end{tabular}", r"\end{table}"]))
    return "\n\n".join(parts) + "\n"
