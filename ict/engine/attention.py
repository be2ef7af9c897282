"""The engine's way into a stock decoder: an attention function, registered with transformers.

Every module of the decoder runs as it is, with its hooks. The function hands each layer's queries, keys and values to
the `Layout` of the call, which knows which tokens see which, keeps the cache, and steers the heads' outputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from ict.models import cpu
from ict.models.heads import Shift

IMPLEMENTATION = "ict"  # no mask function has this name, so transformers builds no mask


class Layout(Protocol):
    shifts: "ShiftTable | None"
    shift_numbers: Tensor  # for each token

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """From [rows, heads, tokens, width] to the input of `o_proj`, as [rows × tokens, heads × width]."""


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, ict_layout: Layout, **options: Any
) -> tuple[Tensor, None]:
    rows, heads, tokens, width = query.shape
    scale, window = options.get("scaling") or width**-0.5, options.get("sliding_window")
    output = ict_layout.attend(module.layer_idx, query, key, value, scale, window)
    return output.view(rows, tokens, heads, -1), None


AttentionInterface.register(IMPLEMENTATION, _attention)


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    zeros = torch.zeros(visible.shape, dtype=dtype, device=visible.device)
    return zeros.masked_fill_(~visible, torch.finfo(dtype).min)


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """On [key-value heads, tokens, width]. The query heads that share keys count as several tokens of one head."""
    if cpu.prefers_plain_attention(query):
        return torch.baddbmm(mask, query, key.mT, alpha=scale).softmax(-1) @ value
    return scaled_dot_product_attention(query[None], key[None], value[None], mask, scale=scale)[0]


@dataclass(frozen=True)
class ShiftTable:
    """Several shifts side by side, so that each token of a pass can have its own, or none."""

    adds: Tensor  # [layers, shifts, heads × width]
    gains: Tensor | None
    residuals: Tensor | None  # [layers, shifts, hidden]

    @classmethod
    def of(cls, shifts: Sequence[Shift | None], device: torch.device, dtype: torch.dtype) -> "ShiftTable | None":
        def stacked(tensors: list[Tensor | None]) -> Tensor | None:
            given = [tensor for tensor in tensors if tensor is not None]
            if not given:
                return None
            filled = [torch.zeros_like(given[0]) if tensor is None else tensor for tensor in tensors]
            return torch.stack([tensor.to(device, dtype) for tensor in filled], 1)

        adds = stacked([shift.add if shift else None for shift in shifts])
        gains = stacked([shift.gain if shift else None for shift in shifts])
        residuals = stacked([shift.residual if shift else None for shift in shifts])
        return None if adds is None else cls(adds, gains, residuals)

    def add_residual(self, layer: int, hidden: Tensor, numbers: Tensor) -> Tensor:
        assert self.residuals is not None
        return hidden + self.residuals[layer].index_select(0, numbers).to(hidden.device).view_as(hidden)

    def steer(self, layer: int, heads: Tensor, numbers: Tensor) -> Tensor:
        """`heads` is [tokens, heads × width], and `numbers` gives each token's shift."""

        def rows(table: Tensor) -> Tensor:
            return (table[layer] if table.shape[1] == 1 else table[layer].index_select(0, numbers)).to(heads.device)

        change = rows(self.adds) if self.gains is None else torch.addcmul(rows(self.adds), heads, rows(self.gains))
        return heads + change
