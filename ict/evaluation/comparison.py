"""Did it help? Paired intervals that resample photos, a verdict in words, and the files that record them."""

from dataclasses import asdict, dataclass
from typing import Any

from ict.benchmarks import benchmark_named
from ict.evaluation.groups import photo_groups
from ict.runs import workers
from ict.runs.outputs import Destination
from ict.scoring.intervals import Bootstrap, Comparison
from ict.scoring.results import COSTS, GREEDY, INDEX, QUESTIONS, YES_BIAS, Results

FEWEST_PHOTOS = 10  # below this, resampling photos says nothing
COMPARISON, METRICS = "comparison.json", "metrics.json"


@dataclass(frozen=True)
class Evaluation:
    results: Results
    metrics: dict[str, Any]  # of the method that was asked for, as in metrics.json
    rows: list[Comparison]  # every method, with intervals and a verdict, as in comparison.json


def controls_of(results: Results) -> list[str]:
    """The methods that the others are compared with. Answers read from files have the first file as their baseline."""
    if results.baseline:
        return [results.baseline]
    return [method for method in results.methods if method in (GREEDY, YES_BIAS)]


def compare(results: Results) -> list[Comparison]:
    """One row per method."""
    benchmark = benchmark_named(results.benchmark)
    photo = photo_groups(results.items)
    photos, scorers = int(photo.max()) + 1, {method: benchmark.scorer(results, method) for method in results.methods}
    rows = {
        method: Comparison(method, {"n": len(photo), **scorer(None), **benchmark.counts(results, method)})
        for method, scorer in scorers.items()
    }
    controls = controls_of(results)
    others = [row for method, row in rows.items() if method not in controls]
    if photos < FEWEST_PHOTOS or not controls or not others:
        units = "separate groups of photos" if any(item.more_photos for item in results.items) else "photos"
        for row in others:
            why = f"{photos} {units} are too few to tell" if controls else "there is no greedy run beside it"
            row.verdict = f"{row.method} cannot be judged: {why}."
        return list(rows.values())

    resampled = {method: Bootstrap(scorer, photo) for method, scorer in scorers.items()}
    for method, row in rows.items():
        for control in controls[: controls.index(method)] if method in controls else controls:
            row.against[control] = resampled[method].minus(resampled[control])
    for row in others:
        row.verdict = f"{row.method} {benchmark.verdict(row, rows[controls[0]], photos)}."
    return list(rows.values())


def result_names(benchmark: str, sets: Any) -> list[str]:
    """What `conclude` writes at the top of a run folder."""
    answers = (f"{name}.answers.jsonl" for name in sets)
    return [METRICS, COMPARISON, "methods", *benchmark_named(benchmark).more_results, *answers]


def conclude(results: Results, out: Destination) -> Evaluation:
    """Compare the methods, and write every one under methods/, the main one also at the top, and the index last."""
    benchmark, rows = benchmark_named(results.benchmark), compare(results)
    metrics = {method: benchmark.metrics(results, method) for method in results.methods}
    if workers.leader():
        out.write_json(COMPARISON, [asdict(row) for row in rows])
        places = {
            name: f"{number:02d}-" + "".join(c if c.isalnum() else "-" for c in name)[:60]
            for number, name in enumerate(results.methods)
        }
        for method, place in places.items():
            for folder in [f"methods/{place}/", *([""] if method == results.main else [])]:
                _write_answers(results, method, out, folder)
                for name, text in benchmark.files(results, method).items():
                    out.write(folder + name, text)
                out.write_json(folder + METRICS, metrics[method])
        if results.costs:
            out.write_json(COSTS, results.costs)
        out.write_lines(QUESTIONS, (item.to_json() for item in results.items))
        about = {name: getattr(results, name) for name in ("model", "main", "methods", "synonyms")}
        out.write_json(INDEX, about | {"folders": places})
    return Evaluation(results, metrics[results.main], rows)


def _write_answers(results: Results, method: str, out: Destination, folder: str) -> None:
    remarks = dict(enumerate(benchmark_named(results.benchmark).remarks(results, method)))
    for name, members in results.sets.items():
        rows = []
        for index in members:
            item = results.items[index]
            asked: dict[str, Any] = {"question_id": item.question_id, "image": item.image, "prompt": item.prompt}
            asked |= {key: value for key in ("more_images", "history", "follow_ups") if (value := getattr(item, key))}
            rows.append(asked | results.responses[method][index].to_json() | remarks.get(index, {}))
        out.write_lines(f"{folder}{name}.answers.jsonl", rows)
