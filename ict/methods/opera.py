"""OPERA: beam search that penalises over-trust in one earlier token, and rolls back when that persists.

It follows its authors' code. docs/method.md lists the departures.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from ict.methods.base import Method, MethodConfig, Search
from ict.scoring.yes_no import Array
from ict.settings import option

if TYPE_CHECKING:
    from torch import Tensor

    from ict.engine.runner import Engine
    from ict.engine.scheduler import Generation
    from ict.engine.tree import Query

EARLY = 10  # in the first tokens, attention on the image is rewarded instead, and no rollback goes there


class OperaConfig(MethodConfig):
    opera: bool = option(False, "Decode by OPERA's beam search.")
    opera_penalty: float = option(1.0, "The weight of OPERA's penalty.", ge=0)

    def label(self) -> str:
        return "OPERA" if self.opera else ""

    def build(self, seed: int) -> Method:
        return Opera(penalty=self.opera_penalty)


@dataclass(frozen=True)
class Opera(Search):
    beams: int = 5
    candidates: int = 5
    scale: float = 50.0
    threshold: float = 15
    penalty: float = 1.0

    def search(self, engine: Engine, query: Query, max_new_tokens: int) -> Generation:
        return BeamSearch(self, engine, query, max_new_tokens).run()


@dataclass(frozen=True)
class Beam:
    tokens: tuple[int, ...]
    score: float
    columns: Array  # for each generated token: the log of its scaled attention's product, down from the diagonal
    row: int = 0  # of the cache


@dataclass(frozen=True)
class State:
    """The search before one more token."""

    beams: list[Beam]
    finished: list[tuple[float, tuple[int, ...]]] = field(default_factory=list)  # the best, by rising mean score


def over_trust(attention: Array, columns: Array, is_image: Array, scale: float) -> tuple[Array, Array]:
    """Each candidate's penalty, and its columns with one more row of attention, from [candidates, heads, tokens]."""
    row = attention.max(1).astype(float)
    row /= row.sum(-1, keepdims=True)
    generated = columns.shape[1] + 1
    columns = np.pad(columns, ((0, 0), (0, 1))) + np.log(scale * row[:, -generated:] + 1e-300)
    if generated <= EARLY:
        return -row[:, : len(is_image)] @ is_image, columns
    return 1e-7 * np.exp(columns.max(-1).clip(max=40)), columns


def mode(values: Array) -> int:
    return int(np.bincount(values).argmax())


class BeamSearch:
    def __init__(self, settings: Opera, engine: Engine, query: Query, max_new_tokens: int) -> None:
        from ict.engine.cache import KVCache
        from ict.engine.step import Rows

        self.settings, self.engine, self.query = settings, engine, query
        self.limit = engine.room(query, max_new_tokens + 1) - 1 or 1  # a candidate is fed before it is chosen
        self.rows = Rows(engine, KVCache(settings.beams * settings.candidates, query.length + self.limit), [query])
        self.is_image = np.array(engine.input_ids(query)) == engine.model.config.image_token_id
        self.history: list[State] = []  # by the number of tokens generated
        self.winners: list[Array] = []  # at each step, for each place in the beam, the column with the largest product
        self.rollbacks = Counter[int]()  # by position
        self.banned: dict[int, set[tuple[int, ...]]] = defaultdict(set)  # by position: continuations tried

    def run(self) -> Generation:
        from ict.engine.scheduler import Generation

        state = State([Beam((), 0.0, np.zeros(0))])
        logits = self._prefill(state)
        margin = self.engine.margin(logits[0]).item()
        while True:
            self.history.append(state)
            grown, logits = self._expand(state, logits, penalised=True)
            if (position := self._rollback_position(grown)) is not None:
                state = self._roll_back(position)
                grown, logits = self._expand(state, self._prefill(state), penalised=False)
            state = self._select(state, grown)
            if self._is_over(state):
                return Generation(list(state.finished[-1][1]), margin)

    def _prefill(self, state: State) -> Tensor:
        """Put the beams in the first rows, and the prompt in all, and give the beams' logits."""
        queries = [replace(self.query, answer=(*beam.tokens, 0)) for beam in state.beams]
        queries += queries[:1] * (self.rows.cache.rows - len(queries))
        self.rows.start(range(len(queries)), queries)
        return self.rows.observe(len(state.beams))[0]

    def _expand(self, state: State, logits: Tensor, penalised: bool) -> tuple[list[Beam], Tensor]:
        """Every beam with each of its candidates. After a rollback, tried ones are banned and none is penalised."""
        beams, width = state.beams, self.settings.candidates
        own = logits[[beam.row for beam in beams]]
        for index, beam in enumerate(beams if not penalised else ()):
            tried = [tokens[-1] for tokens in self.banned[len(beam.tokens)] if tokens[:-1] == beam.tokens]
            own[index, tried] = -math.inf
        scores, tokens = (part.cpu() for part in own.log_softmax(-1).topk(width))
        parents = [beam for beam in beams for _ in range(width)]
        self.rows.copy([beam.row for beam in parents], range(len(parents)), shared=self.query.length - 1)
        self.rows.advance(tokens.flatten().numpy())
        logits, attention = self.rows.observe(len(parents))
        before = np.stack([beam.columns for beam in parents])
        penalty, columns = over_trust(attention.cpu().numpy(), before, self.is_image, self.settings.scale)
        if penalised:  # a beam's candidates share all of its probability
            scores = (scores.double() - self.settings.penalty * scores.new_tensor(penalty).view(-1, width)).log_softmax(
                -1
            )
        candidates = zip(parents, tokens.flatten().tolist(), scores.flatten().tolist(), strict=True)
        return [
            Beam((*parent.tokens, token), parent.score + score, columns[row], row)
            for row, (parent, token, score) in enumerate(candidates)
        ], logits

    def _rollback_position(self, grown: list[Beam]) -> int | None:
        """Just after the column that has won too often in every beam; or one earlier, when that is used up."""
        by_beam = np.array([beam.columns.argmax() for beam in grown]).reshape(-1, self.settings.candidates)
        self.winners.append(np.resize([mode(columns) for columns in by_beam], self.settings.beams))
        column = mode(self.winners[-1])
        wins = (np.array(self.winners) == column).sum(0)
        if column < EARLY or wins.min() <= self.settings.threshold or column + 2 >= len(self.history):
            return None
        return next((at for at in (column + 1, column) if self.rollbacks[at] < self.settings.candidates), None)

    def _roll_back(self, position: int) -> State:
        self.rollbacks[position] += 1
        self.banned[position] |= {beam.tokens for beam in self.history[position + 1].beams}
        self.banned.pop(position + 1, None)
        del self.history[position + 1 :], self.winners[position + 1 :]
        state = self.history[position]
        return replace(state, beams=[replace(beam, row=row) for row, beam in enumerate(state.beams)])

    def _select(self, state: State, grown: list[Beam]) -> State:
        count, stop, length = self.settings.beams, self.engine.format.stop, len(grown[0].tokens)
        ranked = sorted(grown, key=lambda beam: -beam.score)
        ending = [beam for beam in ranked[:count] if beam.tokens[-1] in stop or length == self.limit]
        finished = sorted(state.finished + [(beam.score / length, beam.tokens) for beam in ending])[-count:]
        going = [beam for beam in ranked if beam.tokens[-1] not in stop and length < self.limit]
        return State(going[:count], finished)

    def _is_over(self, state: State) -> bool:
        if not state.beams:
            return True
        best = state.beams[0]
        return len(state.finished) == self.settings.beams and best.score / len(best.tokens) <= state.finished[0][0]
