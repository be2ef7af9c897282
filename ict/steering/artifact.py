"""The steering file: shifts as arrays, and a card that says all about them."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from ict.errors import IctError
from ict.runs.files import atomic, check_version, digest, write_bytes
from ict.settings import Part
from ict.steering.finding import find_steering

Array = NDArray[Any]
FORMAT = 1
MAX_BYTES = 256 << 20
LEVELS = ("image", "object")


class Target(BaseModel):
    """The model that a steering is for."""

    model: str
    revision: str
    model_type: str
    geometry: tuple[int, int, int]  # layers, heads, a head's width
    signature: dict[str, list[float]]  # a few of its weights
    dtype: str
    tiles: bool
    prompt: str  # a whole sample prompt, in the model's format


class Card(BaseModel):
    target: Target
    method: Literal["ict", "refined", "transferred"] = "ict"
    positions: Literal["answer", "all"]  # of the shifts that `apply` adds
    ict_positions: Literal["answer", "all"]
    k: int
    alpha: float
    beta: float
    suffix: str
    noise_steps: int
    seed: int
    yes_bias: float | None = None  # the control: tuned on the held-out photos, for the unsteered model
    held_out: dict[str, dict[str, int | float | None]] = {}  # method -> metrics
    sweep: list[dict[str, int | float | None]] = []
    refinement: list[dict[str, int | float | None]] = []  # held-out figures after each epoch
    captions: dict[str, dict[str, float]] = {}  # method -> the faults of its held-out captions
    fingerprints: list[str] = []  # of every calibration photo
    origin: dict[str, Any] = {}


def top_heads(accuracy: Array, loss: Array, k: int) -> Array:
    """A [layers, heads] mask of the k most accurate probes. Held-out loss breaks ties."""
    mask = np.zeros(accuracy.size, bool)
    mask[np.lexsort((loss.ravel(), -accuracy.ravel()))[:k]] = True
    return mask.reshape(accuracy.shape)


@dataclass(frozen=True, eq=False)
class Steering:
    """Shift vectors for one model's attention heads. A plain value: nothing happens until `apply`."""

    card: Card
    arrays: Mapping[str, Array]

    @classmethod
    def load(cls, source: str | Path) -> "Steering":
        """From a file, a run folder, a shipped name such as "smolvlm-256m", or a hub id."""
        path = find_steering(source)
        if path.stat().st_size > MAX_BYTES:
            raise IctError(f"{path} is larger than {MAX_BYTES >> 20} MB, the limit for a steering file.")
        try:
            with safe_open(path, "np") as file:
                metadata = file.metadata() or {}
                if "ict.format" not in metadata:
                    raise IctError(f"{path} is not a steering file: it has no ict metadata.")
                check_version(path, int(metadata["ict.format"]), FORMAT)
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            steering = cls(Card.model_validate_json(metadata["ict.card"]), arrays)
        except (SafetensorError, ValidationError, KeyError, TypeError) as error:
            raise IctError(f"{path} is damaged ({str(error).splitlines()[0]}). Fetch or fit it again.") from error
        if metadata.get("ict.checksum") != digest(steering.checksum, metadata["ict.card"]):
            raise IctError(f"{path} is damaged: it does not match its checksum. Fetch or fit it again.")
        return steering

    def save(self, path: str | Path) -> None:
        if not all(np.isfinite(array).all() for array in self.arrays.values()):
            raise IctError("The shifts are not finite. Fit with --dtype bfloat16 or float32.")
        card = self.card.model_dump_json()
        metadata = {"ict.format": str(FORMAT), "ict.card": card, "ict.checksum": digest(self.checksum, card)}
        write_bytes(Path(path), save({name: np.ascontiguousarray(a) for name, a in self.arrays.items()}, metadata))

    def save_npz(self, path: str | Path) -> None:
        """Every array, with `shifts` and `gains` as they are applied, in a new NumPy file."""
        if Path(path).exists():
            raise IctError(f"{path} exists already. Choose another name.")
        gains = self.gains()
        arrays: dict[str, Any] = {"shifts": self.shifts(), **self.arrays, **({} if gains is None else {"gains": gains})}
        with atomic(Path(path)) as temporary, temporary.open("wb") as file:
            np.savez(file, **arrays)

    @property
    def checksum(self) -> str:
        return digest({name: [a.shape, a.dtype, a.tobytes().hex()] for name, a in self.arrays.items()})

    def shifts(self) -> Array:
        """What `apply` adds to each head's output: [layers, heads, width]."""
        if self.card.method != "ict":
            return self.arrays["final.shift"]
        image, objects = (self.arrays[f"{level}.heads"][..., None] * self.arrays[f"{level}.shift"] for level in LEVELS)
        return self.card.alpha * image + self.card.beta * objects  # Eq. 8

    def gains(self) -> Array | None:
        """Each head's output is multiplied by 1 + gain before the shift: the same shape, or None."""
        return None if self.card.method == "ict" else self.arrays.get("final.gain")

    def apply(self, model: Any) -> AbstractContextManager[None]:
        """Steer a stock transformers model inside a `with` block. It is untouched afterwards."""
        from ict.steering.hooks import applied

        return applied(self, model)

    def with_card(self, **changes: Any) -> "Steering":
        return replace(self, card=self.card.model_copy(update=changes))

    def ict(self, k: int | None = None, alpha: float | None = None, beta: float | None = None) -> "Steering":
        """ICT as published, from this file's probes, with other settings if they are given."""
        if "image.shift" not in self.arrays:
            raise IctError("This steering was learned from another model, so it has no ICT levels.")
        given = {name: value for name, value in {"k": k, "alpha": alpha, "beta": beta}.items() if value is not None}
        card = self.with_card(method="ict", positions=self.card.ict_positions, **given).card
        arrays = {name: array for name, array in self.arrays.items() if not name.startswith("final.")}
        for level in LEVELS:
            arrays[f"{level}.heads"] = top_heads(arrays[f"{level}.accuracy"], arrays[f"{level}.loss"], card.k)
        return Steering(card, arrays)

    def part(self, name: Part | None, seed: int = 0) -> "Steering | None":
        """One level, or a control with shifts of the same size. "none" is no steering at all."""
        if name == "refined" and self.card.method != "refined":
            raise IctError("This steering was not refined.")
        if name in (None, "refined"):
            return self
        if name == "none":
            return None
        if name in ("ict", *LEVELS):
            return self.ict(alpha=0.0 if name == "object" else None, beta=0.0 if name == "image" else None)
        rng = np.random.default_rng(seed)
        if name == "random-heads" and self.card.method == "ict":  # other heads, each with its own mean difference
            heads = {f"{level}.heads": self.arrays[f"{level}.heads"] for level in LEVELS}
            drawn = {key: rng.permutation(mask.ravel()).reshape(mask.shape) for key, mask in heads.items()}
            return replace(self, arrays={**self.arrays, **drawn})
        arrays = {
            key: a for key, a in {"final.shift": self.shifts(), "final.gain": self.gains()}.items() if a is not None
        }
        order = np.argsort(rng.random(self.card.target.geometry[:2]))[..., None]
        for key, array in arrays.items():
            if name == "random-heads":  # every head is steered, so the heads of each layer change places
                arrays[key] = np.take_along_axis(array, order, 1)
            else:
                noise = rng.standard_normal(array.shape, dtype=np.float32)
                arrays[key] = noise * (np.linalg.norm(array, axis=-1) / np.linalg.norm(noise, axis=-1))[..., None]
        return Steering(self.with_card(method="transferred").card, arrays)
