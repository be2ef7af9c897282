"""`evaluate`: every row of the table on one benchmark, resumably, into a run folder."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ict.data.photos import look_alikes
from ict.decoding.answering import Answerer, Asked, batches_of
from ict.errors import IctError, refuse
from ict.evaluation.benchmarks import Benchmark, load_benchmark
from ict.evaluation.methods import Planner, table_rows
from ict.runs import journal, workers
from ict.runs.files import digest, write_json
from ict.runs.folder import claim, locked, stage
from ict.scoring.comparison import Row, compare, cross_fitted_bias
from ict.scoring.results import GREEDY, YES_BIAS, Results, Rows
from ict.settings import OPEN_TOKENS, YES_NO_SUFFIX, YES_NO_TOKENS, EvalSettings

COMPARISON = "comparison.json"


@dataclass(frozen=True)
class Evaluation:
    results: Results
    metrics: dict[str, Any]  # of the method that was asked for, as in metrics.json
    rows: list[Row]  # every method, with intervals and a verdict


def evaluate(settings: EvalSettings) -> Evaluation:
    benchmark, planner = load_benchmark(settings), Planner(settings, settings.methods.values())
    planned, main = table_rows(planner, settings, benchmark.name)
    if YES_BIAS in planned:
        raise IctError(f"{YES_BIAS!r} is the name of a control. Rename that method.")
    overlap = _overlap(benchmark, planner, settings.allow_overlap)
    suffix = _suffix(settings, benchmark, planner)
    asked = [(photo, question.text + suffix) for _, question, photo in benchmark.items]
    questions = [
        {"set": name, "question_id": q.id, "image": q.image, "prompt": q.text + suffix, "label": q.label}
        | {"photo": photo.digest, "objects": benchmark.objects.get(q.image)}
        for name, q, photo in benchmark.items
    ]
    max_new_tokens = settings.max_new_tokens or (YES_NO_TOKENS if benchmark.yes_no else OPEN_TOKENS)
    first_token = benchmark.yes_no and not getattr(settings, "whole_answers", False)
    methods = {name: row.about for name, row in planned.items()}
    with locked(settings.out):
        checkpoint, edits = planner.checkpoint, planner.edits(planned.values(), asked)
        work_inputs = checkpoint.identity | {"methods": methods, "length": [max_new_tokens, first_token]}
        work_inputs["edits"] = digest([[photo.digest for photo in made.values()] for made in edits])
        sets = dict.fromkeys(name for name, _, _ in benchmark.items)
        names = ["metrics.json", COMPARISON, "methods", "kit", *(f"{name}.answers.jsonl" for name in sets)]
        inputs = work_inputs | {
            "questions or photos": digest(questions, benchmark.synonyms),
            "controls": settings.controls,
        }
        claim(
            settings.out,
            benchmark.name,
            inputs,
            names,
            settings.replace,
            settings=settings.model_dump(mode="json"),
            overlap=overlap,
        )

        def work(todo: list[list[Asked]]) -> Iterator[Any]:
            return Answerer(checkpoint.engine, planner.ways(planned.values(), edits), max_new_tokens, first_token)(todo)

        batches = {
            digest([(p.digest, prompt) for p, prompt in batch]): batch for batch in batches_of(asked, first_token)
        }
        done = journal.complete(stage(settings.out, "answers", work_inputs), batches, work, "Answering")
        place = {(p.digest, prompt): (key, i) for key, batch in batches.items() for i, (p, prompt) in enumerate(batch)}
        places = [place[photo.digest, prompt] for photo, prompt in asked]
        answers = {name: [done[key][way][index] for key, index in places] for way, name in enumerate(planned)}
        if benchmark.yes_no and settings.controls:
            answers[YES_BIAS], about = _yes_bias(questions, answers[GREEDY], planner)
            methods = {GREEDY: methods[GREEDY], YES_BIAS: about} | methods
        for question, (photo, _) in zip(questions, asked, strict=True):
            question["path"] = str(photo.path.resolve())
        results = Results(benchmark.name, checkpoint.name, questions, answers, methods, main, benchmark.synonyms)
        return conclude(results, settings.out)


def conclude(results: Results, out: Path) -> Evaluation:
    rows = compare(results)
    if workers.leader():
        write_json(out / COMPARISON, [asdict(row) for row in rows])
        results.write(out)
    return Evaluation(results, results.metrics(results.main), rows)


def _suffix(settings: EvalSettings, benchmark: Benchmark, planner: Planner) -> str:
    """POPE's questions need one to be answered in a word. MME's bring their own."""
    if settings.suffix is not None or benchmark.name != "pope":
        return settings.suffix or ""
    return next((steering.card.question_suffix for steering in planner.steerings.values()), YES_NO_SUFFIX)


def _overlap(benchmark: Benchmark, planner: Planner, allowed: bool) -> int:
    fingerprints = [print_ for steering in planner.steerings.values() for print_ in steering.card.fingerprints]
    seen = look_alikes({photo.digest: photo for _, _, photo in benchmark.items}.values(), fingerprints)
    if not allowed:
        heading = f"The steering was fitted on {len(seen):,} of these photos, so its score would flatter it."
        refuse(f"{heading} Evaluate on other photos, or pass --allow-overlap:", [str(photo.path) for photo in seen])
    return len(seen)


def _yes_bias(questions: Rows, greedy: Rows, planner: Planner) -> tuple[Rows, dict[str, Any]]:
    """The control's answers. A bias tuned under another prompt would be a straw man, so then it is tuned here."""
    margins = np.array([answer["margin"] for answer in greedy])
    bias: Any = None
    for card in (steering.card for steering in planner.steerings.values()):
        same_prompt = all(question["prompt"].endswith("?" + card.question_suffix) for question in questions)
        if bias is None and same_prompt and card.target.tiles == planner.checkpoint.tiles:
            bias, source = card.yes_bias, "the calibration photos"
    if bias is None:
        labels, photos = np.array([q["label"] for q in questions]), [q["photo"] for q in questions]
        bias, source = cross_fitted_bias(labels, margins, photos), "the other four fifths of the evaluated photos"
    # Only the answers differ by fold. The margins all move by one constant, which leaves their ranking as it was.
    pairs = zip(margins + bias > 0, (margins + np.mean(bias)).tolist(), strict=True)
    answers = [{"text": "Yes" if yes else "No", "margin": margin} for yes, margin in pairs]
    return answers, {"bias": float(np.mean(bias)), "tuned on": source}
