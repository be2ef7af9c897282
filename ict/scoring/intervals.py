"""A method's figures, and its differences from the controls."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ict.scoring.yes_no import Array

Scorer = Callable[[Array | None], Mapping[str, float | None]]  # from a weight for each question to the figures
RESAMPLES = 1000
ENOUGH_PHOTOS = 30  # to say that two methods do not differ


class Interval(NamedTuple):
    """A difference, with its 95% limits."""

    value: float
    low: float
    high: float

    @property
    def sign(self) -> int:
        """1 or -1 where the whole interval lies on that side of zero, by more than rounding."""
        return (self.low > 1e-4) - (self.high < -1e-4)


@dataclass
class Comparison:
    """One method beside the controls: an entry of comparison.json."""

    method: str
    figures: dict[str, Any]
    against: dict[str, dict[str, Interval]] = field(default_factory=dict)  # by control, then by figure
    verdict: str = ""


def resampled_weights(groups: Array) -> Iterator[Array]:
    """A weight for each question, as whole groups are drawn with replacement. Every call gives the same draws."""
    count, rng = int(groups.max()) + 1, np.random.default_rng(0)
    for _ in range(RESAMPLES):
        yield np.bincount(rng.integers(count, size=count), minlength=count).astype(float)[groups]


class Bootstrap:
    """One method's figures under the resamples that every method sees, which is what makes intervals paired."""

    def __init__(self, scorer: Scorer, groups: Array) -> None:
        self.figures = scorer(None)
        self.samples = np.array([[*scorer(weights).values()] for weights in resampled_weights(groups)], dtype=float)

    def minus(self, control: "Bootstrap") -> dict[str, Interval]:
        intervals = {}
        for name, gaps in zip(self.figures, (self.samples - control.samples).T, strict=True):
            ours, theirs = self.figures[name], control.figures[name]
            if ours is not None and theirs is not None and np.isfinite(gaps).any():
                intervals[name] = Interval(ours - theirs, *np.nanpercentile(gaps, [2.5, 97.5]).tolist())
        return intervals


def no_difference(control: str, interval: Interval, tolerance: float, photos: int) -> str:
    """The verdict on an interval that holds zero. It shows a likeness only if it also rules out `tolerance`."""
    if photos >= ENOUGH_PHOTOS and -tolerance <= interval.low and interval.high <= tolerance:
        return f"is no different from {control}"
    return f"may or may not differ from {control}: {photos} photos are too few to tell"
