"""What a benchmark is."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ict.benchmarks.settings import CompareSettings, EvalQuestionsSettings, QuestionFiles
from ict.data.answers import Answer
from ict.data.chats import Chat
from ict.data.folder import PhotoFolder
from ict.data.photos import Photo, read_photos
from ict.data.polling import drawn
from ict.data.questions import Question, read_questions
from ict.data.views import View
from ict.errors import IctError, refuse
from ict.scoring.intervals import Comparison, no_difference
from ict.scoring.intervals import Scorer as Scorer
from ict.scoring.results import Item, Results
from ict.scoring.yes_no import Array
from ict.settings import OPEN_TOKENS, Output


@dataclass(frozen=True)
class Entry:
    """A question with its photo. `objects` and `truth` come back to the scorer in `Results.items`."""

    set: str  # its file or subtask
    question: Question
    photo: Photo
    objects: list[str] | None = None
    truth: Any = None  # any JSON value
    more_photos: tuple[Photo, ...] = ()

    @property
    def photos(self) -> tuple[Photo, ...]:
        return (self.photo, *self.more_photos)


@dataclass(frozen=True)
class Dataset:
    entries: list[Entry]
    synonyms: dict[str, list[str]] | None = None


@dataclass(frozen=True)
class Answered:
    """Questions with other tools' answers to them."""

    items: list[Item]
    answers: dict[Path, list[Answer]]  # by file, in the items' order
    synonyms: dict[str, list[str]] | None = None


@dataclass(frozen=True)
class Column:
    """A figure in a table."""

    name: str
    compared: bool = False  # whether its difference from the baseline is shown too
    percent: bool = True


class Benchmark:
    """A subclass needs `summary`, `columns`, `load` and `scorer`. The rest has defaults.

    Questions with a yes/no label get the yes-bias as a control, and most of their answers end at the first token.
    """

    summary: str  # the command's help
    columns: Sequence[Column]  # the first one that is compared decides the default verdict; higher is better
    title = ""  # in the report; by default, the name
    settings: type[Output] = EvalQuestionsSettings
    compare_settings: type[CompareSettings] | None = None  # of `ict compare`, which needs `read_answered`
    note = ""  # shown with its tables
    max_new_tokens = OPEN_TOKENS  # for questions without a yes/no label
    suffix = ""  # appended to questions that do not say how to answer
    more_results: Sequence[str] = ()  # the folders or files that `files` writes

    def load(self, settings: Any) -> Dataset:
        """Read and check all the questions and photos. No model is loaded yet."""
        raise NotImplementedError

    def read_answered(self, settings: Any) -> Answered:
        """Read the questions and several files of answers. No photo is needed."""
        raise NotImplementedError

    def instruction(self, entry: Entry) -> str:
        """How to answer, for a question that does not say."""
        return self.suffix

    def chat(self, entry: Entry, instructed: Callable[[str], str]) -> Chat:
        """What the model is given. `instructed` appends the instruction, or the user's suffix, to a text."""
        return Chat.about(View(entry.photo), *map(instructed, entry.question.turns))

    def scorer(self, results: Results, method: str) -> Scorer:
        """The figures over all the questions. Intervals come from calling it with the weights of resampled photos."""
        raise NotImplementedError

    def counts(self, results: Results, method: str) -> dict[str, int]:
        """Figures that get no interval."""
        return {}

    def metrics(self, results: Results, method: str) -> dict[str, Any]:
        """What metrics.json holds."""
        figures = {"n": len(results.items), **self.scorer(results, method)(None), **self.counts(results, method)}
        return {results.benchmark: figures}

    def breakdown(self, results: Results, method: str) -> dict[str, dict[str, Any]]:
        """The figures of each file, subtask or category, for a table."""
        return self.metrics(results, method)

    def remarks(self, results: Results, method: str) -> list[dict[str, Any]]:
        """More fields for each row of the answer files."""
        return []

    def files(self, results: Results, method: str) -> dict[str, str]:
        """More result files, by name."""
        return {}

    def verdict(self, row: Comparison, baseline: Comparison, photos: int) -> str:
        """The rest of a sentence that starts with the method's name."""
        name = next(column.name for column in self.columns if column.compared)
        gap = row.against[baseline.method][name]
        if gap.sign:
            return f"has a {'higher' if gap.sign > 0 else 'lower'} {name.replace('_', ' ')} than {baseline.method}"
        return no_difference(baseline.method, gap, 0.03, photos)

    def merit(self, figures: Mapping[str, Any]) -> float:
        """What tuning maximises."""
        if figures.get("accuracy") is None:
            raise IctError("These questions have no true answers, so no setting is the best. Tune on some that have.")
        return figures["accuracy"]

    def examples(self, results: Results, baseline: str, method: str) -> dict[str, Array]:
        """For the report's galleries: by heading, which questions belong there."""
        return {}

    def truth(self, item: Item) -> str:
        """The true answer, as a gallery shows it."""
        return {True: "yes", False: "no", None: ", ".join(item.objects or []) or str(item.truth or "")}[item.label]


