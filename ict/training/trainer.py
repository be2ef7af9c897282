"""A shift and a gain on every head's output, learned by Adam, resumably."""

import json
import math
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from ict.data.polling import rng_of
from ict.data.views import View
from ict.engine.runner import NOT_FINITE
from ict.errors import IctError
from ict.models.heads import Shift
from ict.runs import workers
from ict.runs.files import bytes_digest, seed_of, write_bytes
from ict.steering.card import Figures
from ict.training.config import TrainingConfig
from ict.training.examples import Draw, Example, Sample, TrainingData
from ict.training.gradients import Gradients

SAVE_SECONDS = 15
STEPS_AHEAD = 64  # whose examples are drawn at once, so that their photos can load ahead


@dataclass
class Progress:
    views: int = 0  # seen in the current epoch
    drift: float = 0.0  # the current epoch's mean
    epochs: list[Figures] = field(default_factory=list)  # the figures of each finished one
    best: int | None = None  # the epoch whose parameters are kept


class Trainer:
    def __init__(self, config: TrainingConfig, data: TrainingData, spread: Tensor, start: Shift | None = None) -> None:
        """`spread` is the unit of the shifts: each coordinate's standard deviation, as [layers, heads × width]."""
        self.config, self.data, self.spread = config, data, spread.to(data.engine.device)
        self.gradients = Gradients(data.engine)
        self.start = torch.zeros(2, *spread.shape, device=self.spread.device)  # shifts, gains
        if start:
            self.start[0], self.start[1] = start.add, 0 if start.gain is None else start.gain
        origin = bytes_digest(self.start.cpu().numpy().tobytes())
        self.path = data.stage("refinement", config, self._views_per_step, origin) / "state.safetensors"
        self.values = torch.zeros_like(self.start, requires_grad=True)  # what is added to the start
        self.best = torch.zeros_like(self.values)
        self.adam = torch.optim.Adam([self.values], betas=config.betas)
        self.progress = Progress()
        if self.path.exists():
            stored = load_file(self.path)
            self.values.data, self.best = stored.pop("values").to(self.spread), stored.pop("best").to(self.spread)
            self.adam.load_state_dict(self.adam.state_dict() | {"state": {0: stored}})
            self.progress = Progress(**json.loads(safe_open(self.path, "pt").metadata()["progress"]))
        workers.wait()
        self._saved = time.monotonic()

    @property
    def _views_per_step(self) -> int:
        return max(self.config.views_per_step, workers.count())

    def shift(self, values: Tensor) -> Shift:
        learned = values[0] * self.spread if self.config.shifts else 0
        return Shift(self.start[0] + learned, self.start[1] + values[1])

    def save(self) -> None:
        if workers.leader():
            tensors = {"values": self.values.detach(), "best": self.best, **self.adam.state[self.values]}
            write_bytes(self.path, save(tensors, {"progress": json.dumps(vars(self.progress))}))
        self._saved = time.monotonic()

    @cached_property
    def draws(self) -> list[Draw]:
        return [source.prepare(self.data) for source in self.config.sources]

    def samples(self, epoch: int) -> list[Sample]:
        """Every photo whole, and a new crop of each that has boxes, shuffled."""
        scenes, seed = self.data.scenes, self.data.seed
        samples = [Sample(scene, View(scene.photo), epoch) for scene in scenes]
        crops = (self.config.crops.draw(scene, rng_of(scene.photo, "crop", seed, epoch)) for scene in scenes)
        samples += [Sample(*crop, epoch) for crop in crops if crop]
        return random.Random(seed_of(seed, epoch)).sample(samples, len(samples))

    def examples(self, sample: Sample) -> list[Example]:
        rng = rng_of(sample.scene.photo, "examples", self.data.seed, sample.epoch, not sample.is_whole)
        return [example for draw in self.draws for example in draw(sample, rng)]

    def run_epoch(self) -> None:
        """The rest of the current pass over the photos, at a rate that falls to zero by the last epoch."""
        config, progress, epoch = self.config, self.progress, len(self.progress.epochs)
        samples, size = self.samples(epoch), self._views_per_step
        steps = list(batched(samples[progress.views :], size))
        self.draws  # noqa: B018  (every process takes part in preparing, even one that gets no view)
        label = f"Learning, epoch {epoch + 1} of {config.epochs}"
        for step, (gradient, drift) in zip(
            steps, workers.progress(self._gradients(steps), len(steps), label), strict=True
        ):
            workers.add_up(gradient)
            workers.add_up(drift)
            self.values.grad = gradient / size
            if not math.isfinite(torch.nn.utils.clip_grad_norm_([self.values], config.max_norm)):
                raise IctError(NOT_FINITE)
            seen = epoch * len(samples) + progress.views
            warm, left = min(1, (seen / size + 1) / config.warm_up), 1 - seen / (config.epochs * len(samples))
            self.adam.param_groups[0]["lr"] = config.rate * warm * left
            self.adam.step()
            progress.views += len(step)
            progress.drift += drift.item() / len(self.data.scenes)
            if time.monotonic() - self._saved > SAVE_SECONDS:
                self.save()

    def _gradients(self, steps: list[tuple[Sample, ...]]) -> Iterator[tuple[Tensor, Tensor]]:
        """This process's share of each step, at the parameters as they are when it is asked for."""
        for ahead in batched(steps, STEPS_AHEAD):
            drawn = [[self.examples(sample) for sample in workers.share(step)] for step in ahead]
            chats = [[example.chat for examples in views for example in examples] for views in drawn]
            for views, prompts in zip(drawn, self.data.engine.prompts(chats), strict=True):
                yield self.gradients(views, prompts, lambda: self.shift(self.values), self.values)

    def end_epoch(self, figures: Figures, keep: bool) -> None:
        """Record the pass; `keep` makes its parameters the `best`."""
        done = self.progress
        if keep:
            self.best = self.values.detach().clone()
        self.progress = Progress(epochs=[*done.epochs, figures], best=len(done.epochs) if keep else done.best)
        self.save()
