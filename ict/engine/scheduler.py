"""Continuous batching: a finished answer frees its rows for the next, and each stops at its own limit."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import count

import numpy as np
import torch

from ict.engine.cache import KVCache, ScoreEdit
from ict.engine.policy import Attention, Policy
from ict.engine.runner import NOT_FINITE, Engine
from ict.engine.step import FAILED, Rows, decode_step, round_up
from ict.engine.tree import Query
from ict.errors import IctError

CPU_CACHE_BYTES = 2 << 30
STEPS_BEFORE_PACKING = 8  # on a CPU, packed weights speed up steps of several rows, once there are enough of them
SLOTS = 256  # a compiled step attends over a multiple of this, so that it meets few shapes


@dataclass(frozen=True)
class Request:
    queries: Sequence[Query]  # the answer's own, then one for each branch of the method
    seed: int = 0
    first_stops: Collection[int] = ()  # tokens that end the answer if they come first


@dataclass
class Generation:
    tokens: list[int] = field(default_factory=list)  # with the stop token, if one came
    margin: float = 0.0  # of yes against no, at the first token


@dataclass
class _Running:
    request: Request
    result: Generation
    limit: int
    draws: np.random.Generator  # its own, so that batching changes no draw


@torch.inference_mode()
def generate(
    engine: Engine,
    requests: Sequence[Request],
    policy: Policy,
    max_new_tokens: int,
    on_token: Callable[[list[int]], None] | None = None,
) -> list[Generation]:
    """Answer the requests, as many side by side as memory allows. `on_token` gets the first one's tokens so far."""
    finished: dict[int, Generation] = {}

    def work() -> None:
        with engine.running():
            waiting = {index: request for index, request in enumerate(requests) if index not in finished}
            Scheduler(engine, waiting, policy, max_new_tokens).run(finished, on_token)

    if requests:
        engine.retry_on_oom(work)
    return [finished[index] for index in range(len(requests))]


