"""Reading and writing the steering file: arrays and a card in one safetensors file."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from ict.errors import IctError
from ict.runs.files import check_version, digest, write_bytes
from ict.runs.outputs import check_file, rename_aside
from ict.steering.card import Card

Array = NDArray[Any]
FORMAT = 2
MAX_BYTES = 256 << 20
FROM_ARRAYS = "`Steering.from_arrays` makes a steering from arrays"
KINDS = {  # by a file's first bytes
    b"\x93NUMPY": f"a NumPy array. {FROM_ARRAYS}",
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint",
    b"\x80": "a pickle",
    b"GGUF": "a GGUF file",
    b"\x89HDF": "an HDF5 file, such as a shard of activations",
    b"\x89PNG": "a PNG image",
    b"\xff\xd8\xff": "a JPEG image",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to fetch the file itself",
    b"{": "JSON",
    b"[": "JSON",
    b"<": "HTML or XML",
}


def checksum_of(arrays: Mapping[str, Array]) -> str:
    return digest({name: [array.shape, array.dtype, array.tobytes().hex()] for name, array in arrays.items()})


def _other_kind(start: bytes) -> str | None:
    """What a file is by its first bytes, or None if it may be safetensors: a length of 8 bytes, and then JSON."""
    if not start or b"ict.card" in start or start[4:9] == b"\0\0\0\0{":
        return None
    if start.startswith(b"PK") and b".npy" in start:
        return f"a NumPy .npz archive, such as `ict inspect --npz` writes, which has no card. {FROM_ARRAYS}"
    return next((kind for magic, kind in KINDS.items() if start.startswith(magic)), "not in the safetensors format")


def read_steering(path: Path) -> tuple[Card, dict[str, Array]]:
    try:
        with path.open("rb") as stream:
            kind = _other_kind(stream.read(256))
        if kind:
            raise IctError(f"{path} is not a steering file: it is {kind}.")
        with safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            if "ict.format" not in metadata:
                raise IctError(f"{path} is not a steering file: it holds tensors, but no ict metadata.")
            check_version(path, int(metadata["ict.format"]), FORMAT)
            if path.stat().st_size > MAX_BYTES:
                raise IctError(f"{path} is larger than {MAX_BYTES >> 20} MB, the limit for a steering file.")
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        card = Card.model_validate_json(metadata["ict.card"])
    except IctError:
        raise
    except OSError as error:
        raise IctError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise IctError(f"{path} is damaged ({str(error).splitlines()[0]}). Fetch or fit it again.") from error
    if metadata.get("ict.checksum") != digest(checksum_of(arrays), metadata["ict.card"]):
        raise IctError(f"{path} is damaged: it does not match its checksum. Fetch or fit it again.")
    return card, arrays


def _is_intact(path: Path) -> bool:
    try:
        return path.is_file() and bool(read_steering(path))
    except IctError:
        return False


def steering_bytes(card: Card, arrays: Mapping[str, Array]) -> bytes:
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise IctError("The shifts are not finite. Fit with --dtype bfloat16 or float32.")
    text = card.model_dump_json()
    metadata = {"ict.format": str(FORMAT), "ict.card": text, "ict.checksum": digest(checksum_of(arrays), text)}
    return save({name: np.ascontiguousarray(array) for name, array in arrays.items()}, metadata)


def write_steering(path: Path, data: bytes, replace: bool) -> None:
    check_file(path)
    if os.path.lexists(path):
        if replace:
            rename_aside(path)
        elif not _is_intact(path):
            raise IctError(f"{path} exists and is not an intact steering file. Choose another name, or move it aside.")
    write_bytes(path, data)
