"""Questions about the held-out calibration photos, by which every setting is chosen."""

from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Any

import numpy as np
import torch

from ict.calibration.split import Calibration
from ict.data.coco import Scene
from ict.data.questions import SPLITS
from ict.data.views import View
from ict.decoding.answering import LOGITS_AT_ONCE, SCORED_PHOTOS
from ict.engine.runner import Engine, checked
from ict.engine.tree import Query
from ict.models.heads import Shift
from ict.runs import workers
from ict.scoring.yes_no import NEITHER, NO, YES, Answers


class Validation:
    """POPE's three splits, built from the held-out photos and pooled."""

    def __init__(self, calibration: Calibration) -> None:
        self.scenes, self.wording, seed = calibration.held_out, calibration.wording, calibration.settings.seed
        self.batches = list(batched(self.scenes, SCORED_PHOTOS))
        self.asked = {
            scene.photo.digest: [item for split in SPLITS for item in calibration.poll.objects(scene, split, seed)]
            for scene in self.scenes
        }
        self.objects = [name for asked in self.asked.values() for name, _ in asked]
        self.labels = np.array([label for asked in self.asked.values() for _, label in asked])

    @torch.no_grad()
    def run(self, engine: Engine, batches: Sequence[Sequence[Scene]], shifts: Sequence[Shift | None]) -> Iterator[Any]:
        """For each batch, as JSON: the margins and the first tokens' verdicts, each as [shift][question]."""
        verdicts = torch.full((engine.model.get_output_embeddings().out_features,), NEITHER, device=engine.device)
        verdicts[engine.format.yes], verdicts[engine.format.no] = YES, NO
        chats = [
            [self.wording.presence(View(one.photo), name) for one in batch for name, _ in self.asked[one.photo.digest]]
            for batch in batches
        ]
        for batch, prompts in zip(chats, engine.prompts(chats), strict=True):
            hidden = engine.last_hidden([Query(prompt, shift) for shift in shifts for prompt in prompts.values()])
            margins, said = [], []
            for block in hidden.split(LOGITS_AT_ONCE):
                logits = checked(engine.logits(block))
                margins.append(engine.margin(logits))
                said.append(verdicts[logits.max(-1).indices])
            places = {chat: place for place, chat in enumerate(prompts)}  # the splits share questions
            order = [places[chat] for chat in batch]
            yield [torch.cat(found).view(len(shifts), -1)[:, order].tolist() for found in (margins, said)]

    def answers(self, batches: Sequence[Any]) -> list[Answers]:
        """One entry per shift, from what `run` gave for every batch, in order."""
        margins, said = np.concatenate(batches, axis=-1)
        return [
            Answers(self.labels, one.astype(int), own, self.objects) for own, one in zip(margins, said, strict=True)
        ]

    def validate(self, engine: Engine, shift: Shift) -> Answers:
        """One shift on all the photos, divided among the processes."""
        return self.answers(workers.gather(list(self.run(engine, workers.share(self.batches), [shift]))))[0]
