"""Teaching another model what a steered one sees, without labels."""

import random
from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor

from ict.data.coco import Scene
from ict.data.objects import COCO_NAMES
from ict.data.photos import Photo
from ict.fitting.anchors import anchors_by_photo
from ict.fitting.lessons import Lessons, yes_probability
from ict.fitting.opinions import Opinions
from ict.fitting.training import Training
from ict.models.engine import Engine
from ict.models.heads import Shift

ASKED = 8  # of a photo's names, in one lesson
SURE = 2.0  # the margin from which a caption may name an object


def consensus(source: Opinions, own: Opinions) -> Opinions:
    """The mean margins. The source's alone would also teach its mistakes to a model that knows better."""
    return {key: {name: (source[key][name] + own[key][name]) / 2 for name in own[key]} for key in own}


def scene_of(photo: Photo, agreed: Mapping[str, float]) -> Scene:
    """Whatever is not surely present is absent: the doubtful objects are the ones that captions invent."""
    present = [name for name, margin in agreed.items() if margin >= SURE]
    return Scene(photo, {name: [] for name in present}, [name for name in COCO_NAMES if name not in present])


def imitate(
    engine: Engine,
    scenes: Sequence[Scene],
    agreed: Opinions,
    spread: Tensor,
    suffix: str,
    seed: int,
    epochs: int,
    folder: Path,
) -> Shift:
    """Refinement's training, with the `agreed` margins in the place of labels."""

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
