"""Answering chats in several ways at once, sharing all that the ways have in common."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from ict.data.chats import Chat
from ict.decoding.plan import Decoding
from ict.decoding.sampling import Sampler
from ict.engine.policy import Step
from ict.engine.runner import Engine, checked
from ict.engine.scheduler import Request, generate
from ict.engine.tree import Query
from ict.errors import IctError
from ict.methods.base import Search
from ict.methods.contrast import entropy, hellinger
from ict.models.encoder import Prompt
from ict.models.heads import Shift
from ict.runs.files import digest, seed_of
from ict.scoring.results import BranchFigures, Response
from ict.steering.hooks import as_shift, check_model

Prompts = dict[Chat, Prompt]
Input = tuple[Chat, Shift | None]
LOGITS_AT_ONCE = 64
SCORED_PHOTOS, GENERATED_CHATS = 8, 128  # in a batch


def batches_of(chats: Sequence[Chat], first_token: bool) -> list[list[Chat]]:
    """The distinct chats, with those about the same photos together.

    The batches depend on nothing else, so a resumed or divided run rounds as an unbroken one does.
    """
    by_photos: dict[tuple[str, ...], dict[Chat, None]] = defaultdict(dict)
    for chat in chats:
        by_photos[tuple(view.photo.digest for view in chat.views)][chat] = None
    groups = [sorted(group, key=lambda chat: chat.questions) for group in by_photos.values()]
    if first_token:
        return [[chat for group in batch for chat in group] for batch in batched(groups, SCORED_PHOTOS)]
    return [list(batch) for batch in batched((chat for group in groups for chat in group), GENERATED_CHATS)]


def shifts_for(engine: Engine, decodings: Sequence[Decoding]) -> list[Shift | None]:
    """Each one's steering, checked against the model. Equal ones become one object, and so share their passes."""
    keys = [decoding.steering.effect_digest if decoding.steering else None for decoding in decodings]
    shifts: dict[str | None, Shift] = {}
    for key, steering in {key: one.steering for key, one in zip(keys, decodings, strict=True) if one.steering}.items():
        if (identity := (key, digest(steering.card.target.model_dump()))) not in engine.accepted:
            check_model(steering, engine.model)
            engine.accepted.add(identity)
        if steering.shifts().any() or steering.gains() is not None or steering.residual() is not None:
            shifts[key] = as_shift(steering)
    return [shifts.get(key) for key in keys]


