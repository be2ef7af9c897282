"""A fit's captured activations, as arrays with their labels."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ict.data.objects import object_asked
from ict.errors import IctError
from ict.runs.files import digest, read_json
from ict.runs.folder import read_record
from ict.steering.artifact import LEVELS
from ict.steering.storage import Array

MODEL_INPUTS = ("model", "revision", "dtype", "tiles", "weights or hooks")  # `Checkpoint.identity` in a record
UNVERSIONED = 1  # stands for the version in the names of the stages that ict 0.2.0 wrote


@dataclass(frozen=True, eq=False)
class Activations:
    """One level's pairs: each head's output at the last prompt token, before `o_proj`."""

    trusted: Array = field(repr=False)  # [pairs, layers, heads, width], on the clean photo
    untrusted: Array = field(repr=False)  # the same, on the noised view
    photos: list[str] = field(repr=False)  # for each pair, the photo's name
    objects: list[str | None] = field(repr=False)  # the object asked about; a user's own question may have none
    prompts: list[str] = field(repr=False)

    def __repr__(self) -> str:
        return f"<Activations of {self.trusted.shape}, from {len(set(self.photos))} photos>"


def load_activations(folder: str | Path, layer: int | None = None) -> dict[str, Activations]:
    """Read what `ict fit` or `ict capture` stored, by level: "image", and "object" if the labels had boxes.

    Args:
        folder: The run folder.
        layer: Read only this layer, as [pairs, heads, width]. -1 is the last.

    Example:
        image = ict.load_activations("runs/mine")["image"]
        shifts = (image.trusted - image.untrusted).mean(0)
    """
    from ict.probing.store import ActivationStore  # which imports h5py

    folder = Path(folder).expanduser()
    record = read_record(folder)
    if record["kind"] != "fit":
        raise IctError(f"{folder} is not the folder of a fit, so it has no activations.")
    photos = [photo for photo in read_json(folder / record["pairs"] / "pairs.json")["train"] if photo["pairs"]]
    order = [photo["digest"] for photo in photos]
    stores = map(ActivationStore, _places(folder, record))
    store = next((store for store in stores if store.photos() == set(order)), None)
    if store is None:
        raise IctError(f"The activations of this run are not all captured. Run `ict capture --out {folder}`.")
    layers = store.shape()[0]
    if layer is not None and layer not in range(-layers, layers):
        raise IctError(f"There is no layer {layer!r}: the model has {layers}, numbered from 0.")

    found = {}
    for level in LEVELS:
        listed = [(photo["image"], pair) for photo in photos for pair in photo["pairs"] if pair["level"] == level]
        if not listed:
            continue
        if layer is None:
            pairs = np.stack([store.layer(level, index, order)[0] for index in range(layers)], axis=2)
        else:
            pairs, _ = store.layer(level, int(layer) % layers, order)
        found[level] = Activations(
            trusted=pairs[:, 0].astype(np.float32),
            untrusted=pairs[:, 1].astype(np.float32),
            photos=[name for name, _ in listed],
            objects=[pair.get("object", object_asked(pair["prompt"])) for _, pair in listed],
            prompts=[pair["prompt"] for _, pair in listed],
        )
    return found


def _places(folder: Path, record: dict[str, Any]) -> list[Path]:
    """Where the recorded run's store can be. A folder also keeps those of earlier photos and models."""
    inputs = record["inputs"]
    model = {name: inputs[name] for name in MODEL_INPUTS if name in inputs}
    labels, versions = inputs["photos, labels or prompts"], (record["versions"]["ict"], UNVERSIONED)
    return [folder / "stages" / f"activations-{digest(version, labels, model)}" for version in versions]
