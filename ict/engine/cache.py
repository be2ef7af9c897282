"""Keys and values of answers in progress: preallocated, with a length for each row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ict.engine.attention import ShiftTable, additive
from ict.engine.batch import KeysValues
from ict.models import cpu

ScoreEdit = Callable[[int, Tensor], Tensor]  # (layer, attention scores of [rows, heads, slots]) -> other scores


class KVCache:
    def __init__(self, rows: int, capacity: int) -> None:
        self.rows, self.capacity = rows, capacity
        # By layer, [rows, key-value heads, capacity, width]. A layer's are made on its device when it is first written.
        self.keys: dict[int, Tensor] = {}
        self.values: dict[int, Tensor] = {}

    def write(self, row: int, prompt: KeysValues) -> None:
        for layer, pair in prompt.items():
            for store, tensor in zip((self.keys, self.values), pair, strict=True):
                heads, length, width = tensor.shape
                if layer not in store:
                    dtype = torch.float32 if cpu.prefers_plain_attention(tensor) else tensor.dtype  # faster there
                    store[layer] = tensor.new_zeros(self.rows, heads, self.capacity, width, dtype=dtype)
                store[layer][row, :, :length] = tensor

    def copy(self, sources: Sequence[int], targets: Sequence[int], tokens: slice) -> None:
        """Give each target row these tokens of its source row."""
        for tensor in (*self.keys.values(), *self.values.values()):
            tensor[list(targets), :, tokens] = tensor[list(sources), :, tokens]


@dataclass
class StepLayout:
    """One new token in each of the cache's first rows. Its tensors' shapes alone decide what is computed."""

    cache: KVCache
    lengths: Tensor  # [rows]: the tokens that each row holds, which is where its new one goes
    slots: Tensor  # 0, 1, 2, ..., at least as far as the longest row's new token
    shifts: ShiftTable | None
    shift_numbers: Tensor  # [rows]
    edit: ScoreEdit | None = None
    observed: int | None = None  # the layer whose attention weights are kept in `weights`
    weights: Tensor | None = None  # [rows, heads, slots]
    _views: dict[Any, Any] = field(default_factory=dict)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        rows, _, _, width = query.shape
        keys, values = self.cache.keys[layer], self.cache.values[layer]
        mask, at = self._view_from(keys, window)
        keys[at], values[at] = key[:, :, 0].to(keys.dtype), value[:, :, 0].to(keys.dtype)
        keys, values = keys[:rows, :, : mask.shape[-1]], values[:rows, :, : mask.shape[-1]]
        queries = query.reshape(rows, key.shape[1], -1, width).to(keys.dtype)  # heads that share keys, as one's tokens
        if self.edit or layer == self.observed:
            scores = (scale * queries.float() @ keys.float().mT).flatten(1, 2)
            self.weights = ((self.edit(layer, scores) if self.edit else scores) + mask[:, 0]).softmax(-1)
            output = self.weights.view(*queries.shape[:3], -1).to(values.dtype) @ values
        else:
            output = scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
        output = output.reshape(rows, -1).to(query.dtype)
        return self.shifts.steer(layer, output, self.shift_numbers) if self.shifts else output

    def _view_from(self, keys: Tensor, window: int | None) -> tuple[Tensor, tuple[Tensor, slice, Tensor]]:
        """The mask, and the index of the new tokens in the cache. Layers of one device and window share them."""
        kind = str(keys.device), window
        if kind not in self._views:
            lengths = self.lengths.to(keys.device)
            distance = lengths[:, None, None, None] - self.slots.to(keys.device)
            visible = (distance >= 0) & (distance < window) if window else distance >= 0
            rows = torch.arange(lengths.shape[0], device=keys.device)
            self._views[kind] = additive(visible, keys.dtype), (rows, slice(None), lengths)
        return self._views[kind]
