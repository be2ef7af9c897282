"""What a benchmark is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ict.benchmarks.settings import QuestionFileSettings
from ict.data.folder import PhotoFolder
from ict.data.photos import Photo, read_photos
from ict.data.polling import drawn
from ict.data.questions import Question, read_questions
from ict.errors import IctError, refuse
from ict.scoring.intervals import Comparison, no_difference
from ict.scoring.results import Results
from ict.scoring.yes_no import Array
from ict.settings import OPEN_TOKENS, Output

Scorer = Callable[[Array | None], Mapping[str, float | None]]  # from a weight for each question to the figures


@dataclass(frozen=True)
class Entry:
    """A question with its photo. `objects` and `truth` come back to the scorer in `Results.items`."""

    set: str  # its file or subtask
    question: Question
    photo: Photo
    objects: list[str] | None = None
    truth: Any = None  # any JSON value


@dataclass(frozen=True)
class Dataset:
    entries: list[Entry]
    synonyms: dict[str, list[str]] | None = None


@dataclass(frozen=True)
class Column:
    """A figure in a table."""

    name: str
    compared: bool = False  # whether its difference from the baseline is shown too
    percent: bool = True


class Benchmark:
    """A subclass needs `summary`, `columns`, `load` and `scorer`. The rest has defaults."""

    summary: str  # the command's help
    columns: Sequence[Column]  # the first one that is compared decides the default verdict; higher is better
    title = ""  # in the report; by default, the name
    settings: type[Output] = QuestionFileSettings
    max_new_tokens = OPEN_TOKENS
    suffix = ""  # appended to questions that do not say how to answer
    more_results: Sequence[str] = ()  # the folders or files that `files` writes

    def load(self, settings: Any) -> Dataset:
        """Read and check all the questions and photos. No model is loaded yet."""
        raise NotImplementedError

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

    def examples(self, results: Results, baseline: str, method: str) -> dict[str, Array]:
        """For the report's galleries: by heading, which questions belong there."""
        return {}


def read_sets(settings: QuestionFileSettings, labelled: bool) -> dict[str, list[Question]]:
    sets: dict[str, list[Question]] = {}
    for path in settings.files:
        for name, questions in read_questions(path, labelled, fields=settings.fields).items():
            if sets.setdefault(name, questions) is not questions:
                raise IctError(f"Two question files are named {name}, so their answers would collide. Rename one.")
    return sets


def with_photos(
    sets: Mapping[str, Sequence[Question]], images: Path | None, limit: int | None = None, seed: int = 0
) -> list[Entry]:
    """The questions about `limit` of the photos, each with its photo read and checked."""
    questions = [(name, question) for name, found in sets.items() for question in found]
    chosen = set(drawn({question.image for _, question in questions}, seed, limit))
    questions = [(name, question) for name, question in questions if question.image in chosen]
    lacking = {question.image: f"{name}, {question.where}" for name, question in questions if not question.path}
    found = find_photos(lacking, images)
    paths = [question.path or found[question.image] for _, question in questions]
    photos = read_photos({str(path): path for path in paths})
    return [
        Entry(name, question, replace(photos[str(path)], name=question.image))
        for (name, question), path in zip(questions, paths, strict=True)
    ]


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
