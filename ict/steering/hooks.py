"""Applying a steering to a stock model, around its own `generate` or `forward`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import numpy as np
import torch

from ict.errors import IctError
from ict.models.heads import AnswerPositions, Shift, at_heads, geometry, head_sites, signature

if TYPE_CHECKING:
    from ict.steering.artifact import Steering

_steered: WeakSet[Any] = WeakSet()


def check_model(steering: "Steering", model: Any) -> None:
    check_target(steering, model.config, geometry(model), signature(model))


def check_target(
    steering: "Steering", config: Any, shape: tuple[int, int, int], weights: dict[str, list[float]]
) -> None:
    target, problem = steering.card.target, None
    if getattr(config, "ict_steering", None):
        raise IctError("This checkpoint was exported by ict: it has a steering folded in already.")
    if (config.model_type, shape) != (target.model_type, target.geometry):
        problem = f"is a {config.model_type} of {shape} (layers, heads, width)"
    elif not all(
        len(values) == len(target.signature[name])
        and np.allclose(values, target.signature[name], rtol=2**-7, atol=1e-6)  # any dtype's rounding
        for name, values in weights.items()
        if name in target.signature
    ):
        problem = "has other weights"
    if problem:
        raise IctError(
            f"This steering is for the model {target.model}, a {target.model_type} of {target.geometry}, "
            f"but the model given {problem}. `ict transfer` carries a steering to another model."
        )


def as_shift(steering: "Steering") -> Shift:
    add, gain = (None if a is None else torch.tensor(a).flatten(1) for a in (steering.shifts(), steering.gains()))
    assert add is not None
    return Shift(add, gain, steering.card.positions == "answer")


def as_arrays(shift: Shift, shape: tuple[int, int, int]) -> dict[str, Any]:
    """What a steering file stores of the shift."""
    tensors = {"final.shift": shift.add, "final.gain": shift.gain}
    return {name: tensor.view(shape).cpu().numpy() for name, tensor in tensors.items() if tensor is not None}


@contextmanager
def applied(steering: "Steering", model: Any) -> Iterator[None]:
    check_model(steering, model)
    if model in _steered:
        raise IctError("This model is being steered already; a second `apply` would add the shifts twice.")
    shift = as_shift(steering)
    with ExitStack() as stack:
        _steered.add(model)
        stack.callback(_steered.discard, model)
        edit = shift.edit(stack.enter_context(AnswerPositions(model))) if shift.answer_only else shift.edit()
        stack.enter_context(at_heads(head_sites(model), edit))
        yield
