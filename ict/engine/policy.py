"""What the engine shows to whatever chooses the tokens, and what it asks of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class Step:
    """The moment at which several answers each get their next token."""

    logits: Tensor  # [answers, vocabulary], in float32
    branch_logits: Tensor  # [answers, branches, vocabulary]
    position: Tensor  # [answers]: how many tokens each has generated
    input_ids: Sequence[Tensor] = ()  # each answer's prompt and tokens so far; empty for a compilable method


@dataclass
class Attention:
    """One layer's attention from the newest token of each answer and of each branch, before the softmax."""

    layer: int
    layers: int  # how many the decoder has
    scores: Tensor  # [rows, heads, tokens], in float32
    is_image: Tensor  # [rows, 1, tokens]


class Policy(Protocol):
    """How tokens are chosen."""

    @property
    def compilable(self) -> bool:
        """Whether `choose` is made of tensor operations alone, and needs no `input_ids`."""

    @property
    def attention(self) -> Callable[[Attention], Tensor] | None:
        """Gives other attention scores, if any."""

    def choose(self, step: Step, draws: Tensor) -> tuple[Tensor, Tensor]:
        """Each answer's token, and the scores that it was chosen from. `draws` has a uniform number for each."""
