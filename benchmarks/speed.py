"""ict beside the alternatives, in one run, at one dtype, from a cold feature cache. See docs/speed.md.

python benchmarks/speed.py data/pope-aokvqa/*.json --images data/pope-aokvqa/images --photos 20
python benchmarks/speed.py --shape-7b    # LLaVA-1.5-7B's shape with random weights; needs a GPU and no download
"""

import argparse
import os
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import sides
import torch
from torch.utils.flop_counter import FlopCounterMode

from ict.data.objects import COCO_NAMES
from ict.data.polling import question_about
from ict.data.questions import read_questions
from ict.data.views import View
from ict.decoding.answering import Answerer, batches_of
from ict.decoding.branches import Way
from ict.decoding.loop import Request, generate
from ict.evaluation.benchmarks import with_photos
from ict.fitting.anchors import CAPTION_TOKENS, read_along
from ict.fitting.capture import capture_pairs
from ict.fitting.lessons import MOST_PRESENT
from ict.fitting.pairs import Pair
from ict.models.engine import Engine
from ict.models.heads import Shift, at_heads
from ict.models.loading import Checkpoint, load_pretrained
from ict.models.rows import Row
from ict.scoring.parsing import parse
from ict.settings import CAPTION_PROMPT, YES_NO_SUFFIX, Method, ModelSettings

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("files", nargs="*", type=Path)
parser.add_argument("--images", type=Path)
parser.add_argument("--photos", type=int, default=10)
parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
parser.add_argument("--tiles", action="store_true")
parser.add_argument("--shape-7b", nargs="?", const=32, type=int, metavar="LAYERS")
parser.add_argument("--only", nargs="*", default=["pope", "lmms", "reuse", "capture", "decode", "memory"])
args = parser.parse_args()
temporary = tempfile.TemporaryDirectory()
scratch = Path(temporary.name)
os.environ["ICT_CACHE"] = str(scratch)
PLAIN = Way(Method())


def timed(work, cold=True):
    for entry in scratch.glob("features/*") if cold else ():
        entry.unlink()
    start = time.perf_counter()
    result = work()  # every side ends by reading its results on the host
    return time.perf_counter() - start, result


def row(name, ratio, note=""):
    print(f"{name:58} {ratio:7.2f}  {note}", flush=True)


def answer(asked, ways=(PLAIN,), first_token=True):
    batches = batches_of(asked, first_token)
    found = Answerer(engine, ways, 1 if args.shape_7b else 32, first_token)(batches)
    texts = {
        item: a["text"]
        for batch, answers in zip(batches, found, strict=True)
        for item, a in zip(batch, answers[-1], strict=True)
    }
    return [texts[item] for item in asked]


def against(name, ours, theirs):
    same = sum(parse(a) == parse(b) for a, b in zip(ours[1], theirs[1], strict=True))
    row(name, theirs[0] / ours[0], f"{theirs[0]:.1f} s against {ours[0]:.2f} s; {same} of {len(ours[1])} answers agree")
    assert same >= 0.95 * len(ours[1]), "the answers differ by more than rounding explains"


def random_shift(**options):
    return Shift(0.01 * torch.randn(engine.geometry).flatten(1), **options)


def pope():
    ours, loops = (
        timed(lambda: answer(everything)),
        [timed(lambda a=asked: stock.per_question(a)) for asked in splits.values()],
    )
    loop = sum(seconds for seconds, _ in loops), [text for _, texts in loops for text in texts]
    against("POPE, all splits: speed-up over stock generate per question", ours, loop)
    against("the same with whole answers", timed(lambda: answer(everything, first_token=False)), loop)
    against("the same over features once and questions batched", ours, timed(lambda: stock.careful(everything)))
    against(
        "POPE, one split: over stock generate per question",
        timed(lambda: answer(next(iter(splits.values())))),
        loops[0],
    )


def lmms():
    ours, theirs = timed(lambda: answer(everything)), stock.lmms_eval(everything, args.model, timed)
    against("POPE, all splits: over lmms-eval at its best batch size", ours, theirs)


def reuse():
    ours, steered = timed(lambda: answer(everything)), Way(Method(), random_shift(gain=random_shift().add))
    again = timed(lambda: answer(everything, [steered]), cold=False)
    row("another method on the same photos: share of the time", again[0] / ours[0], f"after {ours[0]:.1f} s")
    ways = [Way(Method(), random_shift(answer_only=True)) for _ in range(100)]
    row(
        "100 settings at answer positions: multiple of the time",
        timed(lambda: sides.sweep(engine, everything, ways))[0] / ours[0],
    )
    with FlopCounterMode(display=False) as counter:
        timed(lambda: answer(everything))
    square = torch.randn(4096, 4096, dtype=engine.dtype, device=engine.device)
    rate = 2 * 4096**3 / min(timed(lambda: (square @ square)[0, 0].item())[0] for _ in range(5))
    row(
        "the floor, FLOPs over the matrix rate: share of the time",
        counter.get_total_flops() / rate / ours[0],
        f"{rate / 1e9:.0f} GFLOP/s",
    )


