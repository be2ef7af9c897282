"""What a decoding method is. This package's files import torch only where they run, so that `--help` stays quick."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ict.data.chats import Chat
from ict.settings import Settings

if TYPE_CHECKING:
    import torch

    from ict.engine.runner import Engine
    from ict.engine.scheduler import Generation
    from ict.engine.step import Step
    from ict.engine.tree import Query


@dataclass(frozen=True)
class Branch:
    """Another input, which is fed the answer's tokens too."""

    chat: Chat
    steered: bool = True


class Method:
    """Plain decoding. A method overrides what it changes."""

    cutoff = 0.0  # a token is allowed if the model gives it this share of the likeliest one's probability
    compilable = True  # `scores` is made of tensor operations alone

    def prepare(self, chats: Sequence[Chat], device: torch.device) -> list[str]:
        """Make whatever the branches of these chats need, and return a hash of each thing made."""
        return []

    def branches(self, chat: Chat) -> list[Branch]:
        """The further inputs whose logits `scores` reads: as many for one chat as for another."""
        return []

    def scores(self, step: Step) -> torch.Tensor:
        """[answers, vocabulary], from which the next tokens are chosen."""
        return step.logits


class Search(Method):
    """A method with its own loop, in the place of choosing one token after another."""

    def search(self, engine: Engine, query: Query, max_new_tokens: int) -> Generation:
        raise NotImplementedError


class MethodConfig(Settings):
    """A built-in method's options. They are options of `ask`, `eval` and `generate` too."""

    def label(self) -> str:
        """The method's name in a table. Empty if the options do not ask for this method."""
        raise NotImplementedError

    def implied(self, benchmark: str) -> dict[str, Any]:
        """The values that unset options take on this benchmark."""
        return {}

    def is_random(self) -> bool:
        """Whether the seed changes its answers."""
        return False

    def build(self, seed: int) -> Method:
        raise NotImplementedError
