"""Scores for questions of any kind that have one short answer."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ict.data.answer_keys import AnswerKey
from ict.data.answers import Answer, join, read_answers
from ict.data.fields import Fields
from ict.data.qa import QaFile, read_qa
from ict.errors import IctError
from ict.scoring.replies import contains, read_reply
from ict.scoring.yes_no import Array

NO_CATEGORY = "(none)"


class QaScores:
    """A reply that cannot be read is wrong, and is neither a false yes nor a false no."""

    def __init__(self, keys: Sequence[AnswerKey], replies: Sequence[str]) -> None:
        self.keys, self.replies = keys, replies
        self.read, right = zip(*map(read_reply, replies, keys), strict=True)
        self.right = np.array(right)
        self.unparsed = np.array([one is None for one in self.read])
        self.kinds = np.array([key.kind for key in keys])
        has_categories = any(key.category for key in keys)
        self.categories = _members([key.category or NO_CATEGORY for key in keys]) if has_categories else {}
        self._truly = {
            word: np.array([key.kind == "yes/no" and word in key.answers for key in keys]) for word in ("yes", "no")
        }

    def __call__(self, weights: Array | None = None) -> dict[str, float | None]:
        """Each error is a share of the yes/no questions on which it can be made."""
        weights = np.ones(len(self.right)) if weights is None else weights
        mistaken = ~self.right & ~self.unparsed
        return {
            "accuracy": share(self.right, weights),
            "false_yes": share(mistaken, weights * self._truly["no"]),
            "false_no": share(mistaken, weights * self._truly["yes"]),
        }

    def by_category(self, weights: Array | None = None) -> dict[str, float | None]:
        """Each one's accuracy."""
        if not self.categories:
            return {}
        weights = np.ones(len(self.right)) if weights is None else weights
        right, asked = (np.bincount(self._category_numbers, one).tolist() for one in (weights * self.right, weights))
        return {name: right[i] / asked[i] if asked[i] else None for i, name in enumerate(self.categories)}

    @cached_property
    def _category_numbers(self) -> Array:
        numbers = {name: number for number, name in enumerate(self.categories)}
        return np.array([numbers[key.category or NO_CATEGORY] for key in self.keys])

    def counts(self, members: Array | None = None) -> dict[str, int]:
        """A near miss is a wrong text that contains the answer, as "It is red" does "red"."""
        members = np.ones(len(self.right), bool) if members is None else members
        counts = {"unparsed": int((self.unparsed & members).sum())}
        if (texts := members & (self.kinds == "text")).any():
            wrong = np.flatnonzero(texts & ~self.right).tolist()
            counts["near_misses"] = sum(
                any(contains(self.replies[i], one) for one in self.keys[i].answers) for i in wrong
            )
        return counts

    def metrics(self) -> dict[str, Any]:
        def figures(members: Array) -> dict[str, Any]:
            return {"n": int(members.sum()), **self(members.astype(float)), **self.counts(members)}

        groups = {"categories": self.categories, "kinds": _members(self.kinds.tolist())}
        parts = {title: {name: figures(members) for name, members in one.items()} for title, one in groups.items()}
        return figures(np.ones(len(self.right), bool)) | parts


def share(mask: Array, weights: Array) -> float | None:
    return float(weights @ mask / weights.sum()) if weights.any() else None


def _members(names: Sequence[str]) -> dict[str, Array]:
    column = np.array(names)
    return {name: column == name for name in dict.fromkeys(names)}


def parts_of(name: str, metrics: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """A table's rows for one file: the whole, then its categories, or else its kinds if it has several."""
    parts = metrics["categories"] or (metrics["kinds"] if len(metrics["kinds"]) > 1 else {})
    return {name: metrics} | {f"{name}: {part}": figures for part, figures in parts.items()}


def pair_qa(questions: Path, file: QaFile, answers: Path, given: Fields, subset: bool) -> list[Answer]:
    """Each question's answer. `file` was read from `questions`."""
    if questions.resolve() == answers.resolve():
        return read_answers(answers, replace(file.fields, reply=given.reply), verdicts=False).answers
    found = read_answers(answers, Fields(given.id, reply=given.reply), verdicts=False)
    paired = join(file.questions, found, subset)
    suspect = found.fields.reply == "answer" and not given.reply and not found.has_labels
    if suspect and QaScores([one.key for one in file.questions], [one.text for one in paired]).right.all():
        raise IctError(
            f"In {answers}, 'answer' is right on every row, so it may hold the true answers. "
            "Name the field with the model's replies with --reply-field."
        )
    return paired


def score_qa(
    questions: str | Path,
    answers: str | Path | None = None,
    subset: bool = False,
    *,
    category_field: str | None = None,
    reply_field: str | None = None,
    label_field: str | None = None,
    question_field: str | None = None,
    id_field: str | None = None,
) -> dict[str, Any]:
    """Score answers to your own questions, overall and under `categories` and `kinds`.

    Without `answers`, the question file holds the replies too. `subset` allows answers to other questions.
    `reply_field` names a field of the answers, `id_field` applies to each file that has it, and the others name
    fields of the questions.
    """
    given = Fields(id_field, None, question_field, label_field, reply_field)
    file = read_qa(Path(questions), given if answers is None else replace(given, reply=None), category_field, False)
    paired = pair_qa(Path(questions), file, Path(answers or questions), given, subset)
    return QaScores([one.key for one in file.questions], [one.text for one in paired]).metrics()
