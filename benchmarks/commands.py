"""Every command and its Python function, on a small input and on a large one. See docs/speed.md.

python benchmarks/commands.py --images DIR --annotations instances.json --synonyms synonyms.txt

The model has SmolVLM's processor and vocabulary but next to no weights, so the times are ict's own and the processor's.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import transformers

import ict
from ict.data.objects import COCO_NAMES

SIZES = {"small": (8, 1_000), "large": (48, 100_000)}  # photos, and rows in a file of answers
FUNCTIONS = {"eval": "evaluate", "report": "write_report"}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--images", type=Path, required=True)
parser.add_argument("--annotations", type=Path, required=True, help="COCO's instances")
parser.add_argument("--synonyms", type=Path, required=True, help="CHAIR's list")
parser.add_argument("--only", nargs="+", help="commands, with the earlier ones whose results they read")
parser.add_argument("--sizes", nargs="+", default=list(SIZES), choices=SIZES)
args = parser.parse_args()
os.environ["ICT_CACHE_GB"] = "0"
rng = random.Random(0)


def write_model(folder, layers):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    config = transformers.AutoConfig.from_pretrained(name)
    narrow = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config.text_config.update(narrow | {"num_hidden_layers": layers, "num_key_value_heads": 1, "head_dim": 16})
    config.vision_config.update(narrow | {"num_hidden_layers": 1})
    transformers.set_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    transformers.AutoProcessor.from_pretrained(name).save_pretrained(folder)
    return folder


def write_rows(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows)))
    return path


def write_answer_files(folder, count):
    """Each benchmark's questions, with the answers of two tools."""
    keys, yes_no = range(1, count + 1), partial(rng.choice, ["Yes", "No"])
    asked = [f"Is there a {rng.choice(COCO_NAMES)} number {key} in the image?" for key in keys]
    rows = [{"question_id": key, "image": f"{key // 6}.jpg", "text": asked[key - 1], "label": yes_no()} for key in keys]
    write_rows(folder / "pope.jsonl", rows)
    write_rows(folder / "amber/query_all.json", [{"id": key, "image": f"{key // 6}.jpg", "query": "?"} for key in keys])
    kind = "discriminative-relation"
    write_rows(folder / "amber/annotations.json", [{"id": key, "type": kind, "truth": yes_no()} for key in keys])
    captioned = keys[: count // 10]
    (folder / "objects.json").write_text(json.dumps({key: rng.sample(COCO_NAMES, 4) for key in captioned}))
    for tool in "ab":
        write_rows(folder / f"{tool}.jsonl", [{"question_id": key, "answer": yes_no() + "."} for key in keys])
        captions = [" ".join(f"There is a {name} near it." for name in rng.sample(COCO_NAMES, 12)) for _ in captioned]
        rows = [{"image_id": key, "caption": caption} for key, caption in zip(captioned, captions, strict=True)]
        write_rows(folder / f"{tool}-captions.jsonl", rows)
    (folder / "mme").mkdir()
    lines = [f"{key // 2}.jpg\tIs it {key}?\t{['Yes', 'No'][key % 2]}\t{yes_no()}" for key in range(count)]
    (folder / "mme/existence.txt").write_text("\n".join(lines))


def write_photos(folder, count):
    """Some of the photos with their annotations, and the same photos in MME's layout."""
    coco = json.loads(args.annotations.read_text())
    coco["images"] = coco["images"][:count]
    kept = {image["id"] for image in coco["images"]}
    coco["annotations"] = [one for one in coco["annotations"] if one["image_id"] in kept]
    (folder / "instances.json").write_text(json.dumps(coco))
    for place in (folder / "photos", folder / "mme-photos/existence"):
        place.mkdir(parents=True)
        for image in coco["images"]:
            shutil.copy(args.images / image["file_name"], place)
    for photo in list((folder / "mme-photos/existence").iterdir()):
        photo.with_suffix(".txt").write_text("Is there a dog?\tYes\nIs there a cat?\tNo\n")


def jobs(given, out, model, deeper):
    """Each command's words, its arguments and its options."""
    photos, labels = {"images": given / "photos"}, {"annotations": given / "instances.json"}
    steering, questions = out / "fit", out / "questions/pope_random.jsonl"
    steered = {"steering": steering, "max_new_tokens": 32}
    seen = steered | {"allow_overlap": True}
    truth = {"objects": given / "objects.json", "synonyms": args.synonyms}
    tools = [given / "a.jsonl", given / "b.jsonl"]
    captions = [given / "a-captions.jsonl", given / "b-captions.jsonl"]
    fit = photos | labels | {"model": model, "tiles": False, "tiled_photos": 1}
    yield "questions", [], photos | labels | {"out": out / "questions"}
    yield "fit", [], fit | {"refine": False, "k": 1, "alpha": 1, "positions": "all", "out": steering}
    yield "fit", [], fit | {"refine": True, "epochs": 1, "out": out / "refined"}
    yield "inspect", [steering], {}
    yield "ask", [next((given / "photos").iterdir()), "What is this?"], steered
    yield "caption", [given / "photos"], steered | {"out": out / "captions.jsonl"}
    yield "eval pope", [questions], photos | seen | {"out": out / "pope"}
    yield "eval qa", [questions], photos | seen | {"out": out / "qa"}
    yield "eval mme", [given / "mme-photos"], seen | {"out": out / "mme"}
    chair = truth | {"objects": labels["annotations"], "out": out / "chair"}
    yield "eval chair", [], photos | seen | chair
    yield "check", [steering], photos | labels | {"limit": 1000, "tiled_photos": 1}
    yield "calibrate", [steering, questions], photos | {"false_yes": 0.1, "out": out / "calibrated.safetensors"}
    carried = {"model": deeper, "epochs": 1, "tiled_photos": 1, "out": out / "carried.safetensors"}
    yield "transfer", [steering], photos | carried
    yield "export", [steering], {"out": out / "export"}
    yield "report", [[steering, out / "pope", out / "chair"]], {"out": out / "report.html"}
    yield "score pope", [given / "pope.jsonl", tools[0]], {}
    yield "score qa", [given / "pope.jsonl", tools[0]], {}
    yield "score mme", [given / "mme"], {}
    yield "score amber", [given / "amber", tools[0]], {}
    yield "score chair", [captions[0]], truth
    yield "compare pope", [[given / "pope.jsonl", *tools]], {"out": out / "compared-pope"}
    yield "compare qa", [[given / "pope.jsonl", *tools]], {"out": out / "compared-qa"}
    yield "compare chair", [captions], truth | {"out": out / "compared-chair"}


def by_command_line(command, arguments, options):
    words = command.split() + [word for one in arguments for word in (one if isinstance(one, list) else [one])]
    for name, value in options.items():
        flag = name.replace("_", "-")
        words += [f"--{flag}" if value else f"--no-{flag}"] if isinstance(value, bool) else [f"--{flag}", value]
    done = subprocess.run([sys.executable, "-m", "ict", *map(str, words)], capture_output=True, text=True)
    if done.returncode not in (0, command == "check"):
        sys.exit(done.stderr)


def by_python(command, arguments, options):
    first, *rest = command.split()
    if first == "score":
        getattr(ict, f"score_{rest[0]}")(*arguments, **options)
    elif first == "inspect":
        ict.Steering.load(*arguments)
    else:
        getattr(ict, FUNCTIONS.get(first, first))(*rest, *arguments, **options)


def seconds(way, job):
    start = time.perf_counter()
    way(*job)
    return time.perf_counter() - start


with tempfile.TemporaryDirectory() as temporary:
    root = Path(temporary)
    models = write_model(root / "model", 2), write_model(root / "deeper", 3)
    for size in args.sizes:
        (given := root / size).mkdir()
        write_photos(given, SIZES[size][0])
        write_answer_files(given, SIZES[size][1])
        for typed, called in zip(*(jobs(given, given / way, *models) for way in ("typed", "called")), strict=True):
            if not args.only or typed[0].split()[0] in args.only:
                name = typed[0] + " --no-refine" * (typed[2].get("refine") is False)
                both = seconds(by_command_line, typed), seconds(by_python, called)
                print("{:6} {:16} {:6.1f} s as a command, {:6.2f} s in Python".format(size, name, *both), flush=True)
