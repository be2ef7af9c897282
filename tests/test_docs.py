"""The manual's commands run as written."""

import re
import shlex
from pathlib import Path

from typer.testing import CliRunner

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
