"""Kills, Ctrl-C, a full disk, two runs on one folder, and several processes."""

import json
import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ict
from ict.runs import journal
from ict.runs.folder import locked

context = multiprocessing.get_context("forkserver")  # so that torch is imported once, not at every start
context.set_forkserver_preload(["ict.fitting", "ict.evaluation.run", "transformers.models.llava.modeling_llava"])


def job(options, questions, out):
    ict.fit(**options, epochs=2, out=out / "fit")
    shared = {"images": questions.parent / "images", "dtype": "float32", "max_new_tokens": 2, "out": out / "pope"}
    ict.evaluate("pope", questions, steering=out / "fit", contrast="noise", **shared)


def doomed_job(harm, countdown, cache, *arguments):
    """The job, struck at its nth write of any kind: a line of a journal, or a file about to get its name."""
    import torch

    from ict.probing import capture
    from ict.training import trainer

    torch.set_num_threads(1)
    os.environ["ICT_CACHE"] = cache
    capture.SHARD_SECONDS = trainer.SAVE_SECONDS = 0
    left, fsync = [countdown], os.fsync

    def tick():
        left[0] -= 1
        if left[0] == 0 and harm == "full disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))
        elif left[0] == 0:
            os.kill(os.getpid(), harm)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.fsync = lambda descriptor: tick() or fsync(descriptor)
    journal.print = lambda *args, **options: tick() or print(*args, **options)
    try:
        job(*arguments)
    except (OSError, KeyboardInterrupt):  # what the command line reports without a traceback
        os._exit(3)


def outcome(out):
    steering = ict.Steering.load(out / "fit")
    margins = [json.loads(line)["margin"] for line in (out / "pope/questions.answers.jsonl").read_text().splitlines()]
    return steering, margins


@pytest.fixture(scope="module")
def unbroken(fit_options, other_photos, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    job(fit_options, other_photos / "questions.jsonl", out)
    return outcome(out)


@pytest.mark.parametrize("harm", [signal.SIGKILL, signal.SIGINT, "full disk"])
def test_a_run_struck_again_and_again_ends_as_an_unbroken_one(
    fit_options, other_photos, unbroken, tmp_path, harm, record_property
):
    rng, codes = random.Random(str(harm)), []
    while 0 not in codes:
        assert len(codes) < 60, "finished work is not being kept"
        arguments = (
            harm,
            rng.randint(3, 12 + 2 * len(codes)),
            str(tmp_path / "cache"),
            fit_options,
            other_photos / "questions.jsonl",
            tmp_path,
        )
        process = context.Process(target=doomed_job, args=arguments)
        process.start()
        process.join()
        codes.append(process.exitcode)
    record_property("strikes", len(codes) - 1)
    steering, margins = outcome(tmp_path)
    assert len(codes) > 4 and set(codes) <= {0, 3, -signal.SIGKILL}
    assert (steering.checksum, steering.card, margins) == (unbroken[0].checksum, unbroken[0].card, unbroken[1])


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 9)), max_size=5))
def test_a_journal_torn_anywhere_redoes_only_what_was_lost(tmp_path_factory, crashes):
    folder, units, done = tmp_path_factory.mktemp("journal"), {f"é{n}": n for n in range(12)}, []

    def work(todo, limit=None):
        for unit in todo[:limit]:
            done.append(unit)
            yield [unit, "\n"]
        if limit is not None:
            raise KeyboardInterrupt

    for limit, torn in crashes:
        before = set(folder.iterdir())
        try:
            journal.complete(folder, units, lambda todo, limit=limit: work(todo, limit), "")
        except KeyboardInterrupt:
            (part,) = set(folder.iterdir()) - before
            os.truncate(part, max(0, part.stat().st_size - torn))
    assert journal.complete(folder, units, work, "") == {key: [unit, "\n"] for key, unit in units.items()}
    assert len(done) <= len(units) + len(crashes)


def test_a_second_run_on_one_folder_is_refused_without_a_traceback(photos, tmp_path):
    arguments = [
        "questions",
        "--images",
        photos / "images",
        "--annotations",
        photos / "instances.json",
        "--out",
        tmp_path,
    ]
    with locked(tmp_path):
        result = subprocess.run([sys.executable, "-m", "ict", *arguments], capture_output=True, text=True)
    assert result.returncode == 2 and result.stderr.splitlines()[-1].startswith("Error: Another run is writing")


def test_two_processes_resume_one_processs_work_and_match_it(fit_options, other_photos, unbroken, tmp_path):
    arguments = signal.SIGKILL, 8, str(tmp_path / "cache"), fit_options, other_photos / "questions.jsonl", tmp_path
    process = context.Process(target=doomed_job, args=arguments)
    process.start()
    process.join()
    fit = "\n".join(f'{name} = "{value}"' for name, value in fit_options.items())
    (tmp_path / "recipe.toml").write_text(f"""
        [[step]]
        do = "fit"
        {fit}
        epochs = 2
        out = "fit"
        [[step]]
        do = "eval pope"
        files = "{other_photos}/questions.jsonl"
        images = "{other_photos}/images"
        steering = "fit"
        contrast = "noise"
        dtype = "float32"
        max_new_tokens = 2
        out = "pope"
        [[step]]
        do = "report"
        folders = "pope"
    """)
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*launch, "-m", "ict", "run", "recipe.toml"], cwd=tmp_path, env=environment, check=True, timeout=300)
    steering, margins = outcome(tmp_path)
    assert len(list(tmp_path.glob("pope/stages/*/*.jsonl"))) == 2 and (tmp_path / "report.html").exists()
    assert np.allclose(steering.shifts(), unbroken[0].shifts(), atol=1e-3) and margins == pytest.approx(
        unbroken[1], abs=1e-2
    )
    assert steering.card.refinement == [pytest.approx(epoch, abs=1e-3) for epoch in unbroken[0].card.refinement]
