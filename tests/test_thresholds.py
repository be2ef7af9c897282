"""A steering's two thresholds, and setting another with `calibrate`."""

import json
from functools import partial

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from naive import chat_about, checkpoint_of, queries_for, random_steering, stock_of
from stock import CLOSE, by_formula, inputs_for, load, logits_of
from torch.testing import assert_close
from typer.testing import CliRunner

import ict
from ict.calibration.split import split_photos
from ict.cli.main import app
from ict.data.polling import question_about
from ict.settings import YES_NO_SUFFIX, FitSettings
from ict.steering.hooks import as_shift
from ict.training import refine
from ict.training.config import TrainingConfig
from ict.training.last_layer import LastLayer
from ict.training.threshold import cautious_cut, leads_under


@pytest.fixture(scope="module")
def options(answering_model, many_photos, tmp_path_factory):
    photos = {"images": many_photos / "images", "annotations": many_photos / "instances.json"}
    sizes = {"limit": 24, "held_out": 0.7, "tiled_photos": 17, "epochs": 1}
    return (
        {"model": answering_model, "dtype": "float32", "tiles": False, "out": tmp_path_factory.mktemp("fit")}
        | photos
        | sizes
    )


@pytest.fixture(scope="module")
def refined(options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(refine, "_wins", lambda figures: True)  # random photos teach nothing
        patch.setattr(refine, "TrainingConfig", partial(TrainingConfig, max_drift=99))
        ict.fit(**options)
    return ict.Steering.load(options["out"])


def yeses(vlm, questions, **how):
    chats = [
        [{"role": "user", "content": [{"type": "image", "path": path}, {"type": "text", "text": text + YES_NO_SUFFIX}]}]
        for path, text in questions
    ]
    return sum(text.lower() == "yes" for text in vlm.generate(chats, max_new_tokens=1, **how))


@pytest.mark.parametrize("tiles", [False, True])
def test_the_default_says_no_more_false_yeses_than_the_unsteered_model(options, refined, tiles):
    scenes = split_photos(FitSettings(**options)).held_out
    false = [(scene.photo.path, question_about(name)) for scene in scenes for name in scene.absent]
    count = partial(yeses, ict.load(options["model"], dtype="float32", tiles=tiles), false)
    assert count(steering=refined) <= count() < count(steering=refined, threshold="balanced")


def test_the_balanced_threshold_says_yes_to_half_and_differs_in_the_last_layer_alone(refined):
    balanced = refined.at("balanced")
    assert refined.card.held_out["refined, balanced"]["yes_ratio"] == pytest.approx(0.5, abs=0.03)
    assert (balanced.shifts() != refined.shifts()).any((1, 2)).tolist() == [False, False, True]
    assert balanced.at("cautious").effect_digest == refined.at("cautious").effect_digest == refined.effect_digest
    assert (0.5 * refined).at("balanced").effect_digest == (0.5 * balanced).effect_digest
    assert refined.part("ict").at("balanced").effect_digest == refined.part("ict").effect_digest


def test_apply_and_export_take_the_chosen_threshold(options, refined, tmp_path):
    stock, inputs, balanced = load(options["model"]), inputs_for(options["model"]), refined.at("balanced")
    with by_formula(stock, 0.5 * balanced.shifts(), 0.5 * balanced.gains()):
        expected = logits_of(stock, inputs)
    with refined.apply(stock, strength=0.5, threshold="balanced"):
        assert_close(logits_of(stock, inputs), expected, **CLOSE)
    chosen = ["--threshold", "balanced", "--strength", "0.5", "--out", str(tmp_path)]
    assert CliRunner().invoke(app, ["export", str(options["out"]), *chosen]).exit_code == 0
    assert_close(logits_of(load(tmp_path), inputs), expected, **CLOSE)


def test_a_steering_with_one_threshold_applies_as_it_is(fitted):
    steering = ict.Steering.load(fitted)
    assert steering.at("balanced") is steering.at("cautious") is steering
    with pytest.raises(ict.IctError, match="cautious"):
        steering.at("bold")


@given(st.integers(0, 2**16), st.sampled_from([(40, 0), (150, 1), (900, 2)]))
def test_the_cautious_cut_lets_through_the_unsteered_models_false_yeses_and_at_most_two_more(seed, sizes):
    unsteered, steered = np.random.default_rng(seed).normal([[-1], [2]], [[1], [3]], (2, sizes[0]))
    assert (steered > cautious_cut(unsteered, steered)).sum() == (unsteered > 0).sum() + sizes[1]


@pytest.mark.parametrize("rate", [0, 0.05, 0.5])
@pytest.mark.parametrize("kind", ["shifts", "gains", "answer positions"])
def test_calibrate_sets_any_steering_to_the_rate_as_answered(answering_model, many_photos, tmp_path, kind, rate):
    positions = "answer" if kind == "answer positions" else "all"
    steering = random_steering(answering_model, positions, gain=True, size=0 if kind == "gains" else 0.05)
    questions, given = many_photos / "questions.jsonl", {"images": many_photos / "images", "dtype": "float32"}
    ict.calibrate(steering, questions, false_yes=rate, suffix=YES_NO_SUFFIX, out=tmp_path / "a.safetensors", **given)
    result, rows = ict.Steering.load(tmp_path / "a.safetensors"), map(json.loads, questions.read_text().splitlines())
    false = [(given["images"] / row["image"], row["text"]) for row in rows if row["label"] == "no"]
    said = yeses(ict.load(answering_model, dtype="float32"), false, steering=result) / len(false)
    assert said == rate == result.card.held_out["calibrated"]["false_yes"]
    assert result.shifts().any() == (kind != "gains") and result.card.positions == positions


def test_a_calibrated_steering_keeps_its_prompt_and_knows_its_photos(answering_model, many_photos, tmp_path):
    questions, given = many_photos / "questions.jsonl", {"images": many_photos / "images", "dtype": "float32"}
    prompt = {"suffix": " Be sure.", "system": "You are strict."}
    start = random_steering(answering_model)
    steering = ict.calibrate(start, questions, false_yes=0.5, out=tmp_path / "a.safetensors", **prompt, **given)
    evaluate = partial(ict.evaluate, "pope", questions, steering=steering, controls=False, **given)
    with pytest.raises(ict.IctError, match="fitted on"):
        evaluate(out=tmp_path / "refused")
    by_default, spelled_out = (
        evaluate(allow_overlap=True, out=tmp_path / str(len(options)), **options).results for options in ({}, prompt)
    )
    assert by_default.responses == spelled_out.responses
    vlm, chats = ict.load(answering_model, dtype="float32"), [[{"role": "user", "content": "Why?"}]]
    score = partial(vlm.score, chats, ["Yes"], steering=steering + 0 * steering)
    assert score() == score(system=prompt["system"]) != score(system="You are lax.")


def test_calibrate_refuses_a_rate_that_its_questions_cannot_show_and_a_file_in_the_way(fitted, photos, tmp_path):
    calibrate = partial(ict.calibrate, fitted, photos / "questions.jsonl", images=photos / "images")
    with pytest.raises(ict.IctError, match="at least 50 questions whose answer is no, and there are 16"):
        calibrate(false_yes=0.02, out=tmp_path / "new.safetensors")
    with pytest.raises(ict.IctError, match="exists already"):
        calibrate(false_yes=0.5, out=fitted / "steering.safetensors")


@pytest.mark.parametrize("family", ["idefics3", "llava_next"])
def test_tiles_can_be_switched_for_a_block(models, photos, family):
    engine, path = ict.load(models(family), dtype="float32", tiles=False).engine, photos / "images/photo0.png"

    def hidden(engine):
        return engine.last_hidden(queries_for(engine, [chat_about(path, "Why?")]))

    without = hidden(engine)
    with engine.tiling(True):
        assert_close(hidden(engine), hidden(checkpoint_of(models(family)).engine), **CLOSE)
        assert not torch.allclose(hidden(engine), without, atol=1e-3)
        with engine.tiling(False):
            assert torch.equal(hidden(engine), without)
    assert torch.equal(hidden(engine), without)


def test_loading_a_users_model_never_changes_its_tiling(models):
    stock = stock_of(models("llava_next"))
    with pytest.raises(ict.IctError, match="would change this model"):
        ict.load(stock.model, stock.processor, tiles=False)
    assert stock.model.config.image_grid_pinpoints == stock.processor.image_processor.image_grid_pinpoints == tiny.GRID


@pytest.mark.parametrize("family", tiny.BUILDERS)
def test_finishing_the_last_layer_under_another_edit_equals_a_whole_stock_pass(models, photos, family):
    stock, engine, paths = (
        stock_of(models(family)),
        checkpoint_of(models(family)).engine,
        sorted(photos.glob("images/*")),
    )
    recorded, residual = (
        random_steering(models(family), gain=True),
        np.full((3, engine.decoder.config.hidden_size), 0.1),
    )
    recorded += ict.Steering.from_arrays(stock.model, residual, site="residual")
    changed = recorded + ict.Steering.from_arrays(stock.model, np.ones(engine.geometry) * [[[0]], [[0]], [[1]]])
    asked = [(path, text) for text in ("Is there a dog?", "Is there a cat?") for path in paths[:2]]
    leads = leads_under(LastLayer(engine, [chat_about(*one) for one in asked], as_shift(recorded)), as_shift(changed))
    for lead, one in zip(leads, asked, strict=True):
        with changed.apply(stock.model), torch.no_grad():
            logits = stock.model(**stock.inputs(*one)).logits[0, -1]
        assert lead == pytest.approx(
            (logits[engine.format.yes].max() - logits[engine.format.no].max()).item(), abs=1e-3
        )
