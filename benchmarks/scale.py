"""The usual input and ten times as much, synthetic, through the stages that need no model. See docs/speed.md."""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import ict
from ict.evaluation.comparison import conclude
from ict.probing.probes import probe_layer
from ict.probing.store import ActivationStore
from ict.runs import journal
from ict.runs.outputs import Destination
from ict.scoring.results import Item, Response, Results

LAYERS = int(sys.argv[1]) if sys.argv[1:] else 32  # all are stored; one is probed, since each costs the same
rng = np.random.default_rng(0)


def activations(folder, times):
    """1,500 pairs at 32 heads of 128."""
    store, block = ActivationStore(folder), rng.standard_normal((50, 2, LAYERS, 32, 128), dtype=np.float32)
    for shard in range(15 * times):
        pairs = block.astype(np.float16)
        pairs[:, :, 0] = rng.standard_normal((50, 2, 32, 128)) + [[[0.1]], [[0]]]
        store.add({f"{shard}-{n}": {"image": pairs[n : n + 1], "object": pairs[n : n + 1]} for n in range(50)})
    for level in ("image", "object"):
        probe_layer(*store.layer(level, 0, sorted(store.photos())))


def questions(folder, times):
    """9,000 questions under three methods: journalled, compared, written, read back and scored."""
    items = [
        Item("q", n, "a.jpg", f"Is there a thing{n % 79} in the image?", str(n // 18), "", n % 2 == 0)
        for n in range(9000 * times)
    ]

    def work(todo):
        for item in todo:
            yield [{"text": "Yes" if m > 0 else "No", "margin": m} for m in rng.normal(item.label, 1, 3)]

    done = journal.complete(folder / "journal", {str(item.question_id): item for item in items}, work, "Answering")
    methods = ("greedy", "yes-bias", "method")
    responses = {name: [Response.from_json(row[i]) for row in done.values()] for i, name in enumerate(methods)}
    conclude(Results("pope", "none", items, responses, dict.fromkeys(methods, {}), "method"), Destination(folder))
    (folder / "q.jsonl").write_text("\n".join(json.dumps(item.to_json()) for item in items))
    ict.score_pope(folder / "q.jsonl", folder / "q.answers.jsonl")


for stage in (activations, questions):
    seconds = []
    for times in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            stage(Path(folder), times)
            seconds.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    usual, tenfold = seconds
    print(f"{stage.__name__}: {usual:.1f} s, then {tenfold:.1f} s ({tenfold / usual:.1f} times); peak {peak:.1f} GB")
