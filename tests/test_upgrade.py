"""What release 0.2.0 wrote opens and resumes. `samples/0.2.0` was made by commit 3c5f798, on the tiny LLaVA."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import ict
from ict.models.loading import revision_of
from ict.probing.store import ActivationStore
from ict.runs import journal
from ict.scoring.results import Results

SAMPLES = Path(__file__).parent / "samples"
FIT = {"images": "photos/images", "annotations": "photos/instances.json", "k": 4, "alpha": 2, "beta": 3, "out": "fit"}
POPE = {"images": "test/images", "steering": "fit", "contrast": "noise", "max_new_tokens": 2, "out": "pope"}


@pytest.fixture
def options(model, tmp_path, monkeypatch):
    """The samples in the current folder, with their records naming the model where it lies now."""
    monkeypatch.chdir(shutil.copytree(SAMPLES / "0.2.0", tmp_path / "work"))
    for path in Path().glob("*/run.json"):
        record = json.loads(path.read_text())
        record["inputs"] |= {"model": model, "revision": revision_of(model)}
        path.write_text(json.dumps(record))
    return {"model": model, "dtype": "float32"}


@pytest.mark.parametrize("fit", ["v1", "0.2.0/fit"])
def test_a_steering_and_its_activation_store_open_and_agree(fit):
    steering, store = ict.Steering.load(SAMPLES / fit), ActivationStore(next((SAMPLES / fit).rglob("*.h5")).parent)
    pairs, _ = store.layer("object", 2, sorted(store.photos()))
    assert (steering.card.k, steering.card.alpha, steering.card.beta, pairs.shape) == (4, 2, 3, (3, 2, 4, 8))
    assert np.allclose(steering.arrays["object.shift"][2], (pairs[:, 0] - pairs[:, 1]).mean(0), atol=1e-6)


def test_an_evaluation_opens_and_agrees_with_its_journal(tmp_path):
    results = Results.load(SAMPLES / "v1/pope")
    (batch,) = journal.read(next((SAMPLES / "v1/pope/stages").iterdir())).values()
    assert sorted(row.margin for row in results.responses["greedy"]) == sorted(row["margin"] for row in batch[0])
    page = ict.write_report(
        [SAMPLES / "v1/pope", SAMPLES / "0.2.0/pope", SAMPLES / "0.2.0/fit"], out=tmp_path / "r.html"
    )
    assert all(part in page.read_text() for part in ("The photo has moved", "ICT + noise", "Probes of the image level"))


def test_a_finished_fit_is_kept_and_an_unfinished_one_ends_alike(options):
    stored = ict.Steering.load("fit")
    assert ict.fit(**options, **FIT).checksum == stored.checksum
    Path("fit/steering.safetensors").unlink()
    assert np.allclose(ict.fit(**options, **FIT).shifts(), stored.shifts(), atol=1e-4)


def test_an_evaluation_runs_again_to_the_same_answers_and_loses_no_edit(options):
    stored = Results.load(Path("pope"))
    with pytest.raises(ict.IctError, match="other settings"):
        ict.evaluate("pope", "test/questions.jsonl", **options, **POPE | {"contrast": (), "part": "image"})
    Path("pope/metrics.json").write_text("my notes")
    results = ict.evaluate("pope", "test/questions.jsonl", **options, **POPE).results
    assert results.methods == stored.methods and Path("pope/earlier/1/metrics.json").read_text() == "my notes"
    for method, responses in stored.responses.items():
        assert [one.text for one in results.responses[method]] == [one.text for one in responses]
        assert [one.margin for one in results.responses[method]] == pytest.approx(
            [one.margin for one in responses], abs=1e-3
        )


def test_an_older_report_is_written_again_and_its_files_are_kept(options):
    Path("r.html").write_text('<meta name="generator" content="ict">')
    Path("r.md").write_text("perhaps edited")
    assert "ROC curves" in ict.write_report("pope", out="r.html").read_text()
    assert Path("earlier/1/r.md").read_text() == "perhaps edited"