@dataclass
class Cost:
    """The time in the decoder, prompts included, and the tokens that came of it."""

    seconds: float = 0.0
    tokens: int = 0

    @contextmanager
    def timing(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - start


@dataclass
class BoundDecoding:
    """A `Decoding` on a loaded model."""

    sampler: Sampler
    shift: Shift | None
    seed: int
    cost: Cost = field(default_factory=Cost)  # of the latest batch

    def inputs(self, chat: Chat) -> list[Input]:
        """The chat itself, then each branch."""
        branches = self.sampler.method.branches(chat)
        return [(chat, self.shift), *((branch.chat, self.shift if branch.steered else None) for branch in branches)]

    @property
    def shares_first_pass(self) -> bool:
        return not (self.sampler.changes_the_model or isinstance(self.sampler.method, Search))

    def seed_for(self, chat: Chat) -> int:
        return seed_of(self.seed, [view.photo.fingerprint for view in chat.views], chat.questions)


class Answerer:
    """With `first_token`, an answer whose first token is yes or no ends there, and costs no decoding."""

    def __init__(
        self, engine: Engine, decodings: Sequence[Decoding], max_new_tokens: int, first_token: bool = False
    ) -> None:
        self.engine, self.max_new_tokens, self.first_token = engine, max_new_tokens, first_token
        self._verdicts = {token: engine.format.decode([token]) for token in engine.format.yes + engine.format.no}
        self.decoders = [
            BoundDecoding(Sampler.of(decoding), shift, decoding.seed)
            for decoding, shift in zip(decodings, shifts_for(engine, decodings), strict=True)
        ]

    def __call__(
        self, batches: Sequence[Sequence[Chat]], on_token: Callable[[list[int]], None] | None = None
    ) -> Iterator[list[list[Response]]]:
        """For each batch, [decoding][chat]."""
        unhooked = [decoder for decoder in self.decoders if not decoder.sampler.method.overrides("hooks")]
        shown = ([one for decoder in unhooked for one in self._shown(decoder, batch)] for batch in batches)
        for batch, prompts in zip(batches, self.engine.prompts(shown), strict=True):
            firsts = self._first_tokens(batch, prompts) if self.first_token else {}
            found = []
            for index, decoder in enumerate(self.decoders):
                decoder.cost, method, own = Cost(), decoder.sampler.method, prompts
                with method.hooks(self.engine.model):
                    if method.overrides("hooks"):  # they may change the photos' features
                        (own,) = self.engine.prompts([self._shown(decoder, batch)])
                    found.append(self._complete(decoder, batch, own, firsts.get(index), on_token))
            yield found

    @staticmethod
    def _shown(decoder: BoundDecoding, chats: Sequence[Chat]) -> list[Chat]:
        inputs = [decoder.inputs(chat) for chat in chats]
        if len({*map(len, inputs)}) > 1:
            raise IctError("A method must give every chat the same number of branches.")
        return [shown for own in inputs for shown, _ in own]

    def _complete(
        self,
        decoder: BoundDecoding,
        chats: Sequence[Chat],
        prompts: Prompts,
        firsts: list[Response] | None,
        on_token: Callable[[list[int]], None] | None,
    ) -> list[Response]:
        """Generate the answers that their first token has not settled."""
        if firsts is None:
            return self._converse(decoder, chats, prompts, on_token)
        unsettled = [chat for chat, first in zip(chats, firsts, strict=True) if not first.text]
        whole = iter(self._converse(decoder, unsettled, prompts))
        return [first if first.text else replace(first, text=next(whole).text) for first in firsts]

    def _converse(
        self,
        decoder: BoundDecoding,
        chats: Sequence[Chat],
        prompts: Prompts,
        on_token: Callable[[list[int]], None] | None = None,
    ) -> list[Response]:
        """Each chat's answer to its last question, after those to the questions before it."""
        responses = self._generate(decoder, chats, prompts, on_token)
        if going_on := [index for index, chat in enumerate(chats) if chat.follow_ups]:
            longer = [chats[index].continued(responses[index].text) for index in going_on]
            (prompts,) = self.engine.prompts([self._shown(decoder, longer)])
            for index, later in zip(going_on, self._converse(decoder, longer, prompts), strict=True):
                responses[index] = replace(later, earlier=(responses[index].text, *later.earlier))
        return responses

    def _generate(
        self,
        decoder: BoundDecoding,
        chats: Sequence[Chat],
        prompts: Prompts,
        on_token: Callable[[list[int]], None] | None,
    ) -> list[Response]:
        engine, method = self.engine, decoder.sampler.method
        requests, first_stops = [], self._verdicts.keys() if self.first_token else ()
        for chat in chats:
            queries = [Query(prompts[shown], shift) for shown, shift in decoder.inputs(chat)]
            requests.append(Request(queries, decoder.seed_for(chat), first_stops))
        with decoder.cost.timing():
            if isinstance(method, Search):
                with torch.inference_mode(), engine.running(), engine.packed_weights():
                    results = [method.search(engine, request.queries[0], self.max_new_tokens) for request in requests]
            else:
                results = generate(engine, requests, decoder.sampler, self.max_new_tokens, on_token)
        decoder.cost.tokens += sum(len(result.tokens) for result in results)
        return [Response(engine.format.decode(result.tokens), result.margin) for result in results]

    @torch.no_grad()
    def _first_tokens(self, chats: Sequence[Chat], prompts: Prompts) -> dict[int, list[Response]]:
        """By decoder, from one tree of all their inputs. The text is empty unless the token is a yes or a no."""
        engine = self.engine
        decoders = {index: one for index, one in enumerate(self.decoders) if one.shares_first_pass}
        inputs = {index: [decoder.inputs(chat) for chat in chats] for index, decoder in decoders.items()}
        distinct = dict.fromkeys(one for of_decoder in inputs.values() for of_chat in of_decoder for one in of_chat)
        if not distinct:
            return {}
        places = {one: place for place, one in enumerate(distinct)}
        hidden = engine.last_hidden([Query(prompts[chat], shift) for chat, shift in distinct])

        @lru_cache(16)
        def logits_at(rows: tuple[int, ...]) -> Tensor:
            return checked(engine.logits(hidden[list(rows)]))

        found: dict[int, list[Response]] = {index: [] for index in decoders}
        for start in range(0, len(chats), LOGITS_AT_ONCE):
            block = slice(start, start + LOGITS_AT_ONCE)
            for index, decoder in decoders.items():
                columns = zip(*inputs[index][block], strict=True)
                logits = torch.stack([logits_at(tuple(places[one] for one in column)) for column in columns], 1)
                found[index] += self._choose_first(decoder, chats[block], prompts, logits)
        return found

    def _choose_first(
        self, decoder: BoundDecoding, chats: Sequence[Chat], prompts: Prompts, logits: Tensor
    ) -> list[Response]:
        draws = [np.random.default_rng(decoder.seed_for(chat)).random(dtype=np.float32) for chat in chats]
        step = Step(logits[:, 0], logits[:, 1:], logits.new_zeros(len(chats), dtype=torch.long))
        if not decoder.sampler.compilable:
            ids = (self.engine.input_ids(Query(prompts[chat])) for chat in chats)
            step.input_ids = [torch.tensor(one, device=logits.device) for one in ids]
        tokens, scores = decoder.sampler.choose(step, logits.new_tensor(draws))
        figures = self._branch_figures(logits) if logits.shape[1] == 2 else [None] * len(chats)
        return [
            Response(self._verdicts.get(token, ""), margin, branch)
            for token, margin, branch in zip(tokens.tolist(), self.engine.margin(scores).tolist(), figures, strict=True)
        ]

    def _branch_figures(self, logits: Tensor) -> Sequence[BranchFigures | None]:
        clean, branch = logits.softmax(-1).unbind(1)
        confidence, tokens = branch.max(-1)
        measures = torch.stack([entropy(branch), confidence, hellinger(clean, branch)], 1).tolist()
        says = [self._verdicts.get(token, "other").lower() for token in tokens.tolist()]
        return [BranchFigures(e, c, d, word) for (e, c, d), word in zip(measures, says, strict=True)]
