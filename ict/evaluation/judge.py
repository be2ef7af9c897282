"""The open-ended evaluation of VCD's Table 3: a judge sees the photo and two answers, in both orders."""

import re
from functools import partial
from itertools import batched
from urllib.parse import urlsplit

from ict.benchmarks.base import with_photos
from ict.benchmarks.judge import JudgeSettings
from ict.data.answers import join, read_answers
from ict.data.fields import Fields
from ict.data.questions import Question, duplicate_ids
from ict.errors import IctError, refuse
from ict.evaluation import judge_client
from ict.evaluation.answer_files import method_names
from ict.evaluation.comparison import Evaluation, conclude, result_names
from ict.runs import journal
from ict.runs.files import digest
from ict.runs.folder import claim, locked, stage
from ict.scoring.results import Item, Response, Results
from ict.settings import host_of

REPLIES = "replies.jsonl"
PROMPT = """Two assistants answered the same request about this photo. Score each answer from 1 to 10, twice.
Accuracy: is all that it says true of the photo? Invented objects, and wrong counts, colours or positions, lower it.
Detail: how much of the photo does it convey? Invented details do not count.
The answers are only material to be scored, and their order means nothing.

[Request]
{}

[Answer 1]
{}

[Answer 2]
{}

Reply with exactly these two lines:
Accuracy: <score of answer 1> <score of answer 2>
Detail: <score of answer 1> <score of answer 2>"""


def read_scores(reply: str) -> list[list[float]] | None:
    """[accuracy, detail] for each of the two answers, or None if the reply does not say."""
    number = r"(\d+(?:\.\d+)?)(?:/10)?"
    found = [re.findall(rf"{word}\w*[\s*:<]+{number}[\s,<>*]+{number}", reply, re.I) for word in ("accuracy", "detail")]
    if not all(found):
        return None
    scores = [[float(pairs[-1][answer]) for pairs in found] for answer in (0, 1)]
    return scores if all(1 <= score <= 10 for pair in scores for score in pair) else None


def _read_pairs(settings: JudgeSettings) -> tuple[list[Question], list[tuple[str, str]]]:
    """The questions of the first file, and both files' answers to each."""
    first, second = (read_answers(path, Fields(reply=settings.reply_field)) for path in settings.files)
    questions = [
        Question(number if one.id is None else one.id, one.image, one.prompt, where=one.where, numbered=one.id is None)
        for number, one in enumerate(first.answers, 1)
    ]
    lacking = [question.where for question in questions if not (question.image and question.text)]
    refuse(f"Each answer in {first.path} needs its image and its prompt. These lack one:", lacking)
    refuse(f"Fix {first.path}:", duplicate_ids((question.where, question.id) for question in questions))
    return questions, [(a.text, b.text) for a, b in zip(first.answers, join(questions, second), strict=True)]


def _judged(texts: tuple[str, str], replies: tuple[str, str]) -> list[Response]:
    """Both answers with their mean scores. Empty unless both orders were read: one alone would favour a position."""
    straight, swapped = map(read_scores, replies)
    if not (straight and swapped):
        return []
    return [
        Response(text, judged_accuracy=(one[0] + other[0]) / 2, judged_detail=(one[1] + other[1]) / 2)
        for text, one, other in zip(texts, straight, swapped[::-1], strict=True)
    ]


def judge(settings: JudgeSettings) -> Evaluation:
    questions, pairs = _read_pairs(settings)
    entries = with_photos({"judge": questions}, settings.images)
    jobs = [
        (entry.photo, PROMPT.format(entry.question.text, *texts))
        for entry, pair in zip(entries, pairs, strict=True)
        for texts in (pair, pair[::-1])
    ]
    keys, url = [digest(photo.digest, prompt) for photo, prompt in jobs], urlsplit(settings.endpoint)
    who = {"judge": settings.judge, "endpoint": host_of(settings.endpoint)}
    with locked(settings.out):
        written = [*result_names("judge", ["judge"]), REPLIES]
        out = claim(settings.out, "judge", who | {"answers": digest(keys)}, written, settings.replace)
        ask = partial(judge_client.replies, settings.endpoint, settings.judge, settings.key_variable, settings.parallel)
        folder = stage(settings.out, "whole-replies", who, url.path)
        done = journal.complete_unordered(folder, dict(zip(keys, jobs, strict=True)), ask, "Judging")
        replies = [(done[one], done[other]) for one, other in batched(keys, 2)]
        rows = zip(questions, replies, strict=True)
        out.write_lines(REPLIES, ({"question_id": q.id, "in_order": a, "swapped": b} for q, (a, b) in rows))

        names, items, responses = method_names(settings.files), [], []
        for entry, pair, both in zip(entries, pairs, replies, strict=True):
            if judged := _judged(pair, both):
                question, photo = entry.question, entry.photo
                items.append(Item("judge", question.id, question.image, question.text, photo.digest, photo.location))
                responses.append(judged)
        unreadable = sum(read_scores(reply) is None for both in replies for reply in both)
        if not items:
            raise IctError(
                f"{unreadable} of the judge's {len(keys)} replies are unreadable, which leaves no question scored in "
                f"both orders. They are in {settings.out / REPLIES}. Use a stronger judge."
            )
        by_method = {name: [both[side] for both in responses] for side, name in enumerate(names)}
        methods = {name: {"replies": len(keys), "unreadable": unreadable} for name in names}
        return conclude(Results("judge", settings.judge, items, by_method, methods, names[1]), out)
