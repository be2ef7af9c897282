"""Examples that ask whether an object is there."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from ict.data.objects import with_article
from ict.data.polling import Poll
from ict.data.scenes import Scene
from ict.training.examples import Draw, Example, Sample, Teacher, TrainingData, YesNo

MOST_PRESENT = 5


@dataclass(frozen=True)
class Presence:
    weight: float = 1 / 8  # of one question
    wordings: tuple[str, ...] = (
        "Is there {} in the image?",
        "Is there {} in this picture?",
        "Does the photo show {}?",
        "Can you see {}?",
    )
    other_suffixes: tuple[str, ...] = ("\nAnswer the question using a single word or phrase.", " Yes or no?", "")
    odds: tuple[int, ...] = (3, 1, 1, 1)  # the usual wording and the fit's own suffix each come half the time

    def prepare(self, data: TrainingData) -> Draw:
        def draw(sample: Sample, rng: random.Random) -> list[Example]:
            (wording,) = rng.choices(self.wordings, self.odds)
            (suffix,) = rng.choices((data.wording.suffix, *self.other_suffixes), self.odds)
            return [
                Example(
                    data.wording.chat(sample.view, wording.format(with_article(name)) + suffix), YesNo(yes, self.weight)
                )
                for name, yes in data.teacher(sample.scene, rng).items()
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
