"""A YOLO folder: a text file of boxes for each photo, and a list of class names."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ict.data.photos import Box, Photo
from ict.data.scenes import LabelSource, ListedPhoto, Scene
from ict.data.yolo_layout import Classes, Layout
from ict.errors import IctError, refuse
from ict.runs import workers
from ict.runs.files import read_text

YOLO = "YOLO labels"
SURE = 0.25  # the confidence from which a predicted object is present
OVERHANG = 0.5  # of the photo: an oriented box's corners may lie outside it


@dataclass(frozen=True)
class Instance:
    name: str
    box: Box
    confidence: float | None


def parse_line(line: str, classes: Classes) -> Instance:
    """A class, then a box, a polygon or an oriented box's corners, then perhaps a confidence. Raises ValueError."""
    try:
        number, *values = map(float, line.split())
    except ValueError:
        raise ValueError(f"expected a class number and coordinates between spaces, not {line[:60]!r}") from None
    if number not in classes.names:
        raise ValueError(f"{classes.path} has no class {number:g}")
    name = classes.names[int(number)]
    if not any(map(str.isalpha, name)):
        raise ValueError(f"{classes.path} calls class {number:g} {name!r}; give it a name that a question can use")
    if len(values) < 4 + classes.keypoint_values:
        raise ValueError(f"a class takes {4 + classes.keypoint_values} coordinates, and this has {len(values)}")
    del values[4 : 4 + classes.keypoint_values]
    confidence = values.pop() if len(values) % 2 else None
    if confidence is not None and not 0 <= confidence <= 1:
        raise ValueError(f"the last value, {confidence:g}, is not a confidence from 0 to 1")
    if not all(-OVERHANG <= value <= 1 + OVERHANG for value in values):
        raise ValueError(f"coordinates must be fractions of the photo's size, not {line[:60]!r}")
    if len(values) == 4:
        x, y, width, height = values
        sides = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    else:
        sides = (min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]))
    left, top, right, bottom = (round(min(max(side, 0.0), 1.0), 6) for side in sides)
    return Instance(name, (left, top, right, bottom), confidence)


def _scene(instances: Sequence[Instance], names: Sequence[str], photo: Photo, counts: Counter[str]) -> Scene:
    boxes: dict[str, list[Box]] = {}
    doubtful = set()
    for one in instances:
        if one.confidence is not None and one.confidence < SURE:
            doubtful.add(one.name)
            counts[f"boxes with a confidence under {SURE}, left out"] += 1
            continue
        left, top, right, bottom = one.box
        usable = right > left and bottom > top
        boxes.setdefault(one.name, []).extend([one.box] * usable)
        counts["empty or out-of-frame boxes"] += not usable
    counts["photos with no annotation"] += not instances
    absent = [name for name in names if name not in boxes and name not in doubtful]
    return Scene(photo, dict(sorted(boxes.items())), absent, frozenset(doubtful & boxes.keys()))


def read_yolo(path: Path) -> LabelSource:
    """From the folder, its data.yaml or its list of names."""
    layout, problems = Layout(path), []
    files = layout.label_files()
    if not files:
        raise IctError(f"{path} leads to no YOLO label files: a .txt for each photo, beside it or under labels/.")
    instances: dict[Path, list[Instance]] = {file.path: [] for file in files}
    for file in files:
        for number, line in enumerate(read_text(file.path).splitlines(), 1):
            try:
                instances[file.path] += [parse_line(line, file.classes)] if line.strip() else []
            except ValueError as error:
                problems.append(f"{file.path}, line {number}: {error}")
    refuse(f"Fix the labels in {path}:", problems)

    # A class that no file uses may never have been looked for: labelImg, for one, lists its sample classes.
    used = {one.name for found in instances.values() for one in found}
    lists = {file.classes.path: set(file.classes.names.values()) for file in files}
    workers.say(f"Reading {path}: class names from {', '.join(map(str, lists))}.")
    labelled = {place: sorted(names & used) for place, names in lists.items()}
    unused = {name for names in lists.values() for name in names - used}
    entries = [
        ListedPhoto(file.name, partial(_scene, instances[file.path], labelled[file.classes.path]), file.photo)
        for file in files
    ]
    folders = {place.parent for file in files if file.photo for place in (file.path, file.photo)}
    return LabelSource(
        path,
        YOLO,
        entries,
        model_labelled=any(one.confidence is not None for found in instances.values() for one in found),
        photo_folder=Path(os.path.commonpath(list(folders))) if folders else None,
        counts={"classes that no label uses, left out": len(unused)},
    )
