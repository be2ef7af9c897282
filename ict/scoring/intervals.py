"""A method's figures, and its differences from the controls."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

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


def no_difference(control: str, interval: Interval, tolerance: float, photos: int) -> str:
    """The verdict on an interval that holds zero. It shows a likeness only if it also rules out `tolerance`."""
    if photos >= ENOUGH_PHOTOS and -tolerance <= interval.low and interval.high <= tolerance:
        return f"is no different from {control}"
    return f"may or may not differ from {control}: {photos} photos are too few to tell"
