"""The manual's commands run as written."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from typer.testing import CliRunner

import ict
from ict.cli.main import app

ROOT = Path(__file__).parents[1]


def test_the_commands_for_your_own_photos_run(model, photos, other_photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos").symlink_to(photos)
    Path("test").symlink_to(other_photos)
    for line in re.search(r"```sh\n(.*?)```", (ROOT / "docs/using.md").read_text(), re.S)[1].splitlines():
        result = CliRunner().invoke(app, shlex.split(line.replace("$MODEL", model))[1:], catch_exceptions=False)
        assert result.exit_code == 0, result.output
    assert "yes-bias" in Path("report.html").read_text()


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


def test_the_example_of_a_loaded_model_runs(model, other_photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("test").symlink_to(other_photos)
    exec(python_blocks("using.md")[0], names := {"ict": ict, "MODEL": model})
    assert len(names["texts"]) == 2 and names["scores"].shape == (2, 2) and (names["scores"] < 0).all()


def test_the_examples_of_your_own_method_run(model, photos, other_photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ict.evaluation.run.YES_NO_TOKENS", 2)  # a random model never stops
    for name, questions, source in (("photos", "questions", other_photos), ("calibration", "calibration", photos)):
        Path(name).symlink_to(source / "images")
        Path(f"{questions}.jsonl").symlink_to(source / "questions.jsonl")
    names, blocks = (
        {"ict": ict, "vlm": ict.load(model, dtype="float32"), "__name__": __name__},
        python_blocks("own-method.md"),
    )
    for block in blocks:
        exec(block, names)
    responses = names["found"].results.responses
    assert responses["mirror"] != responses["greedy"] and "sampled mirror" in Path("mirror.html").read_text()
    assert max(block.count("\n") for block in blocks) < 30 and len(list(Path("runs").iterdir())) == 5


def test_a_benchmark_is_one_file_and_one_line(model, other_photos, tmp_path):
    """In a copy of the package, by the words of the manual."""
    package = shutil.copytree(ROOT / "ict", tmp_path / "ict")
    (package / "benchmarks/counting.py").write_text(python_blocks("architecture.md")[0])
    registry = (package / "benchmarks/__init__.py").read_text()
    registry = registry.replace("BENCHMARKS: ", "from ict.benchmarks import counting\nBENCHMARKS: ", 1)
    (package / "benchmarks/__init__.py").write_text(registry.replace(" = {", ' = {"counting": counting.Counting(),', 1))
    (tmp_path / "q.csv").write_text(
        "image,question,count\n" + "".join(f"photo{n}.png,How many?,2\n" for n in range(10))
    )
    run = ["eval", "counting", "q.csv", "--images", other_photos / "images", "--model", model, "--contrast", "noise"]
    for arguments in ([*run, "--out", "run"], ["report", "run"]):
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        subprocess.run([sys.executable, "-m", "ict", *arguments], cwd=tmp_path, env=environment, check=True)
    assert json.loads((tmp_path / "run/metrics.json").read_text()) == {"counting": {"n": 10, "accuracy": 0.0}}
    assert "accuracy vs greedy" in (tmp_path / "report.html").read_text()
