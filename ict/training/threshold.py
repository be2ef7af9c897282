"""Moving the point at which a steered model says yes, and finding the point that is cautious."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ict.models.heads import Shift
from ict.scoring.yes_no import Array
from ict.training.last_layer import LastLayer

SAMPLE = 256  # questions that give the direction, which hardly depends on them
DOUBLINGS, HALVINGS = 12, 14  # of the search for a threshold
MISLABELLED = 2  # questions by which the cautious threshold may exceed the unsteered model's false yeses


@torch.no_grad()
def leads_under(questions: LastLayer, shift: Shift | None) -> Array:
    return questions.leads(shift).cpu().numpy()


class ThresholdSearch:
    """Changes a shift's last layer along the gradient of yes's lead, which moves yes against no and little else.

    A steering of gains alone is moved by its gains, so that it still folds into every model.
    """

    def __init__(self, questions: LastLayer) -> None:
        shift = questions.shift
        assert shift is not None
        self.by_gains, add = not shift.add.any(), shift.add.to(questions.engine.device)
        gain = torch.zeros_like(add) if self.by_gains else None
        self.shift = replace(shift, add=add, gain=gain if shift.gain is None else shift.gain.to(add))
        with torch.enable_grad():
            step = torch.zeros_like(add[-1], requires_grad=True)
            leads = questions.leads(self._edited(step), slice(None, None, 1 + len(questions.inputs) // SAMPLE))
            (slope,) = torch.autograd.grad(leads.mean(), step)
        self.direction = slope / slope.square().sum().clamp_min(1e-30)

    def _edited(self, step: Tensor) -> Shift:
        values = self.shift.gain if self.by_gains and self.shift.gain is not None else self.shift.add
        edited = torch.cat([values[:-1], values[-1:] + step])
        return replace(self.shift, gain=edited) if self.by_gains else replace(self.shift, add=edited)

    def raised(self, by: float) -> Shift:
        """The shift with every lead lower by about that much."""
        return self._edited(-by * self.direction)

    def solve(self, excess: Callable[[Shift], float]) -> Shift | None:
        """The shift whose `excess`, a lead, is just under zero. None if no move of the last layer gets there."""
        first = excess(self.shift)
        near, far = 0.0, first
        for _ in range(DOUBLINGS):
            if (excess(self.raised(far)) > 0) != (first > 0):
                break
            near, far = far, 2 * far
        else:
            return None if first else self.shift
        over, under = sorted([near, far])
        for _ in range(HALVINGS):
            middle = (over + under) / 2
            over, under = (middle, under) if excess(self.raised(middle)) > 0 else (over, middle)
        return self.raised(under)


def cautious_cut(unsteered: Array, steered: Array) -> float:
    """From the leads of yes on absent objects: the steered lead that no more of them exceed than exceeded 0.

    A few more may, up to one in a hundred. Labels miss some objects that are there, and a model that sees better is
    surest of just those, so in a small sample they alone would set the cut.
    """
    allowed = int((unsteered > 0).sum()) + min(MISLABELLED, len(steered) // 100)
    return float(np.sort(steered)[::-1][min(allowed, len(steered) - 1)])
