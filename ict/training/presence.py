"""Examples that ask whether an object is there."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from ict.calibration.split import Wording
from ict.data import drawings
from ict.data.objects import with_article
from ict.data.polling import Poll
from ict.data.scenes import Scene
from ict.data.views import View
from ict.training.caution import cautions
from ict.training.examples import Draw, Example, Sample, Teacher, TrainingData, YesNo

MOST_PRESENT = 5


@dataclass(frozen=True)
class Presence:
    weight: float = 1 / 6  # of one question
    wordings: tuple[str, ...] = (
        "Is there {} in the image?",
        "Is there {} in this picture?",
        "Does the photo show {}?",
        "Can you see {}?",
    )
    other_suffixes: tuple[str, ...] = (
        "\nAnswer the question using a single word or phrase.",
        " Yes or no?",
        " Respond with just yes or no.",
        " Say no unless you are sure.",
        "",
    )
    usual_share: float = 0.4  # of the views get the first wording for certain, and as many the fit's own suffix
    cautious: bool = True  # whether to keep the unsteered model's threshold, and not the teacher's
    blank_share: float = 0.1  # of the views are followed by a blank picture, in which their objects are absent
    blanks: tuple[str, ...] = ("snow", "dimgray", "navy", "orange")

    def phrasing(self, wording: Wording, rng: random.Random) -> tuple[str, str]:
        """A template that takes any name, and a suffix."""
        template = self.wordings[0] if rng.random() < self.usual_share else rng.choice(self.wordings)
        return template, wording.suffix if rng.random() < self.usual_share else rng.choice(self.other_suffixes)

    def prepare(self, data: TrainingData) -> Draw:
        blanks = [View(drawings.blank(colour)) for colour in self.blanks]
        caution = cautions(data, [data.wording.suffix, *self.other_suffixes]) if self.cautious else {}

        def draw(sample: Sample, rng: random.Random) -> list[Example]:
            (template, suffix), taught = self.phrasing(data.wording, rng), data.teacher(sample.scene, rng)
            asked = [(sample.view, name, yes) for name, yes in taught.items()]
            if rng.random() < self.blank_share:
                blank = rng.choice(blanks)
                asked += [(blank, name, 0.0) for name in list(taught)[:2]]
            return [
                Example(
                    data.wording.chat(view, template.format(with_article(name)) + suffix),
                    YesNo(yes, self.weight, caution.get(suffix, 0)),
                )
                for view, name, yes in asked
            ]

        return draw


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
