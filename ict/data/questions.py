"""Question files: POPE's, or open-ended ones."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ict.data.embedded import EmbeddedPhoto, unpack_photos
from ict.data.fields import IMAGES, FieldChooser, Fields, parse_label, single
from ict.data.prompts import user_turns
from ict.data.tables import TableRow, as_id, read_rows
from ict.errors import refuse
from ict.settings import MAX_PROMPT_CHARACTERS

SPLITS = ("random", "popular", "adversarial")


@dataclass(frozen=True)
class Question:
    id: int | str
    image: str
    text: str  # the first turn
    label: bool | None = None
    path: Path | None = None  # of the photo, if the question's file brings it along
    where: str = ""
    follow_ups: tuple[str, ...] = ()
    numbered: bool = False  # its file has no ids, so `id` counts the rows from 1
    more_images: tuple[tuple[str, Path | None], ...] = ()  # the name and path of each photo after the first

    @property
    def images(self) -> tuple[tuple[str, Path | None], ...]:
        return ((self.image, self.path), *self.more_images)

    @property
    def turns(self) -> tuple[str, ...]:
        """All that the user says, in order."""
        return (self.text, *self.follow_ups)


def splits_of(row: TableRow) -> list[str]:
    """POPE's splits that a row belongs to. VLMEvalKit lists several, between commas."""
    names = [name.strip() for name in row.text("category").lower().split(",")]
    return names if set(names) <= set(SPLITS) else []


def image_name(row: TableRow, field: str | None) -> str:
    """An embedded photo takes its name from another field, if one has it."""
    value = single(row.get(field))
    if isinstance(value, EmbeddedPhoto):
        others = (row.get(name) for name in IMAGES)
        value = next((other for other in others if other and isinstance(other, str)), value.name)
    return "" if value is None else str(value).strip()


def check_turns(turns: Sequence[str]) -> None:
    """Raises ValueError for text that no model can be given."""
    if (length := max(map(len, turns))) > MAX_PROMPT_CHARACTERS:
        raise ValueError(f"the question has {length:,} characters; the limit is {MAX_PROMPT_CHARACTERS:,}")
    if re.search("[\ud800-\udfff]", "".join(turns)):
        raise ValueError("the question is not valid Unicode; write the file again from UTF-8 text")


def parse_question(row: TableRow, number: int, fields: Fields, labelled: bool, photos: bool) -> Question:
    """Raises ValueError with what is wrong with the row."""
    turns, image, label = user_turns(row.get(fields.question)), single(row.get(fields.image)), row.get(fields.label)
    lacking = {
        "question_id": fields.id and not row.text(fields.id),
        "text": not all(turns),
        "image": photos and not row.text(fields.image),
        "label": labelled and label is None,
    }
    if missing := [name for name, absent in lacking.items() if absent]:
        role = {"question_id": "id", "text": "question"}.get(missing[0], missing[0])
        raise ValueError(f"no {' and no '.join(missing)}; its fields are {', '.join(row.cells)} (see --{role}-field)")
    if labelled and parse_label(single(label)) is None:
        raise ValueError(f"the label {label!r} is unknown; write yes or no")
    if labelled and len(turns) > 1:
        raise ValueError(f"{len(turns)} turns share one label; give each question a row")
    if photos and isinstance(image, list | dict):
        raise ValueError("a question must have exactly one image")
    check_turns(turns)
    return Question(
        id=as_id(row.get(fields.id)) if fields.id else number,
        image=image_name(row, fields.image),
        text=turns[0],
        label=parse_label(single(label)) if labelled else None,
        path=image.path if isinstance(image, EmbeddedPhoto) else None,
        where=row.where,
        follow_ups=turns[1:],
        numbered=fields.id is None,
    )


def read_questions(
    path: Path, labelled: bool = True, photos: bool = True, fields: Fields | None = None
) -> dict[str, list[Question]]:
    """By the file's stem; a file that holds several of POPE's splits gives STEM_SPLIT for each."""
    given = fields or Fields()
    rows = unpack_photos(read_rows(path, given.header), store=photos)
    chosen = FieldChooser(path, rows, given).for_questions(labelled)
    by_split, problems = defaultdict(list), []
    for number, row in enumerate(rows, 1):
        try:
            question = parse_question(row, number, chosen, labelled, photos)
        except ValueError as error:
            problems.append(f"{row.where}: {error}")
            continue
        for split in splits_of(row) or [""]:
            by_split[split].append(question)
    for questions in by_split.values():
        problems += duplicate_ids((question.where, question.id) for question in questions)
    refuse(f"Fix {path}:", problems)
    several = len(by_split) > 1
    return {f"{path.stem}_{split}" if split and several else path.stem: found for split, found in by_split.items()}


def duplicate_ids(ids: Iterable[tuple[str, int | str]]) -> list[str]:
    """A message for each id that occurs again, from (place, id) pairs."""
    first: dict[int | str, str] = {}
    problems = []
    for where, key in ids:
        if key in first:
            problems.append(f"{where}: duplicate id {key}, as on {first[key]}; give each its own")
        first.setdefault(key, where)
    return problems
