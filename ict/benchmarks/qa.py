"""Your own questions with their answers: text, numbers, multiple choice and yes/no."""

import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

from ict.benchmarks.base import (
    Answered,
    Benchmark,
    Column,
    Dataset,
    Entry,
    Scorer,
    distinct_sets,
    fixed_and_broken,
    listed_item,
    with_photos,
)
from ict.benchmarks.settings import CompareQuestionsSettings, EvalQuestionsSettings
from ict.benchmarks.yes_no import YesNoSettings, harms
from ict.data.answer_keys import AnswerKey
from ict.data.chats import Chat, Message
from ict.data.prompts import PHOTO_MARK, Turn, without_marks
from ict.data.qa import QaQuestion, read_qa
from ict.data.views import View
from ict.scoring.intervals import Comparison
from ict.scoring.qa import QaScores, pair_qa, parts_of
from ict.scoring.results import YES_BIAS, Item, Results
from ict.scoring.yes_no import Array
from ict.settings import YES_NO_SUFFIX, Settings, option

INSTRUCTIONS = {
    "yes/no": YES_NO_SUFFIX,
    "number": "\nAnswer with a single number.",
    "choice": "\nAnswer with the option's letter.",
    "text": "\nAnswer with a single word or phrase.",
}


class CategorySettings(Settings):
    category_field: str | None = option(None, "The field to score by. Default: category.")


class QaSettings(CategorySettings, YesNoSettings, EvalQuestionsSettings):
    pass


class CompareQaSettings(CategorySettings, CompareQuestionsSettings):
    pass


def _question(entry: Entry) -> QaQuestion:
    assert isinstance(entry.question, QaQuestion)
    return entry.question


def _messages(turns: Sequence[Turn], views: Sequence[View]) -> tuple[Message, ...]:
    """The photos stand where the user's turns mark them, if each has a mark, and otherwise before the first."""
    if sum(turn.text.count(PHOTO_MARK) for turn in turns if turn.role == "user") != len(views):
        turns = [Turn(role, without_marks(text)) for role, text in turns]
        first = [turn.role for turn in turns].index("user")
        turns[first] = Turn("user", PHOTO_MARK * len(views) + turns[first].text)
    waiting, messages = iter(views), []
    for role, text in turns:
        pieces = re.split(rf"\n?({PHOTO_MARK})\n?", text) if role == "user" else [text]
        parts = (next(waiting) if role == "user" and piece == PHOTO_MARK else piece for piece in pieces if piece)
        messages.append(Message(role, tuple(parts)))
    return tuple(messages)


class Qa(Benchmark):
    title = "Questions and answers"
    summary = "Your own questions: exact match, numbers, multiple choice and yes/no."
    settings = QaSettings
    compare_settings = CompareQaSettings
    columns = (
        Column("accuracy", compared=True),
        Column("false_yes", compared=True),
        Column("false_no", compared=True),
        Column("unparsed"),
        Column("near_misses"),
    )

    def load(self, settings: QaSettings) -> Dataset:
        sets = distinct_sets(
            {path.stem: read_qa(path, settings.fields, settings.category_field).questions} for path in settings.files
        )
        entries = with_photos(sets, settings.images, settings.limit, settings.seed)
        return Dataset([replace(entry, truth=asdict(_question(entry).key)) for entry in entries])

    def read_answered(self, settings: CompareQaSettings) -> Answered:
        questions, *files = settings.files
        file = read_qa(questions, replace(settings.fields, reply=None), settings.category_field, photos=False)
        answers = {path: pair_qa(questions, file, path, settings.fields, settings.subset) for path in files}
        return Answered([listed_item(questions.stem, one, asdict(one.key)) for one in file.questions], answers)

    def instruction(self, entry: Entry) -> str:
        return INSTRUCTIONS[_question(entry).key.kind]

    def chat(self, entry: Entry, instructed: Callable[[str], str]) -> Chat:
        """Only the last turn is scored, so only that one is told how to answer."""
        question = _question(entry)
        first, *later = (*question.turns[:-1], instructed(question.last_turn))
        messages = _messages([*question.history, Turn("user", first)], [*map(View, entry.photos)])
        return Chat(messages, tuple(map(without_marks, later)))

    def _scores(self, results: Results, method: str, members: Sequence[int] | None = None) -> QaScores:
        members = members or range(len(results.items))
        keys = [AnswerKey.from_json(results.items[index].truth) for index in members]
        return QaScores(keys, [results.responses[method][index].text for index in members])

    def scorer(self, results: Results, method: str) -> Scorer:
        scores = self._scores(results, method)

        def figures(weights: Array | None) -> dict[str, float | None]:
            return scores(weights) | {f"accuracy: {name}": one for name, one in scores.by_category(weights).items()}

        return figures

    def counts(self, results: Results, method: str) -> dict[str, int]:
        return self._scores(results, method).counts()

    def metrics(self, results: Results, method: str) -> dict[str, Any]:
        return {name: self._scores(results, method, members).metrics() for name, members in results.sets.items()}

    def breakdown(self, results: Results, method: str) -> dict[str, dict[str, Any]]:
        files = self.metrics(results, method).items()
        return {part: figures for name, metrics in files for part, figures in parts_of(name, metrics).items()}

    def remarks(self, results: Results, method: str) -> list[dict[str, Any]]:
        scores = self._scores(results, method)
        rows = zip(scores.keys, scores.read, scores.right.tolist(), strict=True)
        return [
            {"kind": key.kind, "expected": key.answers, "read_as": read, "right": right} for key, read, right in rows
        ]

    def examples(self, results: Results, baseline: str, method: str) -> dict[str, Array]:
        return fixed_and_broken(*(self._scores(results, name).right for name in (baseline, method)))

    def truth(self, item: Item) -> str:
        return " or ".join(item.truth["answers"])

    def verdict(self, row: Comparison, baseline: Comparison, photos: int) -> str:
        verdict, gaps = super().verdict(row, baseline, photos), row.against[baseline.method]
        if gaps["accuracy"].sign > 0 and YES_BIAS in row.against and row.against[YES_BIAS]["accuracy"].sign <= 0:
            verdict += ", but is not clearly above a yes-bias"
        return harms(gaps) + verdict
