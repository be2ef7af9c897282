"""Applying a steering to a stock model, around its own `generate` or `forward`."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from ict.errors import IctError
from ict.models.heads import STEERED, Shift, after_layers, at_heads, decoder_of, head_sites, is_steered, unwrapped
from ict.models.signature import describe
from ict.steering.card import Card
from ict.steering.positions import AnswerPositions, around_decoder
from ict.steering.storage import Array


class Applicable(Protocol):
    """What this module needs of a steering."""

    @property
    def card(self) -> Card: ...
    def shifts(self) -> Array: ...
    def gains(self) -> Array | None: ...
    def residual(self) -> Array | None: ...


def as_shift(steering: Applicable) -> Shift:
    gain, residual = (
        None if one is None else torch.tensor(one).flatten(1) for one in (steering.gains(), steering.residual())
    )
    return Shift(torch.tensor(steering.shifts()).flatten(1), gain, steering.card.positions == "answer", residual)


def as_arrays(shift: Shift, shape: tuple[int, int, int]) -> dict[str, Any]:
    """What a steering file stores of the shift."""
    tensors = {"final.shift": shift.add, "final.gain": shift.gain}
    arrays = {name: tensor.view(shape).cpu().numpy() for name, tensor in tensors.items() if tensor is not None}
    return arrays if shift.residual is None else arrays | {"final.residual": shift.residual.cpu().numpy()}


def check_finite(values: Tensor | None, dtype: torch.dtype) -> None:
    if values is not None and not values.to(dtype).isfinite().all():
        raise IctError(
            f"With this steering the model's values overflow {str(dtype).removeprefix('torch.')}. "
            f"Use a lower strength{', or bfloat16' if dtype == torch.float16 else ''}."
        )


def check_model(steering: Applicable, model: Any) -> None:
    """Raise unless this is the steering's model, in a dtype that can hold the steering's values."""
    found, shift = describe(model), as_shift(steering)
    steering.card.target.check(found)
    for values in (shift.add, shift.gain, shift.residual):
        check_finite(values, getattr(torch, found.dtype))


class _Uncompiled:
    """Runs compiled code uncompiled while any block is open: torch does not notice hooks added after compiling.

    That setting is process-wide, and blocks on different models may end in any order, so they are counted.
    """

    def __init__(self) -> None:
        self._lock, self._blocks, self._stance = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._blocks:
                self._stance.enter_context(torch.compiler.set_stance("force_eager"))
            self._blocks += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._blocks -= 1
            if not self._blocks:
                self._stance.close()


_uncompiled = _Uncompiled()


@contextmanager
def applied(steering: Applicable, model: Any) -> Iterator[None]:
    model = unwrapped(model)
    check_model(steering, model)
    if is_steered(model):
        raise IctError("This model is being steered already. To apply two steerings, add them: (a + b).apply(model).")
    shift, layers = as_shift(steering), decoder_of(model).layers
    reached = False

    def edit(layer: int, heads: Tensor) -> Tensor:
        nonlocal reached
        reached = True
        return steer(layer, heads)

    def check_reached(module: Any, args: Any, output: Any) -> None:
        if not reached:
            raise IctError(
                "The model ran without calling its o_proj modules, so it was not steered. Its attention may be "
                "fused or captured in a graph. Export the steering, and load the export instead."
            )

    def check_overflow(module: Any, args: Any, output: Any) -> None:
        if output[0].dtype == torch.float16:  # values that fit can still add up to more than fits
            check_finite(output[0], torch.float16)

    with ExitStack() as stack:
        STEERED.add(layers)
        stack.callback(STEERED.discard, layers)
        stack.enter_context(_uncompiled)
        where = [AnswerPositions(model, stack)] if shift.answer_only else []
        steer = shift.edit(*where)
        stack.enter_context(at_heads(head_sites(model), edit))
        if shift.residual is not None:
            stack.enter_context(after_layers(decoder_of(model), Shift(shift.residual).edit(*where)))
        modules = around_decoder(model)
        for module in modules:
            stack.enter_context(module.register_forward_hook(check_reached))
        stack.enter_context(modules[-1].register_forward_hook(check_overflow))
        yield
