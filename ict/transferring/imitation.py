"""Teaching another model what a steered one sees: refinement's training, with margins in the place of labels."""

import random
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from ict.data.photos import Photo
from ict.data.scenes import Scene
from ict.models.heads import Shift
from ict.training.config import TrainingConfig
from ict.training.examples import Teacher, TrainingData, yes_probability
from ict.training.presence import Presence, from_labels
from ict.training.trainer import Trainer
from ict.transferring.margins import Margins

SURE = 2.0  # the margin from which a caption may name an object: the doubtful ones are what captions invent


def scene_of(photo: Photo, agreed: Margins, least: float = SURE) -> Scene:
    present = [name for name, margin in agreed[photo.digest].items() if margin >= least]
    return Scene(photo, {name: [] for name in present}, [name for name in agreed[photo.digest] if name not in present])


def sure_scene(photo: Photo, agreed: Margins) -> Scene:
    """Without the objects that the two models are unsure of, on which neither answer is a mistake."""
    scene = scene_of(photo, agreed)
    return replace(scene, absent=[name for name in scene.absent if agreed[photo.digest][name] <= -SURE])


def from_margins(photos: Sequence[Photo], agreed: Margins) -> Teacher:
    guessed = {photo.digest: scene_of(photo, agreed, least=0) for photo in photos}
    draw = from_labels(list(guessed.values()))

    def teach(scene: Scene, rng: random.Random) -> dict[str, float]:
        key = scene.photo.digest
        return {name: yes_probability(2 * agreed[key][name]) for name in draw(guessed[key], rng)}  # two models' odds

    return teach


def imitate(config: TrainingConfig, data: TrainingData, spread: Tensor) -> Shift:
    sources = [replace(one, cautious=False) if isinstance(one, Presence) else one for one in config.sources]
    trainer = Trainer(replace(config, sources=tuple(sources)), data, spread)
    while len(trainer.progress.epochs) < config.epochs:
        trainer.run_epoch()
        trainer.end_epoch({"drift": trainer.progress.drift}, keep=True)
    return trainer.shift(trainer.best)
