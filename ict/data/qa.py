"""Files of questions with their answers: text, numbers, multiple choice and yes/no."""

import ast
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from ict.data.answer_keys import AnswerKey, answer_key
from ict.data.embedded import EmbeddedPhoto, unpack_photos
from ict.data.fields import IMAGES, FieldChooser, Fields
from ict.data.prompts import Turn, conversation, without_marks
from ict.data.questions import Question, check_turns, duplicate_ids, image_name
from ict.data.short_answers import LETTERS, lettered, normalise, options_in
from ict.data.tables import TableRow, as_id, column, read_rows
from ict.errors import IctError, refuse

_NUMBERED_IMAGE = re.compile(r"image_?(\d+)")
_OPTION_COLUMNS = ("{}", "option_{}", "choice_{}")


@dataclass(frozen=True, kw_only=True)
class QaQuestion(Question):
    key: AnswerKey
    history: tuple[Turn, ...] = ()  # a given conversation, before `text`
    last_turn: str  # as it is asked: with its hint and its options


@dataclass(frozen=True)
class QaFile:
    fields: Fields  # as chosen
    questions: list[QaQuestion]


def _decoded(value: Any) -> Any:
    """A table's cell holds a list as JSON, or as pandas writes it."""
    if isinstance(value, str) and re.fullmatch(r"\[.*\]|\{.*\}", value.strip(), re.S):
        if re.fullmatch(r"\['[^']*'(\s+'[^']*')+\]", value):  # NumPy leaves out the commas
            return re.findall(r"'([^']*)'", value)
        for decode in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError):
                if isinstance(found := decode(value.strip()), list | dict):
                    return found
    return value


def _is_empty(value: Any) -> bool:
    return value is None or value != value or not str(value).strip()  # pandas writes NaN


def _items(value: Any, separators: str) -> list[Any]:
    value = _decoded(value)
    if isinstance(value, str):
        value = re.split(f"[{separators}]", value)
    return [one for one in (value if isinstance(value, list) else [value]) if not _is_empty(one)]


def _answers(value: Any) -> list[str]:
    answers = [one.get("answer") if isinstance(one, dict) else one for one in _items(value, "|")]  # VQA's own form
    if not all(isinstance(one, str | int | float) for one in answers):
        raise ValueError(f"an answer must be a text, a number or a list of those, not {str(value)[:60]}")
    return [str(one).strip() for one in answers]


def _choices(row: TableRow) -> list[str]:
    listed = next((_decoded(row.get(name)) for name in ("choices", "options") if not _is_empty(row.get(name))), None)
    if listed is None or isinstance(listed, dict):
        cells = row.cells if listed is None else {column(str(name)): one for name, one in listed.items()}
        pattern = next((one for one in _OPTION_COLUMNS if one.format("a") in cells), "{}")
        names = [pattern.format(letter) for letter in LETTERS.lower()]
        values = [cells[name] for name in takewhile(cells.__contains__, names)]
        if listed and len(values) < len(listed):
            raise ValueError("the options' keys must be A, B, C and so on")
    elif isinstance(listed, list):
        values = listed
    else:
        values = options_in(str(listed)) or _items(listed, "|" if "|" in str(listed) else ";\n")
    while values and _is_empty(values[-1]):
        values = values[:-1]
    if any(_is_empty(one) or isinstance(one, list | dict) for one in values):
        raise ValueError("an option is empty or is not a text")
    if values and not 2 <= len(values) <= len(LETTERS):
        raise ValueError(f"there must be 2 to {len(LETTERS)} options, in a list or separated by |")
    choices = [str(one).strip() for one in values]
    own_letters = [re.match(rf"\(?{letter}[.):]\s+", one, re.I) for letter, one in zip(LETTERS, choices, strict=False)]
    return [match.string[match.end() :] for match in own_letters if match] if all(own_letters) else choices


def _images(row: TableRow, field: str | None) -> list[tuple[str, Path | None]]:
    """From the image field, then from image_1, image_2 and so on."""
    numbered = sorted((int(match[1]), name) for name in row.cells if (match := _NUMBERED_IMAGE.fullmatch(name)))
    names = dict.fromkeys([field, *(name for _, name in numbered)])
    values = [one for name in names for one in _items(row.get(name), "|;")]
    if not all(isinstance(one, str | int | EmbeddedPhoto) for one in values):
        raise ValueError("an image must be a file name or an embedded photo")
    found = [(one.name, one.path) if isinstance(one, EmbeddedPhoto) else (str(one).strip(), None) for one in values]
    if len(found) == 1 and isinstance(row.get(field), EmbeddedPhoto):
        return [(image_name(row, field), found[0][1])]
    return found


