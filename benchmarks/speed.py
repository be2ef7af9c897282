"""ict beside the alternatives, in one run, at one dtype, with no feature cache. See docs/speed.md.

python benchmarks/speed.py data/pope-aokvqa/*.json --images data/pope-aokvqa/images
python benchmarks/speed.py --shape-7b    # LLaVA-1.5-7B's shape with random weights; needs a GPU and no download

The sides take turns batch by batch, so that a shared machine's changes of pace meet them all alike.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from itertools import batched, cycle, groupby
from pathlib import Path

import numpy as np
import sides
import torch

import ict
from ict.benchmarks.base import with_photos
from ict.data.chats import Chat
from ict.data.questions import read_questions
from ict.data.views import View
from ict.decoding.answering import Answerer, batches_of
from ict.decoding.plan import Decoding
from ict.decoding.settings import DecodingSettings
from ict.models.loading import load_checked
from ict.scoring.parsing import parse
from ict.settings import CAPTION_PROMPT, YES_NO_SUFFIX

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("files", nargs="*", type=Path)
parser.add_argument("--images", type=Path)
parser.add_argument("--photos", type=int, default=50)
parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
parser.add_argument("--tiles", action="store_true")
parser.add_argument("--compile", action=argparse.BooleanOptionalAction)
parser.add_argument("--shape-7b", nargs="?", const=32, type=int, metavar="LAYERS")
parser.add_argument("--batch-sizes", nargs="*", type=int, default=[16, 32, 64], help="of stock generate, for captions")
parser.add_argument("--only", nargs="*", default=["pope", "command", "captions", "tokens", "overhead"], help="or floor")
args = parser.parse_args()
scratch = tempfile.TemporaryDirectory()
os.environ |= {"ICT_CACHE": scratch.name, "ICT_CACHE_GB": "0"}
seconds = Counter()


def timed(name, work, /, *arguments, **options):
    start = time.perf_counter()
    result = work(*arguments, **options)  # every side ends by reading its results on the host
    seconds[name] += time.perf_counter() - start
    return result


def row(name, value, note=""):
    print(f"{name:64} {value:7.2f}  {note}", flush=True)


def agreement(ours, theirs):
    same = sum(parse(ours[chat]) == parse(text) for chat, text in theirs.items())
    assert args.shape_7b or same >= 0.95 * len(theirs), "the answers differ by more than rounding explains"
    return f"{same} of {len(theirs)} answers agree"


def matrix_rate():
    """In FLOP/s: the best of three products of 4096 × 4096 matrices."""
    square, best = torch.randn(4096, 4096, dtype=engine.dtype, device=engine.device), 0
    for _ in range(3):
        start = time.perf_counter()
        (square @ square)[0, 0].item()
        best = max(best, 2 * 4096**3 / (time.perf_counter() - start))
    return best


def answer_batch(batch):
    """ict's first tokens, timed, with the floor for them at the rate that the machine has just then."""
    trees, pack, before = [], engine.pack, matrix_rate()
    engine.pack = lambda queries: trees.append(pack(queries)) or trees[-1]
    answerer = Answerer(engine, [Decoding(DecodingSettings())], YES_NO_TOKENS, first_token=True)
    (responses,) = timed("ict", lambda: next(answerer([batch])))
    del engine.pack
    seconds["floor"] += sides.necessary_flops(engine, trees[0]) / np.mean(rates := [before, matrix_rate()])
    all_rates.extend(rates)
    return {chat: response.text for chat, response in zip(batch, responses, strict=True)}


def show_floor():
    note = f"{1e3 * seconds['ict'] / len(photos):.0f} ms a photo, at {np.mean(all_rates) / 1e9:.0f} GFLOP/s"
    row("POPE: the floor's share of ict's time", seconds["floor"] / seconds["ict"], note)


def floor():
    for batch in batches_of(chats, first_token=True):
        answer_batch(batch)
    show_floor()


def per_question(sample):
    return {chat: timed("stock", stock.generate, [chat], YES_NO_TOKENS)[0] for chat in sample}


def pope():
    """Stock `generate` takes as long for one question as for another, so it gets two of each photo's."""
    ours, looped, careful, rng = {}, {}, {}, random.Random(0)
    for batch in batches_of(chats, first_token=True):
        ours |= answer_batch(batch)
        for _, group in groupby(batch, lambda chat: chat.views):
            group = list(group)
            careful |= zip(group, timed("careful", stock.careful, group), strict=True)
            looped |= per_question(rng.sample(group, 2))
    each = seconds.pop("stock") / len(looped)
    note = f"{each:.2f} s a question; {agreement(ours, looped)}"
    row("POPE: times as fast as one stock generate a question", each * len(chats) / seconds["ict"], note)
    row("POPE: times as fast as careful code", seconds["careful"] / seconds["ict"], agreement(ours, careful))
    show_floor()


def command():
    """All the photos of the files, with start-up and the default cache. Stock's sample is taken before and after."""
    sample, out = random.Random(1).sample(list(dict.fromkeys(chats)), 40), Path(scratch.name, "run")
    arguments = ["eval", "pope", *args.files, "--images", args.images, "--model", args.model, "--out", out]
    arguments += [] if args.tiles else ["--no-tiles"]
    looped = per_question(sample[:20])
    run = {"env": os.environ | {"ICT_CACHE_GB": "10"}, "check": True, "capture_output": True}
    timed("command", subprocess.run, [sys.executable, "-m", "ict", *arguments], **run)
    looped |= per_question(sample[20:])
    rows = [json.loads(line) for path in out.glob("*.answers.jsonl") for line in path.read_text().splitlines()]
    texts = {(one["image"], one["prompt"]): one["text"] for one in rows}
    ours = {chat: texts[chat.views[0].photo.name, chat.questions[0]] for chat in sample}
    note = f"{len(rows)} questions in {seconds['command']:.0f} s; {agreement(ours, looped)}"
    ratio = seconds.pop("stock") / len(sample) * len(rows) / seconds["command"]
    row("the command line: times as fast as stock generate", ratio, note)


