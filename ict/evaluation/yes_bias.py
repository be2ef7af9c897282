"""The control that only says yes more often: a constant added to greedy decoding's margin."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ict.evaluation.groups import photo_groups
from ict.scoring.results import Item, Response
from ict.scoring.yes_no import Array, best_bias


def cross_fitted_bias(labels: Array, margins: Array, photos: Sequence[str] | Array) -> Array:
    """A yes-bias per question, tuned on the other four fifths of the photos."""
    folds, bias = np.unique(photos, return_inverse=True)[1] % 5, np.zeros(len(labels))
    for fold in np.unique(folds):
        if (others := folds != fold).any():
            bias[~others] = best_bias(labels[others], margins[others])
    return bias


def yes_bias(
    items: Sequence[Item], greedy: Sequence[Response], calibrated: float | None
) -> tuple[list[Response], dict[str, Any]]:
    """The control's responses and its description. Without a `calibrated` bias, one is tuned on these questions.

    A question without a yes/no label keeps greedy decoding's answer.
    """
    members = [index for index, item in enumerate(items) if item.label is not None]
    margins = np.array([greedy[index].margin for index in members])
    if calibrated is None:
        labels, photos = np.array([items[i].label for i in members]), photo_groups([items[i] for i in members])
        bias, source = cross_fitted_bias(labels, margins, photos), "the other four fifths of the evaluated photos"
    else:
        bias, source = np.array(calibrated), "the calibration photos"
    # Only the answers differ by fold. The margins all move by one constant, which leaves their ranking as it was.
    responses = list(greedy)
    for index, yes, margin in zip(members, margins + bias > 0, (margins + bias.mean()).tolist(), strict=True):
        responses[index] = Response("Yes" if yes else "No", margin, earlier=greedy[index].earlier)
    return responses, {"bias": float(bias.mean()), "tuned on": source}
