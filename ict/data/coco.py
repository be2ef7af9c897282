"""Labels from COCO or LVIS JSON."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from ict.data.categories import as_words
from ict.data.photos import Box, Photo
from ict.data.scenes import LabelSource, ListedPhoto, Scene
from ict.data.tables import as_id
from ict.errors import IctError, refuse
from ict.runs.files import read_json

COCO = "COCO JSON"
PLACEHOLDERS = ("background", "n/a", "unlabeled")  # categories that name no object
FRACTION = 1.001  # the largest coordinate of a box that is given in fractions of the photo


@dataclass(frozen=True)
class ListedImage:
    id: int | str
    file_name: str
    size: tuple[float, float] | None
    verified_absent: frozenset[str] | None  # None where everything that is not annotated is absent
    partly_boxed: frozenset[str]
    objects: list[tuple[str, list[float]]] = field(default_factory=list)  # names, with [x, y, width, height]


@dataclass(frozen=True)
class Instances:
    names: list[str]
    images: list[ListedImage]


def without_masks(item: dict[str, Any]) -> dict[str, Any]:
    item.pop("segmentation", None)  # most of a full file's size
    return item


def read_boxes_json(path: Path) -> Any:
    return read_json(path, object_hook=without_masks)


def listed_images(path: Path, data: Any) -> dict[int | str, str]:
    """File names by image id, empty where the file gives none. LVIS gives only the photo's address."""
    if not (isinstance(data, dict) and all(isinstance(data.get(key), list) for key in ("images", "annotations"))):
        raise IctError(f'{path} is not COCO JSON: it needs the lists "images" and "annotations".')
    names, problems = {}, []
    for number, image in enumerate(data["images"], 1):
        if not isinstance(image, dict) or image.get("id") is None:
            problems.append(f"image {number} has no id")
        elif (key := as_id(image["id"])) in names:
            problems.append(f"the image id {key} occurs more than once")
        else:
            names[key] = str(image.get("file_name") or str(image.get("coco_url") or "").rpartition("/")[2]).strip()
    refuse(f"Fix {path}:", problems)
    return names


def _category_names(data: dict[str, Any]) -> dict[int | str, str]:
    """By id. Roboflow lists the parent of its classes as one more category, which is never annotated."""
    for number, category in enumerate(data["categories"], 1):
        if not (isinstance(category.get("name"), str) and category["name"].strip()):
            raise ValueError(f"category {number} has no name")
    used = {as_id(key) for key in {item["category_id"] for item in data["annotations"]}}
    parents = {c.get("supercategory") for c in data["categories"] if c.get("supercategory") != c["name"]}
    words = as_words(category["name"].strip() for category in data["categories"])
    names: dict[int | str, str] = {}
    for category in data["categories"]:
        key, name = as_id(category["id"]), words[category["name"].strip()]
        if names.get(key, name) != name:
            raise ValueError(f"category {key} has two names")
        if key in used or not (category["name"] in parents or name in PLACEHOLDERS):
            names[key] = name
    return names


def _recorded_size(entry: dict[str, Any]) -> tuple[float, float] | None:
    try:
        width, height = float(entry["width"]), float(entry["height"])
    except (KeyError, TypeError, ValueError):
        return None
    return (width, height) if 0 < width < math.inf and 0 < height < math.inf else None


def _bbox(value: Any) -> list[float] | None:
    """An object without a box gets an empty one. None means that the value is no box."""
    try:
        sides = [float(side) for side in value or [0] * 4]
    except (TypeError, ValueError):
        return None
    return sides if len(sides) == 4 and not isinstance(value, str) and all(map(math.isfinite, sides)) else None