def messages(photo, text):
    return [{"role": "user", "content": [{"type": "image", "path": photo.path}, {"type": "text", "text": text}]}]


def captions():
    prompts = cycle([CAPTION_PROMPT, "Describe this photo in one sentence.", "What is happening here?"])
    asked = list(zip({entry.photo: None for entry in read_entries(64)}, prompts, strict=False))
    found, ours = {}, None
    for size in args.batch_sizes:
        batches = batched((Chat.about(View(photo), text) for photo, text in asked), size)
        found[size] = [text for batch in batches for text in timed(size, stock.generate, batch, 192)]
        if ours is None:  # between stock's runs
            ours = timed("captions", vlm.generate, [messages(*one) for one in asked], max_new_tokens=192)
    best, lengths = min(found, key=seconds.get), [len(engine.format.tokenizer.encode(text)) for text in ours]
    times = ", ".join(f"{seconds[size]:.0f} s at {size}" for size in found)
    note = f"{seconds['captions']:.0f} s against {times}; tokens: quartiles {np.percentile(lengths, range(0, 101, 25))}"
    row(f"{len(asked)} captions: times as fast as stock's best batch size", seconds[best] / seconds["captions"], note)
    for name, texts in {"ict": ours, **{f"stock at {size}": found[size] for size in found if size != best}}.items():
        pairs = list(zip(texts, found[best], strict=True))
        starts = sum(a.split()[:5] == b.split()[:5] for a, b in pairs)
        row(f"  equal to those captions: {name}", sum(a == b for a, b in pairs), f"{starts} in their first five words")


def tokens():
    """One caption. A token's time is the median gap between tokens."""
    stop, engine.format.stop = engine.format.stop, set()
    rng, gaps = np.random.default_rng(0), {}
    steering = ict.Steering.from_arrays(vlm, *0.01 * rng.standard_normal((2, *engine.geometry)))
    four = {"contrast": ("noise", "no-image", "downsample", "instruction")}
    kinds = {"ict": {}, "steered": {"steering": steering}, "one branch": {"contrast": "noise"}, "four branches": four}
    chat = Chat.about(View(photos[0]), CAPTION_PROMPT)

    class Clock(list):
        def put(self, tokens=None):
            self.append(time.perf_counter())

        end = put

    for name in ["stock", *kinds] * 3:
        clock = Clock()
        if name == "stock":
            stock.generate([chat], 50, min_new_tokens=50, streamer=clock)
        else:
            next(Answerer(engine, [Decoding(DecodingSettings(**kinds[name]))], 50)([[chat]], clock.put))
        gaps.setdefault(name, []).extend(np.diff(clock))
    for name, found in gaps.items():
        row(
            f"a token's time over ict's: {name}",
            np.median(found) / np.median(gaps["ict"]),
            f"{1e3 * np.median(found):.1f} ms",
        )
    engine.format.stop = stop


def overhead():
    """A short answer on a loaded model, against the time in the processor, the vision tower and the decoder."""
    os.environ["ICT_CACHE_GB"] = "10"
    parts = [(engine, "decode"), (engine, "logits"), (engine.encoder, "process"), (engine.encoder, "_run")]
    options = {"steering": ict.Steering.from_arrays(vlm, np.full(engine.geometry, 0.01)), "max_new_tokens": 12}
    first, *others = dict.fromkeys(entry.photo for entry in read_entries(11))
    vlm.generate([messages(first, CAPTION_PROMPT)], **options)
    for owner, name in parts:
        setattr(owner, name, partial(timed, "compute", getattr(owner, name)))
    for photo in others:
        timed("calls", vlm.generate, [messages(photo, CAPTION_PROMPT)], **options)
    note = f"{1e3 * (seconds['calls'] - seconds['compute']) / len(others):.0f} ms more a call"
    row("a second generate: its time over its own compute", seconds["calls"] / seconds["compute"], note)


def read_entries(count):
    if args.shape_7b:
        return sides.made_up_questions(count, Path(scratch.name))
    return with_photos(
        {name: one for path in args.files for name, one in read_questions(path).items()}, args.images, count
    )


if args.shape_7b:
    loaded = sides.shaped_like_llava_7b(args.shape_7b)
    vlm, stock, YES_NO_TOKENS = ict.load(*loaded, compile=args.compile), sides.Stock(*loaded, {}), 1
    args.only = [name for name in args.only if name != "command"]
else:
    vlm, YES_NO_TOKENS = ict.load(args.model, tiles=args.tiles, compile=args.compile), 32
    stock = sides.Stock(*load_checked(args.model, False, vlm.dtype, vlm.device), vlm.engine.encoder.options)
engine, all_rates = vlm.engine, []
chats = [Chat.about(View(entry.photo), entry.question.text + YES_NO_SUFFIX) for entry in read_entries(args.photos)]
photos = list(dict.fromkeys(chat.views[0].photo for chat in chats))
print(f"{vlm}: {len(photos)} photos, {len(chats)} questions, {torch.get_num_threads()} threads")
vlm.score([messages(photos[0], "Warm up?")], ["Yes"])
if args.only != ["floor"]:
    stock.generate(chats[:1], 2)
for part in args.only:
    {one.__name__: one for one in (pope, floor, command, captions, tokens, overhead)}[part]()
