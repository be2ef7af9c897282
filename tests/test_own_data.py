"""Fits from labels without boxes and from question rows, their activations, and docs/labels.md."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from labelled import write_table, write_yolo, written
from naive import stock_of
from typer.testing import CliRunner

import ict
from ict import fitting
from ict.calibration.split import split_photos
from ict.calibration.validation import Validation
from ict.cli.main import app
from ict.settings import FitSettings
from ict.training import refine
from ict.training.answered import AnsweredQuestions
from ict.training.config import TrainingConfig

ROOT = Path(__file__).parents[1]


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def rows_file(path, *rows):
    """The same rows for each of the eight photos."""
    lines = [f"photo{index}.png,{row}\n" for index in range(8) for row in rows]
    return written(path, "image,question,answer\n" + "".join(lines))


def test_a_fit_without_boxes_has_the_same_image_level_and_no_other(fit_options, fitted, photos, tmp_path, stderr):
    options = fit_options | {"annotations": write_table(photos, tmp_path / "t.csv"), "out": tmp_path / "fit"}
    with pytest.raises(ict.IctError, match="--beta .* needs boxes"):
        ict.fit(**options, beta=1)
    ict.fit(**options, k=4, alpha=2)
    assert "the object level is left out" in stderr()
    steering = ict.Steering.load(tmp_path / "fit")
    assert (steering.levels, steering.card.beta) == (["image"], 0)
    assert steering.card.origin["labels"] == "table of objects (t.csv)"
    assert np.allclose(steering.shifts(), ict.Steering.load(fitted).part("image").shifts(), atol=1e-4)
    assert steering.part("random-heads").shifts().any() and list(ict.load_activations(tmp_path / "fit")) == ["image"]
    with pytest.raises(ict.IctError, match="no object level"):
        steering.part("object")
    shown = command("inspect", tmp_path / "fit")
    assert "image heads" in shown and "object heads" not in shown
    asked = {"images": photos / "images", "dtype": "float32", "max_new_tokens": 1, "out": tmp_path / "pope"}
    run = ict.evaluate("pope", photos / "questions.jsonl", steering=steering, allow_overlap=True, **asked)
    assert set(run.results.methods) == {"greedy", "yes-bias", "ICT"}
    page = ict.write_report([tmp_path / "fit", tmp_path / "pope"], out=tmp_path / "page.html").read_text()
    assert "no object level" in page and "Probes of the object level" not in page


def test_a_named_detector_places_listed_objects_and_changes_no_label(photos, model, tmp_path, monkeypatch):
    found = {
        "kind": "queries",
        "boxes": {"dog": [[0.9, 0, 0, 0.5, 0.5]], "cat": [[0.9, 0.5, 0.5, 1, 1]]},
        "highest": {},
    }
    monkeypatch.setattr("ict.calibration.detect.Detector", lambda *args: lambda photo: found)
    table = written(tmp_path / "t.csv", "image,objects\n" + "".join(f"photo{i}.png,dog;cup\n" for i in range(6)))
    rows = written(tmp_path / "r.csv", "image,question,answer\nphoto7.png,Is there a cat in the image?,no\n")
    options = {"images": photos / "images", "annotations": [table, rows], "out": tmp_path}
    assert not split_photos(FitSettings(**options)).has_object_level
    calibration = split_photos(FitSettings(**options, detector=model))
    boxes = {scene.photo.name: scene.boxes for scene in calibration.train + calibration.held_out}
    assert boxes["photo0.png"] == {"cup": [], "dog": [(0, 0, 0.5, 0.5)]} and list(boxes["photo7.png"]) == ["dog"]
    assert calibration.has_object_level and f"model-labelled by {model}" in calibration.origin


def test_one_class_is_enough(fit_options, tmp_path):
    lines = [f"photo{index}.png,{'none' if index % 4 == 1 else 'pothole'}\n" for index in range(8)]
    table = written(tmp_path / "t.csv", "image,objects\n" + "".join(lines))
    card = ict.fit(**fit_options | {"annotations": table}, epochs=1, out=tmp_path / "fit").card
    assert (card.origin["photos"], card.held_out["greedy"]["n"], len(card.refinement)) == (6, 2, 1)
    assert set(ict.load_activations(tmp_path / "fit")["image"].objects) == {"pothole"}


def test_held_out_answers_are_scored_as_the_stock_model_scores_them(fit_options, model, tmp_path):
    rows = rows_file(tmp_path / "r.csv", "What is it?,a dog", "Is it day?,no")
    calibration = split_photos(FitSettings(**fit_options | {"annotations": rows}, out=tmp_path))
    engine, stock = ict.load(model, dtype="float32").engine, stock_of(model)
    outcome = Validation(calibration).validate(engine, None)
    assert outcome.yes_no.labels.tolist() == [False, False]
    first, second = engine.format.tokenizer.encode(" a dog", add_special_tokens=False)  # after "ASSISTANT:"
    for scene, log_p in zip(calibration.held_out, outcome.log_p, strict=True):
        inputs = stock.inputs(scene.photo.path, "What is it?")
        steps = [([], [first]), ([first], [second]), ([first, second], sorted(engine.format.stop))]
        expected = [stock.logits(inputs, before).log_softmax(-1)[..., wanted].logsumexp(-1) for before, wanted in steps]
        assert log_p == pytest.approx(torch.stack(expected).mean().item(), abs=1e-3)


@pytest.mark.parametrize("row", ["What is it?,a dog", "Is it day?,yes", "Is it day?,no"])
def test_training_on_rows_moves_the_held_out_answers_toward_them(fit_options, model, tmp_path, row):
    calibration = split_photos(
        FitSettings(**fit_options | {"annotations": rows_file(tmp_path / "r.csv", row)}, out=tmp_path)
    )
    data, validation = refine.training_data(calibration, ict.load(model, dtype="float32")), Validation(calibration)
    trainer = refine.Trainer(TrainingConfig(1, (AnsweredQuestions(),)), data, torch.ones(3, 32))
    trainer.run_epoch()
    before, after = (validation.validate(data.engine, one) for one in (None, trainer.shift(trainer.values.detach())))
    gain = (
        after.log_p - before.log_p if "dog" in row else (after.margins - before.margins) * (1 if "yes" in row else -1)
    )
    assert len(gain) == 2 and (gain > 0).all()


def test_a_fit_from_open_answers_alone_is_judged_on_them(fit_options, tmp_path, stderr):
    options = fit_options | {"annotations": rows_file(tmp_path / "r.csv", "What is it?,a dog"), "out": tmp_path / "fit"}
    card = ict.fit(**options, epochs=2).card
    assert "rows: 6 are learned from; 2 are held out" in stderr()
    probability = {method: figures["answer_probability"] for method, figures in card.held_out.items()}
    assert probability["ict"] == max(point["answer_probability"] for point in card.sweep) >= probability["greedy"]
    assert card.yes_bias is None and card.refinement[1]["answer_probability"] > probability["greedy"]
    assert "probability" in command("inspect", tmp_path / "fit")
    assert "2 open questions" in ict.write_report(tmp_path / "fit", out=tmp_path / "page.html").read_text()
    rows_file(tmp_path / "r.csv", "What is it?,a cat")
    with pytest.raises(ict.IctError, match="photos, labels or prompts"):
        ict.fit(**options, epochs=2)


def test_stages_remember_several_sources_and_a_stored_single_one(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(photos, tmp_path / "photos"))
    out = tmp_path / "run"
    command(
        "pairs",
        "--images",
        "images",
        "--annotations",
        "instances.json",
        "--annotations",
        "questions.jsonl",
        "--out",
        out,
    )
    monkeypatch.chdir(tmp_path)
    calibration = split_photos(fitting.remembered(out, {}))
    assert all(scene.has_box and len(scene.answered) == 4 for scene in calibration.train)
    assert fitting.remembered(ROOT / "tests/samples/0.2.0/fit", {}).annotations[0].name == "instances.json"
    with pytest.raises(ict.IctError, match="--images"):
        ict.fit(model="any", out=out)


def test_activations_carry_the_labels_of_their_stock_passes(fitted, model, photos):
    stock, levels = stock_of(model), ict.load_activations(fitted)
    assert levels["image"].trusted.shape == levels["image"].untrusted.shape == (12, 3, 4, 8)
    for level, found in levels.items():
        for photo, name, prompt, trusted in zip(found.photos, found.objects, found.prompts, found.trusted, strict=True):
            seen = []
            with stock.layers[1].register_forward_pre_hook(lambda module, args, seen=seen: seen.append(args[0][0, -1])):
                stock.logits(stock.inputs(photos / "images" / photo, prompt))
            assert name in prompt and np.allclose(trusted[1].ravel(), seen[0].cpu(), atol=1e-4)
        assert np.array_equal(ict.load_activations(fitted, layer=-1)[level].untrusted, found.untrusted[:, 2])
    with pytest.raises(ict.IctError, match="no layer 3"):
        ict.load_activations(fitted, layer=3)


def test_activations_are_those_of_the_folders_current_run(fit_options, tmp_path):
    def captured(until="capture", **changes):
        fitting.fit(FitSettings(**fit_options | changes, out=tmp_path), until)
        return ict.load_activations(tmp_path)["image"].untrusted

    first = captured()
    with pytest.raises(ict.IctError, match="ict capture"):
        captured("pairs", noise_steps=100)
    assert not np.array_equal(captured(noise_steps=100), first) and not np.array_equal(
        captured(dtype="bfloat16"), first
    )
    assert np.array_equal(captured("pairs"), first)


def test_an_older_folders_activations_open_without_torch():
    folder = ROOT / "tests/samples/0.2.0/fit"
    script = (
        "import ict, json, sys; found = ict.load_activations(sys.argv[1])['object']; assert 'torch' not in sys.modules;"
        "print(json.dumps([found.objects, (found.trusted - found.untrusted).mean(0).tolist()]))"
    )
    objects, shift = json.loads(subprocess.check_output([sys.executable, "-c", script, folder]))
    assert objects == ["dog", "person", "dog"]
    assert np.allclose(shift, ict.Steering.load(folder).arrays["object.shift"], atol=1e-6)


def test_the_page_on_labels_runs_as_written(model, photos, other_photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(photos / "images", "photos")
    write_yolo(other_photos, Path("dataset"))
    page, variables = (ROOT / "docs/labels.md").read_text(), {}
    for file, language, text in re.findall(r"(?:^`([\w/.]+)`[^\n]*:\n\n)?```(\w+)\n(.*?)```", page, re.S | re.M):
        if language == "sh":
            for line in text.splitlines():
                command(*shlex.split(line.replace("$MODEL", model))[1:])
        elif language == "python":
            exec(text, variables)
        else:
            written(Path(file), text)
    assert np.allclose(variables["shifts"], ict.Steering.load("runs/yolo").arrays["image.shift"], atol=1e-5)
    assert "automobile" in Path("questions/pope_random.jsonl").read_text()
    assert ict.Steering.load("runs/rows").card.origin["labels"] == "question and answer rows (rows.csv)"
