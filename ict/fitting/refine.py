"""Refinement: shifts learned from the labels, which replace ICT's if they win on the held-out photos."""

from typing import Any

import numpy as np
import torch

from ict.fitting.anchors import anchors_by_photo
from ict.fitting.caption_check import check_captions
from ict.fitting.held_out import Exam
from ict.fitting.lessons import LOSS, Lessons, from_labels
from ict.fitting.operating_point import balanced
from ict.fitting.pairs import Calibration
from ict.fitting.training import Training
from ict.models.engine import Engine
from ict.models.heads import Shift
from ict.models.loading import Checkpoint
from ict.runs import workers
from ict.runs.folder import stage
from ict.steering.artifact import Steering
from ict.steering.hooks import as_arrays

TOLERANCE = 0.005  # a held-out score this far under the best is noise; any further, and training stops
MOST_DRIFT = 0.25  # nats a token, between the captions' distributions and their targets


def _merit(scores: dict[str, Any]) -> float:
    """Telling present from absent, which no yes-bias changes. Within objects, no prior about them does either."""
    return (scores["auroc"] + (scores["auroc_within_objects"] or scores["auroc"])) / 2


def _train(training: Training, engine: Engine, calibration: Calibration, exam: Exam, identity: Any) -> Shift | None:
    """The last epoch that was not clearly worse than an earlier one. Two in a row that are end the training."""
    settings, scenes, record = calibration.settings, calibration.train, training.record
    folder = stage(settings.out, "anchors", calibration.key, identity)
    anchors = anchors_by_photo(engine, scenes, settings.suffix, settings.seed, folder)
    teacher = from_labels(scenes + calibration.held_out)
    lessons = Lessons(engine, scenes, anchors, teacher, settings.suffix, settings.seed)
    while len(record["epochs"]) < min(settings.epochs, 2 if record["best"] is None else record["best"] + 3):
        training.epoch(lessons, settings.epochs)
        answers = exam.take(engine, training.shift(training.values.detach()))
        assert answers.margins is not None
        scores = answers.metrics() | {"drift": record["drift"], "median_margin": float(np.median(answers.margins))}
        no_worse = all(_merit(scores) >= _merit(other) - TOLERANCE for other in record["epochs"])
        training.end_epoch(scores, keep=no_worse and scores["drift"] <= MOST_DRIFT)
    if record["best"] is None:
        return None
    median = record["epochs"][record["best"]]["median_margin"]
    return balanced(engine, exam, training.shift(training.best), training.spread, median)


def refine(ict: Steering, calibration: Calibration, checkpoint: Checkpoint) -> Steering:
    """The refined steering if it wins and spares captions, and otherwise ICT's, with the record of the attempt."""
    engine, settings, exam = checkpoint.engine, calibration.settings, Exam(calibration)
    inputs = calibration.key, checkpoint.identity, settings.epochs, LOSS
    spread = torch.tensor(ict.arrays["image.spread"], device=engine.device).flatten(1)
    training = Training(spread, stage(settings.out, "refinement", *inputs) / "state.safetensors")
    shift = _train(training, engine, calibration, exam, checkpoint.identity)
    ict, held_out = ict.with_card(refinement=training.record["epochs"]), ict.card.held_out

    scores, greedy = exam.take(engine, shift).metrics() if shift else None, held_out["greedy"]
    if not (
        shift
        and scores
        and scores["accuracy"] >= greedy["accuracy"]
        and _merit(scores) > max(_merit(greedy), _merit(held_out["ict"]))
    ):
        workers.say("Refinement did not win on the held-out photos, so the steering is ICT's.")
        return ict

    captions, harm = check_captions(engine, exam.scenes, "refined", shift, stage(settings.out, "captions", *inputs))
    ict = ict.with_card(captions=captions)
    if harm:
        workers.say(f"Refinement gave the held-out captions more {harm}, so the steering is ICT's.")
        return ict
    refined = Steering(ict.card, {**ict.arrays, **as_arrays(shift, engine.geometry)})
    return refined.with_card(method="refined", positions="all", held_out=held_out | {"refined": scores})
