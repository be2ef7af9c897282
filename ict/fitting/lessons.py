"""What training asks about a photo, and the loss on the answers."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from ict.data.coco import Scene
from ict.data.objects import with_article
from ict.data.polling import Poll, rng_for
from ict.data.views import View
from ict.fitting.anchors import Anchor, Text, read_along
from ict.fitting.caption_loss import CaptionLoss, lexicon_of
from ict.fitting.crops import cropped
from ict.models.encoder import Prefix
from ict.models.engine import Engine
from ict.runs.files import seed_of

LOSS = 2  # raised when the loss changes, so that a state stored under another is not resumed
WORDINGS = ("Is there {} in the image?", "Is there {} in this picture?", "Does the photo show {}?", "Can you see {}?")
OTHER_SUFFIXES = ("\nAnswer the question using a single word or phrase.", " Yes or no?", "")
USUAL_HALF_THE_TIME = (3, 1, 1, 1)
MOST_PRESENT = 5
PRESENCE_WEIGHT, HELD_WEIGHT = 1 / 8, 1 / 3  # of one question

Teacher = Callable[[Scene, random.Random], dict[str, float]]  # names to ask about, each with its probability of yes


def yes_probability(margin: float) -> float:
    """Margins are halved in the loss, which keeps the gradient alive on questions that are already answered rightly."""
    return torch.tensor(margin / 2).sigmoid().item()


def from_labels(scenes: Sequence[Scene]) -> Teacher:
    """Each name is asked about as often when absent as when present, so that no prior about it pays.

    Absent names that go with the photo's objects are drawn first.
    """
    poll = Poll(scenes)
    share = {name: count / len(scenes) for name, count in poll.frequency.items()}

    def teach(scene: Scene, rng: random.Random) -> dict[str, float]:
        odds = {name: share.get(name, 0) / max(1 - share.get(name, 0), 1e-6) for name in (*scene.boxes, *scene.absent)}
        present = [name for name in scene.boxes if rng.random() * odds[name] < 1] or list(scene.boxes)
        present = rng.sample(present, min(MOST_PRESENT, len(present)))

        def weight(name: str) -> float:
            together = poll.affinity(scene, name) / max(1, len(scene.boxes))
            return min(1, odds[name]) * (0.3 + 0.7 * together / share.get(name, 1)) + 1e-6

        absent = sorted(scene.absent, key=lambda name: rng.expovariate(weight(name)))[: max(2, len(present))]
        return dict.fromkeys(present, 1.0) | dict.fromkeys(absent, 0.0)

    return teach


@dataclass(frozen=True)
class Lesson:
    scene: Scene  # what the view shows
    view: View
    anchor: Anchor | None  # a crop has none
    epoch: int


class Lessons:
    def __init__(
        self,
        engine: Engine,
        scenes: Sequence[Scene],
        anchors: Mapping[str, Anchor],
        teacher: Teacher,
        suffix: str,
        seed: int,
    ) -> None:
        self.engine, self.scenes, self.anchors = engine, scenes, anchors
        self.teacher, self.suffix, self.seed = teacher, suffix, seed
        self.caption_loss = CaptionLoss(engine.prompts.tokenizer, lexicon_of(scenes))

    def of_epoch(self, epoch: int) -> list[Lesson]:
        """Every photo whole, and a new crop of each that has boxes, shuffled."""
        lessons = [Lesson(scene, View(scene.photo), self.anchors[scene.photo.digest], epoch) for scene in self.scenes]
        crops = (cropped(scene, rng_for(scene.photo.name, "crop", self.seed, epoch)) for scene in self.scenes)
        lessons += [Lesson(*crop, None, epoch) for crop in crops if crop]
        return random.Random(seed_of(self.seed, epoch)).sample(lessons, len(lessons))

    def loss(self, lesson: Lesson, prefix: Prefix) -> tuple[Tensor, Tensor]:
        """The lesson's loss, and the mean divergence of its caption's tokens from their targets."""
        engine, scene, anchor = self.engine, lesson.scene, lesson.anchor
        rng = rng_for(scene.photo.name, "lesson", self.seed, lesson.epoch, anchor is None)
        (wording,) = rng.choices(WORDINGS, USUAL_HALF_THE_TIME)
        (suffix,) = rng.choices((self.suffix, *OTHER_SUFFIXES), USUAL_HALF_THE_TIME)
        asked = [
            (wording.format(with_article(name)) + suffix, yes, PRESENCE_WEIGHT)
            for name, yes in self.teacher(scene, rng).items()
        ]
        caption: list[Text] = []
        if anchor:
            held, margin = rng.choice(list(anchor["margins"].items()))
            asked.append((held, yes_probability(margin), HELD_WEIGHT))
            caption.append((anchor["prompt"], anchor["tokens"]))
        questions, wanted, weights = zip(*asked, strict=True)
        hidden = read_along(engine, prefix, [*((question, ()) for question in questions), *caption])
        margins = engine.margin_of(torch.cat(hidden[: len(questions)]))
        loss = binary_cross_entropy_with_logits(
            margins / 2, margins.new_tensor(wanted), margins.new_tensor(weights), reduction="sum"
        )
        if not anchor:
            return loss, loss.new_zeros(())
        of_caption, drift = self.caption_loss(scene, anchor, engine.logits(hidden[-1]))
        return loss + of_caption, drift
