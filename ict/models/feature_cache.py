"""Encoded views on disk."""

from contextlib import suppress
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from ict.runs.cache import DiskCache
from ict.runs.files import digest


class FeatureCache:
    def __init__(self, encoder: Any) -> None:
        """`encoder` is all that decides the features of a view. With None, nothing is cached."""
        self.files = DiskCache("features")
        self.encoder = digest(encoder) if encoder and self.files.limit else None

    def get(self, view: Any) -> dict[str, Tensor] | None:
        if self.encoder:
            with suppress(OSError, SafetensorError):  # a missing or damaged entry is computed again
                return load(self.files.path(self._name(view)).read_bytes())
        return None

    def put(self, view: Any, tensors: dict[str, Tensor]) -> None:
        if self.encoder:
            data = save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})
            with suppress(OSError):  # a full or read-only cache costs time, not the run
                self.files.put(self._name(view), data)

    def _name(self, view: Any) -> str:
        return f"{digest(self.encoder, view)}.safetensors"
