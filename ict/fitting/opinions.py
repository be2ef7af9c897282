"""Which objects a model sees in unlabelled photos."""

from collections.abc import Iterator, Sequence
from heapq import nlargest
from pathlib import Path
from statistics import fmean

from ict.data.objects import COCO_NAMES
from ict.data.photos import Photo
from ict.data.polling import question_about
from ict.data.views import View
from ict.decoding.loop import NOT_FINITE
from ict.errors import IctError
from ict.models.engine import Engine
from ict.models.heads import Shift
from ict.runs import journal

LIKELY = 20  # a photo's names that are worth a second opinion; the rest are plainly absent

Opinions = dict[str, dict[str, float]]  # a photo's digest -> an object's name -> the margin of yes


def opinions(
    engine: Engine,
    shift: Shift | None,
    photos: Sequence[Photo],
    suffix: str,
    folder: Path,
    first: Opinions | None = None,
) -> Opinions:
    """On all of COCO's names, or on the likeliest by another model's `first` opinions."""

    def work(todo: list[Photo]) -> Iterator[dict[str, float]]:
        for photo, prefix in zip(todo, engine.encoder.encode(map(View, todo)), strict=True):
            names = nlargest(LIKELY, COCO_NAMES, key=first[photo.digest].__getitem__) if first else COCO_NAMES
            (hidden,) = engine.last_hidden(prefix, [question_about(name) + suffix for name in names], [shift])
            if not hidden.isfinite().all():
                raise IctError(f"{photo.path}: {NOT_FINITE}")
            yield dict(zip(names, engine.margin_of(hidden).tolist(), strict=True))

    return journal.complete(folder, {photo.digest: photo for photo in photos}, work, "Asking about objects")


def gap(first: Opinions, second: Opinions) -> float:
    """The mean distance between their margins, on what the second was asked."""
    return fmean(abs(first[key][name] - margin) for key in second for name, margin in second[key].items())


def consensus(first: Opinions, second: Opinions) -> Opinions:
    """The mean margins. The first's alone would also teach its mistakes to a model that knows better."""
    return {
        key: {name: (margin + second[key].get(name, margin)) / 2 for name, margin in margins.items()}
        for key, margins in first.items()
    }
