"""The manual's commands for llama.cpp, with its own programs and SmolVLM-256M's real weights."""

import json
import shlex
import subprocess
import sys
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
    run_command(export)
    for program, *arguments in map(shlex.split, conversions):
        subprocess.run([sys.executable, which(program), *arguments], check=True)
    with listening(shlex.split(server), port):
        for line in checks:
            run_command(line)

    served, local = (Results.load(Path("runs", name)) for name in ("served", "local"))
    ours, steered, unsteered = (
        np.array([response.margin for response in responses])
        for responses in (served.responses[served.main], local.responses[local.main], local.responses["greedy"])
    )
    assert np.corrcoef(ours, steered)[0, 1] > 0.98
    assert np.abs(ours - steered).mean() < np.abs(ours - unsteered).mean()
