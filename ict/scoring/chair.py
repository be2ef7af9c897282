"""CHAIR: how much of what captions mention is not in the photo."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from ict.data.coco import listed_images, parse_instances, read_boxes_json
from ict.data.names import NameIndex, coco_id, may_be_one_photo
from ict.data.objects import Lexicon
from ict.data.tables import as_id
from ict.errors import IctError, refuse
from ict.scoring.yes_no import Array

Key = int | str


class Truth:
    """The objects in each photo, from COCO's instances and captions, or from lists by image id or path."""

    def __init__(self, paths: Sequence[Path], lexicon: Lexicon) -> None:
        self.lexicon = lexicon
        self._categories: dict[Key, set[str]] = defaultdict(set)
        self._captions: dict[Key, list[str]] = defaultdict(list)
        self._file_names: dict[Key, str] = {}
        for path in paths:
            self._read(path)
        self._known = {*self._categories, *self._captions}
        self._keys = defaultdict(list)  # by the name under which a photo is looked up
        for key in self._known:
            self._keys[self._file_names.get(key, str(key))].append(key)
        self._index = NameIndex(sorted(self._keys), ", ".join(map(str, paths)))

    def _read(self, path: Path) -> None:
        data = read_boxes_json(path)
        if isinstance(data, dict) and "annotations" not in data and all(isinstance(v, list) for v in data.values()):
            for key, names in data.items():
                if not all(isinstance(name, str) for name in names):
                    raise IctError(f"{path}: the objects of {key} must be a list of names.")
                self._categories[as_id(key)].update(names)
            return
        for key, name in listed_images(path, data).items():
            known = self._file_names.setdefault(key, name) if name else name
            if not may_be_one_photo(known, name) and (coco_id(known), coco_id(name)) != (key, key):
                raise IctError(f"The id {key} is {name} in {path}, but {known} in another object file.")
        items = data["annotations"]
        if items and isinstance(items[0], dict) and "caption" in items[0] and "category_id" not in items[0]:
            for number, item in enumerate(items, 1):
                if not (isinstance(item, dict) and "image_id" in item and isinstance(item.get("caption"), str)):
                    raise IctError(f"{path}: annotation {number} needs an image_id and a caption.")
                self._captions[as_id(item["image_id"])].append(item["caption"])
            return
        for image in parse_instances(path, data).images:
            if image.verified_absent is not None:
                raise IctError(
                    f"{path} labels only some objects of each photo, but CHAIR needs all. Use COCO's labels."
                )
            self._categories[image.id].update(name for name, _ in image.objects)

    def _key(self, image: Key) -> Key | None:
        if isinstance(image, int):
            return image if image in self._known else None
        if name := self._index.find(image):
            if len(self._keys[name]) > 1:
                raise IctError(f"The object files list {name} under several ids. Name the photo by its image_id.")
            return self._keys[name][0]
        return next((key for key in (image, coco_id(image)) if key in self._known), None)

    def of(self, images: Sequence[Key]) -> list[list[str]]:
        """By image id or path. In a name that the files do not list, COCO's 12 digits are the id."""
        if not images:
            raise IctError("There are no photos to score.")
        found = {image: key for image in images if (key := self._key(image)) is not None}
        refuse("The object files say nothing of these photos:", [str(i) for i in images if i not in found])
        first: dict[Key, str] = {}
        problems = []
        for image, key in found.items():
            if isinstance(image, str) and not may_be_one_photo(first.setdefault(key, image), image):
                problems.append(f"{first[key]} and {image} both match {self._file_names.get(key, key)}")
        refuse("The object files do not tell these photos apart. List each under its whole path:", problems)
        return [self._objects(found[image]) for image in images]

    def places(self, wanted: Sequence[Key], at_hand: Sequence[Key], where: str) -> list[int]:
        """Each wanted photo's place in `at_hand`, whether the two name it by id or by path."""
        self.of(wanted)
        by_key = defaultdict(list)
        for index, image in enumerate(at_hand):
            by_key[self._key(image)].append(index)
        missing, doubled, places = [], [], []
        for image in wanted:
            found = by_key[self._key(image)]
            found = [index for index in found if at_hand[index] == image] or found
            if not found:
                missing.append(str(image))
            elif len(found) > 1:
                doubled.append(f"{image} fits both {at_hand[found[0]]} and {at_hand[found[1]]}")
            places += found
        refuse(f"{len(missing):,} of the {len(wanted):,} listed photos are missing {where}:", missing)
        refuse("Each listed photo must occur once:", doubled)
        return list(dict.fromkeys(places))

    def _objects(self, key: Key) -> list[str]:
        names = {self.lexicon.name_of(category) for category in self._categories.get(key, ())}
        for caption in self._captions.get(key, ()):
            names.update(self.lexicon.mentions(caption))
        return sorted(names)


class ChairScores:
    def __init__(self, captions: Sequence[str], truths: Sequence[Collection[str]], lexicon: Lexicon) -> None:
        self.invented, counts = [], []
        self.distinct_mentions = 0
        for caption, truth in zip(captions, truths, strict=True):
            mentions = lexicon.mentions(caption)
            self.distinct_mentions += len(set(mentions))
            invented = [name for name in mentions if name not in truth]
            self.invented.append(invented)
            found = len(set(mentions) & set(truth))
            counts.append([1, bool(invented), len(mentions), len(invented), len(truth), found, len(caption.split())])
        self.counts = np.array(counts, dtype=float)

    def __call__(self, weights: Array | None = None) -> dict[str, float]:
        weights = np.ones(len(self.counts)) if weights is None else weights
        captions, wrong, mentions, invented, objects, found, words = (weights @ self.counts).tolist()
        return {
            "chair_s": wrong / captions,
            "chair_i": invented / (mentions or 1),
            "recall": found / (objects or 1),
            "length": words / captions,
        }

    def precision_and_f1(self) -> dict[str, float]:
        """Over the distinct objects of each caption, pooled."""
        *_, objects, found, _ = self.counts.sum(0).tolist()
        return {
            "precision": found / (self.distinct_mentions or 1),
            "f1": 2 * found / (self.distinct_mentions + objects or 1),
        }
