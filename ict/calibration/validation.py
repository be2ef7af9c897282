"""Questions about the held-out calibration photos, by which every setting is chosen."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any

import numpy as np
import torch

from ict.calibration.open_answers import OpenAnswer
from ict.calibration.split import Calibration
from ict.data.chats import Chat
from ict.data.polling import rng_of
from ict.data.questions import SPLITS
from ict.data.scenes import Scene
from ict.data.views import View
from ict.decoding.answering import LOGITS_AT_ONCE, SCORED_PHOTOS
from ict.engine.runner import Engine, checked
from ict.engine.tree import Query
from ict.models.encoder import Prompt
from ict.models.heads import Shift
from ict.runs import workers
from ict.scoring.yes_no import NEITHER, NO, YES, Answers, Array
from ict.steering.card import Figures

Table = list[list[float]]  # [shift][question]


@dataclass(frozen=True)
class YesNoQuestion:
    chat: Chat
    label: bool
    subject: str | None  # the object that it asks about


@dataclass(frozen=True)
class Outcome:
    """One shift's answers to the held-out questions."""

    yes_no: Answers
    log_p: Array  # of each open answer, a token
    exact: Array  # 1 for each open answer that greedy decoding would write

    @property
    def margins(self) -> Array:
        assert self.yes_no.margins is not None
        return self.yes_no.margins

    def metrics(self) -> Figures:
        figures = self.yes_no.metrics() if len(self.margins) else {}
        if len(self.log_p):
            figures["open_answers"] = len(self.log_p)
            figures["exact_match"] = float(self.exact.mean())
            figures["answer_probability"] = float(np.exp(self.log_p).mean())
        return figures


def with_open_answers(score: float | None, figures: Figures) -> float:
    """The mean of a score on the yes/no questions and the open answers' probability, weighted by their numbers."""
    yes_no, others = figures.get("n") or 0, figures.get("open_answers") or 0
    if not others:
        return score or 0.0
    return (yes_no * (score or 0.0) + others * (figures["answer_probability"] or 0.0)) / (yes_no + others)


def merit(figures: Figures) -> float:
    """Telling present from absent, which no yes-bias changes. Within objects, no prior about them does either."""
    pooled = figures.get("auroc")
    if pooled is None:  # the yes/no questions, if any, all have one answer
        return with_open_answers(figures.get("accuracy"), figures)
    return with_open_answers((pooled + (figures["auroc_within_objects"] or pooled)) / 2, figures)


def _yes_no_questions(calibration: Calibration, scene: Scene) -> list[YesNoQuestion]:
    wording, seed, view = calibration.wording, calibration.settings.seed, View(scene.photo)
    objects = [item for split in SPLITS for item in calibration.poll.objects(scene, split, seed)]
    if not objects and (names := [*scene.boxes, *scene.absent]):  # all are present, or all absent
        name = rng_of(scene.photo, "poll", seed).choice(names)
        objects = [(name, name in scene.boxes)]
    questions = [YesNoQuestion(wording.presence(view, name), label, name) for name, label in objects]
    for row in scene.answered:
        if isinstance(row.answer, bool):
            questions.append(YesNoQuestion(wording.asking(view, row), row.answer, row.subject))
    return questions


class Validation:
    """POPE's three splits, built from the held-out photos and pooled, and the user's own rows about those photos."""

    def __init__(self, calibration: Calibration) -> None:
        self.scenes, self.wording = calibration.held_out, calibration.wording
        self.batches = list(batched(self.scenes, SCORED_PHOTOS))
        self.asked = {scene.photo.digest: _yes_no_questions(calibration, scene) for scene in self.scenes}
        self.objects = [question.subject for asked in self.asked.values() for question in asked]
        self.labels = np.array([question.label for asked in self.asked.values() for question in asked], dtype=bool)

    @torch.no_grad()
    def run(self, engine: Engine, batches: Sequence[Sequence[Scene]], shifts: Sequence[Shift | None]) -> Iterator[Any]:
        """For each batch, four tables as JSON: margins and verdicts, then open answers' log_p and exactness."""
        yes_no = [[one.chat for scene in batch for one in self.asked[scene.photo.digest]] for batch in batches]
        others = [self._open_questions(batch) for batch in batches]
        chats = [own + [chat for chat, _ in rows] for own, rows in zip(yes_no, others, strict=True)]
        for own, rows, prompts in zip(yes_no, others, engine.prompts(chats), strict=True):
            yield [*_score_yes_no(engine, prompts, own, shifts), *_score_open(engine, prompts, rows, shifts)]

    def _open_questions(self, scenes: Sequence[Scene]) -> list[tuple[Chat, str]]:
        return [
            (self.wording.asking(View(scene.photo), row), row.answer)
            for scene in scenes
            for row in scene.answered
            if isinstance(row.answer, str)
        ]

    def outcomes(self, batches: Sequence[Any]) -> list[Outcome]:
        """One entry per shift, from what `run` gave for every batch, in order."""
        tables = [np.concatenate(parts, axis=-1) for parts in zip(*batches, strict=True)]
        return [
            Outcome(Answers(self.labels, said.astype(int), margins, self.objects), log_p, exact)
            for margins, said, log_p, exact in zip(*tables, strict=True)
        ]

    def validate(self, engine: Engine, shift: Shift) -> Outcome:
        """One shift on all the photos, divided among the processes."""
        return self.outcomes(workers.gather(list(self.run(engine, workers.share(self.batches), [shift]))))[0]


def _score_yes_no(
    engine: Engine, prompts: Mapping[Chat, Prompt], chats: Sequence[Chat], shifts: Sequence[Shift | None]
) -> list[Table]:
    if not chats:
        return [[[] for _ in shifts]] * 2
    verdicts = torch.full((engine.model.get_output_embeddings().out_features,), NEITHER, device=engine.device)
    verdicts[engine.format.yes], verdicts[engine.format.no] = YES, NO
    places = {chat: place for place, chat in enumerate(dict.fromkeys(chats))}  # the splits share questions
    hidden = engine.last_hidden([Query(prompts[chat], shift) for shift in shifts for chat in places])
    margins, said = [], []
    for block in hidden.split(LOGITS_AT_ONCE):
        logits = checked(engine.logits(block))
        margins.append(engine.margin(logits))
        said.append(verdicts[logits.max(-1).indices])
    order = [places[chat] for chat in chats]
    return [torch.cat(found).view(len(shifts), -1)[:, order].tolist() for found in (margins, said)]


def _score_open(
    engine: Engine, prompts: Mapping[Chat, Prompt], rows: Sequence[tuple[Chat, str]], shifts: Sequence[Shift | None]
) -> list[Table]:
    answers = [(prompts[chat], OpenAnswer.of(engine, chat, text)) for chat, text in rows]
    queries = [Query(prompt, shift, answer.tokens) for shift in shifts for prompt, answer in answers]
    states = engine.teacher_force(queries) if queries else []
    scores = [
        [float(value) for value in answer.score(engine, checked(hidden))]
        for (_, answer), hidden in zip(answers * len(shifts), states, strict=True)
    ]
    return np.reshape(scores, (len(shifts), len(rows), 2)).transpose(2, 0, 1).tolist()
