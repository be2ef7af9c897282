"""Labels from any mix of sources, matched with their photos."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ict.data.coco import COCO, coco_source, read_boxes_json
from ict.data.folder import PhotoFolder
from ict.data.folders import PhotoFolders
from ict.data.label_tables import read_table
from ict.data.photos import read_photos
from ict.data.scenes import LabelSource, ListedPhoto, Scene, merged
from ict.data.yolo import YOLO, read_yolo
from ict.data.yolo_layout import may_list_classes
from ict.errors import IctError, refuse
from ict.runs import workers

Choose = Callable[[list[str]], Sequence[str]]


@dataclass(frozen=True)
class Labels:
    scenes: list[Scene]
    counts: Counter[str]  # of what was left out or settled, by reason
    sources: list[LabelSource]
    root: Path  # the photos' names are their paths under it


def read_source(path: Path) -> LabelSource:
    if not path.exists():
        raise IctError(f"{path} does not exist.")
    if path.is_dir() or may_list_classes(path):
        return read_yolo(path)
    data = None
    with suppress(IctError):  # what is not one JSON value is a table, or is refused as one
        data = read_boxes_json(path)
    if isinstance(data, dict) and ("categories" in data or "annotations" in data) and "images" in data:
        return coco_source(path, data)
    return read_table(path)


def read_labels(annotations: Sequence[Path], images: Sequence[Path], choose: Choose = sorted) -> Labels:
    """The scenes of the photos that are both labelled and at hand. `choose` orders their names, and may drop some."""
    sources, counts = [], Counter[str]()
    for path in {path.resolve(): path for path in annotations}.values():
        sources.append(source := read_source(path))
        workers.say(f"{path}: {source.kind}, for {len(source.entries):,} photos.")
        counts.update(source.counts)
    folders = _folders(sources, images)
    paths, listed = dict(folders.paths), defaultdict[str, list[tuple[LabelSource, ListedPhoto]]](list)
    for source, found in zip(sources, folders.find_all(sources), strict=True):
        if not source.photo_folder:  # a table may hold its photos
            embedded = {entry.name: entry.path for entry in source.entries if entry.path}
            paths |= embedded
            found |= {name: name for name in embedded}
        at_hand = _at_hand(source, found, folders)
        counts["listed photos that are not in the folder"] += len(source.entries) - len(at_hand)
        for key, entry in at_hand:
            listed[key].append((source, entry))
    counts["photos in the folder that are not listed"] = len(paths) - len(listed)
    chosen = choose(list(listed))
    counts["photos beyond the limit"] = len(listed) - len(chosen)

    scenes, problems = [], []
    for key, photo in read_photos({key: paths[key] for key in chosen}).items():
        said = []
        for source, entry in listed[key]:
            try:
                said.append(entry.scene(photo, counts))
            except ValueError as error:
                problems.append(f"{key} {error} ({source.path})")
        scenes += [merged(said, counts)] if said else []
    refuse("The boxes would not fit these photos:", problems)
    return Labels(scenes, +counts, sources, folders.root)


def _folders(sources: Sequence[LabelSource], images: Sequence[Path]) -> PhotoFolders:
    """Those given, and a source's own folder unless they hold some of its photos."""
    given, brought = [PhotoFolder(root) for root in dict.fromkeys(images)], []
    folders = PhotoFolders(given)
    for source in sources:
        if source.photo_folder and not any(entry.path and folders.key_of(entry.path) for entry in source.entries):
            brought.append(PhotoFolder(source.photo_folder))
    return PhotoFolders(given, brought)


def _at_hand(source: LabelSource, found: dict[str, str], folders: PhotoFolders) -> list[tuple[str, ListedPhoto]]:
    at_hand = [(found[entry.name], entry) for entry in source.entries if entry.name in found]
    if not (at_hand or folders.searched):
        raise IctError(f"Name the folder of the photos that {source.path} labels, with --images.")
    if not at_hand:
        raise IctError(f"None of the {len(source.entries)} photos that {source.path} lists is in {folders}.")
    ((key, times),) = Counter(key for key, _ in at_hand).most_common(1)
    if times > 1 and source.kind in (COCO, YOLO):  # a table may spread a photo over rows
        raise IctError(f"{source.path} lists the photo {key} twice.")
    return at_hand
