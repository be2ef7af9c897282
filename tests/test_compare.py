"""`ict compare`, and CHAIR over a list of photos."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ict
from ict.evaluation.answer_files import method_names
from ict.runs.files import write_lines


@pytest.fixture
def files(tmp_path):
    """Four questions about each of 60 photos. The baseline is wrong about all of every third photo's."""
    rows = [{"id": n, "image": f"{n // 4}.jpg", "text": "A dog?", "label": ["no", "yes"][n % 2]} for n in range(240)]
    write_lines(tmp_path / "q.jsonl", rows)
    wrong = [{"id": n, "text": ["No", "Yes"][(n + (n // 4 % 3 == 0)) % 2]} for n in range(240)]
    write_lines(tmp_path / "old/answers.jsonl", wrong[::-1])
    write_lines(
        tmp_path / "new/answers.jsonl", [{"id": r["id"], "text": r["label"], "margin": r["id"] % 2} for r in rows]
    )
    return [tmp_path / name for name in ("q.jsonl", "old/answers.jsonl", "new/answers.jsonl")]


@pytest.mark.parametrize("benchmark", ["pope", "qa"])
def test_the_interval_is_that_of_the_photos(benchmark, files, tmp_path):
    old, new = ict.compare(benchmark, files, out=tmp_path / "run").rows
    half = 1.96 * np.sqrt(1 / 3 * 2 / 3 / 60)
    assert new.against["old"]["accuracy"] == pytest.approx((1 / 3, 1 / 3 - half, 1 / 3 + half), abs=0.02)
    assert old.figures["accuracy"] == ict.score_pope(*files[:2])["accuracy"] and "yes-bias" not in new.verdict
    assert old.figures.get("auroc") is None and "auroc" not in new.against["old"]
    assert new.verdict in ict.write_report(tmp_path / "run", out=tmp_path / "r.html").read_text()


def test_the_command_needs_no_torch_and_keeps_other_results(files, tmp_path):
    code = "import sys; sys.modules['torch'] = None; from ict.cli.main import main; main()"
    subprocess.run([sys.executable, "-c", code, "compare", "pope", *files, "--out", tmp_path / "run"], check=True)
    assert json.loads((tmp_path / "run/comparison.json").read_text())[1]["figures"]["auroc"] == 1
    assert "has moved" not in (tmp_path / "run/report.html").read_text()
    with pytest.raises(ict.IctError, match="other settings"):
        ict.compare("pope", [files[0], files[2], files[1]], out=tmp_path / "run")


def test_files_get_distinct_names():
    for paths, names in {
        "a/v1.5.jsonl a/v1.6.jsonl": "v1.5 v1.6",
        "a/x.json a/x.csv": "x.json x.csv",
        "a/x.json b/x.json b/y.json": "a/x.json b/x.json b/y.json",
        "a/x.json a/yes-bias.json": "x.json yes-bias.json",
    }.items():
        assert method_names([*map(Path, paths.split())]) == names.split()


def test_published_captions_are_compared_with_their_own_scores(data, tmp_path):
    files = [data / f"chair/llava-1.5_{name}.jsonl" for name in ("greedy", "opera")]
    truth = {"objects": data / "chair/objects.json", "synonyms": data / "chair/synonyms.txt"}
    ids = [{json.loads(line)["image_id"] for line in file.read_text().splitlines()} for file in files]
    (tmp_path / "ids.json").write_text(json.dumps(sorted(ids[0] & ids[1])[:40]))
    rows = ict.compare("chair", files, ids=tmp_path / "ids.json", out=tmp_path / "run", **truth).rows
    for row, file in zip(rows, files, strict=True):
        kept = [
            one
            for one in map(json.loads, file.read_text().splitlines())
            if one["image_id"] in sorted(ids[0] & ids[1])[:40]
        ]
        write_lines(tmp_path / "kept.jsonl", kept)
        assert row.figures == pytest.approx(ict.score_chair(tmp_path / "kept.jsonl", **truth))


@pytest.fixture
def truth(other_photos, tmp_path):
    (tmp_path / "synonyms.txt").write_text("dog\ncat\ncup\nperson\ncar\n")
    return {"objects": other_photos / "instances.json", "synonyms": tmp_path / "synonyms.txt", "ids": tmp_path / "ids"}


@pytest.mark.parametrize(
    "listed", ["2\n\n7\n", "image_id\n2\n7\n2", '["photo2.png", 7]', '{"image_id": 2}\n{"image_id": 7, "id": 1}']
)
def test_only_the_listed_photos_are_scored(listed, truth, tmp_path):
    truth["ids"].write_text(listed)
    write_lines(tmp_path / "c.jsonl", [{"image": f"photo{n}.png", "caption": "dog " * n} for n in range(9)])
    found = ict.score_chair(tmp_path / "c.jsonl", **truth)
    assert (found["n"], found["length"]) == (2, 4.5)


def test_the_listed_photos_are_described_and_a_missing_one_is_an_error(model, other_photos, truth, tmp_path):
    (tmp_path / "photos").mkdir()
    for name in ("photo1.png", "photo2.png", "photo7.png"):
        (tmp_path / "photos" / name).symlink_to(other_photos / "images" / name)
    options = truth | {"model": model, "images": tmp_path / "photos", "max_new_tokens": 1, "out": tmp_path / "run"}
    truth["ids"].write_text("7\n3\nphoto2\n")
    with pytest.raises(ict.IctError, match="1 of the 3 listed photos are missing.*\n  3"):
        ict.evaluate("chair", **options)
    truth["ids"].write_text("7\nphoto2\n")
    assert [item.image for item in ict.evaluate("chair", **options).results.items] == ["photo2.png", "photo7.png"]
