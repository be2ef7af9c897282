"""AMBER's discriminative scores, in which "no" is the positive class."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ict.data.amber import DIMENSIONS, GENERATIVE, read_amber
from ict.data.answers import Answer, agree, read_answers
from ict.data.fields import Fields
from ict.data.questions import Question, duplicate_ids
from ict.errors import IctError, refuse
from ict.runs import workers
from ict.scoring.parsing import parse, parse_as_amber
from ict.scoring.yes_no import NEITHER, NO, YES, Answers, Array

WHOLE = "discriminative"
SCORED = [dimension for dimension in DIMENSIONS if dimension != GENERATIVE]


def no_as_positive(labels: Array, said: Array, weights: Array | None = None) -> dict[str, Any]:
    """An answer that is neither yes nor no is wrong, and is not a no."""
    rates = Answers(~labels, np.select([said == NO, said == YES], [YES, NO], NEITHER)).rates(weights)
    return {name: rates[name] for name in ("accuracy", "precision", "recall", "f1")}


def members_by_dimension(parts: Sequence[str]) -> dict[str, Array]:
    """Which questions each score is over. The whole needs all three dimensions, as in AMBER's script."""
    groups = {name: DIMENSIONS[name] for name in SCORED if set(DIMENSIONS[name]) & set(parts)}
    if len(groups) == len(SCORED):
        groups = {WHOLE: tuple(part for group in groups.values() for part in group)} | groups
    groups |= {part: (part,) for part in DIMENSIONS["attribute"] if part in parts}
    return {name: np.isin(parts, group) for name, group in groups.items()}


def _script_f1(labels: Array, said: Array, dimension: str) -> float:
    """The script rounds precision and recall first, and pads every denominator. Its F1 can be 0.2 points lower."""
    hits = int(((said == NO) & ~labels).sum())
    precision, recall = (round(100 * hits / (int(among.sum()) + 0.001), 1) / 100 for among in (said == NO, ~labels))
    return round(2 * precision * recall / (precision + recall + (0.001 if dimension == "existence" else 0.0001)), 3)


def amber_metrics(
    parts: Sequence[str], labels: Sequence[Any], replies: Sequence[str], official: bool = False
) -> dict[str, dict[str, Any]]:
    """By dimension. The `official_` figures are what AMBER's script prints for these very replies."""
    truth, theirs = np.array(labels, bool), np.array([*map(parse_as_amber, replies)])
    said = theirs if official else np.array([*map(cache(parse), replies)])
    return {
        name: {
            "n": int(members.sum()),
            **no_as_positive(truth[members], said[members]),
            "unparsed": int((said[members] == NEITHER).sum()),
            "official_accuracy": no_as_positive(truth[members], theirs[members])["accuracy"],
            "official_f1": _script_f1(truth[members], theirs[members], name),
        }
        for name, members in members_by_dimension(parts).items()
    }


def pair_amber(
    parts: Mapping[str, Sequence[Question]], path: Path, fields: Fields, partial: bool
) -> list[tuple[str, Question, Answer]]:
    """Each answered yes/no question, after its part. A dimension is answered wholly or not at all, unless `partial`."""
    file = read_answers(path, fields)
    if not file.fields.id:
        raise IctError(f"The rows of {path} need AMBER's ids. Name the field that has them with --id-field.")
    questions = {question.id: question for found in parts.values() for question in found}
    answers = {answer.id: answer for answer in file.answers}
    problems = duplicate_ids((answer.where, str(answer.id)) for answer in file.answers)
    for key, answer in answers.items():
        if key is None or key not in questions:
            problems.append(f"{answer.where}: AMBER has no id {key}")
        elif answer.prompt and questions[key].label is not None and not agree(questions[key], answer):
            asked = f"{questions[key].text!r} of {questions[key].image}"
            problems.append(f"{answer.where}: the id {key} asks {asked}, but this row answers another question")
    refuse(f"Fix {path}:", problems)
    for dimension in () if partial else SCORED:
        ids = [question.id for part in DIMENSIONS[dimension] for question in parts.get(part, ())]
        if len(missing := [f"the id {key}" for key in ids if key not in answers]) < len(ids):
            heading = f"{path} lacks {len(missing):,} of the {len(ids):,} answers on {dimension}."
            refuse(f"{heading} Add them, or score the rest with --partial:", missing)
    paired = [
        (part, question, answers[question.id])
        for part, found in parts.items()
        for question in found
        if part != GENERATIVE and question.id in answers
    ]
    if not paired:
        raise IctError(f"{path} answers no discriminative question. Score captions with AMBER's own script.")
    if len(paired) < len(answers):
        workers.say(f"Captions are left to AMBER's own script: {len(answers) - len(paired):,}")
    return paired


def score_amber(
    data: str | Path,
    answers: str | Path,
    official: bool = False,
    partial: bool = False,
    *,
    reply_field: str | None = None,
    id_field: str | None = None,
) -> dict[str, dict[str, Any]]:
    """Score answers to AMBER's discriminative questions by dimension, with "no" as the positive class.

    `data` is AMBER's data folder. `official` accepts only the replies "Yes" and "No", as AMBER's script does, and
    `partial` scores a dimension although some of its answers are missing.
    """
    paired = pair_amber(read_amber(Path(data)), Path(answers), Fields(id_field, reply=reply_field), partial)
    parts, questions, replies = zip(*paired, strict=True)
    return amber_metrics(parts, [one.label for one in questions], [one.text for one in replies], official)
