"""A refined steering's threshold. Set by the training photos alone, it says yes too rarely on others."""

from dataclasses import replace

import torch
from torch import Tensor

from ict.calibration.validation import Validation
from ict.engine.runner import Engine
from ict.models.heads import Shift
from ict.training.examples import Example, Loss
from ict.training.gradients import Gradients

PHOTOS = 8  # the direction hardly depends on the photo


class Margin:
    """An objective whose gradient is the margin's."""

    answer = ()

    def loss(self, engine: Engine, hidden: Tensor) -> Loss:
        return Loss(engine.margin_of(hidden)[0])


def balanced(gradients: Gradients, validation: Validation, shift: Shift, spread: Tensor, median: float) -> Shift:
    """The shift, changed so that it says yes to as many held-out questions as are true.

    `median` is the margin now that so many exceed. Only the last layer changes, along the margin's gradient.
    That moves yes against no, and little else.
    """

    def moved(by: Tensor) -> Shift:
        return replace(shift, add=torch.cat([shift.add[:-1], shift.add[-1:] + by * spread[-1]]))

    photos = [asked for asked in validation.asked.values() if asked][:PHOTOS]
    views = [[Example(question.chat, Margin()) for question in asked[:2]] for asked in photos]
    (prompts,) = gradients.engine.prompts([[example.chat for examples in views for example in examples]])
    step = torch.zeros_like(spread[-1], requires_grad=True)
    slope = gradients(views, prompts, lambda: moved(step), step)[0] / sum(map(len, views))
    return moved(-median * slope / slope.square().sum().clamp_min(1e-12))
