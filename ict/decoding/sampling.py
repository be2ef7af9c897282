"""Choosing tokens from a method's scores: greedily or by sampling, within the plausibility cut-off."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from ict.decoding.plan import Decoding
from ict.engine.step import Step
from ict.methods.base import Method

COLDEST = 1e-20  # a lower temperature is zero in float32; this one is as greedy


@dataclass(frozen=True)
class Sampler:
    """The engine's `Policy`."""

    method: Method
    cutoff: float = 0.0
    temperature: float | None = None  # None is greedy
    top_k: int | None = None
    top_p: float | None = None

    @classmethod
    def of(cls, decoding: Decoding) -> "Sampler":
        settings = decoding.settings
        temperature = max(settings.temperature, COLDEST) if settings.sample else None
        return cls(decoding.method, decoding.cutoff, temperature, settings.top_k, settings.top_p)

    @property
    def compilable(self) -> bool:
        return self.method.compilable

    def choose(self, step: Step, draws: Tensor) -> tuple[Tensor, Tensor]:
        """Sampling inverts the distribution at `draws`."""
        scores = allowed = self.method.scores(step)
        if self.cutoff:
            least = step.logits.amax(-1, keepdim=True) + math.log(self.cutoff)
            allowed = scores.masked_fill(step.logits < least, -math.inf)
        if self.temperature is None:
            return allowed.argmax(-1), scores
        allowed = (allowed - allowed.amax(-1, keepdim=True)) / self.temperature
        if self.top_k:
            allowed = TopKLogitsWarper(self.top_k)(None, allowed)
        if self.top_p:
            allowed = TopPLogitsWarper(self.top_p)(None, allowed)
        cumulative = allowed.softmax(-1).cumsum(-1)
        return torch.searchsorted(cumulative, (1 - draws[:, None]) * cumulative[:, -1:])[:, 0], scores


GREEDY_SAMPLER = Sampler(Method())
