"""The manual's commands run as written."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from naive import random_steering
from server import serve
from stock import inputs_for, load
from typer.testing import CliRunner

import ict
from ict.cli.main import app

ROOT = Path(__file__).parents[1]


def blocks(page, languages="sh|python"):
    return re.findall(rf"```({languages})\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


def python_blocks(page):
    return [text for _, text in blocks(page, "python")]


def run_command(line):
    result = CliRunner().invoke(app, shlex.split(line)[1:], catch_exceptions=False)
    assert result.exit_code == 0, result.output


@pytest.fixture
def follow(answering_model, many_photos, other_photos, tmp_path, monkeypatch):
    """Runs a page's examples in order, with a tiny model and its steering under the real ones' names."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ict.checking.checker.ANSWER_TOKENS", 1)  # a random model never stops
    shutil.copytree(answering_model, "HuggingFaceTB/SmolVLM-256M-Instruct")
    random_steering(answering_model, size=1e-4).save("smolvlm-256m")
    Path("questions.jsonl").write_text("".join((many_photos / "questions.jsonl").read_text().splitlines(True)[:48]))
    shutil.copytree(
        many_photos / "images", "photos", ignore=lambda _, names: {*names} - {f"photo{n}.png" for n in range(12)}
    )
    Path("other-photos").symlink_to(other_photos / "images")
    for name, source in {"photos": many_photos, "other-photos": other_photos}.items():
        Path(f"{name}.json").symlink_to(source / "instances.json")

    def run(page, names, change=str):
        for language, text in blocks(page):
            if language == "python":
                exec(text, names)
            for line in text.splitlines() if language == "sh" else ():
                if line.startswith("ict "):
                    run_command(change(line))
        return names

    return run


def test_the_readmes_example_runs(follow, capsys):
    follow("../README.md", {})
    assert len(capsys.readouterr().out.splitlines()) == 2


def test_a_shipped_steering_is_used_as_the_manual_says(follow):
    names = follow("using.md", {})
    assert len(names["texts"]) == 2 and names["scores"].shape == (2, 2) and (names["scores"] < 0).all()
    assert ict.Steering.load("strict.safetensors").card.held_out["calibrated"]["false_yes"] <= 0.05


def test_a_steering_is_fitted_as_the_manual_says(follow):
    follow("fit.md", {}, lambda line: line + " --epochs 1" * line.startswith("ict fit"))
    assert "yes-bias" in Path("report.html").read_text()


def test_a_steering_is_deployed_as_the_manual_says(follow):
    """A stand-in takes llama.cpp's place. test_llama_cpp.py runs the real programs."""
    pytest.importorskip("openai")
    reply = json.dumps({"choices": [{"message": {"content": "No"}, "finish_reason": "stop"}]}).encode()

    def respond(request):
        request.rfile.read(int(request.headers["Content-Length"]))
        return 200, reply, None

    with serve(respond) as url:
        follow("deploy.md", {}, lambda line: line.replace("http://127.0.0.1:8080", url))
    assert "changed" in Path("runs/both/report.html").read_text() and Path("steered/STEERING.md").exists()


def test_the_examples_of_a_steering_as_a_value_run(follow, answering_model):
    names = follow("steering.md", {"ict": ict, "model": load(answering_model), "inputs": inputs_for(answering_model)})
    assert np.allclose(ict.Steering.load("mixed.safetensors").shifts(), 0.4 * names["shipped"].shifts())


def test_every_link_of_the_manual_leads_somewhere():
    for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md"), *ROOT.glob("artifacts/*/*.md")):
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings]
            assert target.exists() and anchor in ("", *anchors), (page.name, name, anchor)


def test_the_examples_of_your_own_method_run(model, photos, other_photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ict.evaluation.run.YES_NO_TOKENS", 2)  # a random model never stops
    for name, questions, source in (("photos", "questions", other_photos), ("tuning-photos", "tuning", photos)):
        Path(name).symlink_to(source / "images")
        Path(f"{questions}.jsonl").symlink_to(source / "questions.jsonl")
    shutil.copytree(model, "HuggingFaceTB/SmolVLM-256M-Instruct")
    names, blocks = {"__name__": __name__}, python_blocks("own-method.md")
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