def _turns(row: TableRow, field: str | None) -> list[Turn]:
    """`history` holds messages, or pairs of a question and its answer."""
    history = [] if _is_empty(row.get("history")) else _decoded(row.get("history"))
    if isinstance(history, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        earlier = [
            Turn(role, str(text)) for pair in history for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
    else:
        earlier = conversation(history)
    return earlier + conversation(_decoded(row.get(field)))


def _parse(row: TableRow, number: int, fields: Fields, category: str, photos: bool) -> QaQuestion:
    """Raises ValueError with what is wrong with the row."""
    turns, answers, images = _turns(row, fields.question), _answers(row.get(fields.label)), _images(row, fields.image)
    if turns and turns[-1].role == "assistant":  # as in LLaVA's conversations
        reference = turns.pop().text
        answers = answers or _answers([reference])
    lacking = {
        "id": fields.id and not row.text(fields.id),
        "question": not turns or turns[-1].role != "user" or not without_marks(turns[-1].text),
        "image": photos and not images,
        "label": not answers,
    }
    for role in (role for role, absent in lacking.items() if absent):
        raise ValueError(
            f"no {role.replace('label', 'answer')}; its fields are {', '.join(row.cells)} (see --{role}-field)"
        )
    start = max((index + 1 for index, turn in enumerate(turns) if turn.role != "user"), default=0)
    last_turn, choices = turns[-1].text, _choices(row)
    key = answer_key(without_marks(last_turn), answers, choices, row.text(category))
    if choices and [*map(normalise, options_in(last_turn))] != [*map(normalise, choices)]:
        last_turn += "\n" + lettered(choices)
    if not _is_empty(row.get("hint")):
        last_turn = f"Hint: {row.text('hint')}\n{last_turn}"
    check_turns([*(turn.text for turn in turns if turn.role != "assistant"), last_turn])
    (image, path), *more_images = images or [("", None)]
    return QaQuestion(
        id=as_id(row.get(fields.id)) if fields.id else number,
        image=image,
        path=path,
        more_images=tuple(more_images),
        text=turns[start].text,
        follow_ups=tuple(turn.text for turn in turns[start + 1 :]),
        label=key.answers == ("yes",) if key.kind == "yes/no" else None,
        where=row.where,
        numbered=fields.id is None,
        key=key,
        history=tuple(turns[:start]),
        last_turn=last_turn,
    )


def _rows(path: Path, given: Fields) -> Iterator[TableRow]:
    """With lists of photos decoded, so that those which are embedded can be unpacked."""
    for row in read_rows(path, given.header):
        row.cells.update({name: _decoded(row.cells[name]) for name in IMAGES if name in row.cells})
        yield row


def _with_usual_categories(questions: list[QaQuestion]) -> list[QaQuestion]:
    """Categories that differ only in case, Unicode form or a final period all take their most frequent spelling."""
    usual: dict[str, str] = {}
    spelled = {}
    for name, _ in Counter(question.key.category for question in questions).most_common():
        spelled[name] = usual.setdefault(unicodedata.normalize("NFKC", name).casefold().removesuffix("."), name)
    return [replace(one, key=replace(one.key, category=spelled[one.key.category])) for one in questions]


def read_qa(path: Path, given: Fields, category_field: str | None = None, photos: bool = True) -> QaFile:
    """Without `photos`, rows need no image, and embedded ones are not unpacked."""
    rows = unpack_photos(_rows(path, given), store=photos)
    chooser = FieldChooser(path, rows, given)
    fields, category = chooser.for_qa(), column(category_field or "category")
    if category_field and category not in chooser.names:
        raise IctError(f"{path} has no field {category!r} for --category-field. It has: {', '.join(chooser.names)}.")
    questions, problems = [], []
    for number, row in enumerate(rows, 1):
        try:
            questions.append(_parse(row, number, fields, category, photos))
        except ValueError as error:
            problems.append(f"{row.where}: {error}")
    refuse(f"Fix {path}:", problems + duplicate_ids((question.where, question.id) for question in questions))
    return QaFile(fields, _with_usual_categories(questions))
