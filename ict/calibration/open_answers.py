"""Answers other than yes and no, scored by teacher forcing."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ict.data.chats import Chat
from ict.engine.runner import Engine

MAX_TOKENS = 256  # of an answer; the rest of a longer one is not scored


@dataclass(frozen=True)
class OpenAnswer:
    tokens: tuple[int, ...]
    ends: bool  # whether the last token stands for any that ends the model's turn

    @classmethod
    def of(cls, engine: Engine, chat: Chat, text: str) -> Self:
        tokens = engine.format.answer_tokens(chat, text)
        if len(tokens) >= MAX_TOKENS or not engine.format.stop:
            return cls(tokens[:MAX_TOKENS], ends=False)
        return cls((*tokens, min(engine.format.stop)), ends=True)

    def score(self, engine: Engine, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Its mean log-probability a token, and whether greedy decoding would write exactly it."""
        log_p = engine.logits(hidden).log_softmax(-1)
        wanted = torch.zeros_like(log_p, dtype=torch.bool)
        wanted[range(len(self.tokens)), self.tokens] = True
        if self.ends:
            wanted[-1, sorted(engine.format.stop)] = True
        is_exact = wanted.gather(1, log_p.argmax(-1, keepdim=True)).all()
        return log_p.masked_fill(~wanted, -torch.inf).logsumexp(-1).mean(), is_exact