class Scheduler:
    """The running answers fill the first rows of the cache without gaps."""

    def __init__(self, engine: Engine, requests: dict[int, Request], policy: Policy, max_new_tokens: int) -> None:
        self.engine, self.policy, self.max_new_tokens = engine, policy, max_new_tokens
        self.waiting = deque(requests.items())
        self.running: list[tuple[int, _Running]] = []
        self.width = len(self.waiting[0][1].queries)  # rows for each answer
        capacity = max(query.length + self._limit(one) for one in requests.values() for query in one.queries)
        self.seats = min(len(requests), max(1, min(engine.max_rows, _rows_that_fit(engine, capacity)) // self.width))
        cache = engine.compiler.cache
        if not cache or cache.rows < self.seats * self.width or cache.capacity < capacity:
            engine.compiler.cache = None
            cache = KVCache(self.seats * self.width, round_up(capacity, SLOTS if engine.compiler.enabled else 1))
        self.rows = Rows(engine, cache, [query for request in requests.values() for query in request.queries])
        uses_hooks = engine.hooked or (self.rows.shifts and self.rows.shifts.residuals is not None)
        self.compilable = policy.compilable and not uses_hooks  # a graph would not see a change of hooks

    def _limit(self, request: Request) -> int:
        return min(self.engine.room(query, self.max_new_tokens) for query in request.queries)

    def _rows_of(self, seat: int) -> range:
        return range(seat * self.width, (seat + 1) * self.width)

    def run(self, finished: dict[int, Generation], on_token: Callable[[list[int]], None] | None) -> None:
        engine = self.engine
        with ExitStack() as tuning:
            for step in count():
                if not (self.waiting or self.running):
                    return
                if step == STEPS_BEFORE_PACKING and self.seats * self.width > 1 and not engine.compiler.enabled:
                    tuning.enter_context(engine.packed_weights())
                self._admit()
                self._record(self._step(), finished, on_token)

    def _record(
        self, tokens: list[int], finished: dict[int, Generation], on_token: Callable[[list[int]], None] | None
    ) -> None:
        self.rows.advance(np.repeat(tokens, self.width))
        for seat in reversed(range(len(self.running))):
            index, answer = self.running[seat]
            answer.result.tokens.append(tokens[seat])
            if on_token and index == 0:
                on_token(answer.result.tokens)
            is_settled = answer.result.tokens[0] in answer.request.first_stops
            if is_settled or tokens[seat] in self.engine.format.stop or len(answer.result.tokens) == answer.limit:
                finished[index] = answer.result
                self._release(seat)

    def _admit(self) -> None:
        """Prefill as many waiting requests as there are free seats, in one tree."""
        first, queries = len(self.running), list[Query]()
        while self.waiting and len(self.running) < self.seats:
            index, request = self.waiting.popleft()
            draws = np.random.default_rng(request.seed)
            self.running.append((index, _Running(request, Generation(), self._limit(request), draws)))
            queries += request.queries
        if queries:
            self.rows.start(range(first * self.width, len(self.running) * self.width), queries)

    def _release(self, seat: int) -> None:
        """The last running answer takes the seat."""
        last = self.running.pop()
        if seat < len(self.running):
            self.running[seat] = last
            self.rows.copy(self._rows_of(len(self.running)), self._rows_of(seat))

    def _step(self) -> list[int]:
        engine, answers = self.engine, [answer for _, answer in self.running]
        compiled = self.compilable and engine.compiler.active
        seats = min(self.seats, 2 ** (len(answers) - 1).bit_length()) if compiled else len(answers)
        state, slots = self.rows.inputs(len(answers) * self.width, seats * self.width, SLOTS if compiled else 1)
        idle = [0] * (seats - len(answers))
        generated = torch.tensor([len(answer.result.tokens) for answer in answers] + idle, device=engine.device)
        draws = torch.tensor([answer.draws.random(dtype=np.float32) for answer in answers] + idle, device=engine.device)
        arguments = engine, self.policy, self.rows.shifts, state, slots, generated, draws
        if self.compilable:
            chosen, scores = engine.compiler.run(decode_step, self.rows.cache, *arguments)
        else:
            so_far = (engine.input_ids(answer.request.queries[0]) + answer.result.tokens for answer in answers)
            histories = [torch.tensor(tokens, device=engine.device) for tokens in so_far]
            chosen, scores = decode_step(self.rows.cache, *arguments, histories, self._score_edit(len(slots)))
        tokens = chosen[: len(answers)].tolist()  # the step's one wait for the device
        if FAILED in tokens:
            raise IctError(NOT_FINITE)
        if new := [seat for seat, answer in enumerate(answers) if not answer.result.tokens]:
            for seat, margin in zip(new, engine.margin(scores[new]).tolist(), strict=True):
                answers[seat].result.margin = margin
        return tokens

    def _score_edit(self, slots: int) -> ScoreEdit | None:
        engine, attention = self.engine, self.policy.attention
        if attention is None:
            return None
        queries = [query for _, answer in self.running for query in answer.request.queries]
        is_image = np.zeros((len(queries), 1, slots), bool)
        for row, query in zip(is_image, queries, strict=True):
            row[0, : query.length] = np.equal(engine.input_ids(query), engine.model.config.image_token_id)
        marks, layers = torch.from_numpy(is_image).to(engine.device), engine.geometry[0]
        return lambda layer, scores: attention(Attention(layer, layers, scores, marks.to(scores.device)))


def _rows_that_fit(engine: Engine, capacity: int) -> int:
    """A GPU says when its memory runs out, and the batch then shrinks. A CPU does not, so it gets a fixed budget."""
    if engine.device.type == "cuda":
        return engine.max_rows
    layers, heads, width = engine.geometry
    shared_heads = getattr(engine.decoder.config, "num_key_value_heads", None) or heads
    return CPU_CACHE_BYTES // (2 * layers * shared_heads * width * capacity * torch.float32.itemsize)
