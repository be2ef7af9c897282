"""PAI, from "Paying More Attention to Image: A Training-Free Method for Alleviating Hallucination in LVLMs"."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ict.methods.base import Attention, Branch, Chat, Method, MethodConfig, Step, option

if TYPE_CHECKING:
    from torch import Tensor

FIRST_LAYER = 2 / 32  # as a share of the decoder's depth


class PaiConfig(MethodConfig):
    pai: bool = option(False, "Decode by PAI: more attention on the image, and contrast with the text alone.")
    pai_alpha: float = option(0.2, "How much PAI raises the image's attention scores.", ge=0)
    pai_gamma: float = option(1.1, "PAI's contrast; 1 is none.", ge=1)

    def label(self) -> str:
        return "PAI" if self.pai else ""

    def build(self, seed: int) -> Method:
        return Pai(self.pai_alpha, self.pai_gamma)


@dataclass
class Pai(Method):
    alpha: float
    gamma: float
    cutoff = 0.1

    def branches(self, chat: Chat) -> list[Branch]:
        return [Branch(chat.with_views(lambda view: None))]  # it has no image tokens, so nothing is raised in it

    def attention(self, attention: Attention) -> Tensor:
        if attention.layer < round(FIRST_LAYER * attention.layers):
            return attention.scores
        return attention.scores + self.alpha * attention.scores.abs() * attention.is_image

    def scores(self, step: Step) -> Tensor:
        with_image, without = step.logits.log_softmax(-1), step.branch_logits[:, 0].log_softmax(-1)
        return self.gamma * with_image - (self.gamma - 1) * without
