"""Any tool's answer files, and pairing their rows with questions."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from ict.data.embedded import unpack_photos
from ict.data.fields import LABELS, ROW_NUMBERS, FieldChooser, Fields, parse_label, single
from ict.data.names import coco_id
from ict.data.objects import object_asked
from ict.data.questions import SPLITS, Question, duplicate_ids, image_name, splits_of
from ict.data.tables import TableRow, as_id, read_rows
from ict.errors import IctError, refuse
from ict.runs import workers

LLAVA_BLOCK = 10_000_000  # LLaVA keeps POPE's three splits in one file by adding multiples of this to the ids


@dataclass(frozen=True)
class Answer:
    id: int | str | None  # None if the file has no ids
    text: str
    prompt: str = ""
    image: str = ""
    margin: float | str | None = None  # as the file gives it
    splits: tuple[str, ...] = ()
    where: str = ""


@dataclass(frozen=True)
class AnswerFile:
    path: Path
    fields: Fields  # as chosen
    answers: list[Answer]
    has_labels: bool = False  # in a field other than the reply's
    from_lmms_eval: bool = False


def parse_answer(row: TableRow, fields: Fields) -> Answer:
    """Raises ValueError with what is wrong with the row."""
    reply = single(row.get(fields.reply))
    if reply is None or (fields.id and not row.text(fields.id)):
        lacking = fields.reply if reply is None else fields.id
        raise ValueError(f"no {lacking}; its fields are {', '.join(row.cells)}")
    if isinstance(reply, list | dict):
        raise ValueError(f"{fields.reply} must be one text, not {str(reply)[:60]}")
    return Answer(
        id=as_id(row.get(fields.id)) if fields.id else None,
        text=str(reply),
        prompt=str(single(row.get(fields.question)) or ""),
        image=image_name(row, fields.image),
        margin=row.get("margin"),
        splits=tuple(splits_of(row)),
        where=row.where,
    )


def read_answers(
    path: Path, fields: Fields | None = None, prefer_image_id: bool = False, verdicts: bool = True
) -> AnswerFile:
    """With `verdicts`, a file whose replies are all 1 and 0, or true and false, is read as Yes and No."""
    given = fields or Fields()
    rows = unpack_photos(read_rows(path, given.header), store=False)
    from_lmms_eval = all(isinstance(row.get("doc_id"), int) for row in rows)
    if from_lmms_eval:  # its processes log in turn
        rows.sort(key=lambda row: row.get("doc_id"))
    chosen = FieldChooser(path, rows, given).for_answers(prefer_image_id)
    answers, problems = [], []
    for row in rows:
        try:
            answers.append(parse_answer(row, chosen))
        except ValueError as error:
            problems.append(f"{row.where}: {error}")
    refuse(f"Fix {path}:", problems)
    if verdicts and all(answer.text.lower() in ("true", "false", "1", "0", "1.0", "0.0") for answer in answers):
        answers = [replace(answer, text="Yes" if parse_label(answer.text) else "No") for answer in answers]
    return AnswerFile(path, chosen, answers, any(name in rows[0].cells for name in LABELS), from_lmms_eval)


def join(questions: Sequence[Question], file: AnswerFile, subset: bool = False) -> list[Answer]:
    """Each question's answer, by id or else by the question's text. `subset` allows answers to other questions."""
    heading = f"The {len(file.answers):,} answers in {file.path} do not match the {len(questions):,} questions:"
    has_prompts = all(answer.prompt for answer in file.answers)
    if file.fields.id:
        by_id = _own_split(questions, file)
        problems = _mismatches(questions, by_id)
        if not subset:
            asked = {question.id for question in questions}
            extra = [answer for key, answer in by_id.items() if key not in asked]
            problems += [f"{a.where}: no question has the id {a.id}; --subset skips such answers" for a in extra]
        only_row_numbers = file.fields.id in ROW_NUMBERS or questions[0].numbered
        if not (only_row_numbers and has_prompts):
            refuse(heading, problems)
        if not only_row_numbers or not has_prompts or (not problems and _all_agree(questions, by_id)):
            return [by_id[question.id] for question in questions]
    elif not has_prompts:
        raise IctError(
            f"The rows of {file.path} have neither an id nor the question's text, so nothing shows which question "
            "each answers. Add a question_id, or name the field that has it with --id-field."
        )
    return _by_content(questions, file, subset, heading)


def _own_split(questions: Sequence[Question], file: AnswerFile) -> dict[int | str | None, Answer]:
    """The answers by id. Of a file with several of POPE's splits, the one whose prompts fit the questions."""
    keys = [answer.id for answer in file.answers]
    repeated = len(set(keys)) < len(keys)
    llava = all(isinstance(key, int) for key in keys) and all(
        isinstance(question.id, int) and question.id < LLAVA_BLOCK for question in questions
    )
    blocks: dict[object, list[Answer]] = defaultdict(list)
    seen = Counter[int | str | None]()
    for answer in file.answers:
        seen[answer.id] += 1
        if repeated:  # lmms-eval logs one split after another, and need not name them
            blocks[answer.splits or (file.from_lmms_eval and seen[answer.id])].append(answer)
        elif llava and isinstance(answer.id, int):
            blocks[answer.id // LLAVA_BLOCK].append(replace(answer, id=answer.id % LLAVA_BLOCK))
    candidates = list(blocks.values()) if 1 < len(blocks) <= len(SPLITS) else [file.answers]
    for block in candidates:
        refuse(f"Fix {file.path}:", duplicate_ids((answer.where, str(answer.id)) for answer in block))
    indexed = [{answer.id: answer for answer in block} for block in candidates]
    misses = [len(_mismatches(questions, block)) for block in indexed]
    if misses.count(min(misses)) > 1:
        raise IctError(f"{file.path} holds several splits, and has no prompts that tell which one these questions are.")
    return indexed[misses.index(min(misses))]


def _mismatches(questions: Sequence[Question], answers: dict[int | str | None, Answer]) -> list[str]:
    """POPE's splits share their ids, so an answer's prompt is checked too."""
    problems = []
    for question in questions:
        if (answer := answers.get(question.id)) is None:
            problems.append(f"the id {question.id} is missing from the answers")
            continue
        theirs, ours = object_asked(answer.prompt), object_asked(question.text)
        if theirs and ours and theirs != ours:
            problems.append(f"{answer.where}: the id {question.id} asks about {theirs!r}, not {ours!r}; another split?")
    return problems


def _gist(prompt: str) -> str:
    """What a prompt asks, without the instruction that a tool may have added."""
    return object_asked(prompt) or " ".join(re.findall(r"\w+", prompt.replace("<image>", "").partition("?")[0].lower()))


def _photo_key(image: str) -> int | str:
    return coco_id(image) or as_id(PurePosixPath(image).stem)


def agree(question: Question, answer: Answer) -> bool:
    """Whether the answer's own prompt and photo are the question's."""
    if question.image and answer.image and _photo_key(question.image) != _photo_key(answer.image):
        return False
    return _gist(question.text) == _gist(answer.prompt) or question.text in answer.prompt


def _all_agree(questions: Sequence[Question], by_id: dict[int | str | None, Answer]) -> bool:
    return all(agree(question, by_id[question.id]) for question in questions)


def _by_content(questions: Sequence[Question], file: AnswerFile, subset: bool, heading: str) -> list[Answer]:
    """By photo and text where those tell the questions apart, and otherwise row by row if every row agrees."""
    answers = file.answers
    with_images = all(answer.image for answer in answers) and all(question.image for question in questions)

    def key(image: str, prompt: str) -> tuple[int | str, str]:
        return _photo_key(image) if with_images else "", _gist(prompt)

    by_key = {key(answer.image, answer.prompt): answer for answer in answers}
    wanted = [key(question.image, question.text) for question in questions]
    distinct = len(by_key) == len(answers) and len(set(wanted)) == len(wanted)
    if distinct and by_key.keys() >= set(wanted) and (subset or len(answers) == len(questions)):
        workers.say(f"Answers are paired with questions by their {'image and ' * with_images}text.")
        return [by_key[item] for item in wanted]
    problems = [] if len(answers) == len(questions) else ["without shared ids, each question needs one row, in order"]
    for question, answer in zip(questions, answers, strict=False):
        if not agree(question, answer):
            theirs, ours = f"{answer.image} {answer.prompt}".strip(), f"{question.image} {question.text}".strip()
            problems.append(f"{answer.where} answers {theirs!r}, but the question there is {ours!r}")
    refuse(heading, problems)
    workers.say("Answers are paired with questions by their order, and each row's question agrees.")
    return answers
