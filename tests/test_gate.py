"""The battery, `ict check`, and the gate of a fit."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from naive import chat_about, checkpoint_of
from typer.testing import CliRunner

import ict
from ict.checking import battery
from ict.checking.checker import Checker
from ict.checking.scores import caption_scorer, findings
from ict.cli.main import app
from ict.data.answer_keys import AnswerKey
from ict.data.labels import read_labels
from ict.data.scenes import Scene
from ict.models.heads import Shift
from ict.runs.folder import stage
from ict.scoring.results import Response
from ict.steering.hooks import as_shift
from ict.training import refine
from ict.training.gate import gate
from ict.training.last_layer import LastLayer
from ict.training.threshold import ThresholdSearch


@pytest.fixture(scope="module")
def yes_sayer(answering_model, many_photos):
    """A steering that says yes to nearly everything."""
    checkpoint = checkpoint_of(answering_model)
    tiny = ict.Steering.from_arrays(checkpoint.model, np.full(checkpoint.engine.geometry, 1e-6))
    chats = [chat_about(many_photos / "images/photo0.png", "Is there a dog?")]
    shift = ThresholdSearch(LastLayer(checkpoint.engine, chats, as_shift(tiny))).raised(-200)
    return ict.Steering.from_arrays(checkpoint.model, shift.add.view(checkpoint.engine.geometry))


@pytest.fixture(scope="module", autouse=True)
def short_answers():
    with pytest.MonkeyPatch.context() as patch:  # a random model never stops
        patch.setattr("ict.checking.checker.CAPTION_TOKENS", 4)
        patch.setattr("ict.checking.checker.ANSWER_TOKENS", 1)
        yield


@pytest.fixture(scope="module")
def checker(answering_model, many_photos, tmp_path_factory):
    scenes, folder = (
        read_labels([many_photos / "instances.json"], [many_photos / "images"]).scenes,
        tmp_path_factory.mktemp("gate"),
    )
    return Checker(checkpoint_of(answering_model), scenes[:16], 8, None, 0, lambda *inputs: stage(folder, *inputs))


def test_the_gate_rejects_a_harmful_steering(yes_sayer, checker):
    result = gate(yes_sayer.scaled, checker)
    check = result.card.check
    assert check.verdict == "declined" and not result.shifts().any()
    assert "objects (false yes)" in check.harms and "objects with tiles (false yes)" in check.harms


def test_the_gate_lowers_the_strength_until_there_is_no_harm(yes_sayer, checker):
    tried = []

    def harmless_from_half(strength):
        tried.append(strength)
        return yes_sayer.scaled(1 if strength > 0.5 else 1e-9)

    result = gate(harmless_from_half, checker)
    assert tried == [1, 0.75, 0.5] and result.card.check.verdict == "passed" and result.shifts().any()


def test_a_fit_is_gated_on_photos_that_chose_nothing(answering_model, many_photos, yes_sayer, tmp_path, monkeypatch):
    """Its threshold is planted, and says yes to everything."""
    used, shift = {}, Shift(as_shift(yes_sayer).add, 0 * as_shift(yes_sayer).add)

    def points(self, learned):
        split = self.calibration
        used.update(
            chosen_on={scene.photo for scene in split.train + split.held_out}, gate={one.photo for one in split.gate}
        )
        return {"cautious": shift, "balanced": shift}

    monkeypatch.setattr(refine.OperatingPoints, "__call__", points)
    monkeypatch.setattr(refine, "train", lambda trainer, validation: shift)
    monkeypatch.setattr(refine, "_wins", lambda figures: True)
    photos = {"images": many_photos / "images", "annotations": many_photos / "instances.json"}
    ict.fit(model=answering_model, **photos, held_out=0.8, tiles=False, tiled_photos=2, k=1, refine=True, out=tmp_path)
    steering = ict.Steering.load(tmp_path)
    assert len(used["gate"]) == steering.card.check.photos == 16 and not used["gate"] & used["chosen_on"]
    assert steering.card.check.verdict == "declined" and not steering.at("balanced").shifts().any()
    assert "Declined, so it does nothing" in ict.write_report(tmp_path, out=tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("strength", "limit", "code", "words"),
    [(1, 16, 1, "Harm on 16 photos"), (0, 16, 0, "Passed"), (0, 3, 0, "Unchecked")],
)
def test_check_needs_no_labels_and_exits_with_1_on_harm(yes_sayer, many_photos, tmp_path, strength, limit, code, words):
    yes_sayer.save(tmp_path / "steering.safetensors")
    options = ["--images", many_photos / "images", "--strength", strength, "--limit", limit, "--out", tmp_path / "run"]
    result = CliRunner().invoke(app, [*map(str, ["check", tmp_path, *options])], catch_exceptions=False)
    assert result.exit_code == code and words in result.output.splitlines()[-1]
    skills = {one["skill"] for one in json.loads((tmp_path / "run/check.json").read_text())["findings"]}
    assert skills >= {"multiple choice", "reading", "several photos", "several turns", "text alone", "drawn shapes"}


@given(st.integers(0, 2**16), st.integers(0, 12), st.integers(0, 12))
def test_a_clear_fall_is_harm_and_a_rise_or_a_swap_is_not(seed, broken, fixed):
    questions = [battery.SkillQuestion("reading", None, str(n), AnswerKey("text", ("exit",))) for n in range(60)]
    pairs = (
        [("It says EXIT.", "door")] * broken + [("door", "Exit")] * fixed + [("exit", "exit")] * (60 - broken - fixed)
    )
    before, after = ([*map(Response, side)] for side in np.random.default_rng(seed).permutation(pairs).T.tolist())
    (finding,) = findings(questions, before, after, [], tiles=False)
    assert (finding.unsteered, finding.steered) == pytest.approx((1 - fixed / 60, 1 - broken / 60))
    spread = np.sqrt(broken + fixed)  # of a sign test
    if broken - fixed > 2.4 * spread or broken - fixed < 1.4 * spread:
        assert finding.harm == (broken - fixed > 2.4 * spread)


def test_captions_are_judged_against_sure_labels_only():
    scenes = [Scene(None, {"dog": [], "person": []}, ["cat"]), Scene(None, {"cup": []}, [])]
    figures = caption_scorer(["A man, a cup and a kitten.", "a b c d a b c d"], scenes)(None)
    assert figures == pytest.approx({"chair_i": 1 / 3, "objects_named": 1 / 3, "repetition": 0.1})


def test_training_uses_none_of_the_batterys_wordings(checker):
    """No four words in a row of a question are in the source of training."""
    source = " ".join(path.read_text() for path in Path(refine.__file__).parent.glob("*.py"))
    taught = " ".join(re.findall(r"[a-z]+", source.lower()))
    for question in checker._questions[False]:
        words = re.findall(r"[a-z]+", " ".join(question.chat.questions).lower())
        assert not [words[i : i + 4] for i in range(len(words) - 3) if " ".join(words[i : i + 4]) in taught]


@pytest.mark.parametrize("name", ["smolvlm-256m", "smolvlm-500m"])
def test_a_pass_names_the_skills_that_it_could_not_ask_about(name):
    check = ict.Steering.load(name).card.check
    asked = {finding.skill for finding in check.findings}
    assert all((skill in check.summary) != (skill in asked) for skill in ("objects", "counts", "colours"))
