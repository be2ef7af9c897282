"""Choosing tokens from a method's scores: greedily or by sampling, within the plausibility cut-off."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from ict.decoding.plan import Decoding
from ict.engine.policy import Attention, Step
from ict.errors import IctError
from ict.methods.base import Method, Plain

COLDEST = 1e-20  # a lower temperature is zero in float32; this one is as greedy


@dataclass(frozen=True)
class Sampler:
    """The engine's `Policy`."""

    method: Method
    cutoff: float = 0.0
    temperature: float | None = None  # None is greedy
    top_k: int | None = None
    top_p: float | None = None
    processor: Callable[[Tensor, Tensor], Tensor] | None = None  # as transformers takes it

    @classmethod
    def of(cls, decoding: Decoding) -> "Sampler":
        settings = decoding.settings
        temperature = max(settings.temperature, COLDEST) if settings.sample else None
        return cls(
            decoding.method, decoding.cutoff, temperature, settings.top_k, settings.top_p, settings.logits_processor
        )

    @property
    def compilable(self) -> bool:
        return self.method.compilable and self.processor is None and not self.changes_the_model

    @property
    def attention(self) -> Callable[[Attention], Tensor] | None:
        return self.method.attention if self.method.overrides("attention") else None

    @property
    def changes_the_model(self) -> bool:
        """If so, it cannot share a pass with other methods."""
        return self.method.overrides("hooks") or self.method.overrides("attention")

    def _scores(self, step: Step) -> Tensor:
        """A processor gets one answer at a time, since their `input_ids` differ in length."""
        scores = self.method.scores(step)
        if self.method.compilable and self.processor is None:
            return scores
        scores = _checked(scores, step.logits)
        if self.processor is None:
            return scores
        rows = zip(step.input_ids, scores.clone().split(1), strict=True)
        return torch.cat([_checked(self.processor(ids[None], row), row) for ids, row in rows])

    def choose(self, step: Step, draws: Tensor) -> tuple[Tensor, Tensor]:
        """Sampling inverts the distribution at `draws`."""
        scores = allowed = self._scores(step)
        if (mask := self.method.allowed(step)) is not None:
            allowed = allowed.masked_fill(~mask, -math.inf)
        if self.cutoff:
            least = step.logits.amax(-1, keepdim=True) + math.log(self.cutoff)
            allowed = allowed.masked_fill(step.logits < least, -math.inf)
        if self.temperature is None:
            return allowed.argmax(-1), scores
        allowed = (allowed - allowed.amax(-1, keepdim=True)) / self.temperature
        if self.top_k:
            allowed = TopKLogitsWarper(self.top_k)(None, allowed)
        if self.top_p:
            allowed = TopPLogitsWarper(self.top_p)(None, allowed)
        cumulative = allowed.softmax(-1).cumsum(-1)
        return torch.searchsorted(cumulative, (1 - draws[:, None]) * cumulative[:, -1:])[:, 0], scores


def _checked(scores: Tensor, logits: Tensor) -> Tensor:
    if not (isinstance(scores, Tensor) and scores.shape == logits.shape):
        found = tuple(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
        raise IctError(f"A method or logits processor must return scores of shape {tuple(logits.shape)}, not {found}.")
    if not (scores.amax(-1) > -math.inf).all() and logits.isfinite().all():
        raise IctError("A method or logits processor returned scores that are NaN, or that allow no token.")
    return scores


GREEDY_SAMPLER = Sampler(Plain())
