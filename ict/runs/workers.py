"""The processes of one run, under `accelerate launch` or `torchrun`. Alone, nothing here imports torch."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import cache
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

console = Console(stderr=True, markup=False, highlight=False, emoji=False)
_alone = ContextVar("alone", default=False)
_verbose = ContextVar("verbose", default=False)


def count() -> int:
    return 1 if _alone.get() else int(os.environ.get("WORLD_SIZE", "1"))


@contextmanager
def alone(really: bool = True) -> Iterator[None]:
    """For work that the leader does by itself while the others wait."""
    token = _alone.set(really)
    try:
        yield
    finally:
        _alone.reset(token)


@cache
def state() -> Any:
    import torch
    from accelerate import PartialState

    # Workers wait for one another across whole stages, far beyond the default of half an hour.
    return PartialState(cpu=not torch.cuda.is_available(), timeout=timedelta(hours=24))


def rank() -> int:
    return state().process_index if count() > 1 else 0


def leader() -> bool:
    """True in the one process that writes a run's results."""
    return rank() == 0


def wait() -> None:
    if count() > 1:
        state().wait_for_everyone()


def share[T](items: Sequence[T]) -> Sequence[T]:
    return items[rank() :: count()]


def add_up(tensor: Any) -> None:
    """Sum a tensor over the processes, in place."""
    if count() > 1:
        import torch.distributed

        torch.distributed.all_reduce(tensor)


def gather[T](items: list[T]) -> list[T]:
    """Undo `share`: every process gets all the items, in their first order."""
    if count() == 1:
        return items
    from accelerate.utils import gather_object

    state()
    shares = gather_object([items])
    return [shares[i % count()][i // count()] for i in range(sum(map(len, shares)))]


@contextmanager
def verbose() -> Iterator[None]:
    """Show progress bars and notes on stderr inside a `with` block, as the command line does.

    Example:
        with ict.verbose():
            ict.fit(model=model, images="photos", out="runs/mine")
    """
    token = _verbose.set(True)
    try:
        yield
    finally:
        _verbose.reset(token)


def say(message: str) -> None:
    if _verbose.get() and leader():
        console.print(message, soft_wrap=True)


def say_counts(counts: dict[str, int]) -> None:
    for what, number in counts.items():
        say(f"{what.capitalize()}: {number:,}")


def progress[T](items: Iterable[T], total: int, label: str) -> Iterator[T]:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, disable=not (_verbose.get() and leader() and total)) as bar:
        yield from bar.track(items, total=total, description=label)