def capture():
    asked = [[prompt for _, prompt in batch][:3] for batch in batches_of(next(iter(splits.values())), True)]
    pairs = [
        [Pair("image", "", prompt, View(photo, 999)) for prompt in prompts]
        + [Pair("object", "", prompts[0], View(photo, 999, ((0.2, 0.2, 0.6, 0.6),)))]
        for photo, prompts in zip(photos, asked, strict=True)
    ]
    ours, theirs = timed(lambda: list(capture_pairs(engine, pairs))), timed(lambda: stock.capture(pairs))
    error = (torch.tensor(ours[1][-1]["object"][0, 1]).flatten() - theirs[1]).norm() / theirs[1].norm()
    row("capture: over one stock pass per side of a pair", theirs[0] / ours[0], f"activations differ by {error:.1%}")


def decode():
    photo, stop, engine.prompts.stop = photos[0], engine.prompts.stop, set()
    four = Method(contrast=("noise", "no-image", "downsample", "instruction"))
    ways = {
        "plain": PLAIN,
        "steered": Way(Method(), random_shift(gain=random_shift().add)),
        "one branch": Way(Method(contrast=("noise",))),
        "four branches": Way(four),
    }

    def ours(way, length, stamps):
        shown = way.branches(photo, CAPTION_PROMPT)
        views = list(dict.fromkeys(branch.view for branch in shown))
        prefixes = dict(zip(views, engine.encoder.encode(views), strict=True))
        request = Request([Row(prefixes[branch.view], branch.prompt, branch.steered) for branch in shown])
        return generate(engine, [request], way.method, way.shift, length, lambda _: stamps.append(time.perf_counter()))

    for length in (20, 50, 80):
        whole, steps = defaultdict(list), defaultdict(list)
        for name in ["stock", *ways] * 2:
            stamps = []
            side = partial(stock.caption, photo) if name == "stock" else partial(ours, ways[name])
            whole[name].append(timed(partial(side, length, stamps))[0])
            steps[name] += torch.tensor(stamps[-length:], dtype=torch.float64).diff().tolist()
        token = {name: torch.tensor(times).median().item() for name, times in steps.items()}
        for name in whole:
            note = f"{1e3 * token[name]:.1f} ms a token; the whole answer {min(whole[name]):.2f} s"
            row(f"{length} tokens, {name}: a token's time over ict's plain", token[name] / token["plain"], note)
    engine.prompts.stop = stop
    captions = [(photo, CAPTION_PROMPT) for photo in photos]
    seconds = timed(lambda: list(Answerer(engine, [ways["plain"]], 80)(batches_of(captions, False))))[0]
    row(f"{len(photos)} captions of 80 tokens: over stock generate each", len(photos) * min(whole["stock"]) / seconds)


def memory():
    """Refinement's largest lesson, without recomputed layers: what it keeps for the backward pass."""
    (prefix,) = engine.encoder.encode([View(photos[0])])
    texts = [(question_about(name) + YES_NO_SUFFIX, ()) for name in COCO_NAMES[: 2 * MOST_PRESENT + 1]]
    texts.append((CAPTION_PROMPT, engine.prompts.yes[:1] * CAPTION_TOKENS))
    values, kept = random_shift().add.to(engine.device).requires_grad_(), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        with at_heads(engine.sites, Shift(values, values).edit()):
            hidden = torch.cat(read_along(engine, prefix, texts))
        loss = engine.logits(hidden).log_softmax(-1).mean()
    weights = {weight.untyped_storage().data_ptr(): weight.nbytes for weight in engine.model.parameters()}
    note = f"beside {sum(weights.values()) / 1e9:.2f} GB of weights"
    if engine.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        loss.backward()
        note += f"; the peak is {torch.cuda.max_memory_allocated() / 1e9:.1f} GB"
    row("refinement: GB kept for the backward pass", sum(kept[key] for key in kept.keys() - weights) / 1e9, note)


if args.shape_7b:
    model, processor, items = sides.shaped_like_llava_7b(args.shape_7b, args.photos, scratch)
    stock, engine = sides.Stock(model, processor, {}, 1), Engine(model, processor, identity="random")
    args.only = [name for name in args.only if name != "lmms"]
else:
    checkpoint = Checkpoint(ModelSettings(model=args.model, tiles=args.tiles))
    engine = checkpoint.engine
    stock = sides.Stock(
        *load_pretrained(args.model, dtype=engine.dtype, device_map=engine.device), engine.encoder.options, 32
    )
    items = with_photos(
        {name: found for path in args.files for name, found in read_questions(path).items()}, args.images, args.photos
    )
splits = defaultdict(list)
for name, question, photo in items:
    splits[name].append((photo, question.text + YES_NO_SUFFIX))
everything = [item for asked in splits.values() for item in asked]
photos = list(dict.fromkeys(photo for photo, _ in next(iter(splits.values()))))
print(
    f"{len(photos)} photos, {len(items)} questions, {engine.dtype}, {engine.device}, {torch.get_num_threads()} threads"
)
answer([(photos[0], "Warm up?")]), stock.per_question([(photos[0], "Warm up?")])
for part in (pope, lmms, reuse, capture, decode, memory):
    if part.__name__ in args.only:
        part()
