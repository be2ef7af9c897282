"""What training is made of. A source turns a view of a photo into examples, each with its own objective."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from ict.calibration.split import Wording
from ict.data.chats import Chat
from ict.data.scenes import Scene
from ict.data.views import View
from ict.engine.runner import Engine

Teacher = Callable[[Scene, random.Random], dict[str, float]]  # names to ask about, each with its probability of yes


class Loss(NamedTuple):
    value: Tensor
    drift: Tensor | float = 0.0  # of a caption from its target, in nats a token


class Objective(Protocol):
    @property
    def answer(self) -> tuple[int, ...]:
        """The tokens to teacher-force. Empty if only the first token counts."""

    def loss(self, engine: Engine, hidden: Tensor) -> Loss:
        """From the hidden states that predict the answer's tokens: [tokens, hidden]."""


@dataclass(frozen=True)
class Example:
    chat: Chat
    objective: Objective


@dataclass(frozen=True)
class Sample:
    """One view of a photo in one epoch."""

    scene: Scene  # what the view shows
    view: View
    epoch: int

    @property
    def is_whole(self) -> bool:
        return self.view.crop is None


@dataclass(frozen=True)
class TrainingData:
    """What a source may draw on."""

    engine: Engine
    scenes: Sequence[Scene]
    teacher: Teacher
    wording: Wording
    seed: int
    stage: Callable[..., Path]  # from a name and more inputs to a folder for work that is done once


Draw = Callable[[Sample, random.Random], list[Example]]


class Source(Protocol):
    """A frozen dataclass. Its fields are part of the key of the work that it decides."""

    def prepare(self, data: TrainingData) -> Draw:
        """Compute what is needed once, such as the unsteered model's outputs."""


def yes_probability(margin: float) -> float:
    """The target of `YesNo` at which this margin is best."""
    return torch.tensor(margin / 2).sigmoid().item()


@dataclass(frozen=True)
class YesNo:
    """A logistic loss on half the margin. Halving keeps the gradient alive on questions that are answered rightly."""

    probability: float  # of yes
    weight: float
    caution: float = 0.0  # the log-odds of yes that a margin of zero should stand for
    answer: tuple[int, ...] = ()

    def loss(self, engine: Engine, hidden: Tensor) -> Loss:
        odds = engine.margin_of(hidden)[0] / 2 + self.caution
        return Loss(self.weight * binary_cross_entropy_with_logits(odds, odds.new_tensor(self.probability)))
