"""What makes a stock model fast on a CPU. Each change lasts for one block, and every hook still runs."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any

import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ict.models.state import has_hooks, replaced, using_attention

ATTENTION = "ict_blocked"
SCORES_IN_CACHE = 2**21
TOKENS_IN_CACHE = 1024
MAX_PACKED_BYTES = 2 << 30
PLAIN_NORMS = ("Llama", "Mistral", "Qwen2", "Qwen3")  # those that only scale by their weight
VISION_LAYERS = ("Idefics3", "SmolVLM", "Siglip", "CLIP")  # those with attention, then fc1, an activation and fc2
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
    """A vision layer that has no hooks, on as many tiles at a time as the processor's cache holds."""
    forward, mlp = type(layer).forward, layer.mlp
    step = len(hidden_states) if attention_mask is not None else max(1, TOKENS_IN_CACHE // hidden_states.shape[1])
    changes, gelu = _packing([layer]), GELUS.get(type(mlp.activation_fn).__name__)
    for linear, _, packed in changes if gelu else ():
        if linear is mlp.fc1:  # the activation runs inside the product
            changes = [*changes, (linear, "forward", partial(packed, gelu=gelu))]
            changes.append((mlp.activation_fn, "forward", lambda x: x))
    with replaced(changes):
        return torch.cat([forward(layer, tiles, attention_mask, **options) for tiles in hidden_states.split(step)])


def is_plain(linear: nn.Module) -> bool:
    return type(linear) is nn.Linear and type(linear.weight) is nn.Parameter and "forward" not in vars(linear)


def _has_fast_products(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.bfloat16 and has_bfloat16() and torch.backends.mkldnn.is_available()


def use_one_thread() -> None:
    """For a loader thread, and for it alone. With more OpenMP threads than cores, all of them wait by sleeping, and
    each small operation of the model then pays for waking them."""
    torch.get_num_threads()  # torch sets a thread's count at its first use
    _openmp().limit(limits=1)


@cache
def _openmp() -> Any:
    return ThreadpoolController().select(user_api="openmp")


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
        for layer in model.modules():
            is_known = type(layer).__name__.removesuffix("EncoderLayer") in VISION_LAYERS
            if is_known and "forward" not in vars(layer) and not has_hooks(layer.modules()):
                changes.append((layer, "forward", partial(_tile_by_tile, layer)))
    with replaced(changes):
        yield


class _RmsNorm(torch.autograd.Function):
    """With a frozen weight. Autograd's own backward pass for a norm makes a dozen passes in float32."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        exact = x.to(torch.float32, copy=True)
        scale = (torch.linalg.vector_norm(exact, dim=-1, keepdim=True).square() / x.shape[-1] + epsilon).rsqrt()
        unit = exact.mul_(scale).to(x.dtype)
        context.save_for_backward(unit, scale.to(x.dtype), weight)
        return unit * weight

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        unit, scale, weight = context.saved_tensors
        gradient = gradient * weight
        along = (gradient * unit).mean(-1, keepdim=True)
        return gradient.addcmul_(unit, along, value=-1).mul_(scale), None, None


def _rms_norm(norm: Any, hidden_states: Tensor) -> Tensor:
    if hidden_states.requires_grad and not norm.weight.requires_grad:
        return _RmsNorm.apply(hidden_states, norm.weight, norm.variance_epsilon)
    return nn.functional.rms_norm(hidden_states, norm.weight.shape, norm.weight, norm.variance_epsilon)


@contextmanager
def fast_decoder(decoder: Any) -> Iterator[None]:
    """Its norms as one operation each, where the stock ones take eight."""
    norms = [
        module
        for module in decoder.modules()
        if type(module).__name__.removesuffix("RMSNorm") in PLAIN_NORMS and "forward" not in vars(module)
    ]
    warm_heap()
    with replaced((norm, "forward", partial(_rms_norm, norm)) for norm in norms if norm.weight.is_cpu):
        yield


def _packed_linear(weight: Tensor, bias: Tensor | None, x: Tensor, gelu: str = "") -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "gelu" if gelu else "none", [], gelu)


def _packing(parts: Sequence[Any]) -> list[tuple[Any, str, Any]]:
    """Changes that give linear layers a copy of their weights in oneDNN's layout, which it otherwise makes anew."""
    linears: list[Any] = [
        one for part in parts for one in part.modules() if is_plain(one) and _has_fast_products(one.weight)
    ]
    if sum(linear.weight.nbytes for linear in linears) > MAX_PACKED_BYTES:
        return []
    packed = [torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), TOKENS_IN_CACHE) for linear in linears]
    return [
        (one, "forward", partial(_packed_linear, weight, one.bias)) for one, weight in zip(linears, packed, strict=True)
    ]


def packed_weights(*parts: nn.Module) -> AbstractContextManager[None]:
    """The copies last for the block alone, so they cannot go stale."""
    return replaced(_packing(parts))
