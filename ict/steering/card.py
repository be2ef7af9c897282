"""A steering's card: the model that it is for, and how it was made."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from pydantic import BaseModel, Field

from ict.errors import IctError
from ict.scoring.findings import Check
from ict.settings import YES_NO_SUFFIX, Threshold

if TYPE_CHECKING:
    from ict.models.signature import Description

Positions = Literal["answer", "all"]
Figures = dict[str, int | float | None]
RELATIVE, ABSOLUTE = 0.01, 1e-7  # a step of bfloat16 with the signature's own rounding, and float16's least step


def optional() -> Any:
    """A field that is left out of the JSON of a steering that does not have it."""
    return Field(None, exclude_if=lambda value: value is None)


class Target(BaseModel):
    """The model that a steering is for."""

    model: str
    revision: str
    model_type: str
    geometry: tuple[int, int, int]  # layers, heads, a head's width
    signature: dict[str, list[float]] = Field(repr=False)  # a few numbers from each of its weights
    dtype: str
    tiles: bool
    prompt: str  # a whole sample prompt, in the model's format

    @classmethod
    def of(
        cls,
        model: Any,
        name: str | None = None,
        revision: str = "",
        tiles: bool | None = None,
        prompt: str = "",
    ) -> "Target":
        """Describe a loaded model.

        Args:
            model: A transformers model, or an object that holds one as `.model`.
            name: Its hub id or folder. By default, where it was loaded from.
            revision: Its commit, for the record.
            tiles: Whether photos are cut into tiles. By default the object's `.tiles`, or else true.
            prompt: A whole sample prompt, for the record.

        Example:
            target = Target.of(model, tiles=False)
        """
        from ict.models.signature import describe

        found = describe(model)
        config = model.config if hasattr(model, "config") else model.model.config
        name = name or config.name_or_path
        return cls(
            model=str(Path(name).resolve()) if name and Path(name).is_dir() else name,
            revision=revision,
            model_type=found.model_type,
            geometry=found.geometry,
            signature=found.signature,
            dtype=found.dtype,
            tiles=getattr(model, "tiles", True) if tiles is None else tiles,
            prompt=prompt,
        )

    def difference(self, other: "Target | Description") -> str | None:
        """How the other model differs from this one, as far as both signatures go. None if it does not."""
        if (other.model_type, other.geometry) != (self.model_type, self.geometry):
            return f"is a {other.model_type} of {other.geometry} (layers, heads, width)"
        shared = [name for name in self.signature if name in other.signature]
        by_weight = [name for name in shared if name not in ("embedding", "o_proj")]
        for name in by_weight or shared:
            ours, theirs = self.signature[name], other.signature[name]
            if len(ours) != len(theirs) or not np.allclose(theirs, ours, RELATIVE, ABSOLUTE):
                return f"has other weights (such as {name})"
        return None

    def check(self, found: "Description") -> None:
        """Raise unless that is this model, in whatever dtype."""
        if found.exported:
            raise IctError("This checkpoint was exported by ict: it has a steering folded in already.")
        if difference := self.difference(found):
            raise IctError(
                f"This steering is for the model {self.model}, a {self.model_type} of {self.geometry}, "
                f"but the model given {difference}. `ict transfer` carries a steering to another model."
            )


class Card(BaseModel):
    """All that is known of a steering. A field of a method that did not make it is None or empty."""

    target: Target
    method: str = "ict"  # or refined, transferred, calibrated, custom, random-heads, random-directions
    name: str | None = optional()  # of a custom steering
    positions: Positions  # of the shifts that `apply` adds
    ict_positions: Positions | None = optional()
    k: int | None = optional()
    alpha: float | None = optional()
    beta: float | None = optional()
    suffix: str | None = optional()
    system: str | None = optional()
    noise_steps: int | None = optional()
    seed: int | None = optional()
    threshold: Threshold | None = optional()  # the one in force, if it has two
    check: Check | None = Field(default=None, exclude_if=lambda value: value is None, repr=False)
    yes_bias: float | None = None  # the control: tuned on the held-out photos, for the unsteered model
    held_out: dict[str, Figures] = {}  # method -> metrics
    sweep: list[Figures] = Field(default=[], repr=False)
    refinement: list[Figures] = Field(default=[], repr=False)  # held-out figures after each epoch
    captions: dict[str, dict[str, float]] = {}  # in files of 0.2.0: method -> the faults of its held-out captions
    fingerprints: list[str] = Field(default=[], repr=False)  # of every calibration photo
    origin: dict[str, Any] = {}

    @property
    def question_suffix(self) -> str:
        """What to append to a yes/no question: as in the fit, or the default if there was none."""
        return YES_NO_SUFFIX if self.suffix is None else self.suffix
