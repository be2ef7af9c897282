"""The user's own methods: finding one by name, and a hash that changes whenever its code or its values do."""

import dis
import importlib
import os
import sys
import sysconfig
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from ict.runs.files import bytes_digest, digest

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def imported(value: Any) -> Any:
    """The object that "module:name" stands for. The module may lie in the current folder."""
    if not isinstance(value, str):
        return value
    module, _, name = value.partition(":")
    if not (module and name):
        raise ValueError(f"{value!r} must be written as module:object")
    try:
        with _current_folder_on_path():
            return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise ValueError(f"cannot import {value!r}: {error}") from error


@contextmanager
def _current_folder_on_path() -> Iterator[None]:
    folder = os.getcwd()
    sys.path.append(folder)
    try:
        yield
    finally:
        sys.path.remove(folder)


def code_digest(value: Any) -> str:
    """Of the code, and of every value that it reaches: attributes, closures, defaults and the globals that it names.

    An installed library counts by its version. A value that cannot be read makes the hash new each time, so that
    nothing is resumed. Files that the code reads while it runs are not seen.
    """
    try:
        return digest(_Reader().read(value))
    except RecursionError:
        return uuid.uuid4().hex


def _library(module_name: str | None) -> list[str] | None:
    """The name and version of ict or of an installed package, or None for the user's own module."""
    package = (module_name or "").partition(".")[0]
    module = sys.modules.get(package)
    is_installed = str(getattr(module, "__file__", None) or "").startswith(_INSTALLED)
    if package == "ict" or package in sys.stdlib_module_names:
        return [package]
    return [package, str(module.__version__)] if is_installed and module and hasattr(module, "__version__") else None


class _Reader:
    def __init__(self) -> None:
        self.seen: dict[int, tuple[int, Any]] = {}  # by id; the value is held so that its id is not reused

    def read(self, value: Any) -> Any:
        if value is None or isinstance(value, str | bytes | int | float | complex | PurePath | range | slice):
            return repr(value)
        if id(value) in self.seen:
            return ["seen", self.seen[id(value)][0]]
        self.seen[id(value)] = len(self.seen), value
        match value:
            case list() | tuple():
                return [self.read(item) for item in value]
            case set() | frozenset():
                return sorted(map(code_digest, value))
            case dict():
                return [[self.read(key), self.read(item)] for key, item in value.items()]
            case ModuleType():
                own = {name: item for name, item in vars(value).items() if not name.startswith("__")}
                return _library(value.__name__) or self.read(own)
            case FunctionType() | BuiltinFunctionType() | type():
                return self._definition(value)
            case MethodType():
                return self.read([value.__func__, value.__self__])
            case partial():
                return self.read([value.func, value.args, value.keywords])
            case staticmethod() | classmethod():
                return self.read(value.__func__)
            case property():
                return self.read(value.fget)
            case CodeType():
                return [value.co_code.hex(), value.co_names, self.read(value.co_consts)]
        return self._instance(value)

    def _definition(self, value: Any) -> Any:
        library = _library(value.__module__)
        if isinstance(value, type):
            own = {name: item for name, item in vars(value).items() if name == "__call__" or not _is_generated(name)}
            return [library, value.__qualname__] if library else self.read([value.__bases__, own])
        if not isinstance(value, FunctionType):
            return [library, value.__qualname__]
        closure = [cell.cell_contents for cell in value.__closure__ or ()]  # a decorator's holds what it wraps
        if _library(value.__globals__.get("__name__")):
            return [library, value.__qualname__, self.read(closure)]
        named = list(_named_by(value.__code__, value.__globals__))
        return self.read([value.__code__, value.__defaults__, value.__kwdefaults__, closure, named])

    def _instance(self, value: Any) -> Any:
        if hasattr(value, "detach") and hasattr(value, "cpu"):  # a tensor
            value = value.detach().cpu()
            return [str(value.dtype), self._instance((value.double() if value.is_floating_point() else value).numpy())]
        if isinstance(value, np.ndarray | np.generic) and value.dtype != object:
            return [str(value.dtype), value.shape, bytes_digest(value.tobytes())]
        if hasattr(value, "__dict__"):
            return self.read([type(value), vars(value)])
        try:
            return self.read([type(value), value.__reduce_ex__(4)])  # its description, as `copy` reads it
        except TypeError:
            return uuid.uuid4().hex


def _is_generated(name: str) -> bool:
    return name.startswith(("__", "_abc_")) and name not in ("__init__", "__post_init__")


def _named_by(code: CodeType, namespace: dict[str, Any]) -> Iterator[Any]:
    """The globals that the code reads, and the modules that it imports."""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield namespace.get(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            try:
                yield importlib.import_module(instruction.argval)
            except (ImportError, ValueError):  # a relative import, which cannot be followed
                yield uuid.uuid4().hex
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _named_by(constant, namespace)
