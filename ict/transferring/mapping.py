"""A linear map between two models' head outputs, for models that hold the same features in other places."""

from collections.abc import Sequence
from itertools import batched

import torch
from torch import Tensor

from ict.calibration.split import Wording
from ict.data.chats import Chat
from ict.data.objects import COCO_NAMES
from ict.data.photos import Photo
from ict.data.polling import rng_of
from ict.data.views import View
from ict.decoding.answering import SCORED_PHOTOS
from ict.engine.runner import Engine, checked
from ict.engine.tree import Query
from ict.models.heads import Shift
from ict.runs import workers

QUESTIONS = 12
RIDGE = 1e-3  # as a share of the mean variance


def activations(engine: Engine, photos: Sequence[Photo], wording: Wording, seed: int) -> Tensor:
    """[photos × questions, layers, heads × width]. No one needs to know the questions' answers."""

    def questions(photo: Photo) -> list[Chat]:
        names = rng_of(photo, "transfer", seed).sample(COCO_NAMES, QUESTIONS)
        return [wording.presence(View(photo), name) for name in names]

    batches = [[chat for photo in batch for chat in questions(photo)] for batch in batched(photos, SCORED_PHOTOS)]
    rows = []
    for prompts in workers.progress(engine.prompts(batches), len(batches), "Reading activations"):
        rows.append(engine.head_outputs([Query(prompt) for prompt in prompts.values()]).flatten(2).cpu())
    return checked(torch.cat(rows))


def carry(shift: Shift, source: Tensor, target: Tensor) -> Shift:
    """Each layer's shift through a ridge regression onto the target's layer at the same relative depth.

    `source` and `target` are the models' activations. A gain has no counterpart among other heads, so its mean effect
    is carried as a shift.
    """
    totals = shift.add if shift.gain is None else shift.add + shift.gain * source.mean(0, dtype=torch.float32)
    carried = torch.zeros(target.shape[1:], dtype=torch.float64)
    for layer, total in enumerate(totals.double()):
        twin = round(layer * (target.shape[1] - 1) / max(1, len(totals) - 1))
        x, y = source[:, layer].double(), target[:, twin].double()
        x, y = x - x.mean(0), y - y.mean(0)
        gram = x.T @ x
        gram.diagonal().add_(RIDGE * gram.diagonal().mean() + 1e-20)
        carried[twin] += (x @ torch.linalg.solve(gram, total)) @ y
    return Shift(carried.float(), answer_only=shift.answer_only)
