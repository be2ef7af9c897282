"""Moving the point at which a steered model says yes, and finding the point that is cautious."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ict.data.chats import Chat
from ict.decoding.answering import LOGITS_AT_ONCE, batches_of
from ict.engine.runner import Engine
from ict.engine.tree import Query
from ict.errors import IctError
from ict.models.heads import Shift
from ict.runs import workers
from ict.scoring.intervals import resampled_weights
from ict.scoring.yes_no import Array
from ict.training.examples import Example, Loss
from ict.training.gradients import Gradients

SAMPLE = 16  # questions that give the direction, which hardly depends on them
ROUNDS = 8  # of correcting a move, at most. One is usual
CONFIDENCE = 0.8  # the share of resamples of the photos in which the cautious threshold must hold


class Margin:
    """An objective whose gradient is the margin's."""

    answer = ()

    def loss(self, engine: Engine, hidden: Tensor) -> Loss:
        return Loss(engine.margin_of(hidden)[0])


@torch.no_grad()
def leads_of(engine: Engine, chats: Sequence[Chat], shift: Shift | None) -> Array:
    """By how much the likeliest spelling of yes leads that of no, which is what decides a greedy answer."""
    batches, found = batches_of(chats, first_token=True), []
    own = workers.share(batches)
    for batch, prompts in zip(own, workers.progress(engine.prompts(own), len(own), "Asking"), strict=True):
        hidden = engine.last_hidden([Query(prompts[chat], shift) for chat in batch])
        leads = []
        for logits in map(engine.logits, hidden.split(LOGITS_AT_ONCE)):
            leads += (logits[:, engine.format.yes].amax(1) - logits[:, engine.format.no].amax(1)).tolist()
        found.append(leads)
    pairs = zip(batches, workers.gather(found), strict=True)
    by_chat = {chat: lead for batch, leads in pairs for chat, lead in zip(batch, leads, strict=True)}
    return np.array([by_chat[chat] for chat in chats])


class Threshold:
    """Changes a shift's last layer along the margin's gradient, which moves yes against no and little else.

    A steering of gains alone is moved by its gains, so that it still folds into every model.
    """

    def __init__(self, engine: Engine, shift: Shift, chats: Sequence[Chat]) -> None:
        self.by_gains, add = not shift.add.any(), shift.add.to(engine.device)
        gain = torch.zeros_like(add) if self.by_gains else None
        self.shift = replace(shift, add=add, gain=gain if shift.gain is None else shift.gain.to(add))
        sample = chats[:: max(1, len(chats) // SAMPLE)][:SAMPLE]
        (prompts,) = engine.prompts([sample])
        step = torch.zeros_like(self.shift.add[-1], requires_grad=True)
        views = [[Example(chat, Margin())] for chat in sample]
        slope = Gradients(engine)(views, prompts, lambda: self._edited(step), step)[0] / len(sample)
        if not slope.any():
            raise IctError("This model's last layer does not move yes against no, so no threshold can be set.")
        self.direction = slope / slope.square().sum()

    def _edited(self, step: Tensor) -> Shift:
        values = self.shift.gain if self.by_gains and self.shift.gain is not None else self.shift.add
        edited = torch.cat([values[:-1], values[-1:] + step])
        return replace(self.shift, gain=edited) if self.by_gains else replace(self.shift, add=edited)

    def raised(self, by: float) -> Shift:
        """The shift with every margin lower by about that much."""
        return self._edited(-by * self.direction)

    def solve(self, excess: Callable[[Shift], float], tolerance: float) -> Shift | None:
        """The shift whose `excess`, a margin, is just under zero. None if every one that was tried is above.

        Margins do not all move equally, so each move is measured and corrected.
        """
        raised, rate, now = 0.0, 1.0, excess(self.shift)
        safe = {now: self.shift} if now <= 0 else {}
        for _ in range(ROUNDS):
            if -tolerance <= now <= 0:
                break
            step = (now + tolerance / 2) / rate
            raised += step
            before, now = now, excess(moved := self.raised(raised))
            safe |= {now: moved} if now <= 0 else {}
            rate = float(np.clip((before - now) / step, 0.1, 10))
        return safe[max(safe)] if safe else None


def cut_for(margins: Array, weights: Array, allowed: float) -> float:
    """The lowest of the margins that no more than the `allowed` weight of them exceeds."""
    order = np.argsort(-margins)
    exceeding = int(np.searchsorted(weights[order].cumsum(), allowed, side="right"))
    return float(margins[order][min(exceeding, len(margins) - 1)])


def cautious_cut(unsteered: Array, steered: Array, photos: Array) -> float:
    """From the leads of yes on absent objects: the steered lead that no more of them exceed than exceeded 0."""
    cuts = [cut_for(steered, weights, weights @ (unsteered > 0)) for weights in resampled_weights(photos, 200)]
    return float(np.quantile(cuts, CONFIDENCE))
