"""Keys and values of answers in progress: preallocated, with a length for each row."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ict.engine.attention import ShiftTable, additive
from ict.engine.batch import KeysValues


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
                    store[layer] = tensor.new_zeros(self.rows, heads, self.capacity, width)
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
    observed: int | None = None  # the layer whose attention weights are kept in `weights`
    weights: Tensor | None = None  # [rows, heads, slots]
    _masks: dict[int | None, Tensor] = field(default_factory=dict)  # by sliding window

    def __post_init__(self) -> None:
        self._rows = torch.arange(self.lengths.shape[0], device=self.lengths.device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        rows, heads, _, width = query.shape
        if window not in self._masks:
            distance = self.lengths[:, None, None, None] - self.slots
            visible = (distance >= 0) & (distance < window) if window else distance >= 0
            self._masks[window] = additive(visible, query.dtype)
        mask, span = self._masks[window].to(query.device), self.slots.shape[0]
        at = self._rows.to(query.device), slice(None), self.lengths.to(query.device)
        self.cache.keys[layer][at] = key[:, :, 0]
        self.cache.values[layer][at] = value[:, :, 0]
        keys, values = self.cache.keys[layer][:rows, :, :span], self.cache.values[layer][:rows, :, :span]

        queries = query.reshape(rows, key.shape[1], -1, width)  # the heads that share keys, as tokens of one head
        if layer == self.observed:
            self.weights = (scale * queries.float() @ keys.float().mT + mask).softmax(-1).flatten(1, 2)
        output = scaled_dot_product_attention(queries, keys, values, mask, scale=scale).reshape(rows, -1)
        return self.shifts.steer(layer, output, self.shift_numbers) if self.shifts else output
