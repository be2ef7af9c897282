"""Where the heads' outputs are, and how to read and shift them there."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from ict.errors import IctError

Edit = Callable[[int, Tensor], Tensor | None]  # (layer, [rows, tokens, heads * width]) -> a replacement, or None
Steer = Callable[[int, Tensor], Tensor]
STEERED: WeakSet[nn.Module] = WeakSet()  # each decoder's list of layers, which all wrappers of a model share


def decoder_of(model: Any) -> Any:
    decoder = model.get_decoder()
    if not hasattr(decoder, "layers") and hasattr(decoder, "get_decoder"):  # a whole language model, with its head
        decoder = decoder.get_decoder()
    return decoder


def head_sites(model: Any) -> list[Any]:
    """Each layer's `o_proj`, whose *input* is the heads' outputs side by side."""
    layers = getattr(decoder_of(model), "layers", [None])
    sites = [getattr(getattr(layer, "self_attn", None), "o_proj", None) for layer in layers]
    if None in sites or len({site.in_features for site in sites if site is not None}) != 1:
        raise IctError(
            f"{type(model).__name__} cannot be steered: ict needs a decoder-only language model "
            "with a self_attn.o_proj of one width in every layer."
        )
    return sites


def geometry(model: Any) -> tuple[int, int, int]:
    """Layers, heads, and a head's width (which is not always hidden_size / heads)."""
    sites, heads = head_sites(model), decoder_of(model).config.num_attention_heads
    return len(sites), heads, sites[0].in_features // heads


def unwrapped(model: Any) -> Any:
    """The torch module itself, or the one that a pipeline or the result of `ict.load` holds."""
    module = model if isinstance(model, nn.Module) else getattr(model, "model", None)
    if not hasattr(module, "get_decoder"):
        raise IctError(f"Expected a loaded transformers model, but got a {type(model).__name__}.")
    return module


def is_steered(model: Any) -> bool:
    """Whether the model is inside a `Steering.apply` block, through whichever wrapper."""
    return decoder_of(unwrapped(model)).layers in STEERED


@contextmanager
def at_heads(sites: Sequence[Any], edit: Edit) -> Iterator[None]:
    """Call `edit` on every layer's head outputs while the block runs."""
    with ExitStack() as stack:
        for layer, site in enumerate(sites):
            stack.enter_context(site.register_forward_pre_hook(lambda _, args, layer=layer: edit(layer, args[0])))
        yield


@contextmanager
def after_layers(decoder: Any, edit: Steer) -> Iterator[None]:
    """Replace each layer's output, the residual stream, by `edit`'s while the block runs."""
    with ExitStack() as stack:
        for index, layer in enumerate(decoder.layers):
            stack.enter_context(layer.register_forward_hook(lambda _, args, output, index=index: edit(index, output)))
        yield


@dataclass(frozen=True, eq=False)
class Shift:
    """heads * (1 + gain) + add: Eq. 8 of ICT when there is no gain."""

    add: Tensor  # [layers, heads * width]
    gain: Tensor | None = None  # the same shape
    answer_only: bool = False  # from the last prompt token onward, instead of at every position
    residual: Tensor | None = None  # [layers, hidden], added to each layer's output

    def edit(self, where: Callable[[Tensor], Tensor | None] = lambda heads: None) -> Steer:
        """`where` gives 0 or 1 for each [row, token, 1], or None to shift them all."""
        moved: dict[int, tuple[Tensor, Tensor | None]] = {}

        def apply(layer: int, heads: Tensor) -> Tensor:
            if layer not in moved:  # once, to this layer's device and dtype
                moved[layer] = self.add[layer].to(heads), None if self.gain is None else self.gain[layer].to(heads)
            add, gain = moved[layer]
            change = add if gain is None else torch.addcmul(add, heads, gain)
            chosen = where(heads)
            return heads + change if chosen is None else torch.addcmul(heads, change, chosen.to(heads))

        return apply
