"""Whether a steering harms the captions of held-out photos."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ict.data.coco import Scene
from ict.data.objects import Lexicon
from ict.data.views import View
from ict.decoding.loop import Request, generate
from ict.fitting.anchors import CAPTION_TOKENS, in_batches
from ict.fitting.caption_loss import RUN, lexicon_of
from ict.models.engine import Engine
from ict.models.heads import Shift
from ict.models.rows import Row
from ict.runs import journal
from ict.settings import CAPTION_PROMPT, Method

MOST_PHOTOS = 100
# What is measured of a caption, lower being better, and the rise that is no harm yet.
ALLOWED = {"invented_objects": 0.0, "missed_objects": 0.05, "repetition": 0.03}

Faults = NDArray[Any]  # [photos, the measures of ALLOWED]


def faults_of(scene: Scene, text: str, tokens: Sequence[int], lexicon: Lexicon) -> list[float]:
    """Whether it names an absent object, the share of present ones that it omits, and of its runs that repeat."""
    named, runs = set(lexicon.mentions(text)), list(zip(*(tokens[start:] for start in range(RUN)), strict=False))
    return [
        float(not named.isdisjoint(scene.absent)),
        len(scene.boxes.keys() - named) / max(1, len(scene.boxes)),
        (len(runs) - len(set(runs))) / max(1, len(runs)),
    ]


def caption_faults(engine: Engine, scenes: Sequence[Scene], shift: Shift | None, folder: Path) -> Faults:
    lexicon = lexicon_of(scenes)

    def work(todo: list[Sequence[Scene]]) -> Iterator[list[list[float]]]:
        for batch in todo:
            prefixes = engine.encoder.encode(View(scene.photo) for scene in batch)
            requests = [Request([Row(prefix, CAPTION_PROMPT)]) for prefix in prefixes]
            captions = generate(engine, requests, Method(), shift, CAPTION_TOKENS)
            yield [
                faults_of(scene, engine.prompts.decode(caption.tokens), caption.tokens, lexicon)
                for scene, caption in zip(batch, captions, strict=True)
            ]

    done = journal.complete(folder, in_batches(scenes[:MOST_PHOTOS]), work, "Checking captions")
    return np.concatenate(list(done.values()))


def harms(unsteered: Faults, steered: Faults) -> list[str]:
    """The measures that rose further than is allowed, by more than the rise's standard error."""
    rise = steered - unsteered
    surely = rise.mean(0) - rise.std(0) / np.sqrt(max(1, len(rise) - 1))
    return [name for (name, allowed), value in zip(ALLOWED.items(), surely, strict=True) if value > allowed]


def check_captions(
    engine: Engine, scenes: Sequence[Scene], name: str, shift: Shift, folder: Path
) -> tuple[dict[str, dict[str, float]], str]:
    """The mean faults without the shift and with it, as a card holds them, and in words those that it makes worse."""
    faults = {key: caption_faults(engine, scenes, one, folder / key) for key, one in (("greedy", None), (name, shift))}
    means = {key: dict(zip(ALLOWED, found.mean(0).tolist(), strict=True)) for key, found in faults.items()}
    return means, " and ".join(harms(*faults.values())).replace("_", " ")
