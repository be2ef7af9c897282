"""DeCo, from "MLLM Can See? Dynamic Correction Decoding for Hallucination Mitigation"."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from ict.methods.base import Method, MethodConfig, Step, option

if TYPE_CHECKING:
    from torch import Tensor

DEPTHS = (20 / 32, 28 / 32)  # of the first and last hidden states that are read; the embedding is at 0
MASS, MOST_CANDIDATES = 0.9, 20


class DecoConfig(MethodConfig):
    deco: bool = option(False, "Decode by DeCo: correct the logits with those of an earlier layer.")
    deco_alpha: float = option(0.6, "The weight of DeCo's correction.", ge=0)

    def label(self) -> str:
        return "DeCo" if self.deco else ""

    def build(self, seed: int) -> Method:
        return Deco(self.deco_alpha)


class Deco(Method):
    def __init__(self, alpha: float) -> None:
        self.alpha = alpha

    @contextmanager
    def hooks(self, model: Any) -> Iterator[None]:
        decoder = model.get_decoder()
        first, last = (max(1, round(depth * len(decoder.layers))) for depth in DEPTHS)
        self.norm, self.head, self.hidden = decoder.norm, model.get_output_embeddings(), dict[int, "Tensor"]()
        with ExitStack() as stack:
            for index in range(first - 1, last):
                stack.enter_context(decoder.layers[index].register_forward_hook(partial(self._keep, index)))
            yield

    def _keep(self, index: int, layer: Any, inputs: Any, output: Tensor) -> None:
        self.hidden[index] = output[:, -1]

    def allowed(self, step: Step) -> Tensor:
        """The likeliest tokens, up to and including the one that completes the mass."""
        top, tokens = step.logits.softmax(-1).topk(MOST_CANDIDATES)
        return step.logits.new_zeros(step.logits.shape).bool().scatter_(1, tokens, top.cumsum(-1) - top < MASS)

    def scores(self, step: Step) -> Tensor:
        import torch

        hidden = torch.stack([state.to(self.norm.weight.device) for state in self.hidden.values()], 1)
        early = self.head(self.norm(hidden)).to(step.logits)  # [answers, layers, vocabulary]
        confidence, layer = (early.softmax(-1) * self.allowed(step)[:, None]).amax(-1).max(-1)
        return step.logits + self.alpha * confidence[:, None] * early[torch.arange(len(layer)), layer]
