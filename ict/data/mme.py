"""MME: its two folder layouts, tables such as the hub's parquet, and the result files of its kit."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ict.data.answers import parse_answer
from ict.data.embedded import unpack_photos
from ict.data.fields import FieldChooser, Fields, parse_label
from ict.data.folder import PhotoFolder
from ict.data.questions import Question, parse_question
from ict.data.tables import column, read_rows
from ict.errors import IctError, refuse
from ict.runs import workers
from ict.runs.files import read_text

HALLUCINATION = ("existence", "count", "position", "color")
PERCEPTION = (*HALLUCINATION, "posters", "celebrity", "scene", "landmark", "artwork", "OCR")
COGNITION = ("commonsense_reasoning", "numerical_calculation", "text_translation", "code_reasoning")
SUBTASKS = {name.lower(): name for name in (*PERCEPTION, *COGNITION)}


@dataclass(frozen=True)
class MmeRow:
    subtask: str
    question: Question
    reply: str = ""


def _lines(path: Path, cells: int) -> Iterator[tuple[str, list[str]]]:
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            if len(parts := line.split("\t", cells - 1)) < cells:
                raise IctError(f"{path}, line {number}: expected {cells} cells with tabs between them.")
            yield f"{path}, line {number}", parts


def _question(image: str, text: str, label: str, where: str, path: Path | None = None) -> Question:
    if parse_label(label) is None:
        raise IctError(f"{where}: the label {label!r} is unknown; write Yes or No.")
    return Question(0, image.strip(), text.strip(), parse_label(label), path, where)


def _release(root: Path, wanted: Sequence[str]) -> Iterator[MmeRow]:
    for folder in sorted(path for path in root.iterdir() if path.is_dir()):
        if (subtask := SUBTASKS.get(column(folder.name), "")) in wanted:
            photos, used = PhotoFolder(folder), set()
            for file in sorted(folder.rglob("[!.]*.[tT][xX][tT]")):
                beside = file.relative_to(folder).with_suffix("").as_posix()
                if not (name := photos.find(beside) or photos.find(file.stem)):
                    raise IctError(f"{file} has no photo of the same name in {folder}.")
                used.add(name)
                for where, (text, label) in _lines(file, 2):
                    yield MmeRow(subtask, _question(Path(name).name, text, label, where, photos.paths[name]))
            if unused := len(photos.paths) - len(used):
                workers.say(f"Skipped in {folder}, photos with no questions: {unused:,}")


def _table(path: Path, wanted: Sequence[str], given: Fields, answered: bool = False) -> Iterator[MmeRow]:
    """The hub's parquet and VLMEvalKit's table, or with `answered` a harness's log of either."""

    def is_wanted(category: str) -> bool:
        if column(category) not in SUBTASKS:
            raise IctError(f"{path}: a row needs one of MME's subtasks as its category, not {category!r}.")
        return SUBTASKS[column(category)] in wanted

    rows = unpack_photos((r for r in read_rows(path, given.header) if is_wanted(r.text("category"))), not answered)
    if not rows:
        return
    fields = FieldChooser(path, rows, given).for_questions(labelled=True)
    replies = FieldChooser(path, rows, replace(given, label=fields.label)).for_answers() if answered else None
    for number, row in enumerate(rows, 1):
        where = f"{path}, {row.where}"
        try:
            question = parse_question(row, number, fields, labelled=True, photos=not answered)
            reply = parse_answer(row, replies).text if replies else ""
        except ValueError as error:
            raise IctError(f"{where}: {error}.") from None
        name = Path(row.text("question_id") or question.image).name  # the two questions of a photo share it
        if not name or not (answered or question.path):
            raise IctError(f"{where}: a row needs its image.")
        yield MmeRow(SUBTASKS[column(row.text("category"))], replace(question, image=name, where=where), reply)


def _paired(items: Sequence[MmeRow]) -> list[MmeRow]:
    """In the order of the subtasks, each question with an id that names its photo."""
    seen, numbered = Counter[tuple[str, str]](), []
    for item in items:
        image = item.question.image
        seen[item.subtask, image] += 1
        numbered.append(replace(item, question=replace(item.question, id=f"{image}/{seen[item.subtask, image]}")))
    problems = [f"{subtask}/{name} has {n} questions, not two" for (subtask, name), n in seen.items() if n != 2]
    refuse("Fix MME's files:", problems)
    return sorted(numbered, key=lambda item: list(SUBTASKS.values()).index(item.subtask))


def read_mme(
    sources: Sequence[Path], hallucination: bool = False, fields: Fields | None = None
) -> dict[str, list[Question]]:
    wanted, items = HALLUCINATION if hallucination else tuple(SUBTASKS.values()), list[MmeRow]()
    for source in sources:
        tables = sorted(source.rglob("*.parquet")) if source.is_dir() else [source]
        found = list(_release(source, wanted)) if source.is_dir() else []
        items += found or [item for table in tables for item in _table(table, wanted, fields or Fields())]
    if not items:
        raise IctError(f"{sources[0]} holds no MME subtask: expected folders such as existence/, or parquet files.")
    sets = defaultdict(list)
    for item in _paired(items):
        sets[item.subtask].append(item.question)
    return dict(sets)


def read_results(source: Path, fields: Fields | None = None) -> list[MmeRow]:
    """The kit's SUBTASK.txt files, with the photo, question, label and reply on each line; or a harness's log."""
    if source.is_file() and source.suffix.lower() != ".txt":
        return _paired(list(_table(source, tuple(SUBTASKS.values()), fields or Fields(), answered=True)))
    folder = source / "kit" if (source / "kit").is_dir() else source
    items = []
    for file in [source] if source.is_file() else sorted(folder.glob("[!.]*.[tT][xX][tT]")):
        if subtask := SUBTASKS.get(column(file.stem)):
            for where, (name, text, label, reply) in _lines(file, 4):
                items.append(MmeRow(subtask, _question(name, text, label, where), reply))
        else:
            workers.say(f"Skipped {file}: MME has no subtask of that name.")
    if not items:
        raise IctError(f"{source} holds no MME results: expected files such as existence.txt.")
    return _paired(items)


def kit_line(image: str, prompt: str, label: bool, reply: str) -> str:
    return "\t".join(" ".join(part.split()) for part in (image, prompt, "Yes" if label else "No", reply)) + "\n"
