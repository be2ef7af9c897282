"""Rows that are being answered, and the step that gives each one more token."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ict.engine.attention import ShiftTable
from ict.engine.cache import KVCache, ScoreEdit, StepLayout
from ict.engine.policy import Policy, Step
from ict.engine.runner import Engine, checked
from ict.engine.tree import Query

FAILED = -1  # in the place of a token, where the logits are not finite


class Rows:
    """The host's side of a cache: a row is prefilled up to its last prompt token, which its first step feeds."""

    def __init__(self, engine: Engine, cache: KVCache, queries: Sequence[Query]) -> None:
        """`queries` are all that will be started."""
        self.engine, self.cache = engine, cache
        self._numbers = {shift: number for number, shift in enumerate(dict.fromkeys(q.shift for q in queries))}
        self.shifts = ShiftTable.of(list(self._numbers), engine.device, engine.dtype)
        self._state = np.zeros((4, cache.rows), np.int64)
        self.tokens, self.lengths, self.positions, self.shift_numbers = self._state

    def start(self, rows: Sequence[int], queries: Sequence[Query]) -> None:
        tree = self.engine.pack(queries)
        for batch, _ in self.engine.prefill(tree, keep=True):
            for row, (*_, last) in zip(rows, tree.outputs, strict=True):
                if batch.tokens.start <= last < batch.tokens.stop:
                    self.cache.write(row, batch.keys_values(tree.ancestors(last)))
        for row, query, (*_, last) in zip(rows, queries, tree.outputs, strict=True):
            self._state[:, row] = (
                tree.tokens[last],
                tree.depths[last],
                tree.positions[0, last],
                self._numbers[query.shift],
            )

    def advance(self, tokens: Sequence[int] | np.ndarray) -> None:
        """After a step: the next token to feed to each of the first rows."""
        count = len(tokens)
        self.tokens[:count] = tokens
        self.lengths[:count] += 1
        self.positions[:count] += 1

    def copy(self, sources: Sequence[int], targets: Sequence[int], shared: int = 0) -> None:
        """With the token that was fed last. The first `shared` tokens are the same in all these rows already."""
        self.cache.copy(sources, targets, slice(shared, int(self.lengths[list(sources)].max()) + 1))
        self._state[:, list(targets)] = self._state[:, list(sources)]

    def inputs(self, count: int, padded: int, multiple: int) -> tuple[Tensor, Tensor]:
        """The state of the first `count` rows, and the slots that they need, both rounded up.

        The rows that fill up to `padded` are free ones, and write to their own first slot.
        """
        self._state[:, count:padded] = 0
        span = min(self.cache.capacity, round_up(int(self.lengths[:count].max()) + 1, multiple))
        device = self.engine.device
        return torch.tensor(self._state[:, :padded], device=device), torch.arange(span, device=device)

    def observe(self, count: int) -> tuple[Tensor, Tensor]:
        """One plain step of the first rows: their logits, and the last layer's attention, as [rows, heads, slots]."""
        (tokens, lengths, positions, numbers), slots = self.inputs(count, count, 1)
        layout = StepLayout(self.cache, lengths, slots, self.shifts, numbers, observed=self.engine.geometry[0] - 1)
        logits = feed(self.engine, layout, tokens, positions)
        assert layout.weights is not None
        return checked(logits), layout.weights


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def feed(engine: Engine, layout: StepLayout, tokens: Tensor, positions: Tensor) -> Tensor:
    """The logits after one more token in each row."""
    embeds = engine.model.get_input_embeddings()(tokens[:, None])
    return engine.logits(engine.decode(layout, inputs_embeds=embeds, position_ids=positions[:, None])[:, 0])


def decode_step(
    cache: KVCache,
    engine: Engine,
    policy: Policy,
    shifts: ShiftTable | None,
    state: Tensor,
    slots: Tensor,
    generated: Tensor,
    draws: Tensor,
    input_ids: Sequence[Tensor] = (),
    edit: ScoreEdit | None = None,
) -> tuple[Tensor, Tensor]:
    """Each answer's next token and its scores. An answer has consecutive rows: its own, then its branches.

    Steering, contrast and sampling are all inside, and nothing here waits for the device, so it compiles as one graph.
    """
    tokens, lengths, positions, shift_numbers = state.unbind()
    logits = feed(engine, StepLayout(cache, lengths, slots, shifts, shift_numbers, edit), tokens, positions)
    logits = logits.view(generated.shape[0], -1, logits.shape[-1])
    chosen, scores = policy.choose(Step(logits[:, 0], logits[:, 1:], generated, input_ids), draws)
    return torch.where(logits.amax((1, 2)).isfinite(), chosen, FAILED), scores
