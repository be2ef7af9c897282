"""The examples of docs/questions.md run as written."""

import json
import re
import shlex
from pathlib import Path

from test_amber import make_amber
from typer.testing import CliRunner

from ict.benchmarks.base import Benchmark
from ict.cli.main import app
from ict.evaluation import captioning
from ict.runs.files import write_lines

PAGE = Path(__file__).parents[1] / "docs/questions.md"


def test_the_examples_run(model, other_photos, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Benchmark, "max_new_tokens", 3)  # a random model never stops
    monkeypatch.setattr(captioning, "OPEN_TOKENS", 3)
    make_amber(Path("AMBER"), photos=2)
    for name in ("photos", "AMBER/image"):
        Path(name).symlink_to(other_photos / "images")
    for name in ("instances.json", "questions.jsonl"):
        Path(name).symlink_to(other_photos / name)
    Path("synonyms.txt").write_text("dog\ncat\ncup\nperson\ncar\n")
    for name, reply in {"greedy": "No", "mine": "Yes"}.items():
        write_lines(Path(f"{name}.jsonl"), [{"question_id": key, "text": reply} for key in range(1, 41)])

    page = PAGE.read_text().replace("$MODEL", model)
    for name, language, block in re.findall(r"(?:`([\w.]+)`:\n\n)?```(\w+)\n(.*?)```", page, re.S):
        if name:
            Path(name).write_text(block)
        elif language == "python":
            exec(block, {})
        else:
            for line in block.splitlines():
                result = CliRunner().invoke(app, shlex.split(line)[1:], catch_exceptions=False)
                assert result.exit_code == 0, result.output
    assert "10 0 {}" in capsys.readouterr().out
    assert json.loads(Path("runs/quiz/metrics.json").read_text())["quiz"]["categories"]["presence"]["n"] == 2
    assert json.loads(Path("runs/chair/metrics.json").read_text())["chair"]["n"] == 3
    assert all(part in Path("report.html").read_text() for part in ("quiz: counting", "mine does harm"))
