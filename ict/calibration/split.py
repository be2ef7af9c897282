"""Labelling the calibration photos, and holding some out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from ict.calibration.detect import detect_scenes
from ict.data.chats import Chat
from ict.data.coco import Scene, read_scenes
from ict.data.folder import PhotoFolder
from ict.data.photos import read_photos
from ict.data.polling import Poll, drawn, question_about
from ict.data.views import View
from ict.errors import IctError
from ict.runs import workers
from ict.runs.files import digest
from ict.settings import FitSettings

MIN_PHOTOS = 4
HELD_OUT = 0.25
MOST_HELD_OUT = 500


@dataclass(frozen=True)
class Wording:
    """How a fit puts its questions."""

    suffix: str
    system: str | None = None

    def chat(self, view: View, text: str) -> Chat:
        return Chat.about(view, text, system=self.system)

    def presence(self, view: View, name: str) -> Chat:
        return self.chat(view, question_about(name) + self.suffix)


@dataclass(frozen=True)
class Calibration:
    train: list[Scene]
    held_out: list[Scene]  # never seen by probes or gradients; settings are chosen on these
    counts: dict[str, int]
    settings: FitSettings

    @property
    def wording(self) -> Wording:
        return Wording(self.settings.suffix, self.settings.system)

    @cached_property
    def poll(self) -> Poll:
        return Poll(self.train + self.held_out)

    @cached_property
    def key(self) -> str:
        """Changes whenever a photo, a label, the split or a prompt does."""
        sides = [
            [(Path(scene.photo.name).stem, scene.photo.digest, scene.boxes, scene.absent) for scene in side]
            for side in (self.train, self.held_out)
        ]
        settings = self.settings
        return digest(sides, settings.seed, settings.noise_steps, settings.suffix, *filter(None, [settings.system]))


def calibrate(settings: FitSettings) -> Calibration:
    """Label the photos, from annotations or by the detector, and hold a quarter out."""
    folder = PhotoFolder(settings.images)
    choose: Callable[[list[str]], Sequence[str]] = partial(drawn, seed=settings.seed, limit=settings.limit)
    _need_photos(min(len(folder.paths), settings.limit or MIN_PHOTOS), f"are taken from {settings.images}")
    if settings.annotations:
        scenes, counts = read_scenes(settings.annotations, folder, choose)
    else:
        photos = read_photos({name: folder.paths[name] for name in choose(list(folder.paths))})
        scenes, counts = detect_scenes(list(photos.values()), settings)
    distinct = {scene.photo.digest: scene for scene in scenes}
    if len(distinct) < len(scenes):
        counts["copies of another photo"] = len(scenes) - len(distinct)
    usable = [scene for scene in distinct.values() if any(scene.boxes.values()) and scene.absent]
    if len(usable) < len(distinct):
        counts["photos left out for lack of a boxed and an absent object"] = len(distinct) - len(usable)
    workers.say_counts(counts)
    _need_photos(len(usable), "have both an object with a box and an absent object")
    held_out = min(round(HELD_OUT * len(usable)), MOST_HELD_OUT)
    return Calibration(usable[held_out:], usable[:held_out], counts, settings)


def _need_photos(count: int, which: str) -> None:
    if count < MIN_PHOTOS:
        raise IctError(f"Too few photos to fit: {count} {which}, and it takes at least {MIN_PHOTOS}.")
