"""Tables of labels: photos with their objects, or with questions and their answers."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from ict.data.categories import as_words
from ict.data.coco import PLACEHOLDERS
from ict.data.embedded import EmbeddedPhoto, unpack_photos
from ict.data.fields import IDS, IMAGES, KNOWN, LABELS, QUESTIONS, REMARKS, Fields, parse_label, single
from ict.data.photos import Photo
from ict.data.prompts import is_prompt
from ict.data.questions import parse_question
from ict.data.scenes import AnsweredQuestion, LabelSource, ListedPhoto, Scene
from ict.data.tables import TableRow, as_id, read_rows
from ict.errors import IctError, refuse
from ict.runs import workers

OBJECT_TABLE, QUESTION_ROWS = "table of objects", "question and answer rows"
PHOTOS = (*IMAGES, "photo", "picture", "file", "path", "file_path", "filepath")
OBJECTS = (
    *("objects", "object", "object_name", "labels", "label", "label_name"),
    *("classes", "class", "class_name", "categories", "category", "category_name", "tags", "tag"),
)
ANSWERS = ("answer", "answers", *LABELS)
VERDICTS = ("present", *ANSWERS)
NOTHING = ("", "none", "nothing", "-", *PLACEHOLDERS)

Verdicts = dict[str, bool]  # by an object's name as written, whether it is present


@dataclass(frozen=True)
class LabelTable:
    path: Path
    rows: list[TableRow]

    @cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row.cells if name))

    @property
    def listing(self) -> str:
        return ", ".join(self.filled(self.columns))

    def texts(self, column: str) -> list[str]:
        return [text for row in self.rows if (text := row.text(column))]

    def filled(self, columns: Sequence[str]) -> list[str]:
        return [column for column in columns if column in self.columns and any(row.text(column) for row in self.rows)]

    def holds_verdicts(self, column: str) -> bool:
        return all(parse_label(text) is not None for text in self.texts(column))

    def one(self, role: str, columns: Sequence[str]) -> str:
        for rival in columns[1:]:
            if self.texts(rival) != self.texts(columns[0]):
                raise IctError(f"In {self.path}, the {role} could be {columns[0]!r} or {rival!r}. Rename one.")
        return columns[0]

    def by_photo[T](self, image: str, parse: Callable[[TableRow], T]) -> dict[str | EmbeddedPhoto, list[T]]:
        """Every row as `parse` reads it, which raises ValueError with what is wrong."""
        found: dict[str | EmbeddedPhoto, list[T]] = defaultdict(list)
        problems = []
        for row in self.rows:
            photo = single(row.get(image))
            try:
                if not row.text(image) or isinstance(photo, list | dict):
                    raise ValueError(f"{image} must name one photo")
                found[photo if isinstance(photo, EmbeddedPhoto) else str(as_id(photo))].append(parse(row))
            except ValueError as error:
                problems.append(f"{row.where}: {error}")
        refuse(f"Fix {self.path}:", problems)
        return found


def read_table(path: Path) -> LabelSource:
    """Its kind is told from its columns."""
    table = LabelTable(path, unpack_photos(read_rows(path, {*KNOWN, *PHOTOS, *OBJECTS})))
    images, answers = table.filled(PHOTOS), table.filled(ANSWERS)
    if not images:
        raise IctError(f"{path} has no column `image` that names the photos. Its filled columns are: {table.listing}.")
    questions = [name for name in table.filled(QUESTIONS) if name != "text" or any(map(is_prompt, table.texts(name)))]
    if not questions:
        return _read_objects(table, images[0])
    if table.filled(["objects"]):
        raise IctError(f"{path} has both {questions[0]!r} and 'objects'. Give questions and objects a file each.")
    if not answers:
        raise IctError(f"{path} has questions but no column `answer`. Its filled columns are: {table.listing}.")
    return _read_questions(table, images[0], table.one("question", questions), table.one("answer", answers))


def _entry(photo: str | EmbeddedPhoto, scene: Callable[[Photo], Scene]) -> ListedPhoto:
    if isinstance(photo, str):
        return ListedPhoto(photo, lambda found, counts: scene(found))
    assert photo.path is not None
    return ListedPhoto(photo.path.name, lambda found, counts: scene(found), photo.path)


def _read_questions(table: LabelTable, image: str, question: str, answer: str) -> LabelSource:
    if choices := table.filled(["options", "choices", "a"]):
        raise IctError(f"{table.path} has choices in {choices[0]!r}. Write them into each question's text.")
    workers.say(f"Reading {table.path}: image from {image!r}, question from {question!r}, answer from {answer!r}.")
    only_verdicts, fields = table.holds_verdicts(answer), Fields(image=image, question=question)

    def parse(row: TableRow) -> AnsweredQuestion:
        value = single(row.get(answer))
        if not row.text(question) or not row.text(answer):
            raise ValueError(f"no {answer if row.text(question) else question}")
        asked = parse_question(row, 0, fields, labelled=False, photos=True)
        if asked.follow_ups or isinstance(value, list | dict):
            raise ValueError("a row must have one question and one answer; give each its own row")
        wording, text = (str(one).replace("\N{NO-BREAK SPACE}", " ") for one in (asked.text, as_id(value)))
        verdict = parse_label(text)
        may_be_text = text.rstrip(".").lower() in ("0", "1", "y", "n") and not only_verdicts  # a count or a letter
        is_count = text.isdigit() and wording.lower().startswith("how many")
        return AnsweredQuestion(wording, text if verdict is None or may_be_text or is_count else verdict)

    entries = [
        _entry(photo, partial(Scene, boxes={}, absent=[], answered=tuple(rows)))
        for photo, rows in table.by_photo(image, parse).items()
    ]
    return LabelSource(table.path, QUESTION_ROWS, entries)


def _names_in(row: TableRow, column: str) -> list[str]:
    """From a list, or from a text that holds one."""
    value = row.get(column)
    items = value if isinstance(value, list) else re.split(r"[;,|\t\n](?![^(]*\))", row.text(column))
    if not all(isinstance(item, str) for item in items):
        raise ValueError(f"{column} must hold names, not {str(value)[:60]}")
    names = [name for item in items if (name := item.strip().strip("[]'\" ")).lower() not in NOTHING]
    if numbers := [name for name in names if not any(map(str.isalpha, name))]:
        raise ValueError(f"{numbers[0]!r} is no name that a question can use; write the object's name")
    return names


def _object_reader(table: LabelTable) -> tuple[Callable[[TableRow], Verdicts | None], bool]:
    """What reads a row, giving None if it is not labelled; and whether objects that a photo omits are absent."""
    named = [name for name in table.filled(OBJECTS) if not table.holds_verdicts(name)]
    named = [name for name in named if not all(map(str.isdigit, table.texts(name)))] or named
    if not named:
        others = table.filled([name for name in table.columns if name not in (*PHOTOS, *IDS, *REMARKS)])
        if not others or not all(map(table.holds_verdicts, others)) or set(others) & {*OBJECTS, *VERDICTS}:
            raise IctError(
                f"{table.path} needs a column `objects`, the columns `question` and `answer`, or a column of 1 and 0 "
                f"for each object. Its filled columns are: {table.listing}."
            )
        workers.say(f"Reading {table.path}: each of {len(others)} columns says whether its object is present.")
        return lambda row: {name: bool(parse_label(row.text(name))) for name in others if row.text(name)}, False

    column = table.one("objects", ["objects"] if "objects" in named else named)
    verdict = next((name for name in table.filled(VERDICTS) if name == "present" or table.holds_verdicts(name)), None)
    workers.say(f"Reading {table.path}: objects from {column!r}{f', presence from {verdict!r}' if verdict else ''}.")

    def parse(row: TableRow) -> Verdicts | None:
        present = parse_label(row.text(verdict)) if verdict else True
        if present is None:
            raise ValueError(f"{verdict} is {row.text(verdict)!r}; write yes or no")
        return dict.fromkeys(_names_in(row, column), present) if row.text(column) else None

    return parse, verdict is None


def _read_objects(table: LabelTable, image: str) -> LabelSource:
    parse, exhaustive = _object_reader(table)
    photos = table.by_photo(image, parse)
    words = as_words(name for rows in photos.values() for row in rows for name in row or ())
    vocabulary, entries, counts = set(words.values()), [], Counter[str]()
    for photo, rows in photos.items():
        if all(row is None for row in rows):
            counts["photos whose cell of objects is empty"] += 1
            continue
        said = {(words[name], present) for row in rows for name, present in (row or {}).items()}
        present = {name for name, is_there in said if is_there}
        denied = {name for name, is_there in said if not is_there}
        counts["objects labelled both present and absent, taken as present"] += len(present & denied)
        entries.append(_entry(photo, partial(_scene, present, vocabulary if exhaustive else denied)))
    predicted = bool(table.filled(["confidence", "conf"]))
    return LabelSource(table.path, OBJECT_TABLE, entries, model_labelled=predicted, counts=counts)


def _scene(present: set[str], looked_for: set[str], photo: Photo) -> Scene:
    return Scene(photo, {name: [] for name in sorted(present)}, sorted(looked_for - present))
