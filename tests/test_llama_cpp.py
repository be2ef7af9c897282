"""The manual's commands for llama.cpp, with its own programs and SmolVLM-256M's real weights."""

import json
import shlex
import subprocess
import sys
from contextlib import chdir
from importlib.resources import files
from pathlib import Path
from shutil import copy, which

import numpy as np
import pytest
from test_docs import ROOT, blocks, run_command

from ict.data.polling import question_about
from ict.scoring.results import Results

pytestmark = pytest.mark.skipif(
    not (which("llama-server") and which("convert_hf_to_gguf.py")), reason="llama.cpp's programs are not on the PATH"
)
NAMES = ("cat", "cup", "spoon", "table", "fork", "person", "dog", "plate")


def test_llama_cpp_serves_the_steering(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from llama_cpp import free_port, listening

    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    asked = [(photo, name) for photo in ("chelsea.png", "coffee.png") for name in NAMES]
    with open("questions.jsonl", "w") as file:
        for key, (photo, name) in enumerate(asked):
            copy(files("skimage") / "data" / photo, "photos")
            row = {
                "question_id": key,
                "image": photo,
                "text": question_about(name),
                "label": "yes" if key % 2 else "no",
            }
            print(json.dumps(row), file=file)
    port = free_port()
    _, (export, *conversions, server), checks = (
        text.replace("8080", str(port)).splitlines() for _, text in blocks("deploy.md")
    )

    def margins(folder, strength):
        """The served and the hooked model's, each in a folder of its own."""
        Path(folder).mkdir()
        for name in ("photos", "questions.jsonl"):
            Path(folder, name).symlink_to(tmp_path / name)
        with chdir(folder):
            run_command(f"{export} --strength {strength}")
            for program, *arguments in map(shlex.split, conversions):
                subprocess.run([sys.executable, which(program), *arguments], check=True)
            with listening(shlex.split(server), port):
                for line in checks:
                    run_command(line + f" --strength {strength}" * ("--steering" in line))
            runs = [Results.load(Path("runs", name)) for name in ("served", "local")]
        return np.array([[response.margin for response in run.responses[run.main]] for run in runs])

    # The engines differ by as much as the steering moves a margin, so each is compared with itself unsteered.
    served, local = margins("with", 1) - margins("without", 0)
    assert np.corrcoef(served, local)[0, 1] > 0.8 and served.std() > local.std() / 2
