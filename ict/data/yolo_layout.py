"""Where a YOLO dataset keeps its label files, their photos and their class names."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from ict.data.categories import as_words
from ict.data.names import SUFFIXES
from ict.errors import IctError
from ict.runs.files import read_text

YAML = (".yaml", ".yml")
NAME_LISTS = ("classes.txt", "_darknet.labels")
SPLITS = ("train", "val", "valid", "test")
PHOTO_FOLDERS = ("images", "JPEGImages")  # each has its `labels` beside it
_NUMBERS = re.compile(rb"(\xef\xbb\xbf)?[\d\s.eE+-]*")


@dataclass(frozen=True)
class Classes:
    path: Path = field(compare=False)
    names: dict[int, str]
    keypoint_values: int = 0  # that follow the box, in a pose dataset


@dataclass(frozen=True)
class LabelFile:
    path: Path
    name: str  # by which its photo is looked up, in a dataset that has no photos of its own
    photo: Path | None
    classes: Classes


def may_list_classes(path: Path) -> bool:
    return path.suffix.lower() in (*YAML, ".names") or path.name.lower() in NAME_LISTS


def _read_yaml(path: Path) -> dict[str, Any]:
    import yaml

    try:
        data = yaml.safe_load(read_text(path))
    except yaml.YAMLError as error:
        raise IctError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    return data if isinstance(data, dict) else {}


def read_classes(path: Path) -> Classes | None:
    """None for a YAML file that is about something else."""
    data = _read_yaml(path) if path.suffix.lower() in YAML else {"names": read_text(path).rstrip().splitlines()}
    if "names" not in data:
        return None
    try:
        numbered = enumerate(data["names"]) if isinstance(data["names"], list) else data["names"].items()
        names = {int(number): "" if name is None else str(name).strip() for number, name in numbered}
        keypoint_values = math.prod(map(int, data.get("kpt_shape") or [0]))
    except (AttributeError, TypeError, ValueError) as error:
        raise IctError(f"{path}: `names` must list the classes, or map their numbers to them.") from error
    words = as_words(names.values())
    return Classes(path, {number: words[name] for number, name in names.items()}, keypoint_values)


def _swapped(folder: Path, old: Iterable[str], new: str) -> Path:
    """The folder with the last of its parts that is in `old` replaced, if there is one."""
    parts, wanted = list(folder.parts), {name.lower() for name in old}
    if places := [place for place, part in enumerate(parts) if part.lower() in wanted]:
        parts[places[-1]] = new
    return Path(*parts)


def _files_below(folder: Path) -> Iterator[Path]:
    walked = set()
    for place, folders, files in os.walk(folder, followlinks=True):
        real = os.path.realpath(place)
        if real in walked:
            folders.clear()
            continue
        walked.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        yield from (Path(place, name) for name in sorted(files) if not name.startswith("."))


def _photos_in(folder: Path) -> dict[str, list[Path]]:
    photos = defaultdict(list)
    for path in sorted(folder.iterdir()) if folder.is_dir() else ():
        if path.suffix.lower() in SUFFIXES:
            photos[path.stem].append(path)
    return photos


def _split_folders(config: Path) -> list[Path]:
    """The folders that a data.yaml names, and their labels'. Its paths are often those of another machine."""
    data, here = _read_yaml(config), config.parent
    named = Path(os.path.expanduser(str(data.get("path") or ".")))
    bases = [here / named, here / named.name, here]
    folders = []
    for split in filter(None, map(data.get, SPLITS)):
        for entry in map(str, split if isinstance(split, list) else [split]):
            # Roboflow writes ../train/images for a folder that is beside the file.
            tried = [base / path for path in (entry.removeprefix("../"), entry) for base in bases]
            found = [Path(os.path.abspath(path)) for path in tried if path.exists()]
            if found:
                folder = found[0] if found[0].is_dir() else found[0].parent  # of a list of photos
                folders += [folder, _swapped(folder, PHOTO_FOLDERS, "labels")]
    return folders or [Path(os.path.abspath(next(base for base in bases if base.is_dir())))]


class Layout:
    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.abspath(path))
        self.root = self.path if path.is_dir() else self.path.parent
        self.given = None if path.is_dir() else read_classes(self.path)
        if not (path.is_dir() or self.given):
            raise IctError(f"{path} is not a YOLO data.yaml: it has no `names`.")
        folders = _split_folders(self.path) if self.given and path.suffix.lower() in YAML else [self.root]
        self.files = list(dict.fromkeys(file for folder in dict.fromkeys(folders) for file in _files_below(folder)))
        self._photos_in, self._classes_for = cache(_photos_in), cache(self._nearest_classes)

    def label_files(self) -> list[LabelFile]:
        """The text files that have a photo or hold only numbers, which leaves out READMEs and lists of photos."""
        texts = [path for path in self.files if path.suffix.lower() == ".txt" and not may_list_classes(path)]
        photos = {path: self._photo_of(path) for path in texts}
        has_photos, found = any(photos.values()), []
        for path, photo in photos.items():
            if photo or (path.is_file() and _NUMBERS.fullmatch(path.read_bytes())):
                parts = Path(os.path.relpath(path, self.root)).with_suffix("").parts
                name = str(path) if has_photos else "/".join(part for part in parts if part not in ("labels", ".."))
                found.append(LabelFile(path, name, photo, self.given or self._classes_for(path.parent)))
        return found

    def _photo_of(self, label: Path) -> Path | None:
        for folder in (label.parent, *(_swapped(label.parent, ["labels"], name) for name in PHOTO_FOLDERS)):
            photos = self._photos_in(folder).get(label.stem, [])
            if len(photos) > 1:
                raise IctError(f"{label} could label {photos[0]} or {photos[1].name}. Rename or remove one.")
            if photos:
                return photos[0]
        return None

    def _nearest_classes(self, folder: Path) -> Classes:
        """From the folder or the nearest above it; else from anywhere in the dataset; else from just above that."""
        upward = [place for place in (folder, *folder.parents) if place.is_relative_to(self.root)]
        searches: list[Iterable[Path]] = [place.glob("*") for place in upward]
        searches += [self.files, *(place.glob("*") for place in self.root.parents[:2])]
        for files in searches:
            lists = [one for path in sorted(filter(may_list_classes, files)) if (one := read_classes(path))]
            if others := [one for one in lists if one.names != lists[0].names]:
                raise IctError(
                    f"{lists[0].path} and {others[0].path} name different classes. Give the right one to --annotations."
                )
            if lists:
                return max(lists, key=lambda one: one.keypoint_values)
        raise IctError(f"{self.path} has YOLO labels but no class names. Add a data.yaml, classes.txt or obj.names.")
