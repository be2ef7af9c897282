"""The comparison as a table of text, and that table as CSV, Markdown and LaTeX."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ict.benchmarks.base import Benchmark, Column
from ict.scoring.findings import Check
from ict.scoring.intervals import Comparison, Interval
from ict.scoring.results import YES_BIAS, Results

Table = list[list[str]]  # the header first
RATES = {
    "accuracy": "accuracy",
    "false_yes": "false yes",
    "false_no": "false no",
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
    "yes_ratio": "yes ratio",
    "auroc": "AUROC",
    "auroc_within_objects": "AUROC within objects",
    "false_yes_at_70_recall": "false yes at 70% recall",
    "official_accuracy": "accuracy, official rule",
    "official_f1": "F1, official rule",
    "exact_match": "exact match",
    "answer_probability": "answer probability",
    "chair_s": "CHAIR_s",
    "chair_i": "CHAIR_i",
    "invented_objects": "invents an object",
    "missed_objects": "objects missed",
    "repetition": "repetition",
}


def title(name: str) -> str:
    return RATES.get(name, name.replace("_", " "))


def figure(name: str, value: Any, percent: bool | None = None, sign: str = "") -> str:
    """Counts are shown as they are, and rates as percentages."""
    if value is None or isinstance(value, int):
        return "" if value is None else str(value)
    scale = 100 if (name in RATES if percent is None else percent) else 1
    return f"{round(value * scale, 1) + 0.0:{sign}.1f}"


def figures_table(benchmark: Benchmark, rows: Sequence[Comparison], costs: Mapping[str, float] | None = None) -> Table:
    columns = [one for one in benchmark.columns if any(row.figures.get(one.name) is not None for row in rows)]
    table = [["method", *(title(column.name) for column in columns), *(["ms a token"] if costs else [])]]
    for row in rows:
        cells = [figure(column.name, row.figures.get(column.name), column.percent) for column in columns]
        table.append([row.method, *cells, *([figure("cost", costs.get(row.method))] if costs else [])])
    return table


def differences_table(benchmark: Benchmark, rows: Sequence[Comparison]) -> Table:
    """Differences from the baseline, and in accuracy from the yes-bias, with their 95% intervals."""
    rows = [row for row in rows if row.against]
    if not rows:
        return []
    table = [["method"], *([row.method] for row in rows)]
    baseline = next(iter(rows[-1].against))
    for column in (column for column in benchmark.columns if column.compared):
        for control in (baseline, YES_BIAS) if column.name == "accuracy" else (baseline,):
            cells = [_interval(column, row.against.get(control, {}).get(column.name)) for row in rows]
            if any(cells):
                for line, cell in zip(table, [f"{title(column.name)} vs {control}", *cells], strict=True):
                    line.append(cell)
    return table


def breakdown_table(benchmark: Benchmark, results: Results) -> Table:
    """Every method's accuracy on each file, subtask or category."""
    found = {method: benchmark.breakdown(results, method) for method in results.methods}
    parts = {name: figures["n"] for name, figures in found[results.main].items() if "accuracy" in figures}
    body = [
        [name, str(count), *(figure("accuracy", one[name]["accuracy"]) for one in found.values())]
        for name, count in parts.items()
    ]
    return [["part", "n", *found], *body] if len(body) > 1 else []


def check_table(check: Check) -> Table:
    table = [["skill", "questions", "unsteered", "steered", "change", ""]]
    for one in check.findings:
        column, label = Column(one.figure), f"{one.where}: {title(one.figure)}"
        figures = (figure(one.figure, value, percent=True) for value in (one.unsteered, one.steered))
        table.append([label, str(one.questions), *figures, _interval(column, one.change), "harm" * one.harm])
    return table if check.findings else []


def _interval(column: Column, interval: Interval | None) -> str:
    if interval is None:
        return ""
    return "{} ({} to {})".format(*(figure(column.name, value, column.percent, "+") for value in interval))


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
