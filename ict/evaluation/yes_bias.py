"""The control that only says yes more often: a constant added to greedy decoding's margin."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ict.scoring.results import Item, Response
from ict.scoring.yes_no import Array, best_bias


def cross_fitted_bias(labels: Array, margins: Array, photos: Sequence[str]) -> Array:
    """A yes-bias per question, tuned on the other four fifths of the photos."""
    folds, bias = np.unique(photos, return_inverse=True)[1] % 5, np.zeros(len(labels))
    for fold in np.unique(folds):
        if (others := folds != fold).any():
            bias[~others] = best_bias(labels[others], margins[others])
    return bias


def yes_bias(
    items: Sequence[Item], greedy: Sequence[Response], calibrated: float | None
) -> tuple[list[Response], dict[str, Any]]:
    """The control's responses and its description. Without a `calibrated` bias, one is tuned on these questions."""
    margins = np.array([response.margin for response in greedy])
    if calibrated is None:
        labels, photos = np.array([item.label for item in items]), [item.photo for item in items]
        bias, source = cross_fitted_bias(labels, margins, photos), "the other four fifths of the evaluated photos"
    else:
        bias, source = np.array(calibrated), "the calibration photos"
    # Only the answers differ by fold. The margins all move by one constant, which leaves their ranking as it was.
    pairs = zip(margins + bias > 0, (margins + bias.mean()).tolist(), strict=True)
    return [Response("Yes" if yes else "No", margin) for yes, margin in pairs], {
        "bias": float(bias.mean()),
        "tuned on": source,
    }
