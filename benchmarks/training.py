"""Refinement's views a second, beside release 0.2.0 on the same photos, crops and questions. See docs/speed.md.

git worktree add ../ict-0.2.0 3c5f798
python benchmarks/training.py data/calibration --baseline ../ict-0.2.0

Each side runs in a process of its own, and they take turns step by step, so that both meet the same machine. As in a
fit, the whole photos' features are cached already, and the crops' are not.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("data", type=Path, help="a folder with images/ and instances.json")
parser.add_argument("--baseline", type=Path, help="a checkout of 0.2.0")
parser.add_argument("--photos", type=int, default=50)
parser.add_argument("--side", choices=["released", "current"], help=argparse.SUPPRESS)
args = parser.parse_args()


def released(settings):
    from ict.fitting.anchors import anchors_by_photo
    from ict.fitting.lessons import Lessons, from_labels
    from ict.fitting.pairs import calibrate
    from ict.fitting.training import Training

    from ict.models.loading import Checkpoint

    calibration, engine = calibrate(settings), Checkpoint(settings).engine
    anchors = anchors_by_photo(engine, calibration.train, settings.suffix, 0, settings.out / "anchors")
    teacher = from_labels(calibration.train + calibration.held_out)
    lessons = Lessons(engine, calibration.train, anchors, teacher, settings.suffix, 0)
    training = Training(spread(engine), settings.out / "state")
    return training.adam, lambda: training.epoch(lessons, 1)


def current(settings):
    from ict.calibration.split import calibrate
    from ict.engine.checkpoint import Checkpoint
    from ict.training.config import TrainingConfig
    from ict.training.refine import training_data
    from ict.training.trainer import Trainer

    data = training_data(calibrate(settings), Checkpoint(settings))
    trainer = Trainer(TrainingConfig(1), data, spread(data.engine))
    assert trainer.draws
    return trainer.adam, trainer.run_epoch


def spread(engine):
    import torch

    return torch.full(engine.geometry, 0.1, device=engine.device).flatten(1)


def run_side(folder):
    """Prints each step's seconds, and waits for a line before the next."""
    from ict.settings import FitSettings

    os.environ["ICT_CACHE"] = folder
    settings = FitSettings(
        model="HuggingFaceTB/SmolVLM-256M-Instruct",
        tiles=False,
        images=args.data / "images",
        annotations=args.data / "instances.json",
        limit=round(args.photos / 0.75),  # a quarter is held out
        out=folder,
    )
    adam, run_epoch = globals()[args.side](settings)
    started = time.perf_counter()

    def take_turns(*_):
        nonlocal started
        print(time.perf_counter() - started, flush=True)
        input()
        started = time.perf_counter()

    take_turns()
    adam.register_step_post_hook(take_turns)
    run_epoch()


def compare():
    sides, seconds = {}, {"released": [], "current": []}
    for name, root in {"released": args.baseline, "current": Path(__file__).parents[1]}.items():
        command, environment = [sys.executable, *sys.argv, "--side", name], os.environ | {"PYTHONPATH": str(root)}
        sides[name] = subprocess.Popen(command, env=environment, stdin=-1, stdout=-1, text=True, bufsize=1)
        sides[name].stdout.readline()  # it is ready
    while any(side.returncode is None for side in sides.values()):
        for name, side in sides.items():
            print(file=side.stdin)
            if line := side.stdout.readline():
                seconds[name].append(float(line))
            else:
                assert side.wait() == 0
    assert len(seconds["released"]) == len(seconds["current"])
    for name, steps in seconds.items():
        print(f"{name}: {len(steps)} steps of 4 views, {4 * len(steps) / sum(steps):.2f} views a second")
    print(f"ratio: {sum(seconds['released']) / sum(seconds['current']):.2f}")


if args.side:
    with tempfile.TemporaryDirectory() as scratch:
        run_side(scratch)
else:
    compare()
