"""A few numbers from each of a model's weights, which tell it from its fine-tunes in any dtype."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import align_module_device, has_offloaded_params
from torch import Tensor, nn

from ict.models.heads import decoder_of, geometry, unwrapped

GROUPS, GROUP_SIZE = 4, 128
VOCABULARY_ROWS = 256  # an adapter may add tokens, so only the first rows are read
EMBEDDING = "embed_tokens.weight"
# The parts of a weight's name that differ between a checkpoint's files, the loaded model, PEFT and torch.compile.
CONTAINERS = {"model", "language_model", "text_model"}
WRAPPERS = {"base_model", "base_layer", "original_module", "_orig_mod"}


@dataclass(frozen=True)
class Description:
    """What decides whether a steering fits a model."""

    model_type: str
    geometry: tuple[int, int, int]
    dtype: str
    signature: dict[str, list[float]]
    exported: bool  # it has shifts folded in


def short_name(name: str) -> str:
    """A weight's name however the model is stored or wrapped, such as `layers.0.self_attn.q_proj.weight`."""
    kept = [part for part in name.split(".") if part not in CONTAINERS and part not in WRAPPERS]
    return ".".join(kept).replace("vision_tower.vision_model", "vision_tower")


def sample(weight: Tensor) -> list[float]:
    """The first value and the smallest magnitude of each of a few evenly spread groups of entries.

    Rounding to another dtype changes an entry in proportion to its size, and training does not. So the entries
    nearest to zero show a fine-tune that is far milder than the rounding of a typical entry.
    """
    count = GROUPS * GROUP_SIZE
    places = torch.arange(count, device=weight.device) * weight.numel() // count
    groups = weight.detach().flatten()[places].float().view(GROUPS, GROUP_SIZE)
    values = torch.cat([groups[:, 0], groups.abs().amin(1)])
    return [float(f"{value:.4g}") for value in values.tolist()]


def signature(weights: Iterable[tuple[str, Tensor]], layers: int) -> dict[str, list[float]]:
    """Samples by short name. The entries `embedding` and `o_proj` are all that the earliest steering files hold."""
    earliest = {EMBEDDING: "embedding", f"layers.{layers - 1}.self_attn.o_proj.weight": "o_proj"}
    samples = {}
    for long_name, weight in weights:
        name = short_name(long_name)
        if not weight.is_floating_point() or weight.itemsize == 1 or weight.ndim > 2 or not weight.numel():
            continue
        if name in earliest:
            samples[earliest[name]] = weight[len(weight) // 2, :64].detach().float().tolist()
        samples[name] = sample(weight[:VOCABULARY_ROWS] if name in (EMBEDDING, "lm_head.weight") else weight)
    return samples


def readable_weights(model: Any) -> Iterator[tuple[str, Tensor]]:
    """The parameters that still hold the checkpoint's values, offloaded ones included."""
    # A quantiser may rescale the norms, or hand back floats that it has rounded. It leaves the embedding alone.
    quantised = getattr(model.config, "quantization_config", None) is not None
    for prefix, module in model.named_modules():
        for key, weight in list(module.named_parameters(recurse=False)):
            name = f"{prefix}.{key}" if prefix else key
            if type(weight) is not nn.Parameter or "lora_" in name or (quantised and short_name(name) != EMBEDDING):
                continue
            if not weight.is_meta:
                yield name, weight
            elif has_offloaded_params(module):
                with align_module_device(module, "cpu"):
                    loaded = getattr(module, key).detach()
                yield name, loaded


def describe(model: Any, weights: Iterable[tuple[str, Tensor]] | None = None) -> Description:
    """Describe a loaded model, or one on the meta device whose `weights` are read from its files."""
    model = unwrapped(model)
    shape = geometry(model)
    dtypes = (weight.dtype for weight in decoder_of(model).parameters() if weight.is_floating_point())
    return Description(
        model_type=model.config.model_type,
        geometry=shape,
        dtype=str(next(dtypes)).removeprefix("torch."),
        signature=signature(readable_weights(model) if weights is None else weights, shape[0]),
        exported=bool(getattr(model.config, "ict_steering", None)),
    )