def fixed_and_broken(right_before: Array, right_after: Array) -> dict[str, Array]:
    return {"Fixed": right_after & ~right_before, "Broken": right_before & ~right_after}


def listed_item(name: str, question: Question, truth: Any = None) -> Item:
    """A question whose photos are known by name only."""
    if not question.image:
        raise IctError(f"{name}, {question.where}: no image. Intervals resample photos, so each question needs one.")
    more = [image for image, _ in question.more_images] or None
    item = Item(name, question.id, question.image, question.text, question.image, "", question.label, truth=truth)
    return replace(item, more_images=more, more_photos=more)


def read_sets(settings: QuestionFiles, labelled: bool) -> dict[str, list[Question]]:
    return distinct_sets(read_questions(path, labelled, fields=settings.fields) for path in settings.files)


def distinct_sets[Q](files: Iterable[Mapping[str, list[Q]]]) -> dict[str, list[Q]]:
    sets: dict[str, list[Q]] = {}
    for file in files:
        for name, questions in file.items():
            if sets.setdefault(name, questions) is not questions:
                raise IctError(f"Two question files are named {name}, so their answers would collide. Rename one.")
    return sets


def with_photos(
    sets: Mapping[str, Sequence[Question]], images: Path | None, limit: int | None = None, seed: int = 0
) -> list[Entry]:
    """The questions about `limit` of the photos, each with its photos read and checked."""

    def subject(question: Question) -> str:
        return " + ".join(image for image, _ in question.images)

    questions = [(name, question) for name, found in sets.items() for question in found]
    chosen = set(drawn({subject(question) for _, question in questions}, seed, limit))
    questions = [(name, question) for name, question in questions if subject(question) in chosen]
    lacking = {image: f"{name}, {one.where}" for name, one in questions for image, path in one.images if not path}
    found = find_photos(lacking, images)
    paths = {(image, path): path or found[image] for _, question in questions for image, path in question.images}
    photos = read_photos({str(path): path for path in paths.values()})
    entries = []
    for name, question in questions:
        first, *more = (replace(photos[str(paths[image, path])], name=image) for image, path in question.images)
        entries.append(Entry(name, question, first, more_photos=tuple(more)))
    return entries


def find_photos(places: Mapping[str, str], images: Path | None) -> dict[str, Path]:
    """Each photo's path. `places` says, for each name, where it was asked for."""
    if not places:
        return {}
    if images is None:
        raise IctError("The questions do not embed their photos. Name their folder with --images.")
    folder = PhotoFolder(images)
    found = folder.find_all(places)
    missing = [f"{where}: {image}" for image, where in places.items() if image not in found]
    refuse(f"{len(missing):,} photos are missing from {images}. Add them, or remove their questions:", missing)
    return {image: folder.paths[name] for image, name in found.items()}
