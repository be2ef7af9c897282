"""The arrays of a steering: checking a user's, choosing heads, and drawing random controls."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ict.errors import IctError
from ict.steering.storage import Array


def checked(values: Any, what: str, shape: tuple[int, ...]) -> Array:
    """A float32 copy of a NumPy array or a torch tensor, which must be finite and of that shape."""
    if hasattr(values, "detach"):
        values = values.detach().float().cpu().numpy()
    try:
        with np.errstate(over="ignore"):
            array = np.array(values, dtype=np.float32, order="C")
    except (TypeError, ValueError) as error:
        raise IctError(f"The {what} are not an array of numbers: {error}") from error
    if array.shape != shape:
        axes = "heads, width" if len(shape) == 3 else "hidden"
        raise IctError(f"The {what} have the shape {array.shape}, but this model needs {shape} (layers, {axes}).")
    if not np.isfinite(array).all():
        raise IctError(f"The {what} are not finite in float32.")
    return array


def top_heads(accuracy: Array, loss: Array, k: int) -> Array:
    """A [layers, heads] mask of the k most accurate probes. Held-out loss breaks ties."""
    mask = np.zeros(accuracy.size, bool)
    mask[np.lexsort((loss.ravel(), -accuracy.ravel()))[:k]] = True
    return mask.reshape(accuracy.shape)


def random_masks(masks: Mapping[str, Array], seed: int) -> dict[str, Array]:
    """As many heads as each mask has, chosen at random."""
    rng = np.random.default_rng(seed)
    return {name: rng.permutation(mask.ravel()).reshape(mask.shape) for name, mask in masks.items()}


def randomised(arrays: Mapping[str, Array], control: str, seed: int) -> dict[str, Array]:
    """The heads of each layer in another order, or random directions of each head's own length."""
    rng = np.random.default_rng(seed)
    order = np.argsort(rng.random(arrays["final.shift"].shape[:2]))[..., None]
    if control == "random-heads":
        if "final.residual" in arrays:
            raise IctError("A steering of the residual stream has no heads to draw. Use random-directions.")
        return {name: np.take_along_axis(array, order, 1) for name, array in arrays.items()}
    drawn = {}
    for name, array in arrays.items():
        noise = rng.standard_normal(array.shape, dtype=np.float32)
        drawn[name] = noise * (np.linalg.norm(array, axis=-1) / np.linalg.norm(noise, axis=-1))[..., None]
    return drawn
