"""A run folder has one writer at a time, and its results belong to one set of settings."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ict.errors import IctError
from ict.runs import workers
from ict.runs.files import NewerFormat, check_version, digest, read_json, write_json
from ict.runs.outputs import EARLIER, Destination, check_folder

FORMAT = 1
RECORD = "run.json"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    with ExitStack() as stack:
        if workers.leader():
            check_folder(folder)
            folder.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(folder / ".lock", timeout=0))
            except Timeout:
                raise IctError(f"Another run is writing to {folder}. Wait for it, or choose another --out.") from None
            for place in ("", "stages/*/"):  # of killed runs; another folder below this one may be in use
                for leftover in folder.glob(f"{place}.{'?' * 32}.tmp"):
                    leftover.unlink()
        workers.wait()
        yield
        workers.wait()


def stage(folder: Path, name: str, *inputs: Any) -> Path:
    """Where a stage keeps its work. The inputs and ict's version name the place, so a change never meets old work."""
    return folder / "stages" / f"{name}-{digest(version('ict'), *inputs)}"


def read_record(folder: Path) -> dict[str, Any]:
    path = folder / RECORD
    if not path.is_file():
        raise IctError(f"{folder} is not a run folder: it has no {RECORD}.")
    record = read_json(path)
    if not (isinstance(record, dict) and {"format", "kind", "inputs", "results"} <= record.keys()):
        raise IctError(f"{path} was not written by ict, so {folder} is not a run folder.")
    check_version(path, record["format"], FORMAT)
    return record


def changed_inputs(new: Mapping[str, Any], old: Mapping[str, Any]) -> list[str]:
    return [key for key in sorted({*new, *old}) if digest(new.get(key)) != digest(old.get(key))]


def claim(
    folder: Path, kind: str, inputs: dict[str, Any], results: Sequence[str], replace: bool, **notes: Any
) -> Destination:
    """Record what `results` (names in the folder) are about to be made from, unless that would overwrite others."""
    destination = Destination(folder)
    if workers.leader():
        old = _earlier_record(folder)
        before = old.get("inputs", {})
        changed = changed_inputs(inputs, before)
        standing = [name for name in old.get("results", []) if (folder / name).exists()]
        if changed and standing:
            if not replace:
                raise IctError(
                    f"{folder / standing[0]} was made with other settings or inputs ({', '.join(changed)}). Choose "
                    f"another --out, or pass --replace to move the earlier results to {folder / EARLIER}."
                )
            write_json(destination.earlier / RECORD, old)
            destination.move_aside(standing)
        destination.reserve([RECORD, *results], replace, unrecorded=[RECORD, *standing] if old else [])
        record = {"format": FORMAT, "kind": kind, "inputs": inputs, "results": list(results), "versions": versions()}
        destination.write_json(RECORD, record | notes)
    workers.wait()
    return destination


def reserve(folder: Path, names: Sequence[str], replace: bool) -> None:
    """The part of `claim` that needs no inputs, for a run that must work to know its own."""
    if workers.leader():
        names = [RECORD, *names]
        Destination(folder).reserve(names, replace, unrecorded=names if _earlier_record(folder) else [])
    workers.wait()


def _earlier_record(folder: Path) -> dict[str, Any]:
    """Empty if the folder has none, or if its run.json is someone else's."""
    try:
        record = read_record(folder)
    except NewerFormat:
        raise
    except IctError:
        return {}
    index = folder / "methods" / "index.json"
    if "methods" in record["inputs"] and "main method" not in record["inputs"] and index.is_file():
        record["inputs"]["main method"] = read_json(index).get("main")  # where 0.2.0 recorded it
    return record


@cache
def version(package: str) -> str:
    return metadata.version(package)


def versions() -> dict[str, str]:
    return {name: version(name) for name in ("ict", "torch", "transformers", "scikit-learn")}
