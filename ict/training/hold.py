"""Prompts of many kinds, on which the steered model must answer as the unsteered one does.

Without them, a gain on objects costs multiple choice and pushes every other question toward yes.
"""

import random
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ict.calibration.attributes import COLOURS, counts_in
from ict.data import drawings
from ict.data.chats import Chat, Message
from ict.data.objects import COCO_NAMES, plural, with_article
from ict.data.polling import rng_of
from ict.data.scenes import Scene
from ict.data.short_answers import lettered
from ict.data.views import View
from ict.training.examples import Draw, Example, Sample, TrainingData
from ict.training.references import ForwardKl, ReferenceOutput, reference_outputs, with_rest

OPEN = (
    "Where was this taken?",
    "What time of day is it?",
    "What is the weather like?",
    "What is happening here?",
    "What might happen next?",
    "Suggest a title for this photo.",
    "What is the {name} used for?",
    "What is the {name} made of?",
    "Where is the {name}?",
    "What color is the {name}?",
    "How many {names} are there?",
    "Why would someone take this photo?",
    "Is there any text in the image? What does it say?",
)
POLAR = (
    "Was this taken outdoors?",
    "Is it daytime?",
    "Is this photo blurry?",
    "Is this a painting?",
    "Is the {name} large?",
    "Is the {name} to the left of the {other}?",
    "Is the {name} above the {other}?",
    "Is the {name} behind the {other}?",
)
ATTRIBUTES = ("Are there two {names}?", "Is there just one {name}?", "Is the {name} {colour}?")
BREVITY = ("", "", " Answer briefly.", "\nAnswer the question using a single word or phrase.")
CHOICES = (
    "Which of the following is in the image?\n{}\nAnswer with the letter.",
    "Question: What is shown in the photo?\nChoices:\n{}\nAnswer with the option's letter from the given choices.",
    "Pick the object that you can see.\n{}",
    "What does the picture show?\nOptions:\n{}\nAnswer with the option's letter.",
)
TWO_PHOTOS = (
    "Which image shows {a_name}, the first or the second?",
    "Which photo has {a_name}?\nA. Photo 1\nB. Photo 2\nAnswer with the letter.",
    "What is the difference between the two images?",
    "Describe the second image.",
)
TEXTS = (
    "What is {a_name}?",
    "Translate the word '{name}' into French.",
    "Which is larger, {a_name} or {an_other}?",
    "Write a sentence about {a_name}.",
    "What is {number} times 3?",
    "Spell the word '{other}'.",
)
READING = ("What does the text say?", "Read the text in the image.", "What is written here?")
SIGNS = "EXIT open Sale coffee STOP hotel Market 2047 bakery DANGER museum Route 66 taxi welcome PARKING"


@dataclass(frozen=True)
class Hold:
    weight: float = 1.0  # of one token
    length: int = 5  # tokens of each answer. Some models put "Answer:" before a letter
    reading_share: float = 0.15  # of the photos get a word drawn on them, which costs a pass of the vision tower

    def chats(self, scene: Scene, data: TrainingData, polar: tuple[str, ...]) -> Iterator[Chat]:
        """A choice, an open question, a yes/no question, and one of the rarer kinds."""
        rng, view, wording = rng_of(scene.photo, "hold", data.seed), View(scene.photo), data.wording
        name, other = rng.choice([*scene.boxes] or ["object"]), rng.choice([*scene.boxes, "center"])
        words = {"name": name, "names": plural(name), "a_name": with_article(name), "colour": rng.choice(COLOURS)}
        words |= {"other": other, "an_other": with_article(other), "number": str(rng.randint(2, 12))}

        def worded(templates: tuple[str, ...]) -> str:
            return rng.choice(templates).format(**words)

        options = rng.sample([name, *rng.sample(scene.absent if len(scene.absent) > 2 else COCO_NAMES, 3)], 4)
        yield wording.chat(view, rng.choice(CHOICES).format(lettered(options)))
        yield wording.chat(view, worded(OPEN) + rng.choice(BREVITY))
        yield wording.chat(view, worded(polar) + rng.choice([wording.suffix, *BREVITY[1:]]))
        if rng.random() < self.reading_share:
            ink, paper = rng.sample(["yellow", "navy"], 2)
            sign = drawings.with_word(scene.photo, rng.choice(SIGNS.split()), rng, ink, paper)
            yield wording.chat(View(sign), rng.choice(READING))
        kind = rng.choice(["text", "turns"] if data.engine.family.reads_question else ["text", "turns", "photos"])
        if kind == "text":
            messages = [Message("user", (worded(TEXTS),))]
        elif kind == "turns":
            messages = [
                Message("user", (view, "What is this?")),
                Message("assistant", (f"It shows {words['a_name']}.",)),
            ]
            messages.append(Message("user", (worded(OPEN) + rng.choice(BREVITY),)))
        else:
            views = rng.sample([view, View(rng.choice(data.scenes).photo)], 2)
            messages = [Message("user", (*views, worded(TWO_PHOTOS)))]
        yield Chat(tuple(messages)).with_system(wording.system)

    def objective(self, reference: ReferenceOutput) -> ForwardKl:
        target = with_rest(torch.tensor(reference.log_p))
        weights = torch.full((len(target),), self.weight)
        return ForwardKl(tuple(reference.tokens), torch.tensor(reference.candidates), target, weights)

    def prepare(self, data: TrainingData) -> Draw:
        polar = POLAR if any(map(counts_in, data.scenes)) else POLAR + ATTRIBUTES  # held unless they are taught
        by_photo = {scene.photo.digest: list(self.chats(scene, data, polar)) for scene in data.scenes}
        chats = {f"{photo} {index}": chat for photo, own in by_photo.items() for index, chat in enumerate(own)}
        references = reference_outputs(data, chats, self.length, "Asking the unsteered model")

        def draw(sample: Sample, rng: random.Random) -> list[Example]:
            photo = sample.scene.photo.digest
            own = enumerate(by_photo[photo] if sample.is_whole else [])
            return [Example(chat, self.objective(references[f"{photo} {index}"])) for index, chat in own]

        return draw
