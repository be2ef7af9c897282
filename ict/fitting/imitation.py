"""Teaching another model what a steered one sees, without labels."""

import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ict.data.coco import Scene
from ict.data.objects import COCO_NAMES
from ict.data.photos import Photo
from ict.data.polling import question_about, rng_for
from ict.data.views import View
from ict.decoding.loop import NOT_FINITE
from ict.errors import IctError
from ict.fitting.anchors import anchors_by_photo, read_along
from ict.fitting.lessons import Lessons, yes_probability
from ict.fitting.training import Training
from ict.models.encoder import Prefix
from ict.models.engine import Engine
from ict.models.heads import Shift
from ict.runs import journal

NAMING, STEM = "Name an object in this image.", "The"
LIKELY, OTHERS, ASKED = 14, 2, 8  # names per photo, and how many of them one lesson asks about
SURE = 2.0  # the margin from which an object counts as present or absent in a caption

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


def _scene(photo: Photo, agreed: Mapping[str, float]) -> Scene:
    enough = min(SURE, max(agreed.values()))  # the other questions need one present object
    present = [name for name, margin in agreed.items() if margin >= enough]
    absent = [name for name, margin in agreed.items() if margin <= -SURE and name not in present]
    return Scene(photo, {name: [] for name in present}, absent)


def imitate(
    engine: Engine,
    photos: Sequence[Photo],
    source: Opinions,
    own: Opinions,
    spread: Tensor,
    suffix: str,
    seed: int,
    epochs: int,
    folder: Path,
) -> Shift:
    """Refinement's training, with the mean of the `source`'s margins and the model's `own` in the place of labels.

    The source's alone would also teach its mistakes to a model that knows better.
    """
    agreed = {key: {name: (source[key][name] + own[key][name]) / 2 for name in own[key]} for key in own}
    scenes = [_scene(photo, agreed[photo.digest]) for photo in photos]

    def teach(scene: Scene, rng: random.Random) -> dict[str, float]:
        asked = rng.sample(list(agreed[scene.photo.digest].items()), ASKED)
        return {name: yes_probability(margin) for name, margin in asked}

    anchors = anchors_by_photo(engine, scenes, suffix, seed, folder / "anchors")
    lessons = Lessons(engine, scenes, anchors, teach, suffix, seed)
    training = Training(spread.to(engine.device), folder / "state.safetensors")
    while len(training.record["epochs"]) < epochs:
        training.epoch(lessons, epochs)
        training.end_epoch({"drift": training.record["drift"]}, keep=True)
    return training.shift(training.best)
