"""A refined steering's threshold. Set by the training photos alone, it says yes too rarely on others."""

from dataclasses import replace

import torch
from torch import Tensor

from ict.data.polling import question_about
from ict.data.views import View
from ict.fitting.anchors import read_along
from ict.fitting.held_out import Exam
from ict.models.engine import Engine
from ict.models.heads import Shift, at_heads

PHOTOS = 8  # the direction hardly depends on the photo


def balanced(engine: Engine, exam: Exam, shift: Shift, spread: Tensor, median: float) -> Shift:
    """The shift, changed so that it says yes to half the held-out questions, of which half are true.

    `median` is their margin's now. Only the last layer changes, along the margin's gradient. That moves yes against
    no, and little else.
    """
    scenes = exam.scenes[:PHOTOS]
    step, slope = torch.zeros_like(spread[-1], requires_grad=True), torch.zeros_like(spread[-1])

    def moved(by: Tensor) -> Shift:
        return replace(shift, add=torch.cat([shift.add[:-1], shift.add[-1:] + by * spread[-1]]))

    for scene, prefix in zip(scenes, engine.encoder.encode(View(scene.photo) for scene in scenes), strict=True):
        texts = [(question_about(name) + exam.suffix, ()) for name, _ in exam.asked[scene.photo.digest][:2]]
        with at_heads(engine.sites, moved(step).edit()):
            margin = engine.margin_of(torch.cat(read_along(engine, prefix, texts))).mean()
            slope += torch.autograd.grad(margin, step)[0] / len(scenes)
    return moved(-median * slope / slope.square().sum().clamp_min(1e-12))
