"""Folding shifts and gains into one layer's attention projections. Nothing here reads or writes a file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ict.models.heads import Shift
from ict.settings import ServingEngine
from ict.steering.engines import Carrier, carrier_for


@dataclass(frozen=True)
class Plan:
    """How a decoder takes a steering."""

    carrier: Carrier | None  # whose bias takes the shifts; None if there are only gains
    heads: int
    kv_heads: int  # in the source
    switches: dict[str, Any] = field(default_factory=dict)  # the changes to the decoder's config


def plan_fold(text_config: Any, shift: Shift, engines: Sequence[ServingEngine] = ()) -> Plan:
    heads = text_config.num_attention_heads
    kv_heads = getattr(text_config, "num_key_value_heads", None) or heads
    if not shift.add.any():
        return Plan(None, heads, kv_heads)
    carrier = carrier_for(text_config.model_type, engines)
    switches: dict[str, Any] = {}
    if not getattr(text_config, "attention_bias", True):
        switches["attention_bias"] = True
    edits = torch.cat([shift.add] if shift.gain is None else [shift.add, shift.gain])
    groups = edits.unflatten(1, (kv_heads, heads // kv_heads, -1))
    if carrier == "v_proj" and (groups != groups[:, :, :1]).any():  # each head needs values of its own
        switches["num_key_value_heads"] = heads
    return Plan(carrier, heads, kv_heads, switches)


def fold(weights: Mapping[str, Tensor], add: Tensor, gain: Tensor | None, plan: Plan) -> dict[str, Tensor]:
    """The tensors of one layer that change or are new. Computed ones are float32, so that the fold is exact.

    Args:
        weights: The layer's attention tensors, by names such as "o_proj.weight". They are not changed.
        add: The layer's shifts, [heads * width].
        gain: Its gains in the same shape, or None.
        plan: From `plan_fold`.
    """
    width = len(add) // plan.heads
    scale = 1 + gain if gain is not None and gain.any() else None
    tensors = dict(weights)
    if "attention_bias" in plan.switches:  # which gives all four projections a bias
        for kind in "qkvo":
            weight = weights[f"{kind}_proj.weight"]
            tensors[f"{kind}_proj.bias"] = weight.new_zeros(len(weight))
    if "num_key_value_heads" in plan.switches:
        for name in ("k_proj.weight", "k_proj.bias", "v_proj.weight", "v_proj.bias"):
            by_head = tensors[name].unflatten(0, (plan.kv_heads, width))
            tensors[name] = by_head.repeat_interleave(plan.heads // plan.kv_heads, 0).flatten(0, 1)

    if plan.carrier == "v_proj":  # a head's attention sums to one, so an edit of its values is an edit of its output
        groups = len(tensors["v_proj.bias"]) // width
        bias = tensors["v_proj.bias"].float()
        if scale is not None:
            scale = scale.view(groups, -1, width)[:, 0].flatten()
            tensors["v_proj.weight"] = tensors["v_proj.weight"].float() * scale[:, None]
            bias = bias * scale
        tensors["v_proj.bias"] = bias + add.view(groups, -1, width)[:, 0].flatten()
    else:
        output = weights["o_proj.weight"].float()
        if plan.carrier == "o_proj":
            tensors["o_proj.bias"] = tensors["o_proj.bias"].float() + output @ add
        if scale is not None:
            tensors["o_proj.weight"] = output * scale
    return {name: tensor for name, tensor in tensors.items() if tensor is not weights.get(name)}