def parse_instances(path: Path, data: Any) -> Instances:
    file_names, problems = listed_images(path, data), []
    try:
        names = _category_names(data)

        def named(entry: dict[str, Any], key: str) -> frozenset[str]:
            return frozenset(names[as_id(i)] for i in entry.get(key) or () if as_id(i) in names)

        federated = any("neg_category_ids" in entry for entry in data["images"])
        images = {}
        for entry in data["images"]:
            key, absent = as_id(entry["id"]), named(entry, "neg_category_ids") if federated else None
            partly = named(entry, "not_exhaustive_category_ids")
            images[key] = ListedImage(key, file_names[key], _recorded_size(entry), absent, partly)
        for number, item in enumerate(data["annotations"], 1):
            image, category, box = as_id(item["image_id"]), as_id(item["category_id"]), _bbox(item.get("bbox"))
            if image not in images or category not in names:
                unknown = f"category {category}" if image in images else f"image {image}"
                problems.append(f"annotation {number} names {unknown}, which the file does not list")
            elif box is None:
                problems.append(f"annotation {number}: bbox must be [x, y, width, height], not {item['bbox']}")
            else:
                images[image].objects.append((names[category], box))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise IctError(f"{path} is not COCO instances JSON: a field is missing or malformed ({error}).") from error
    refuse(f"Fix {path}:", problems)
    return Instances(sorted(set(names.values())), list(images.values()))


def coco_source(path: Path, data: Any) -> LabelSource:
    instances = parse_instances(path, data)
    entries = [ListedPhoto(image.file_name, partial(_scene, image, instances.names)) for image in instances.images]
    return LabelSource(path, COCO, entries, model_labelled=any("score" in item for item in data["annotations"]))


def _scene(image: ListedImage, names: list[str], photo: Photo, counts: Counter[str]) -> Scene:
    sides = [side for _, bbox in image.objects for side in bbox]
    in_fractions = 0 < max(sides, default=0) <= FRACTION
    if in_fractions and any(x + width > 1.05 or y + height > 1.05 for _, (x, y, width, height) in image.objects):
        raise ValueError("has a box in fractions that ends outside it; x and y must be its corner, not its centre")
    counts["photos whose boxes are read as fractions of their size"] += in_fractions
    place, boxes = _frame(photo, image.size, in_fractions), defaultdict[str, list[Box]](list)
    for name, bbox in image.objects:
        left, top, right, bottom = box = place(bbox)
        usable = right > left and bottom > top
        boxes[name] += [box] * usable  # without a box the object is still present
        counts["empty or out-of-frame boxes"] += not usable
    counts["photos with no annotation"] += not boxes
    candidates = names if image.verified_absent is None else sorted(image.verified_absent)
    absent = [name for name in candidates if name not in boxes]
    return Scene(photo, dict(sorted(boxes.items())), absent, image.partly_boxed)


def _frame(photo: Photo, recorded: tuple[float, float] | None, in_fractions: bool) -> Callable[[Sequence[float]], Box]:
    """How a bbox becomes a Box. It is on the upright photo, unless the recorded size fits only the stored one."""
    upright = photo.size[::-1] if photo.orientation in (5, 6, 7, 8) else photo.size
    width, height = recorded or upright
    fits = [math.isclose(width / height, size[0] / size[1], rel_tol=0.02) for size in (upright, photo.size)]
    if not any(fits):
        raise ValueError(f"is {photo.size[0]}x{photo.size[1]}, not {width:g}x{height:g}")
    if in_fractions:
        width = height = 1

    def place(bbox: Sequence[float]) -> Box:
        x, y, w, h = bbox
        fractions = (x / width, y / height, (x + w) / width, (y + h) / height)
        left, top, right, bottom = (round(min(max(side, 0.0), 1.0), 6) for side in fractions)
        if not fits[0]:  # transpose, then mirror as the EXIF orientation says
            left, top, right, bottom = top, left, bottom, right
            if photo.orientation in (6, 7):
                left, right = 1 - right, 1 - left
            if photo.orientation in (7, 8):
                top, bottom = 1 - bottom, 1 - top
        return left, top, right, bottom

    return place
