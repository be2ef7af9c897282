"""Which objects a model sees in unlabelled photos."""

from collections.abc import Iterator, Sequence
from heapq import nlargest
from pathlib import Path
from statistics import fmean

from ict.calibration.split import Wording
from ict.data.objects import COCO_NAMES
from ict.data.photos import Photo
from ict.data.views import View
from ict.decoding.answering import SCORED_PHOTOS
from ict.engine.runner import Engine
from ict.engine.tree import Query
from ict.models.heads import Shift
from ict.runs import journal

LIKELY = 20  # a photo's names that the second model is asked about; the rest are plainly absent

Margins = dict[str, dict[str, float]]  # a photo's digest -> an object's name -> the margin of yes


def object_margins(
    engine: Engine,
    shift: Shift | None,
    photos: Sequence[Photo],
    wording: Wording,
    folder: Path,
    first: Margins | None = None,
) -> Margins:
    """On all of COCO's names, or on the likeliest by the `first` model's margins."""

    def names(photo: Photo) -> list[str]:
        return nlargest(LIKELY, COCO_NAMES, key=first[photo.digest].__getitem__) if first else COCO_NAMES

    def work(batches: Sequence[Sequence[Photo]]) -> Iterator[list[dict[str, float]]]:
        chats = [[wording.presence(View(photo), name) for photo in batch for name in names(photo)] for batch in batches]
        for batch, own, prompts in zip(batches, chats, engine.prompts(chats), strict=True):
            hidden = engine.last_hidden([Query(prompts[chat], shift) for chat in own])
            margins = engine.margin_of(hidden).view(len(batch), -1).tolist()
            yield [dict(zip(names(photo), row, strict=True)) for photo, row in zip(batch, margins, strict=True)]

    units = {photo.digest: photo for photo in photos}
    return journal.complete_batches(folder, units, SCORED_PHOTOS, work, "Asking about objects")


def gap(first: Margins, second: Margins) -> float:
    """The mean distance between their margins, on what the second was asked."""
    return fmean(abs(first[key][name] - margin) for key in second for name, margin in second[key].items())


def consensus(first: Margins, second: Margins) -> Margins:
    """The mean margins. The first's alone would also teach its mistakes to a model that knows better."""
    return {
        key: {name: (margin + second[key].get(name, margin)) / 2 for name, margin in margins.items()}
        for key, margins in first.items()
    }
