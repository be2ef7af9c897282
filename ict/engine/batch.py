"""One forward pass over a stretch of a packed tree."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ict.engine.attention import ShiftTable, additive, attend
from ict.engine.tree import Indices, Tree

KEYS = 32  # a block sees a multiple of this many, some masked, since kernels are prepared for each shape
KeysValues = dict[int, tuple[Tensor, Tensor]]  # by layer, each [key-value heads, tokens, width]


class Batch:
    """Consecutive blocks of a tree. Attention runs block by block, so its cost grows linearly with the photos."""

    def __init__(self, tree: Tree, blocks: Sequence[range], shifts: ShiftTable | None, device: torch.device) -> None:
        self.tree, self.blocks, self.shifts, self.device = tree, blocks, shifts, device
        self.tokens = slice(blocks[0].start, blocks[-1].stop)
        self.ancestors = tree.ancestors(self.tokens.start)  # computed by earlier batches
        self._known = np.concatenate([self.ancestors, np.arange(self.tokens.start, self.tokens.stop)])
        seen = [np.concatenate([tree.ancestors(block.start), block]) for block in blocks]
        seen = [np.pad(keys, (0, -len(keys) % KEYS), "edge") for keys in seen]
        self._seen, self._seen_sizes = self._places(np.concatenate(seen)), [len(keys) for keys in seen]
        self.shift_numbers = self.tensor(tree.shift_numbers[self.tokens])
        self._masks: dict[int | None, list[Tensor]] = {}  # by sliding window
        self.past: KeysValues = {}  # of the ancestors
        self.kept: KeysValues | None = None  # set to {} to keep those of the ancestors and of this batch
        self.recorded: Tensor | None = None  # set to some of the batch's tokens, to get their `head_outputs`
        self.head_outputs: list[Tensor] = []

    def tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, device=self.device)

    def own(self, tokens: Indices) -> Tensor:
        """The places in this batch of those of the tree's tokens that it holds."""
        return self.tensor(tokens[(self.tokens.start <= tokens) & (tokens < self.tokens.stop)] - self.tokens.start)

    def _places(self, tokens: Indices) -> Tensor:
        return self.tensor(np.searchsorted(self._known, tokens))

    def keys_values(self, tokens: Indices) -> KeysValues:
        """Of tokens of this batch and of their ancestors."""
        assert self.kept is not None
        places = self._places(tokens)
        return {
            layer: (key[:, places.to(key.device)], value[:, places.to(key.device)])
            for layer, (key, value) in self.kept.items()
        }

    def decoder_inputs(self, embed: Any) -> dict[str, Any]:
        embeds, positions = embed(self.tensor(self.tree.tokens[self.tokens])), self.tree.positions[:, None, self.tokens]
        inputs: dict[str, Any] = {"position_ids": self.tensor(positions[0] if len(positions) == 1 else positions)}
        start, stop = self.tokens.start, self.tokens.stop
        images = [(first, image) for first, image in self.tree.images if first < stop and start < first + len(image)]
        if images:
            places = self.own(np.concatenate([first + np.arange(len(image)) for first, image in images]))
            cut_off = max(0, start - images[0][0])  # the first and last images may lie partly in other batches
            inside = slice(cut_off, cut_off + len(places))
            embeds = embeds.index_copy(0, places, torch.cat([image.embeds for _, image in images])[inside].to(embeds))
            if deepstack := [image.deepstack for _, image in images if image.deepstack is not None]:
                inputs["visual_pos_masks"] = embeds.new_zeros(1, len(embeds), dtype=torch.bool).index_fill_(
                    1, places, True
                )
                inputs["deepstack_visual_embeds"] = torch.cat(deepstack)[inside].unbind(1)
        return inputs | {"inputs_embeds": embeds[None]}

    def _mask(self, block: range, keys: int, window: int | None, dtype: torch.dtype) -> Tensor:
        visible = self.tree.visible(block, window)
        return additive(self.tensor(np.pad(visible, ((0, 0), (0, keys - visible.shape[1])))), dtype)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        key, value = key[0], value[0]
        if self.past:
            key, value = (torch.cat(pair, 1) for pair in zip(self.past[layer], (key, value), strict=True))
        if self.kept is not None:
            self.kept[layer] = key, value
        _, heads, tokens, width = query.shape
        group = heads // len(key)
        if window not in self._masks:
            masks = (self._mask(*one, window, query.dtype) for one in zip(self.blocks, self._seen_sizes, strict=True))
            self._masks[window] = [mask.repeat_interleave(group, 0) for mask in masks]

        # The query heads that share keys become consecutive tokens of one head.
        queries = query[0].unflatten(0, (-1, group)).transpose(1, 2).reshape(len(key), tokens * group, width)
        seen = self._seen.to(key.device)
        blocks = zip(
            queries.split([group * len(block) for block in self.blocks], 1),
            key.index_select(1, seen).split(self._seen_sizes, 1),
            value.index_select(1, seen).split(self._seen_sizes, 1),
            self._masks[window],
            strict=True,
        )
        outputs = [attend(q, k, v, mask.to(q.device), scale) for q, k, v, mask in blocks]
        heads_output = torch.cat([one.reshape(len(key), -1, group * width).transpose(0, 1) for one in outputs]).flatten(
            1
        )
        if self.recorded is not None:
            self.head_outputs.append(heads_output.to(self.device)[self.recorded])
        return self.shifts.steer(layer, heads_output, self.shift_numbers) if self.shifts else heads_output
