"""Yes/no questions on count, colour and place, held at the unsteered model's margin.

Without them, a gain on presence pushes every other question toward yes.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ict.data.objects import with_article
from ict.data.polling import rng_of
from ict.data.scenes import Scene
from ict.data.views import View
from ict.decoding.answering import SCORED_PHOTOS
from ict.engine.tree import Query
from ict.runs import journal
from ict.training.examples import Draw, Example, Sample, TrainingData, YesNo, yes_probability


@dataclass(frozen=True)
class OtherQuestions:
    weight: float = 1 / 3
    colours: tuple[str, ...] = ("red", "blue", "green", "yellow", "white", "black", "brown")
    places: tuple[str, ...] = ("to the left of", "to the right of", "above", "below", "behind")

    def questions(self, scene: Scene, rng: random.Random) -> list[str]:
        names = list(scene.boxes) or ["object"]
        name, other = rng.sample(names, 2) if len(names) > 1 else (*names, "center")
        return [
            rng.choice(
                [f"Is there just one {name} in the image?", f"Are there {rng.choice(['two', 'three'])} {name}s?"]
            ),
            f"Is there {with_article(rng.choice(self.colours))} {name} in the image?",
            f"Is the {name} {rng.choice(self.places)} the {other}?",
        ]

    def prepare(self, data: TrainingData) -> Draw:
        engine, wording = data.engine, data.wording
        chats = {
            scene.photo.digest: [
                wording.chat(View(scene.photo), question + wording.suffix)
                for question in self.questions(scene, rng_of(scene.photo, "other questions", data.seed))
            ]
            for scene in data.scenes
        }

        def margins(batches: Sequence[Sequence[str]]) -> Iterator[list[list[float]]]:
            asked = [[chat for photo in batch for chat in chats[photo]] for batch in batches]
            for batch, own, prompts in zip(batches, asked, engine.prompts(asked), strict=True):
                hidden = engine.last_hidden([Query(prompts[chat]) for chat in own])
                yield engine.margin_of(hidden).view(len(batch), -1).tolist()

        photos = {photo: photo for photo in chats}
        reference = journal.complete_batches(data.stage("margins", self), photos, SCORED_PHOTOS, margins, "Asking")

        def draw(sample: Sample, rng: random.Random) -> list[Example]:
            if not sample.is_whole:
                return []
            photo = sample.scene.photo.digest
            chat, margin = rng.choice(list(zip(chats[photo], reference[photo], strict=True)))
            return [Example(chat, YesNo(yes_probability(margin), self.weight))]

        return draw
