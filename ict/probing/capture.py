"""Each head's output on both sides of every pair, streamed to the store."""

import time
from collections.abc import Iterator, Sequence
from itertools import batched

import torch

from ict.calibration.split import Calibration
from ict.decoding.answering import SCORED_PHOTOS
from ict.engine.checkpoint import Checkpoint
from ict.engine.runner import NOT_FINITE, Engine
from ict.engine.tree import Query
from ict.errors import IctError
from ict.probing.pairs import Pair, pairs_of
from ict.probing.store import ActivationStore, Captured
from ict.runs import workers
from ict.runs.folder import stage
from ict.steering.artifact import LEVELS

SHARD_SECONDS = 15  # a kill costs this much work, and the batch that was running
SHARD_BYTES = 128 << 20


def capture_pairs(engine: Engine, batches: Sequence[Sequence[list[Pair]]]) -> Iterator[list[Captured]]:
    """For each batch of photos, from each photo's pairs. The clean view serves both levels, and is run once."""
    chats = [
        [chat for pairs in batch for pair in pairs for chat in (pair.trusted, pair.untrusted)] for batch in batches
    ]
    stored = torch.float32 if engine.dtype == torch.float32 else torch.float16
    for batch, sides, prompts in zip(batches, chats, engine.prompts(chats), strict=True):
        outputs = engine.head_outputs([Query(prompts[chat]) for chat in sides]).to("cpu", stored).unflatten(0, (-1, 2))
        found: list[Captured] = []
        for pairs, own in zip(batch, outputs.split([len(pairs) for pairs in batch]), strict=True):
            if not own.isfinite().all():
                raise IctError(f"{pairs[0].view.photo.path}: {NOT_FINITE}")
            found.append({level: own.numpy()[[pair.level == level for pair in pairs]] for level in LEVELS})
        yield found


def capture(calibration: Calibration, checkpoint: Checkpoint) -> ActivationStore:
    store = ActivationStore(stage(calibration.settings.out, "activations", calibration.key, checkpoint.identity))
    done = store.photos()
    workers.wait()
    left = [scene for scene in calibration.paired if scene.photo.digest not in done]
    if todo := workers.share(list(batched(left, SCORED_PHOTOS))):
        results = capture_pairs(checkpoint.engine, [[pairs_of(calibration, scene) for scene in one] for one in todo])
        shard: dict[str, Captured] = {}
        started = time.monotonic()
        for batch, found in zip(todo, workers.progress(results, len(todo), "Capturing"), strict=True):
            shard |= {scene.photo.digest: captured for scene, captured in zip(batch, found, strict=True)}
            size = sum(array.nbytes for captured in shard.values() for array in captured.values())
            if batch is todo[-1] or size > SHARD_BYTES or time.monotonic() - started > SHARD_SECONDS:
                store.add(shard)
                shard, started = {}, time.monotonic()
    workers.wait()
    return store
