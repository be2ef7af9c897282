"""Examples from the user's own question and answer rows."""

import random
from dataclasses import dataclass

from torch import Tensor

from ict.calibration.open_answers import OpenAnswer
from ict.data.scenes import AnsweredQuestion
from ict.data.views import View
from ict.engine.runner import Engine
from ict.training.examples import Draw, Example, Loss, Sample, TrainingData, YesNo


@dataclass(frozen=True)
class CrossEntropy:
    """The mean loss a token of a teacher-forced answer, with its end."""

    target: OpenAnswer
    weight: float

    @property
    def answer(self) -> tuple[int, ...]:
        return self.target.tokens

    def loss(self, engine: Engine, hidden: Tensor) -> Loss:
        log_p, _ = self.target.score(engine, hidden)
        return Loss(-self.weight * log_p)


@dataclass(frozen=True)
class AnsweredQuestions:
    weight: float = 1 / 3  # of one row
    most: int = 8  # rows of one photo in an epoch, drawn anew each time

    def prepare(self, data: TrainingData) -> Draw:
        def example(view: View, row: AnsweredQuestion) -> Example:
            chat = data.wording.asking(view, row)
            if isinstance(row.answer, bool):
                return Example(chat, YesNo(float(row.answer), self.weight))
            return Example(chat, CrossEntropy(OpenAnswer.of(data.engine, chat, row.answer), self.weight))

        def draw(sample: Sample, rng: random.Random) -> list[Example]:
            rows = sample.scene.answered  # a crop has none
            return [example(sample.view, row) for row in rng.sample(rows, min(self.most, len(rows)))]

        return draw
