"""The activation store: a folder of HDF5 shards, each written whole or not at all."""

import io
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from ict.errors import IctError
from ict.runs.files import check_version, write_bytes
from ict.steering.artifact import LEVELS

FORMAT = 1
Array = NDArray[Any]
Captured = Mapping[str, Array]  # a photo's level -> [pairs, 2 (trusted, untrusted), layers, heads, width]


class ActivationStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _shards(self) -> list[Path]:
        return sorted(self.folder.glob("*.h5"))

    def add(self, photos: Mapping[str, Captured]) -> None:
        """Layers come first in the file, because probes read one layer of every pair."""
        shard = io.BytesIO()  # HDF5 does not recover from a failed write, so it never meets the disk
        with h5py.File(shard, "w") as file:
            file.attrs["format"] = FORMAT
            for level in LEVELS:
                pairs = np.concatenate([captured[level] for captured in photos.values()])
                owners = [photo for photo, captured in photos.items() for _ in captured[level]]
                file[f"{level}/activations"] = np.moveaxis(pairs, 2, 0)
                file[f"{level}/photos"] = np.array(owners, dtype="S")
        write_bytes(self.folder / f"{uuid.uuid4().hex}.h5", shard.getvalue())

    def _owners(self, level: str) -> dict[Path, Array]:
        owners = {}
        for path in self._shards():
            try:
                with h5py.File(path, locking=False) as file:
                    check_version(path, int(file.attrs["format"]), FORMAT)
                    owners[path] = file[f"{level}/photos"][:].astype(str)
            except (OSError, KeyError) as error:
                raise IctError(f"{path} is damaged. Delete it, and its photos are captured again.") from error
        return owners

    def photos(self) -> set[str]:
        return {photo for owners in self._owners(LEVELS[0]).values() for photo in owners}

    def shape(self) -> tuple[int, int, int]:
        with h5py.File(self._shards()[0], locking=False) as file:
            layers, _, _, heads, width = file[f"{LEVELS[0]}/activations"].shape
        return layers, heads, width

    def layer(self, level: str, layer: int, order: Sequence[str]) -> tuple[Array, Array]:
        """[pairs, 2, heads, width] with the photos in the given order, and each pair's index in that order."""
        place, owners, blocks = {photo: index for index, photo in enumerate(order)}, [], []
        for path in self._shards():
            with h5py.File(path, locking=False) as file:
                owners += [place[photo.decode()] for photo in file[f"{level}/photos"][:]]
                blocks.append(file[f"{level}/activations"][layer])
        rows = np.argsort(owners, kind="stable")
        return np.concatenate(blocks)[rows], np.array(owners)[rows]
