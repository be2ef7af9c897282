"""The gate: whether a steering harms the captions of held-out photos."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ict.data.objects import Lexicon
from ict.data.scenes import Scene
from ict.data.views import View
from ict.decoding.sampling import GREEDY_SAMPLER
from ict.engine.scheduler import Request, generate
from ict.engine.tree import Query
from ict.models.heads import Shift
from ict.runs import journal
from ict.runs.files import bytes_digest
from ict.scoring.yes_no import Array
from ict.settings import CAPTION_PROMPT
from ict.training.captions import CAPTIONED_PHOTOS, RUN, lexicon_of
from ict.training.examples import TrainingData


class Faults(NamedTuple):
    """Of one caption. Lower is better."""

    invented_objects: float  # 1 if it names an absent object
    missed_objects: float  # the share of present ones that it omits
    repetition: float  # the share of its runs of tokens that came before


def faults_of(scene: Scene, text: str, tokens: Sequence[int], lexicon: Lexicon) -> Faults:
    named, runs = set(lexicon.mentions(text)), list(zip(*(tokens[start:] for start in range(RUN)), strict=False))
    return Faults(
        float(not named.isdisjoint(scene.absent)),
        len(scene.boxes.keys() - named) / max(1, len(scene.boxes)),
        (len(runs) - len(set(runs))) / max(1, len(runs)),
    )


@dataclass(frozen=True)
class GateResult:
    captions: dict[str, dict[str, float]]  # the mean faults by method, as a card holds them
    harm: str  # in words, the faults that grew; empty if none did


@dataclass(frozen=True)
class Gate:
    photos: int = 100  # at most
    length: int = 128
    allowed: Faults = Faults(0.0, 0.05, 0.03)  # the rise that is no harm yet

    def harms(self, unsteered: Array, steered: Array) -> list[str]:
        """The faults that rose further than is allowed, by more than the rise's standard error."""
        rise = steered - unsteered
        surely = rise.mean(0) - rise.std(0) / np.sqrt(max(1, len(rise) - 1))
        return [name for name, harmed in zip(Faults._fields, surely > self.allowed, strict=True) if harmed]

    def check(self, data: TrainingData, held_out: Sequence[Scene], name: str, shift: Shift) -> GateResult:
        faults = {"greedy": self._faults(data, held_out, None), name: self._faults(data, held_out, shift)}
        means = {method: Faults(*found.mean(0).tolist())._asdict() for method, found in faults.items()}
        return GateResult(means, " and ".join(self.harms(*faults.values())).replace("_", " "))

    def _faults(self, data: TrainingData, held_out: Sequence[Scene], shift: Shift | None) -> Array:
        engine, lexicon = data.engine, lexicon_of(held_out)

        def work(batches: Sequence[Sequence[Scene]]) -> Iterator[list[Faults]]:
            chats = [[data.wording.chat(View(scene.photo), CAPTION_PROMPT) for scene in batch] for batch in batches]
            for batch, own, prompts in zip(batches, chats, engine.prompts(chats), strict=True):
                requests = [Request([Query(prompts[chat], shift)]) for chat in own]
                captions = generate(engine, requests, GREEDY_SAMPLER, self.length)
                yield [
                    faults_of(scene, engine.format.decode(caption.tokens), caption.tokens, lexicon)
                    for scene, caption in zip(batch, captions, strict=True)
                ]

        tensors = [one for one in (shift.add, shift.gain) if one is not None] if shift else []
        folder = data.stage("captions", self, [bytes_digest(one.cpu().numpy().tobytes()) for one in tensors])
        scenes = {scene.photo.digest: scene for scene in held_out[: self.photos]}
        return np.array(
            [*journal.complete_batches(folder, scenes, CAPTIONED_PHOTOS, work, "Checking captions").values()]
        )
