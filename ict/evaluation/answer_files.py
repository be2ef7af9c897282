"""`compare`: other tools' answer files as a run folder."""

from collections.abc import Sequence
from pathlib import Path

from ict.benchmarks import benchmark_named
from ict.benchmarks.settings import CompareSettings
from ict.data.answers import Answer
from ict.errors import IctError
from ict.evaluation.comparison import Evaluation, conclude, result_names
from ict.runs.files import digest
from ict.runs.folder import claim, locked
from ict.runs.outputs import check_folder
from ict.scoring.files import margins_of
from ict.scoring.results import ANSWER_FILE, YES_BIAS, Response, Results

REPORT = "report.html"


def method_names(files: Sequence[Path]) -> list[str]:
    """The shortest kind of name that tells the files apart: their stems, their folders, or more of their paths."""
    paths = [path.absolute() for path in files]
    stems = [path.stem.removesuffix(".answers") for path in paths]
    kinds = [stems, [path.parent.name for path in paths]]
    for size in range(1, max(len(path.parts) for path in paths) + 1):
        kinds.append([Path(*path.parts[-size:]).as_posix() for path in paths])
    usable = (names for names in kinds if len(set(names) - {"", YES_BIAS}) == len(files))
    return next(usable, [f"{stem} {number}" for number, stem in enumerate(stems, 1)])


def _responses(answers: Sequence[Answer]) -> list[Response]:
    margins = margins_of(answers)
    return [Response(one.text, None if margins is None else float(margins[i])) for i, one in enumerate(answers)]


def compare_files(name: str, settings: CompareSettings) -> Evaluation:
    """The first answer file is the baseline, and the last is the main method."""
    check_folder(settings.out)
    for index, path in enumerate(settings.files):
        if path in settings.files[:index]:
            raise IctError(f"{path} is given twice. Name each file once.")
    found = benchmark_named(name).read_answered(settings)
    files = dict(zip(method_names(list(found.answers)), found.answers, strict=True))
    responses = {method: _responses(found.answers[path]) for method, path in files.items()}
    methods = {method: {ANSWER_FILE: str(path)} for method, path in files.items()}
    results = Results(name, "answer files", found.items, responses, methods, list(files)[-1], found.synonyms)
    inputs = {
        "questions": digest([item.to_json() for item in found.items], found.synonyms),
        "answers": digest([[method, [one.to_json() for one in ones]] for method, ones in responses.items()]),
    }
    report = [Path(REPORT).with_suffix(suffix).name for suffix in (".html", ".csv", ".md", ".tex")]
    with locked(settings.out):
        out = claim(settings.out, name, inputs, [*result_names(name, results.sets), *report], settings.replace)
        return conclude(results, out)
