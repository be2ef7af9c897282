"""Refinement: shifts and gains learned from the labels, which replace ICT's if they win on the held-out photos."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ict.calibration.detect import with_more_names
from ict.calibration.split import Calibration
from ict.calibration.validation import Validation, merit
from ict.checking.checker import Checker
from ict.checking.scores import ALLOWED
from ict.engine.checkpoint import Checkpoint
from ict.models.heads import Shift
from ict.runs import workers
from ict.runs.folder import stage
from ict.steering.artifact import Steering
from ict.steering.card import Figures
from ict.steering.engines import takes_shifts_freely
from ict.steering.hooks import as_arrays, as_shift
from ict.training.config import TrainingConfig
from ict.training.examples import TrainingData
from ict.training.gate import gate
from ict.training.operating_points import OperatingPoints
from ict.training.presence import from_labels
from ict.training.trainer import Trainer

PATIENCE = 2  # epochs in a row that are not kept, after which training stops


def train(trainer: Trainer, validation: Validation) -> Shift | None:
    """The last epoch that was not clearly worse than an earlier one."""
    config = trainer.config
    while len((progress := trainer.progress).epochs) < config.epochs:
        last_kept = -1 if progress.best is None else progress.best
        if len(progress.epochs) - 1 - last_kept >= PATIENCE:
            break
        trainer.run_epoch()
        outcome = validation.validate(trainer.data.engine, trainer.shift(trainer.values.detach()))
        figures = outcome.metrics() | {"drift": progress.drift}
        no_worse = all(merit(figures) >= merit(other) - config.tolerance for other in progress.epochs)
        trainer.end_epoch(figures, keep=no_worse and progress.drift <= config.max_drift)
    return None if config.epochs and progress.best is None else trainer.shift(trainer.best)


def training_data(calibration: Calibration, checkpoint: Checkpoint) -> TrainingData:
    settings, split = calibration.settings, len(calibration.held_out)
    inputs = calibration.key, split, checkpoint.identity, checkpoint.runtime

    def stage_of(name: str, *more: Any) -> Path:
        return stage(settings.out, name, *inputs, *more)

    teacher = from_labels(calibration.train + calibration.held_out)
    return TrainingData(checkpoint.engine, calibration.train, teacher, calibration.wording, settings.seed, stage_of)


class Refinement:
    def __init__(self, ict: Steering, calibration: Calibration, checkpoint: Checkpoint, start: Steering | None) -> None:
        settings, engine = calibration.settings, checkpoint.engine
        self.ict, self.engine = ict, engine
        self.validation = Validation(calibration)  # on the labels as ICT had them, so that the figures compare
        widened = calibration.with_scenes(with_more_names(calibration.scenes, settings))
        data = training_data(widened, checkpoint)
        shifts = settings.learn == "both" if settings.learn else takes_shifts_freely(engine.decoder.config.model_type)
        config = TrainingConfig(settings.epochs, shifts)
        config = replace(config, rate=config.rate / 2) if start else config
        spread = torch.tensor(ict.arrays["image.spread"]).flatten(1)
        self.trainer = Trainer(config, data, spread, as_shift(start) if start else None)
        self.points = OperatingPoints(engine, widened, self.validation, checkpoint.tiles)
        self.checker = Checker(checkpoint, widened.gate, settings.tiled_photos, settings.system, data.seed, data.stage)

    def run(self) -> Steering:
        """The refined steering if it wins, and otherwise ICT's. Either must pass the gate."""
        shift = train(self.trainer, self.validation)
        ict = self.ict.with_card(refinement=self.trainer.progress.epochs)
        refined = self._refined(ict, shift, 1) if shift else None
        if not (shift and refined and _wins(refined.card.held_out)):
            workers.say("Refinement did not win on the held-out photos, so the steering is ICT's.")
            return self._gated(ict.scaled)
        steering = self._gated(lambda strength: refined if strength == 1 else self._refined(ict, shift, strength))
        target = steering.card.target
        if self.checker.tiled and not target.tiles:  # it is now known to hold with the processor's own setting
            return steering.with_card(target=target.model_copy(update={"tiles": True}), yes_bias=None)
        return steering

    def _gated(self, at_strength: Callable[[float], Steering]) -> Steering:
        """A steering that was weakened has lost its held-out figures, but the unsteered model's still hold."""
        steering = gate(at_strength, self.checker)
        unsteered = {name: one for name, one in self.ict.card.held_out.items() if name != "ict"}
        return steering.with_card(held_out=steering.card.held_out or unsteered)

    def _refined(self, ict: Steering, learned: Shift, strength: float) -> Steering:
        """At that strength, with both thresholds and their held-out figures."""
        assert learned.gain is not None
        shift, shape = Shift(strength * learned.add, strength * learned.gain), self.engine.geometry
        points = self.points(shift)
        arrays = {**ict.arrays, **as_arrays(points.get("cautious", shift), shape)}
        for name, point in points.items():
            arrays |= {key.replace("final", name): array[-1] for key, array in as_arrays(point, shape).items()}
        scored = (
            {"refined": points["cautious"], "refined, balanced": points["balanced"]} if points else {"refined": shift}
        )
        figures = {name: self.validation.validate(self.engine, one).metrics() for name, one in scored.items()}
        return Steering(ict.card, arrays).with_card(
            method="refined",
            positions="all",
            threshold="cautious" if points else None,
            held_out=ict.card.held_out | figures,
            origin=ict.card.origin | ({} if strength == 1 else {"lowered by the gate to": strength}),
        )


def _wins(held_out: dict[str, Figures]) -> bool:
    greedy, refined = held_out["greedy"], held_out.get("refined, balanced", held_out["refined"])
    as_accurate = (refined.get("accuracy") or 0) >= (greedy.get("accuracy") or 0) + ALLOWED["accuracy"]
    return as_accurate and merit(refined) > max(merit(greedy), merit(held_out["ict"]))
