"""How much of a steering's gain survives in llama.cpp, and llama.cpp's speed beside ict's. See docs/deploy.md.

python benchmarks/serving.py smolvlm-256m data/pope-aokvqa/*.json --images data/pope-aokvqa/images --out runs/serving

Both sides run without tiles, write one token, and use as many threads as torch does.
"""

import argparse
import os
import time
from pathlib import Path

import llama_cpp
import torch

import ict
from ict.scoring.parsing import parse

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("steering")
parser.add_argument("files", nargs="+", type=Path)
parser.add_argument("--images", type=Path, required=True)
parser.add_argument("--out", type=Path, required=True, help="a new folder")
parser.add_argument("--photos", type=int, default=25)
args = parser.parse_args()
os.environ["ICT_CACHE_GB"] = "0"
args.out.mkdir(parents=True)
steering = ict.Steering.load(args.steering)
vlm = ict.load(steering.card.target.model, tiles=False)


def evaluate(name, **options):
    """Each distinct question's verdict, the pooled figures, and the seconds that it took."""
    start = time.perf_counter()
    shared = {
        "images": args.images,
        "limit": args.photos,
        "controls": False,
        "max_new_tokens": 1,
        "out": args.out / name,
    }
    found = ict.evaluate("pope", args.files, **shared, **options)
    pairs = zip(found.results.items, found.results.responses[found.results.main], strict=True)
    verdicts = {(item.photo, item.prompt): parse(response.text) for item, response in pairs}
    return verdicts, found.rows[-1].figures, time.perf_counter() - start


def show(name, run, local):
    (verdicts, figures, seconds), expected = run, local[0]
    same = sum(verdicts[key] == expected[key] for key in expected)
    rates = " ".join(f"{key} {100 * figures[key]:5.1f}" for key in ("false_yes", "recall", "auroc"))
    print(f"{name:28} {rates}  {same} of {len(expected)} as in ict  {seconds:.0f} s", flush=True)


for name, strength, kinds in (("unsteered", 0, ["f16"]), ("steered", 1, ["f16", "q8_0"])):
    local = evaluate(name, model=vlm, steering=steering, strength=strength)
    show(f"{name}, ict", local, local)
    export = ict.export(steering, args.out / f"{name}-export", strength=strength, tiles=False, engine="llama.cpp")
    projector = llama_cpp.convert(export, args.out / f"mmproj-{name}.gguf", "--mmproj", "--outtype", "f16")
    for kind in kinds:
        model = llama_cpp.convert(export, args.out / f"{name}-{kind}.gguf", "--outtype", kind)
        with llama_cpp.serving(model, projector, torch.get_num_threads()) as url:
            show(f"{name}, llama.cpp {kind}", evaluate(f"{name}-{kind}", model=name, endpoint=url, parallel=1), local)
