"""What a decoding method is, and all that one needs. docs/own-method.md describes it.

This package's files import torch only where they run, so that `ict --help` stays quick.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from pydantic import model_validator

from ict.data.chats import Chat
from ict.engine.policy import Attention, Step
from ict.settings import Settings, option

if TYPE_CHECKING:
    from torch import Tensor

    from ict.engine.runner import Engine
    from ict.engine.scheduler import Generation
    from ict.engine.tree import Query

__all__ = ["Attention", "Branch", "Chat", "Method", "MethodConfig", "Search", "Step", "option"]


@dataclass(frozen=True)
class Branch:
    """Another input, which is fed the answer's tokens too."""

    chat: Chat
    steered: bool = True


class Method:
    """A way of decoding. A subclass overrides what it changes; the rest is plain decoding."""

    cutoff = 0.0  # a token is allowed if the model gives it this share of the likeliest one's probability
    compilable = False  # set it if `scores` is made of tensor operations alone, and needs no `step.input_ids`

    def prepare(self, vlm: Any, chats: Sequence[Chat]) -> list[str]:
        """Make whatever these chats need, once, and return a hash of each input or thing made."""
        return []

    def branches(self, chat: Chat) -> list[Branch]:
        """The further inputs whose logits `scores` reads: as many for one chat as for another."""
        return []

    def hooks(self, model: Any) -> AbstractContextManager[Any]:
        """A block in which the stock model has this method's hooks. All its photos and prompts are run inside."""
        return nullcontext()

    def attention(self, attention: Attention) -> Tensor:
        """Other attention scores, for the last prompt token and each token after it."""
        return attention.scores

    def scores(self, step: Step) -> Tensor:
        """[answers, vocabulary], from which the next tokens are chosen."""
        return step.logits

    def allowed(self, step: Step) -> Tensor | None:
        """[answers, vocabulary]: false where a token may not be chosen. Unlike scores of -inf, it spares the margin."""
        return None

    def overrides(self, name: str) -> bool:
        return getattr(getattr(self, name), "__func__", None) is not getattr(Method, name)


class Plain(Method):
    compilable = True


class Search(Method):
    """A method with its own loop, in the place of choosing one token after another."""

    def search(self, engine: Engine, query: Query, max_new_tokens: int) -> Generation:
        raise NotImplementedError


class MethodConfig(Settings):
    """A built-in method's options. The first switches it on. They are options of `ask`, `eval` and `generate`."""

    @model_validator(mode="after")
    def _options_have_their_method(self) -> Self:
        """An option that would be ignored is refused."""
        for config in (one for one in type(self).__mro__ if MethodConfig in one.__bases__):
            switch, *others = config.model_fields  # type: ignore[attr-defined]
            changed = [name for name in others if getattr(self, name) != type(self).model_fields[name].default]
            if changed and not getattr(self, switch):
                raise ValueError(f"{changed[0]} needs {switch}")
        return self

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
