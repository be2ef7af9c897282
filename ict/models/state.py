"""What a caller has done to a loaded model: hooks, and changes to its weights or adapters."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ict.runs.files import digest

_ABSENT = object()
_ADAPTER_SWITCHES = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")  # of PEFT's layers


def has_hooks(modules: Iterable[nn.Module]) -> bool:
    """Whether someone else's code runs in these modules: as a hook, or in the place of `forward`."""
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return True
    for module in modules:
        if "forward" in vars(module) and "_hf_hook" not in vars(module):  # accelerate only moves tensors
            return True
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
            if not str(getattr(hook, "__module__", "")).startswith("transformers."):  # these record outputs
                return True
    return False


def state_digest(modules: Iterable[nn.Module]) -> str:
    """A hash of the modules' own weights and of their adapters' switches. It reads the weights where they are."""
    about: list[Any] = []
    sums: list[Tensor] = []
    for module in modules:
        about.append([type(module).__name__, *(vars(module).get(name) for name in _ADAPTER_SWITCHES)])
        weights = [weight for weight in module.parameters(recurse=False) if not weight.is_meta]
        about.append([str(weight.dtype) for weight in weights])
        sums += map(_checksum, weights)
    return digest(about, torch.stack([one.to(sums[0].device) for one in sums]).tolist() if sums else [])


def _checksum(weight: Tensor) -> Tensor:
    """Sums of the bits, a slice at a time and each with its own factor, so that moved rows count too."""
    plain = weight.data if type(weight.data) is Tensor else weight.dequantize()  # a quantiser's own tensor class
    bits = plain.reshape(-1).view(torch.uint8)
    if len(bits) % 512 or bits.storage_offset() % 8:
        return (bits * torch.arange(1, len(bits) + 1, device=bits.device)).sum()
    return (bits.view(torch.int64).view(64, -1).sum(1) * torch.arange(1, 128, 2, device=bits.device)).sum()


@contextmanager
def replaced(changes: Iterable[tuple[Any, str, Any]]) -> Iterator[None]:
    """Give objects other attributes, as (object, name, value), while the block runs."""
    before = []
    try:
        for owner, name, value in changes:
            before.append((vars(owner), name, vars(owner).get(name, _ABSENT)))
            vars(owner)[name] = value
        yield
    finally:
        for attributes, name, value in reversed(before):
            if value is _ABSENT:
                del attributes[name]
            else:
                attributes[name] = value


def using_attention(config: Any, implementation: str) -> tuple[Any, str, str]:
    """The change, for `replaced`, that makes the layers of this config call another attention function."""
    return config, "_attn_implementation_internal", implementation


def evaluating(model: nn.Module) -> list[tuple[Any, str, Any]]:
    """The changes, for `replaced`, that switch dropout off in a model that is being trained."""
    return [(module, "training", False) for module in model.modules() if module.training]
