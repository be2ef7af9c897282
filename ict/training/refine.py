"""Refinement: shifts learned from the labels, which replace ICT's if they win on the held-out photos."""

from pathlib import Path
from typing import Any

import torch

from ict.calibration.split import Calibration
from ict.calibration.validation import Validation, with_open_answers
from ict.engine.checkpoint import Checkpoint
from ict.models.heads import Shift
from ict.runs import workers
from ict.runs.folder import stage
from ict.steering.artifact import Steering
from ict.steering.card import Figures
from ict.steering.hooks import as_arrays
from ict.training.config import TrainingConfig
from ict.training.examples import TrainingData
from ict.training.gate import Gate
from ict.training.operating_point import balanced
from ict.training.presence import from_labels
from ict.training.trainer import Trainer

PATIENCE = 2  # epochs in a row that are not kept, after which training stops


def merit(figures: Figures) -> float:
    """Telling present from absent, which no yes-bias changes. Within objects, no prior about them does either."""
    pooled = figures.get("auroc")
    if pooled is None:  # the yes/no questions, if any, all have one answer
        return with_open_answers(figures.get("accuracy"), figures)
    return with_open_answers((pooled + (figures["auroc_within_objects"] or pooled)) / 2, figures)


def train(trainer: Trainer, validation: Validation) -> Shift | None:
    """The last epoch that was not clearly worse than an earlier one, at its balanced threshold."""
    config = trainer.config
    while len((progress := trainer.progress).epochs) < config.epochs:
        last_kept = -1 if progress.best is None else progress.best
        if len(progress.epochs) - 1 - last_kept >= PATIENCE:
            break
        trainer.run_epoch()
        outcome = validation.validate(trainer.data.engine, trainer.shift(trainer.values.detach()))
        figures = outcome.metrics() | {"drift": progress.drift, "median_margin": outcome.balancing_margin}
        no_worse = all(merit(figures) >= merit(other) - config.tolerance for other in progress.epochs)
        trainer.end_epoch(figures, keep=no_worse and progress.drift <= config.max_drift)
    if progress.best is None:
        return None
    shift, margin = trainer.shift(trainer.best), progress.epochs[progress.best]["median_margin"]
    return shift if margin is None else balanced(trainer.gradients, validation, shift, trainer.spread, margin)


def training_data(calibration: Calibration, checkpoint: Checkpoint) -> TrainingData:
    settings, inputs = calibration.settings, (calibration.key, checkpoint.identity, checkpoint.runtime)

    def stage_of(name: str, *more: Any) -> Path:
        return stage(settings.out, name, *inputs, *more)

    teacher = from_labels(calibration.train + calibration.held_out)
    return TrainingData(checkpoint.engine, calibration.train, teacher, calibration.wording, settings.seed, stage_of)


def refine(ict: Steering, calibration: Calibration, checkpoint: Checkpoint) -> Steering:
    """The refined steering if it wins and passes the gate, and otherwise ICT's, with the record of the attempt."""
    data, validation = training_data(calibration, checkpoint), Validation(calibration)
    spread = torch.tensor(ict.arrays["image.spread"]).flatten(1)
    trainer = Trainer(TrainingConfig(calibration.settings.epochs), data, spread)
    shift = train(trainer, validation)
    ict, held_out = ict.with_card(refinement=trainer.progress.epochs), ict.card.held_out

    figures = validation.validate(data.engine, shift).metrics() if shift else {}
    if not shift or not _wins(figures, held_out["greedy"], held_out["ict"]):
        workers.say("Refinement did not win on the held-out photos, so the steering is ICT's.")
        return ict

    checked = Gate().check(data, calibration.held_out, "refined", shift)
    ict = ict.with_card(captions=checked.captions)
    if checked.harm:
        workers.say(f"Refinement gave the held-out captions more {checked.harm}, so the steering is ICT's.")
        return ict
    refined = Steering(ict.card, {**ict.arrays, **as_arrays(shift, data.engine.geometry)})
    return refined.with_card(method="refined", positions="all", held_out=held_out | {"refined": figures})


def _wins(refined: Figures, greedy: Figures, ict: Figures) -> bool:
    as_accurate = (refined.get("accuracy") or 0) >= (greedy.get("accuracy") or 0)
    return as_accurate and merit(refined) > max(merit(greedy), merit(ict))
