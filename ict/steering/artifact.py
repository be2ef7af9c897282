"""A steering as a plain value: arrays, and a card that says all about them."""

import math
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from ict.errors import IctError
from ict.runs.files import atomic, bytes_digest, digest
from ict.runs.outputs import check_file
from ict.settings import Part, Threshold
from ict.steering.arrays import checked, random_masks, randomised, top_heads
from ict.steering.card import Card, Positions, Target
from ict.steering.finding import find_steering
from ict.steering.storage import Array, checksum_of, read_steering, steering_bytes, write_steering

Site = Literal["heads", "residual"]
LEVELS = ("image", "object")
EDITS = ("final.", "cautious.", "balanced.")  # the arrays that are applied, and each threshold's last layer of them


@dataclass(frozen=True, eq=False, repr=False)
class Steering:
    """Shifts and gains for one model's attention heads. Nothing happens until `apply`.

    Steerings of one model can be scaled and added: `0.5 * a + b`.
    """

    card: Card
    arrays: Mapping[str, Array]
    __array_ufunc__ = None  # so that a NumPy number times a steering is a steering

    @classmethod
    def load(cls, source: str | Path) -> "Steering":
        """Read a file, a run folder, a shipped name or a hub id: `Steering.load("smolvlm-256m")`."""
        return cls(*read_steering(find_steering(source)))

    @classmethod
    def from_arrays(
        cls,
        model: Any,
        shifts: Any,
        gains: Any = None,
        name: str = "mine",
        positions: Positions = "all",
        site: Site = "heads",
    ) -> "Steering":
        """Make a steering that turns each head's output into `output * (1 + gain) + shift`.

        Args:
            model: The transformers model that it is for, or the result of `ict.load`.
            shifts: A NumPy array or a torch tensor of [layers, heads, width]. It is copied.
            gains: The same, or None.
            name: What tables call it.
            positions: "all", or "answer" to act from the last prompt token onward.
            site: "heads", or "residual" to add shifts of [layers, hidden] to each decoder layer's output.

        Example:
            Steering.from_arrays(model, shifts).save("mine.safetensors")
        """
        if positions not in get_args(Positions):
            raise IctError(f'positions must be "all" or "answer", not {positions!r}.')
        target = Target.of(model)
        if site == "heads":
            arrays = {"final.shift": checked(shifts, "shifts", target.geometry)}
        elif site == "residual" and gains is None:
            hidden = (model if hasattr(model, "config") else model.model).config.get_text_config().hidden_size
            residual = checked(shifts, "shifts", (target.geometry[0], hidden))
            arrays = {"final.shift": np.zeros(target.geometry, np.float32), "final.residual": residual}
        else:
            raise IctError('site must be "heads", or "residual" without gains.')
        if gains is not None:
            arrays["final.gain"] = checked(gains, "gains", target.geometry)
        return cls(Card(target=target, method="custom", name=name, positions=positions), arrays)

    def save(self, path: str | Path, replace: bool = False) -> None:
        """Write a steering file. It takes the place of an intact steering file, and of nothing else.

        With `replace`, whatever file is there is first renamed to NAME.earlier-N.
        """
        write_steering(Path(path), self.to_bytes(), replace)

    def to_bytes(self) -> bytes:
        """The content of its file."""
        return steering_bytes(self.card, self.arrays)

    def save_npz(self, path: str | Path) -> None:
        """Write every array, with `shifts` and `gains` as they are applied, to a new NumPy file."""
        if os.path.lexists(path):
            raise IctError(f"{path} exists already. Choose another name.")
        check_file(Path(path))
        gains = self.gains()
        arrays: dict[str, Any] = {"shifts": self.shifts(), **self.arrays, **({} if gains is None else {"gains": gains})}
        with atomic(Path(path)) as temporary, temporary.open("wb") as file:
            np.savez(file, **arrays)

    def apply(
        self, model: Any, strength: float = 1.0, threshold: Threshold | None = None
    ) -> AbstractContextManager[None]:
        """Steer a model inside a `with` block. It is as it was afterwards.

        Args:
            model: A transformers model, also compiled or under PEFT; a pipeline; or the result of `ict.load`.
            strength: A factor on the shifts and the gains.
            threshold: "cautious" or "balanced". See `at`.

        Example:
            with steering.apply(model, strength=0.5):
                output = model.generate(**inputs)
        """
        from ict.steering.hooks import applied  # which imports torch

        return applied(self.at(threshold).scaled(strength), model)

    def shifts(self) -> Array:
        """What `apply` adds to each head's output: [layers, heads, width]."""
        if "final.shift" in self.arrays:
            return self.arrays["final.shift"]
        image, *objects = (self.arrays[f"{one}.heads"][..., None] * self.arrays[f"{one}.shift"] for one in self.levels)
        return (self.card.alpha or 0.0) * image + (self.card.beta or 0.0) * sum(objects)  # Eq. 8

    @property
    def levels(self) -> list[str]:
        """The ICT levels that it has. A fit without boxes has no object level."""
        return [level for level in LEVELS if f"{level}.shift" in self.arrays]

    def gains(self) -> Array | None:
        """Each head's output is multiplied by 1 + gain before the shift: the same shape, or None."""
        return self.arrays.get("final.gain")

    def residual(self) -> Array | None:
        """What `apply` adds to each decoder layer's output: [layers, hidden], or None."""
        return self.arrays.get("final.residual")

    @property
    def checksum(self) -> str:
        """A hash of the stored arrays."""
        return checksum_of(self.arrays)

    @property
    def effect_digest(self) -> str:
        """A hash of all that decides what `apply` does: the shifts, the gains and the positions."""
        arrays = {name: bytes_digest(array.astype(np.float32).tobytes()) for name, array in self._applied().items()}
        return digest(arrays, self.card.target.geometry, self.card.positions)

    def at(self, threshold: Threshold | None) -> "Steering":
        """The steering at one of its thresholds. One that has a single threshold stays as it is.

        "cautious", the default, says no more false yeses than the unsteered model. "balanced" says yes as often as
        the held-out questions were true.
        """
        if threshold not in (None, *get_args(Threshold)):
            raise IctError(f'The threshold must be "cautious" or "balanced", not {threshold!r}.')
        if threshold is None or self.card.threshold in (None, threshold):
            return self
        arrays = dict(self.arrays)
        for kind in ("shift", "gain"):
            if f"final.{kind}" in arrays:
                arrays[f"final.{kind}"] = np.stack([*arrays[f"final.{kind}"][:-1], arrays[f"{threshold}.{kind}"]])
        return Steering(self.card, arrays).with_card(threshold=threshold, check=None)

    def scaled(self, strength: float) -> "Steering":
        """The steering with its shifts and gains times `strength`, and without the scores that no longer hold."""
        if not isinstance(strength, Real) or not math.isfinite(strength):
            raise IctError(f"The strength must be a finite number, not {strength!r}.")
        if strength == 1:
            return self
        card, factor = self.card, float(strength)
        weights = {key: factor * value for key, value in {"alpha": card.alpha, "beta": card.beta}.items() if value}
        origin = card.origin | {"strength": factor * card.origin.get("strength", 1)}
        final = {name: factor * array for name, array in self.arrays.items() if name.startswith(EDITS)}
        return Steering(card, {**self.arrays, **final}).without_scores().with_card(**weights, origin=origin)

    def without_scores(self) -> "Steering":
        """For a steering that has been changed, so that what was measured no longer holds."""
        return self.with_card(held_out={}, captions={}, check=None)

    def __mul__(self, strength: float) -> "Steering":
        return self.scaled(strength)

    __rmul__ = __mul__

    def __neg__(self) -> "Steering":
        return self.scaled(-1)

    def __sub__(self, other: "Steering") -> "Steering":
        return self + -other

    def __add__(self, other: "Steering") -> "Steering":
        """Shifts add to shifts, and gains to gains."""
        if not isinstance(other, Steering):
            return NotImplemented
        first, second = self.card, other.card
        if difference := first.target.difference(second.target):
            raise IctError(f"Only steerings of one model can be added, but the second one's model {difference}.")
        if first.positions != second.positions:
            raise IctError("A steering of answer positions cannot be added to one of all positions.")
        arrays = self._applied()
        for name, array in other._applied().items():
            arrays[name] = arrays[name] + array if name in arrays else array
        card = Card(
            target=first.target.model_copy(update={"signature": second.target.signature | first.target.signature}),
            method="custom",
            name=f"{first.name or first.method} + {second.name or second.method}",
            positions=first.positions,
            suffix=second.suffix if first.suffix is None else first.suffix,
            system=first.system or second.system,
            fingerprints=list(dict.fromkeys(first.fingerprints + second.fingerprints)),
        )
        return Steering(card, arrays)

    def __repr__(self) -> str:
        card = self.card
        return f"<Steering {card.name or card.method!r} for {card.target.model}, at {card.positions} positions>"

    def with_card(self, **changes: Any) -> "Steering":
        """The same arrays, with some fields of the card changed."""
        return Steering(self.card.model_copy(update=changes), self.arrays)

    def ict(self, k: int | None = None, alpha: float | None = None, beta: float | None = None) -> "Steering":
        """ICT as published, from this file's probes, with other settings if they are given."""
        if "image.shift" not in self.arrays:
            raise IctError(f"This is a {self.card.method} steering, so it has no ICT levels.")
        given = {name: value for name, value in {"k": k, "alpha": alpha, "beta": beta}.items() if value is not None}
        card = self.with_card(method="ict", positions=self.card.ict_positions, **given).card
        if given or self.card.method != "ict":
            card = card.model_copy(update={"threshold": None, "check": None})
        arrays = {name: array for name, array in self.arrays.items() if not name.startswith(EDITS)}
        for level in self.levels:
            arrays[f"{level}.heads"] = top_heads(arrays[f"{level}.accuracy"], arrays[f"{level}.loss"], card.k or 0)
        return Steering(card, arrays)

    def part(self, name: Part | None, seed: int = 0) -> "Steering | None":
        """One level, or a random control with shifts of the same size. "none" is no steering at all."""
        if name == "refined" and self.card.method != "refined":
            raise IctError("This steering was not refined.")
        if name in (None, "refined"):
            return self
        if name == "none":
            return None
        if name == "object" and self.levels == ["image"]:
            raise IctError("This steering was fitted without boxes, so it has no object level.")
        if name in ("ict", *LEVELS):
            return self.ict(alpha=0.0 if name == "object" else None, beta=0.0 if name == "image" else None)
        if name not in ("random-heads", "random-directions"):
            raise IctError(f"A steering has no part {name!r}. Choose from {', '.join(get_args(Part))}.")
        # A control keeps what says where it acts and how strongly, and which photos it must not be tested on.
        kept = ("positions", "alpha", "beta", "suffix", "system", "fingerprints")
        card = Card(target=self.card.target, method=name, seed=seed, **{key: getattr(self.card, key) for key in kept})
        if name == "random-heads" and self.card.method == "ict":  # other heads, each with its own mean difference
            masks = {f"{level}.heads": self.arrays[f"{level}.heads"] for level in self.levels}
            return Steering(card, {**self.arrays, **random_masks(masks, seed)})
        return Steering(card, randomised(self._applied(), name, seed))

    def _applied(self) -> dict[str, Array]:
        optional = {name: self.arrays[name] for name in ("final.gain", "final.residual") if name in self.arrays}
        return {"final.shift": self.shifts()} | optional
