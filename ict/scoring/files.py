"""Scoring any tool's answer files."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ict.data.answers import Answer, AnswerFile, join, read_answers
from ict.data.fields import ROW_NUMBERS, Fields, parse_label
from ict.data.ids import read_ids
from ict.data.mme import read_results
from ict.data.objects import Lexicon, object_asked
from ict.data.questions import Question, duplicate_ids, read_questions
from ict.data.tables import as_id
from ict.errors import IctError, refuse
from ict.runs import workers
from ict.scoring.chair import ChairScores, Key, Truth
from ict.scoring.mme import GROUPS, MmeScores
from ict.scoring.parsing import Parser, parse, parse_as_mme, parse_as_pope
from ict.scoring.results import Response
from ict.scoring.wordnet import WordnetLexicon
from ict.scoring.yes_no import Answers, Array

TOO_MANY_TO_BE_ALL_RIGHT = 50


def margins_of(replies: Sequence[Answer | Response]) -> Array | None:
    """Margins count only if every row has one."""
    if any(reply.margin in (None, "") for reply in replies):
        return None
    try:
        return np.asarray_chkfinite([reply.margin for reply in replies], dtype=float)
    except (TypeError, ValueError) as error:
        raise IctError(f"Every margin must be a finite number with a decimal point: {error}.") from error


def yes_no_answers(
    labels: Sequence[Any], prompts: Sequence[str], replies: Sequence[Answer | Response], parser: Parser = parse
) -> Answers:
    said = {text: parser(text) for text in {reply.text for reply in replies}}
    objects = {prompt: object_asked(prompt) for prompt in set(prompts)}
    return Answers(
        np.array(labels, bool),
        np.array([said[reply.text] for reply in replies]),
        margins_of(replies),
        [objects[p] for p in prompts],
    )


def pope_metrics(
    labels: Sequence[Any], prompts: Sequence[str], replies: Sequence[Answer | Response], official: bool = False
) -> dict[str, Any]:
    """By ict's parser unless `official`; the official rule's accuracy and F1 stand beside them either way."""
    ours, theirs = (yes_no_answers(labels, prompts, replies, parser).metrics() for parser in (parse, parse_as_pope))
    beside = {"unparsed": ours["unparsed"], "official_accuracy": theirs["accuracy"], "official_f1": theirs["f1"]}
    return (theirs if official else ours) | beside


def score_pope(
    questions: str | Path,
    answers: str | Path | None = None,
    official: bool = False,
    subset: bool = False,
    split: str | None = None,
    *,
    reply_field: str | None = None,
    label_field: str | None = None,
    question_field: str | None = None,
    id_field: str | None = None,
) -> dict[str, Any]:
    """Score answers to yes/no questions. Without `answers`, the question file holds the replies too.

    `official` reads replies by POPE's own rule, `subset` allows answers to other questions, and `split` picks one of
    several in the question file. `reply_field` names a field of the answers, `label_field` and `question_field` name
    fields of the questions, and `id_field` applies to each file that has it.
    """
    fields = Fields(id_field, None, question_field, label_field, reply_field)
    asked, paired = pair_pope(Path(questions), Path(answers or questions), fields, subset, split)
    return pope_metrics([q.label for q in asked], [q.text for q in asked], paired, official)


def pair_pope(
    questions: Path, answers: Path, given: Fields, subset: bool, split: str | None
) -> tuple[list[Question], list[Answer]]:
    """The questions that are scored, and each one's answer."""
    one_file = questions.resolve() == answers.resolve()
    fields = given if one_file else replace(given, reply=None)
    sets = read_questions(questions, photos=False, fields=fields)
    file = read_answers(answers, fields if one_file else Fields(given.id, reply=given.reply))
    chosen = [found for name, found in sets.items() if len(sets) == 1 or not split or name.endswith(f"_{split}")]
    if not chosen:
        raise IctError(f"{questions} has no split {split!r}. Its sets are {', '.join(sets)}.")
    everything = [question for found in sets.values() for question in found]
    distinct = list(dict.fromkeys(everything))
    ids_differ = len({question.id for question in distinct}) == len(distinct)
    if len(chosen) > 1:
        if not (ids_differ and (one_file or all(answer.splits for answer in file.answers))):
            raise IctError(f"{questions} holds several splits. Choose one with --split.")
        workers.say(f"Scoring the {len(chosen)} splits together. --split chooses one.")
    asked = [question for found in chosen for question in found]
    if one_file:
        by_place = {answer.where: answer for answer in file.answers}
        paired = [by_place[question.where] for question in asked]
    elif len(sets) > 1 and ids_differ and len(file.answers) == len(distinct):
        by_question = dict(zip(distinct, join(distinct, file), strict=True))
        paired = [by_question[question] for question in asked]
    else:
        paired = join(asked, file, subset)
    if not given.reply:
        _refuse_labels_as_replies(asked, [answer.text for answer in paired], file, one_file)
    return asked, paired


