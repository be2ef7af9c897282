"""Which objects a model sees in unlabelled photos."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ict.data.objects import COCO_NAMES
from ict.data.photos import Photo
from ict.data.polling import question_about, rng_for
from ict.data.views import View
from ict.decoding.loop import NOT_FINITE
from ict.errors import IctError
from ict.fitting.anchors import read_along
from ict.models.encoder import Prefix
from ict.models.engine import Engine
from ict.models.heads import Shift
from ict.runs import journal

NAMING, STEM = "Name an object in this image.", "The"
LIKELY, OTHERS = 14, 2  # names per photo

Opinions = dict[str, dict[str, float]]  # a photo's digest -> an object's name -> the margin of yes


@torch.no_grad()
def name_scores(engine: Engine, prefix: Prefix) -> Tensor:
    """The log-probability of each of COCO's names as an answer: a tenth of the cost of asking about them all."""
    stem, *answers = (
        engine.prompts.tokenizer.encode(text, add_special_tokens=False)
        for text in (STEM, *(f"{STEM} {name}" for name in COCO_NAMES))
    )
    hidden = read_along(engine, prefix, [(NAMING, tokens) for tokens in answers])
    names = [torch.tensor(tokens[len(stem) :], device=engine.device) for tokens in answers]
    log_p = engine.logits(torch.cat([states[len(stem) :] for states in hidden])).log_softmax(-1)
    return torch.stack([part.sum() for part in log_p.gather(1, torch.cat(names)[:, None]).split([*map(len, names)])])


def opinions(
    engine: Engine,
    shift: Shift | None,
    photos: Sequence[Photo],
    suffix: str,
    seed: int,
    folder: Path,
    like: Opinions | None = None,
) -> Opinions:
    """On the names of `like`, or else mostly on those that the model finds likely: random ones are plainly absent."""

    def names_for(photo: Photo, prefix: Prefix) -> list[str]:
        if like:
            return list(like[photo.digest])
        ranked = [COCO_NAMES[index] for index in name_scores(engine, prefix).argsort(descending=True).tolist()]
        return ranked[:LIKELY] + rng_for(photo.name, "opinions", seed).sample(ranked[LIKELY:], OTHERS)

    def work(todo: list[Photo]) -> Iterator[dict[str, float]]:
        for photo, prefix in zip(todo, engine.encoder.encode(map(View, todo)), strict=True):
            names = names_for(photo, prefix)
            (hidden,) = engine.last_hidden(prefix, [question_about(name) + suffix for name in names], [shift])
            if not hidden.isfinite().all():
                raise IctError(f"{photo.path}: {NOT_FINITE}")
            yield dict(zip(names, engine.margin_of(hidden).tolist(), strict=True))

    return journal.complete(folder, {photo.digest: photo for photo in photos}, work, "Asking about objects")


def margins(found: Opinions, photos: Sequence[Photo]) -> np.ndarray:
    """[photos, names]"""
    return np.array([[*found[photo.digest].values()] for photo in photos])
