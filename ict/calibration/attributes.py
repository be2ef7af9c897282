"""True and false claims about counts and colours. Counts come from boxes, and colours are model-labelled."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from ict.calibration.split import Wording
from ict.data.chats import Chat
from ict.data.objects import plural, with_article
from ict.data.photos import Box
from ict.data.scenes import Scene
from ict.data.views import View
from ict.decoding.answering import SCORED_PHOTOS
from ict.engine.runner import Engine
from ict.engine.tree import Query
from ict.runs import journal

Claims = dict[str, bool]  # questions, each with its true answer
NUMBERS = {1: "one", 2: "two", 3: "three", 4: "four", 5: "five"}
COLOURS = ("red", "blue", "green", "yellow", "white", "black", "brown", "orange", "pink", "purple", "gray")
COUNTED_AREA, COLOURED_AREA = 0.005, 0.015  # of a box, as a share of the photo
SURE, UNLIKELY = 0.5, 0.03  # a colour's probability among all of them


def _area(box: Box) -> float:
    return (box[2] - box[0]) * (box[3] - box[1])


def counts_in(scene: Scene) -> dict[str, int]:
    """Of the objects that are few, and all large enough to see."""
    if scene.detected:
        return {}
    return {
        name: len(boxes)
        for name, boxes in scene.boxes.items()
        if 0 < len(boxes) < max(NUMBERS) and name not in scene.partly_boxed and min(map(_area, boxes)) > COUNTED_AREA
    }


def count_claims(scene: Scene, template: str, rng: random.Random) -> Claims:
    """The right count of one object, and a wrong one. The template has {number} and {things}."""
    if not (counts := counts_in(scene)):
        return {}
    (name,) = rng.choices(list(counts), [count**2 for count in counts.values()])  # most objects come alone
    right = counts[name]
    others = [count for count in NUMBERS if count != right]
    (wrong,) = rng.choices(others, [count**-2 for count in others])  # as often as each is true, so no prior pays
    return {
        template.format(number=NUMBERS[count], things=name if count == 1 else plural(name)): count == right
        for count in (right, wrong)
    }


@dataclass(frozen=True)
class Coloured:
    name: str
    colour: str
    unlikely: list[str]  # colours that it surely lacks, each as often as it is some other object's colour

    def claims(self, template: str, rng: random.Random) -> Claims:
        """The template has {name}, and {colour} or {a_colour}."""
        return {
            template.format(name=self.name, colour=colour, a_colour=with_article(colour)): colour == self.colour
            for colour in (self.colour, rng.choice(self.unlikely))
        }


def _lone_object(scene: Scene) -> tuple[str, Box] | None:
    lone = [(name, boxes[0]) for name, boxes in scene.boxes.items() if len(boxes) == 1]
    lone = [(name, box) for name, box in lone if name != "person" and name not in scene.partly_boxed]
    return max((one for one in lone if _area(one[1]) > COLOURED_AREA), key=lambda one: _area(one[1]), default=None)


def colours_in(engine: Engine, scenes: Sequence[Scene], wording: Wording, folder: Path) -> dict[str, Coloured]:
    """By a photo's digest, the colour of its largest lone object, if the unsteered model is sure of it up close."""
    names, chats = {}, {}
    for scene in scenes:
        if lone := _lone_object(scene):
            names[scene.photo.digest], box = lone
            question = f"What color is the {lone[0]}? Answer with one word."
            chats[scene.photo.digest] = wording.chat(View(scene.photo, crop=box), question)

    @torch.no_grad()
    def work(batches: Sequence[Sequence[Chat]]) -> Iterator[list[list[float]]]:
        spelled = [(colour, colour.title()) for colour in COLOURS]
        tokens = [[engine.format.answer_tokens(batches[0][0], form)[0] for form in forms] for forms in spelled]
        for batch, prompts in zip(batches, engine.prompts(batches), strict=True):
            logits = engine.logits(engine.last_hidden([Query(prompts[chat]) for chat in batch]))
            yield logits[:, torch.tensor(tokens)].logsumexp(-1).softmax(-1).tolist()

    with engine.tiling(False):
        rows = journal.complete_batches(folder, chats, SCORED_PHOTOS, work, "Labelling colours")
    odds = {photo: dict(zip(COLOURS, row, strict=True)) for photo, row in rows.items()}
    sure = {photo: colour for photo, own in odds.items() for colour in COLOURS if own[colour] > SURE}
    found = {}
    for photo, colour in sure.items():
        if unlikely := [other for other in (*sure.values(), *COLOURS) if odds[photo][other] < UNLIKELY]:
            found[photo] = Coloured(names[photo], colour, unlikely)
    return found
