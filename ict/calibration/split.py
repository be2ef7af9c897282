"""Labelling the calibration photos, and holding some out."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from ict.calibration.detect import DEFAULT_DETECTOR, detect_scenes, with_detected_boxes
from ict.data.chats import Chat
from ict.data.coco import COCO
from ict.data.folder import PhotoFolder
from ict.data.folders import PhotoFolders
from ict.data.labels import Choose, read_labels
from ict.data.photos import look_alikes, read_photos
from ict.data.polling import Poll, drawn, question_about
from ict.data.prompts import with_instruction
from ict.data.scenes import AnsweredQuestion, Scene, merged
from ict.data.views import View
from ict.errors import IctError
from ict.runs import workers
from ict.runs.files import digest
from ict.settings import FitSettings

MIN_PHOTOS = 4
MIN_PAIRED = 3  # training photos that give a level its pairs: one for each fold of its probes
MOST_HELD_OUT = 500
GATE_PHOTOS = range(16, 101)  # fewer cannot show a harm, and more only cost time


@dataclass(frozen=True)
class Wording:
    """How a fit puts its questions."""

    suffix: str
    system: str | None = None

    def chat(self, view: View, text: str) -> Chat:
        return Chat.about(view, text, system=self.system)

    def presence(self, view: View, name: str) -> Chat:
        return self.chat(view, question_about(name) + self.suffix)

    def asking(self, view: View, row: AnsweredQuestion) -> Chat:
        """A user's own question. One that takes a yes or a no gets the suffix, unless it says how to answer."""
        is_yes_no = isinstance(row.answer, bool)
        return self.chat(view, with_instruction(row.question, self.suffix) if is_yes_no else row.question)


@dataclass(frozen=True)
class Calibration:
    train: list[Scene]
    held_out: list[Scene]  # never seen by probes or gradients; settings are chosen on these
    gate: list[Scene]  # these choose nothing
    counts: dict[str, int]
    settings: FitSettings
    origin: str  # of the labels

    @property
    def scenes(self) -> list[Scene]:
        return self.train + self.held_out + self.gate

    def with_scenes(self, scenes: Sequence[Scene]) -> "Calibration":
        """The same split, with other labels for `self.scenes`."""
        rest = iter(scenes)
        train, held_out, gate = ([next(rest) for _ in side] for side in (self.train, self.held_out, self.gate))
        return replace(self, train=train, held_out=held_out, gate=gate)

    @property
    def paired(self) -> list[Scene]:
        """The training photos that give pairs: those with something to ask about that is there."""
        return [scene for scene in self.train if scene.boxes or scene.answered]

    @cached_property
    def has_object_level(self) -> bool:
        return sum(scene.has_box for scene in self.train) >= MIN_PAIRED

    @property
    def wording(self) -> Wording:
        return Wording(self.settings.suffix, self.settings.system)

    @cached_property
    def poll(self) -> Poll:
        return Poll(self.scenes)

    @cached_property
    def key(self) -> str:
        """Changes whenever a photo, a label, the split or a prompt does."""
        sides = [
            [(Path(scene.photo.name).stem, scene.photo.digest, scene.boxes, scene.absent) for scene in side]
            for side in (self.train, self.held_out + self.gate)
        ]
        scenes, settings = self.scenes, self.settings
        rows = [(scene.photo.digest, row.question, row.answer) for scene in scenes for row in scene.answered]
        partly_boxed = [(scene.photo.digest, sorted(scene.partly_boxed)) for scene in scenes if scene.partly_boxed]
        names = [scene.photo.name for scene in scenes] if len(settings.images) != 1 else []  # their folders seed draws
        optional = filter(None, [settings.system, rows, partly_boxed, names])
        return digest(sides, settings.seed, settings.noise_steps, settings.suffix, *optional)


