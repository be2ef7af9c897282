"""A shift and a gain on every head's output, learned by gradient with the model frozen."""

import json
import math
import time
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from ict.decoding.loop import NOT_FINITE
from ict.errors import IctError
from ict.fitting.lessons import Lesson, Lessons
from ict.models.encoder import Prefix
from ict.models.heads import Shift, at_heads
from ict.runs import workers
from ict.runs.files import write_bytes

VIEWS_A_STEP, RATE, WARM_UP = 4, 0.03, 10
SAVE_SECONDS = 15
OUT_OF_MEMORY = "Learning by gradient is out of memory on one photo. Try --no-tiles, or in a fit --no-refine."


class Training:
    """The parameters, Adam's state and the record so far: all that a resumed run needs."""

    def __init__(self, spread: Tensor, path: Path) -> None:
        self.spread, self.path = spread, path
        # The shifts in units of each coordinate's spread, then the gains.
        self.values = torch.zeros(2, *spread.shape, device=spread.device, requires_grad=True)
        self.best = torch.zeros_like(self.values)
        self.adam = torch.optim.Adam([self.values], betas=(0.9, 0.99))
        self.record: dict[str, Any] = {"step": 0, "drift": 0.0, "epochs": [], "best": None}
        if path.exists():
            stored = load_file(path)
            self.values.data, self.best = stored.pop("values").to(spread.device), stored.pop("best").to(spread.device)
            self.adam.load_state_dict(self.adam.state_dict() | {"state": {0: stored}})
            self.record = json.loads(safe_open(path, "pt").metadata()["record"])
        workers.wait()
        self.saved = time.monotonic()

    def shift(self, values: Tensor) -> Shift:
        return Shift(values[0] * self.spread, values[1])

    def save(self) -> None:
        if workers.leader():
            tensors = {"values": self.values.detach(), "best": self.best, **self.adam.state[self.values]}
            write_bytes(self.path, save(tensors, {"record": json.dumps(self.record)}))
        self.saved = time.monotonic()

    def gradient(self, lessons: Lessons, lesson: Lesson, prefix: Prefix) -> tuple[Tensor, Tensor]:
        """One view at a time. If that does not fit in memory, the layers are recomputed in the backward pass."""
        engine = lessons.engine
        while True:
            try:
                with at_heads(engine.sites, self.shift(self.values).edit()):
                    loss, drift = lessons.loss(lesson, prefix)
                    return torch.autograd.grad(loss, self.values)[0], drift
            except torch.OutOfMemoryError:
                if not engine.recompute_layers():
                    raise IctError(OUT_OF_MEMORY) from None

    def epoch(self, lessons: Lessons, epochs: int) -> None:
        """The rest of the current pass over the photos, at a rate that falls to zero by the last of `epochs`."""
        record, epoch = self.record, len(self.record["epochs"])
        order, size = lessons.of_epoch(epoch), max(VIEWS_A_STEP, workers.count())
        batches = [order[start : start + size] for start in range(record["step"], len(order), size)]
        prefixes = lessons.engine.encoder.encode(one.view for batch in batches for one in workers.share(batch))
        for batch in workers.progress(batches, len(batches), f"Learning, epoch {epoch + 1} of {epochs}"):
            gradient, drift = torch.zeros_like(self.best), self.best.new_zeros(())
            for lesson in workers.share(batch):
                one, moved = self.gradient(lessons, lesson, next(prefixes))
                gradient, drift = gradient + one / size, drift + moved
            workers.add_up(gradient)
            workers.add_up(drift)
            self.values.grad = gradient
            if not math.isfinite(torch.nn.utils.clip_grad_norm_([self.values], 1.0)):
                raise IctError(NOT_FINITE)
            seen = epoch * len(order) + record["step"]
            warm, left = min(1, (seen / size + 1) / WARM_UP), 1 - seen / (epochs * len(order))
            self.adam.param_groups[0]["lr"] = RATE * warm * left
            self.adam.step()
            record["step"] += len(batch)
            record["drift"] += drift.item() / len(lessons.scenes)
            if time.monotonic() - self.saved > SAVE_SECONDS:
                self.save()

    def end_epoch(self, scores: dict[str, Any], keep: bool) -> None:
        """Record the pass; `keep` makes its parameters the `best`."""
        if keep:
            self.best, self.record["best"] = self.values.detach().clone(), len(self.record["epochs"])
        self.record |= {"step": 0, "drift": 0.0, "epochs": [*self.record["epochs"], scores]}
        self.save()