def _refuse_labels_as_replies(asked: Sequence[Question], replies: list[str], file: AnswerFile, one_file: bool) -> None:
    """A question file whose labels are in `answer` looks like the answers of a perfect model."""
    suspect = file.fields.reply == "answer" and not file.has_labels
    all_right = all(parse_label(reply) == question.label for question, reply in zip(asked, replies, strict=True))
    if suspect and all_right and (one_file or len(asked) >= TOO_MANY_TO_BE_ALL_RIGHT):
        raise IctError(
            f"In {file.path}, 'answer' equals the label on every row, so it seems to hold the labels. "
            "Name the field with the model's replies with --reply-field."
        )


def score_mme(
    folder: str | Path,
    official: bool = True,
    *,
    reply_field: str | None = None,
    label_field: str | None = None,
    question_field: str | None = None,
) -> dict[str, float]:
    """Score a folder in the layout of MME's kit, or one log of lmms-eval or VLMEvalKit.

    Replies are read by the kit's rule, which is part of the score's definition, unless `official` is false.
    """
    items = read_results(Path(folder), Fields(question=question_field, label=label_field, reply=reply_field))
    said = np.array([(parse_as_mme if official else parse)(item.reply) for item in items])
    right = said == np.array([item.question.label for item in items])
    scores = MmeScores([item.subtask for item in items], [item.question.image for item in items], right)()
    for group, names in GROUPS.items():
        if 0 < len(missing := [name for name in names if name not in scores]) < len(names):
            workers.say(f"No {group} total, since these subtasks are missing: {', '.join(missing)}.")
    return scores | {"unparsed": int((said < 0).sum())}


def score_chair(
    captions: str | Path,
    objects: Sequence[str | Path] | str | Path,
    synonyms: str | Path,
    official: bool = True,
    *,
    rule: str = "original",
    ids: str | Path | None = None,
    reply_field: str | None = None,
    image_field: str | None = None,
) -> dict[str, float]:
    """Score captions against the true objects of their photos.

    `rule` is "original" for CHAIR's own script, or "wordnet" for the script of OPERA, PAI, DeCo and VISTA, which adds
    precision and F1. Without `official`, the original rule finds the word "bus". `ids` is a file that lists the photos
    to score; each of them needs a caption.
    """
    if rule not in ("original", "wordnet"):
        raise IctError(f"There is no rule {rule!r}. Choose original or wordnet.")
    if rule == "wordnet" and not official:
        raise IctError("--no-official changes the original rule, and cannot be combined with --rule wordnet.")
    lexicon = (WordnetLexicon if rule == "wordnet" else Lexicon).read(Path(synonyms), official)
    found = read_captions(Path(captions), Fields(image=image_field, reply=reply_field))
    truth = Truth([Path(objects)] if isinstance(objects, str | Path) else [Path(path) for path in objects], lexicon)
    if ids is not None:
        wanted = read_ids(Path(ids))
        found = [found[index] for index in truth.places(wanted, [image for image, _ in found], f"from {captions}")]
    scores = ChairScores([answer.text for _, answer in found], truth.of([image for image, _ in found]), lexicon)
    return {"n": len(found), **scores(), **(scores.precision_and_f1() if rule == "wordnet" else {})}


def read_captions(path: Path, fields: Fields) -> list[tuple[Key, Answer]]:
    """Each caption after its photo's id or name."""
    file = read_answers(path, fields, prefer_image_id=True)
    if file.fields.image is None and file.fields.id in (None, *ROW_NUMBERS):
        raise IctError(f"{path} has no image_id or image. Name the field that has it with --image-field.")
    images = [as_id(answer.image if file.fields.image else answer.id) for answer in file.answers]
    places = [answer.where for answer in file.answers]
    keys = [image if answer.id is None else answer.id for answer, image in zip(file.answers, images, strict=True)]
    problems = [f"{place}: no {file.fields.image}" for place, image in zip(places, images, strict=True) if image == ""]
    refuse(f"Fix {path}:", problems or duplicate_ids(zip(places, keys, strict=True)))
    return list(zip(images, file.answers, strict=True))
