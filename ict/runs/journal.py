"""Work that survives a kill: each finished unit is one appended line."""

import json
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

from ict.runs import workers
from ict.runs.files import digest


def read(folder: Path) -> dict[str, Any]:
    done = {}
    for part in sorted(folder.glob("*.jsonl")):
        with part.open("rb") as lines:
            for line in lines:
                try:
                    key, value = json.loads(line)
                except ValueError:  # torn by a kill or a full disk, so that unit is done again
                    continue
                done[key] = value
    return done


def complete[Unit](
    folder: Path, units: Mapping[str, Unit], work: Callable[[list[Unit]], Iterable[Any]], label: str
) -> dict[str, Any]:
    """The result of every unit. Those not yet in the folder are divided among the processes.

    `work` yields one JSON value per unit, in order, and is not called when nothing is left.
    """
    return complete_unordered(folder, units, lambda todo: zip(range(len(todo)), work(todo), strict=True), label)


def complete_unordered[Unit](
    folder: Path, units: Mapping[str, Unit], work: Callable[[list[Unit]], Iterable[tuple[int, Any]]], label: str
) -> dict[str, Any]:
    """`complete`, for work that yields each unit's place in its list with the value, in any order."""
    done = read(folder)
    workers.wait()  # all processes must divide the same remainder
    if keys := workers.share([key for key in units if key not in done]):
        folder.mkdir(parents=True, exist_ok=True)
        results = workers.progress(work([units[key] for key in keys]), len(keys), label)
        with (folder / f"{uuid.uuid4().hex}.jsonl").open("w", encoding="utf-8") as part:
            for place, value in results:
                print(json.dumps([keys[place], value]), file=part, flush=True)
    workers.wait()
    del done
    done = read(folder)
    return {key: done[key] for key in units}


def complete_batches[Unit](
    folder: Path,
    units: Mapping[str, Unit],
    size: int,
    work: Callable[[Sequence[Sequence[Unit]]], Iterable[Sequence[Any]]],
    label: str,
) -> dict[str, Any]:
    """`complete`, for work that takes batches. They are fixed, so resuming or dividing changes no rounding."""
    keys = {digest(batch): batch for batch in batched(units, size)}
    batches: dict[str, Sequence[Unit]] = {name: [units[key] for key in batch] for name, batch in keys.items()}
    done = complete(folder, batches, work, label)
    return {key: value for name, batch in keys.items() for key, value in zip(batch, done[name], strict=True)}
