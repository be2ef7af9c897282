"""What is known about a photo, whichever source of labels says so."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ict.data.categories import as_words
from ict.data.objects import Lexicon, object_asked
from ict.data.photos import Box, Photo

_PLAIN_PRESENCE = re.compile(r"is there an? [^?]+ in (the|this) \w+\s*(\?|$)", re.I)


@dataclass(frozen=True)
class AnsweredQuestion:
    question: str
    answer: bool | str  # yes or no, or else the text

    @property
    def subject(self) -> str | None:
        """The object whose presence it asks about, if it does."""
        name = object_asked(self.question)
        if name and isinstance(self.answer, bool) and _PLAIN_PRESENCE.match(self.question):
            return as_words([name])[name]
        return None


@dataclass(frozen=True)
class Scene:
    """A photo, what is surely in it and what is surely not."""

    photo: Photo
    boxes: dict[str, list[Box]]  # a present object may have no usable box
    absent: list[str]
    partly_boxed: frozenset[str] = frozenset()  # present objects that may also be outside their boxes
    answered: tuple[AnsweredQuestion, ...] = ()
    detected: bool = False  # its boxes are a detector's, which misses objects and finds others twice
    extra: frozenset[str] = frozenset()  # names that a detector has labelled beyond the labels' own

    @property
    def has_box(self) -> bool:
        return any(self.boxes.values())


@dataclass(frozen=True)
class ListedPhoto:
    """A photo that a source lists. `scene` adds to the counts, and raises ValueError if the labels do not fit."""

    name: str
    scene: Callable[[Photo, Counter[str]], Scene]
    path: Path | None = None  # of the photo, if the source brings it along


@dataclass(frozen=True)
class LabelSource:
    path: Path
    kind: str
    entries: list[ListedPhoto]
    model_labelled: bool = False
    photo_folder: Path | None = None  # that holds its own photos
    counts: dict[str, int] = field(default_factory=dict)  # of what it leaves out

    @property
    def origin(self) -> str:
        return f"{'model-labelled ' * self.model_labelled}{self.kind} ({self.path.resolve().name})"


def lexicon_of(scenes: Iterable[Scene]) -> Lexicon:
    """For reading their captions. Extra names are left out: a detector finds too few of them to judge a caption by."""
    names = {name for scene in scenes for name in (*scene.boxes, *scene.absent) if name not in scene.extra}
    return Lexicon.everyday(sorted(names))


def merged(scenes: Sequence[Scene], counts: Counter[str]) -> Scene:
    """All that is said of one photo. Presence outweighs absence, which is mostly an omission."""
    if len(scenes) == 1 and not scenes[0].answered:
        return scenes[0]
    boxes: dict[str, list[Box]] = {}
    for scene in scenes:
        for name, own in scene.boxes.items():
            boxes[name] = list(dict.fromkeys(boxes.get(name, []) + own))
    rows = list(dict.fromkeys(row for scene in scenes for row in scene.answered))
    verdicts = defaultdict(set)
    for row in rows:
        if isinstance(row.answer, bool):
            verdicts[row.subject or row.question].add(row.answer)
    consistent = [row for row in rows if len(verdicts[row.subject or row.question]) < 2]
    kept = [row for row in consistent if not (row.answer is False and row.subject in boxes)]
    counts["rows left out because another label contradicts them"] += len(rows) - len(kept)

    present = {*boxes, *(row.subject for row in kept if row.answer is True)}
    absent = {name for scene in scenes for name in scene.absent}
    counts["objects labelled both present and absent, taken as present"] += len(absent & present)
    partly_boxed = frozenset(name for scene in scenes for name in scene.partly_boxed)
    absent.difference_update(present)
    return Scene(scenes[0].photo, dict(sorted(boxes.items())), sorted(absent), partly_boxed, tuple(kept))