def split_photos(settings: FitSettings, seen: Sequence[str] = ()) -> Calibration:
    """Label the photos, from annotations or by the detector, and hold some out.

    `seen` are the fingerprints of photos that an earlier fit has used. Those cannot be held out.
    """
    choose = partial(drawn, seed=settings.seed, limit=settings.limit)
    usable, counts, origin = (_annotated if settings.annotations else _detected)(settings, choose)
    workers.say_counts(+counts)
    _need_photos(len(usable), "are taken and have labels that can be used")
    used = {photo.digest for photo in look_alikes([scene.photo for scene in usable], seen)}
    new = [scene for scene in usable if scene.photo.digest not in used]
    _need_photos(len(new), "are new to the steering of --start", 1)
    held_out = new[: min(max(1, round(settings.held_out * len(usable))), MOST_HELD_OUT)]
    taken = {scene.photo.digest for scene in held_out}
    train = [scene for scene in usable if scene.photo.digest not in taken]
    for_gate = min(len(held_out) // 2, GATE_PHOTOS[-1])
    cut = len(held_out) - (for_gate if settings.refining and for_gate in GATE_PHOTOS else 0)
    calibration = Calibration(train, held_out[:cut], held_out[cut:], dict(+counts), settings, origin)
    _need_photos(len(calibration.paired), "training photos show a labelled object or have a question", MIN_PAIRED)
    _say_what_is_used(calibration)
    return calibration


def _detected(settings: FitSettings, choose: Choose) -> tuple[list[Scene], Counter[str], str]:
    folders = PhotoFolders([PhotoFolder(root) for root in settings.images])
    chosen = {name: folders.paths[name] for name in choose(list(folders.paths))}
    _need_photos(len(chosen), f"are taken from {folders}")
    scenes, counts = detect_scenes(list(read_photos(chosen).values()), settings)
    return _boxed_and_absent(scenes, counts), counts, f"model-labelled by {settings.detector or DEFAULT_DETECTOR}"


def _annotated(settings: FitSettings, choose: Choose) -> tuple[list[Scene], Counter[str], str]:
    labels = read_labels(settings.annotations, settings.images, choose)
    counts, origin = labels.counts, ", ".join(source.origin for source in labels.sources)
    if [source.kind for source in labels.sources] == [COCO]:  # ICT's own protocol, where the file is enough for it
        left_out = Counter[str]()
        if len(usable := _boxed_and_absent(labels.scenes, left_out)) >= MIN_PHOTOS:
            return usable, counts + left_out, origin
    copies = defaultdict(list)
    for scene in labels.scenes:
        copies[scene.photo.digest].append(scene)
    scenes = [merged(same, counts) for same in copies.values()]
    usable = [scene for scene in scenes if scene.boxes or scene.absent or scene.answered]
    counts["copies of another photo"] = len(labels.scenes) - len(scenes)
    counts["photos left out for lack of a sure label"] = len(scenes) - len(usable)
    if settings.detector and (boxed := with_detected_boxes(usable, settings, counts)) != usable:
        return boxed, counts, f"{origin}, with missing boxes model-labelled by {settings.detector}"
    return usable, counts, origin


def _boxed_and_absent(scenes: Sequence[Scene], counts: Counter[str]) -> list[Scene]:
    distinct = {scene.photo.digest: scene for scene in scenes}
    usable = [scene for scene in distinct.values() if scene.has_box and scene.absent]
    counts["copies of another photo"] = len(scenes) - len(distinct)
    counts["photos left out for lack of a boxed and an absent object"] = len(distinct) - len(usable)
    return usable


def _say_what_is_used(calibration: Calibration) -> None:
    train, settings = calibration.train, calibration.settings
    if unboxed := sum(not scene.has_box for scene in calibration.paired):
        advice = "" if settings.detector else " A detector can find boxes: name one with --detector."
        level = "no object-level pairs" if calibration.has_object_level else "the object level is left out"
        workers.say(
            f"{unboxed:,} of {len(train):,} training photos have no box: they get no crops, and {level}.{advice}"
        )
    taught, held_out = (sum(len(scene.answered) for scene in side) for side in (train, calibration.held_out))
    if taught or held_out:
        use = "are learned from" if settings.refining else "only give ICT's pairs their prompts, as nothing is refined"
        workers.say(f"Question and answer rows: {taught:,} {use}; {held_out:,} are held out to choose the settings.")


def _need_photos(count: int, which: str, least: int = MIN_PHOTOS) -> None:
    if count < least:
        raise IctError(f"Too few photos to fit: {count} {which}, and it takes at least {least}.")
