"""Results on the terminal. Users' text is never read as markup."""

import json
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table as RichTable

from ict.benchmarks import benchmark_named
from ict.errors import SHOWN
from ict.evaluation.caption_files import Captions, skipped_file
from ict.report.tables import Table, check_table, differences_table, figure, figures_table, title
from ict.runs import workers
from ict.scoring.findings import Check
from ict.steering.artifact import Steering

PART_FIGURES = "n score false_yes false_no recall accuracy precision f1 yes_ratio auroc unparsed near_misses"


def table(rows: Table) -> None:
    if rows:
        console = Console(markup=False, highlight=False, emoji=False)
        shown = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 0, 0, 1))
        for index, (header, *cells) in enumerate(zip(*rows, strict=True)):
            width = max(map(len, [*header.split(), *cells, ""]))  # headers wrap; a figure is never cut short
            shown.add_column(header, justify="right" if index else "left", width=width)
        for row in rows[1:]:
            shown.add_row(*row)
        console.width = max(console.width, sum((column.width or 0) + 3 for column in shown.columns))
        console.print(shown)


def scores(values: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(values))
    else:
        table([["figure", "value"], *([title(name), figure(name, value)] for name, value in values.items())])


def entries(first: str, values: Mapping[str, Mapping[str, Any]], names: str) -> None:
    columns = [name for name in names.split() if any(entry.get(name) is not None for entry in values.values())]
    body = [[key, *(figure(name, entry.get(name)) for name in columns)] for key, entry in values.items()]
    table([[first, *map(title, columns)], *body])


def steering(shown: Steering, heads: bool = False) -> None:
    card, target = shown.card, shown.card.target
    print(
        f"{card.method} steering for {target.model},",
        f"{'with' if target.tiles else 'no'} tiles, at {card.positions} positions"
        + (f" and the {card.threshold} threshold" if card.threshold else ""),
    )
    print("{} layers of {} heads of width {}; revision {}".format(*target.geometry, target.revision))
    print("; ".join(f"{key}: {value}" for key, value in card.origin.items() if key != "versions"))
    if card.method in ("ict", "refined"):
        print(f"ICT: K = {card.k}, alpha = {card.alpha:g}, beta = {card.beta:g}, at {card.ict_positions} positions")
        for level in shown.levels if heads else ():
            accuracy = shown.arrays[f"{level}.accuracy"]
            chosen = sorted(zip(*shown.arrays[f"{level}.heads"].nonzero(), strict=True), key=lambda at: -accuracy[at])
            print(
                f"{level} heads, as layer.head (probe accuracy):",
                *(f"{a}.{b} ({accuracy[a, b]:.0%})" for a, b in chosen),
            )
    if card.held_out:
        print("On the photos where the settings were chosen:")
        entries("method", card.held_out, "n false_yes recall accuracy yes_ratio auroc auroc_within_objects")
        if "open_answers" in card.held_out.get("greedy", {}):
            entries("method", card.held_out, "open_answers exact_match answer_probability")
    if card.captions:
        entries("captions", card.captions, "invented_objects missed_objects repetition")
    if card.check:
        check(card.check)


def check(found: Check) -> None:
    table(check_table(found))
    print(found.summary)


def captions(done: Captions) -> None:
    print(f"Wrote {done.count:,} captions to {done.path}; {done.new:,} are new.")
    if done.skipped:
        print(f"Skipped photos: {len(done.skipped):,}. All are listed in {skipped_file(done.path)}.")
        print(*(f"  {reason}" for reason in islice(done.skipped.values(), SHOWN)), sep="\n")


def result(value: Any) -> None:
    """Whatever a function of the API returned."""
    if not workers.leader():
        return
    if isinstance(value, Steering):
        steering(value)
    elif isinstance(value, Path | list):
        print("Wrote", *(value if isinstance(value, list) else [value]))
    elif isinstance(value, Check):
        check(value)
    elif isinstance(value, Captions):
        captions(value)
    else:
        benchmark = benchmark_named(value.results.benchmark)
        if len(parts := benchmark.breakdown(value.results, value.results.main)) > 1:
            entries(value.results.main, parts, PART_FIGURES)
        table(figures_table(benchmark, value.rows, value.results.costs))
        table(differences_table(benchmark, value.rows))
        print(*filter(None, [benchmark.note, *(row.verdict for row in value.rows)]), sep="\n")
