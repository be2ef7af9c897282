"""Teaching another model what a steered one sees, without labels."""

import random
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from ict.data.coco import Scene
from ict.data.photos import Photo
from ict.fitting.anchors import anchors_by_photo
from ict.fitting.lessons import Lessons, from_labels, yes_probability
from ict.fitting.opinions import Opinions
from ict.fitting.training import Training
from ict.models.engine import Engine
from ict.models.heads import Shift

SURE = 2.0  # the margin from which a caption may name an object: the doubtful ones are what captions invent


def scene_of(photo: Photo, agreed: Opinions, least: float = SURE) -> Scene:
    present = [name for name, margin in agreed[photo.digest].items() if margin >= least]
    return Scene(photo, {name: [] for name in present}, [name for name in agreed[photo.digest] if name not in present])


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
    guessed = {scene.photo.digest: scene_of(scene.photo, agreed, least=0) for scene in scenes}
    draw = from_labels(list(guessed.values()))

    def teach(scene: Scene, rng: random.Random) -> dict[str, float]:
        key = scene.photo.digest
        return {name: yes_probability(2 * agreed[key][name]) for name in draw(guessed[key], rng)}  # two models' odds

    anchors = anchors_by_photo(engine, scenes, suffix, seed, folder / "anchors")
    lessons = Lessons(engine, scenes, anchors, teach, suffix, seed)
    training = Training(spread.to(engine.device), folder / "state.safetensors")
    while len(training.record["epochs"]) < epochs:
        training.epoch(lessons, epochs)
        training.end_epoch({"drift": training.record["drift"]}, keep=True)
    return training.shift(training.best)
