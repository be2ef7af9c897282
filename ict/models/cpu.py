"""What makes a stock model fast on a CPU. Each change lasts for one block, and every hook still runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ict.models.state import has_hooks, replaced, using_attention

ATTENTION = "ict_blocked"
SCORES_IN_CACHE = 2**21
TOKENS_IN_CACHE = 1024
GELUS = {"GELUTanh": "tanh", "GELUActivation": "none"}  # transformers' classes, and oneDNN's names for them


@cache
def has_bfloat16() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))


def prefers_plain_attention(tensor: Tensor) -> bool:
    """Without AMX, torch's fused CPU kernel gains nothing from bfloat16, while its plain matrix product does."""
    return tensor.is_cpu and tensor.dtype == torch.bfloat16 and not _has_amx()


@cache
def _has_amx() -> bool:
    return bool(torch.cpu.get_capabilities().get("amx_bf16"))


def blocked_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """A vision tower's attention, a few heads at a time so that the scores stay in the processor's cache."""
    rows, heads, tokens, width = query.shape
    causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    if causal or attention_mask is not None or key.shape != query.shape or options.get("position_bias") is not None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    query = torch.mul(query, options.get("scaling") or width**-0.5, out=query.new_empty(query.shape))
    step = max(1, SCORES_IN_CACHE // tokens**2)
    output = torch.empty_like(query)
    blocks = (tensor.contiguous().flatten(0, 1).split(step) for tensor in (query, key, value, output))
    for q, k, v, out in zip(*blocks, strict=True):
        scores = q @ k.mT
        torch.bmm(torch.softmax(scores, -1, out=scores), v, out=out)
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(ATTENTION, blocked_attention)
AttentionMaskInterface.register(ATTENTION, sdpa_mask)


def _tile_by_tile(layer: Any, hidden_states: Tensor, attention_mask: Tensor | None = None, **options: Any) -> Tensor:
    """A vision layer on as many tiles at a time as the processor's cache holds."""
    forward, step = type(layer).forward, max(1, TOKENS_IN_CACHE // hidden_states.shape[1])
    if attention_mask is not None or len(hidden_states) <= step:
        return forward(layer, hidden_states, attention_mask, **options)
    return torch.cat([forward(layer, tiles, None, **options) for tiles in hidden_states.split(step)])


def _fused_gelu(mlp: Any, kind: str, hidden_states: Tensor) -> Tensor:
    return mlp.fc2(torch.ops.mkldnn._linear_pointwise(hidden_states, mlp.fc1.weight, mlp.fc1.bias, "gelu", [], kind))


def is_plain(linear: nn.Module) -> bool:
    return type(linear) is nn.Linear and type(linear.weight) is nn.Parameter and "forward" not in vars(linear)


def warm_heap() -> None:
    """glibc returns freed blocks to the system until it has seen a larger one freed, up to 32 MB. Without this, every
    layer would fault its activations in again."""
    torch.empty(31 << 20, dtype=torch.uint8)


@contextmanager
def fast_vision(model: Any) -> Iterator[None]:
    changes: list[tuple[Any, str, Any]] = []
    weight, config = model.get_input_embeddings().weight, getattr(model.config, "vision_config", None)
    if weight.is_cpu:
        warm_heap()
        if prefers_plain_attention(weight) and getattr(config, "_attn_implementation", None) == "sdpa":
            changes.append(using_attention(config, ATTENTION))
        can_fuse = torch.backends.mkldnn.is_available() and weight.dtype == torch.bfloat16 and has_bfloat16()
        for layer in model.modules():
            if type(layer).__name__.removesuffix("EncoderLayer") in ("Idefics3", "SmolVLM", "Siglip", "CLIP"):
                mlp, gelu = layer.mlp, GELUS.get(type(layer.mlp.activation_fn).__name__)
                if not has_hooks(layer.modules()) and "forward" not in vars(layer):
                    changes.append((layer, "forward", partial(_tile_by_tile, layer)))
                    if can_fuse and gelu and is_plain(mlp.fc1) and "forward" not in vars(mlp):
                        changes.append((mlp, "forward", partial(_fused_gelu, mlp, gelu)))
    with replaced(changes):
        yield


@contextmanager
def fast_decoder(decoder: Any) -> Iterator[None]:
    warm_heap()
    yield
