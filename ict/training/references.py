"""The unsteered model's own answers, and the divergences that hold a steered model near them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ict.data.chats import Chat
from ict.decoding.sampling import GREEDY_SAMPLER
from ict.engine.runner import Engine
from ict.engine.scheduler import Request, generate
from ict.engine.tree import Query
from ict.runs import journal
from ict.runs.files import digest
from ict.training.examples import Loss, TrainingData

CHATS = 64  # in a batch
KEPT = 32  # candidates at each position


@dataclass(frozen=True)
class ReferenceOutput:
    """A greedy answer, with the likeliest tokens at each position."""

    tokens: list[int]
    candidates: list[list[int]]
    log_p: list[list[float]]


def reference_outputs(
    data: TrainingData, chats: Mapping[str, Chat], length: int, label: str
) -> dict[str, ReferenceOutput]:
    engine = data.engine

    @torch.no_grad()
    def work(batches: Sequence[Sequence[Chat]]) -> Iterator[list[dict[str, Any]]]:
        for batch, prompts in zip(batches, engine.prompts(batches), strict=True):
            requests = [Request([Query(prompts[chat])]) for chat in batch]
            answers = [one.tokens for one in generate(engine, requests, GREEDY_SAMPLER, length)]
            queries = [Query(prompts[chat], answer=tuple(tokens)) for chat, tokens in zip(batch, answers, strict=True)]
            found = []
            for tokens, hidden in zip(answers, engine.teacher_force(queries), strict=True):
                log_p, candidates = engine.logits(hidden).log_softmax(-1).topk(KEPT)
                rounded = log_p.cpu().double().round(decimals=6)  # some devices have no float64
                found.append(vars(ReferenceOutput(tokens, candidates.tolist(), rounded.tolist())))
            yield found

    folder = data.stage("references", digest([chat.content for chat in chats.values()]), length, KEPT)
    stored = journal.complete_batches(folder, chats, CHATS, work, label)
    return {key: ReferenceOutput(**stored.pop(key)) for key in chats}


def with_rest(log_p: Tensor) -> Tensor:
    """One more column, for all the tokens that were not kept."""
    return torch.cat([log_p, (1 - log_p.exp().sum(-1, keepdim=True)).clamp_min(1e-5).log()], -1)


@dataclass(frozen=True)
class _Divergence:
    answer: tuple[int, ...]
    candidates: Tensor  # [tokens, kept]
    target: Tensor  # [tokens, kept + 1], as log-probabilities
    weights: Tensor  # [tokens]

    def _steered(self, engine: Engine, hidden: Tensor) -> Tensor:
        logits = engine.logits(hidden)
        return with_rest(logits.log_softmax(-1).gather(1, self.candidates.to(logits.device)))


class ForwardKl(_Divergence):
    """KL(target ‖ steered) at each token of an answer."""

    def loss(self, engine: Engine, hidden: Tensor) -> Loss:
        now = self._steered(engine, hidden)
        target = self.target.to(now)
        return Loss((target.exp() * (target - now)).sum(-1) @ self.weights.to(now))


class ReverseKl(_Divergence):
    """KL(steered ‖ target) at each token of a caption.

    Where the model cannot tell whether an object is there, this direction averages the two tilts, so it keeps quiet.
    The other direction averages probabilities, which makes it guess more.
    """

    def loss(self, engine: Engine, hidden: Tensor) -> Loss:
        now = self._steered(engine, hidden)
        divergence = (now.exp() * (now - self.target.to(now))).sum(-1)
        return Loss(divergence @ self.weights.to(now), divergence.mean().detach())
