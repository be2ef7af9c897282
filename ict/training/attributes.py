"""Examples that ask how many of an object there are, and what colour it has."""

import random
from dataclasses import dataclass

from ict.calibration.attributes import COLOURS, Claims, colours_in, count_claims
from ict.data.objects import plural, with_article
from ict.training.examples import Draw, Example, Sample, TrainingData, YesNo


@dataclass(frozen=True)
class Attributes:
    weight: float = 1 / 3  # of one question
    caution: float = 0.4  # a yes takes odds of 3 to 2. These claims are hard, so much more would always give no
    counts: tuple[str, ...] = (
        "Are there exactly {number} {things} in the image?",
        "Does the photo show {number} {things}?",
        "Do you see just {number} {things} in this picture?",
    )
    colours: tuple[str, ...] = (
        "Is there {a_colour} {name} in the image?",
        "Is the {name} {colour}?",
        "Is the color of the {name} {colour}?",
    )
    unrelated: float = 0.25  # how often a photo is also asked about an object that it does not show

    def prepare(self, data: TrainingData) -> Draw:
        colours = colours_in(data.engine, data.scenes, data.wording, data.stage("colours"))

        def claims(sample: Sample, rng: random.Random) -> Claims:
            scene = sample.scene
            found = count_claims(scene, rng.choice(self.counts), rng)
            if coloured := colours.get(scene.photo.digest):
                found |= coloured.claims(rng.choice(self.colours), rng)
            if found and scene.absent and rng.random() < self.unrelated:
                name, colour = rng.choice(scene.absent), rng.choice(COLOURS)
                words = {"name": name, "things": plural(name), "colour": colour, "a_colour": with_article(colour)}
                found[rng.choice([*self.counts, self.colours[0]]).format(number="two", **words)] = False
            return found

        def draw(sample: Sample, rng: random.Random) -> list[Example]:
            wording = data.wording
            return [
                Example(wording.chat(sample.view, text + wording.suffix), YesNo(true, self.weight, self.caution))
                for text, true in (claims(sample, rng) if sample.is_whole else {}).items()
            ]

        return draw
