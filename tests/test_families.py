"""The conformance suite: every family, on a tiny random model, against stock transformers in float32."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from naive import chat_about, checkpoint_of, queries_for, random_steering, stock_of
from PIL import Image
from torch.testing import assert_close

import ict
from ict.methods.contrast import MISLEADING_ROLE
from ict.models.loading import load_pretrained
from ict.steering.hooks import as_shift

QUESTIONS = [
    "Is there a dog in the image?",
    "Is there a cat in the image? Please answer yes or no.",
    "Describe this photo",
]
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture(scope="module", params=tiny.FAMILIES)
def folder(request, models):
    return models(request.param)


@pytest.fixture(scope="module")
def paths(photos, tmp_path_factory):
    """Two photos of different shapes."""
    tall = tmp_path_factory.mktemp("tall") / "tall.png"
    Image.open(photos / "images/photo1.png").resize((40, 100)).save(tall)
    return [photos / "images/photo0.png", tall]


@pytest.fixture(scope="module")
def vlm(folder):
    return ict.load(folder, dtype="float32")


def engine_logits(folder, path, steerings=(None,), engine=None):
    engine, chats = engine or checkpoint_of(folder).engine, [chat_about(path, question) for question in QUESTIONS]
    plain = queries_for(engine, chats)
    shifts = [steering and as_shift(steering) for steering in steerings]
    hidden = engine.last_hidden([replace(query, shift=shift) for shift in shifts for query in plain])
    return engine.logits(hidden).detach().view(len(steerings), len(chats), -1)


def message(role, *parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "path": str(p)} for p in parts]
    return {"role": role, "content": content}


def chats_of_every_shape(folder, paths):
    wide, tall = paths
    chats = [
        [message("user", wide, "Describe this photo")],
        [message("user", "Is there a dog in this?", tall)],
        [message("user", "Does a cat see a dog?")],
        [message("system", "You are helpful"), message("user", wide, "Describe this photo")],
        [message("system", "You are helpful"), message("user", tall, "Describe this photo")],
        [message("user", wide, "Is there a cat?"), message("assistant", "No"), message("user", "Is there a cup?")],
        [message("user", "Can you see?"), message("assistant", "Yes"), message("user", tall, "Describe this photo")],
        [message("user", wide, "Describe this photo"), message("assistant", "Is there")],
    ]
    several = [
        [message("user", wide, tall, "Does a picture show a car?")],
        [message("user", tall, "and", wide, "and", wide, "Does a picture show a car?")],
        [message("user", wide, "Is there a cat?"), message("assistant", "No"), message("user", tall, "Is there?")],
    ]
    return chats if folder.endswith("instructblip") else chats + several


def stock_logits(folder, path, steering=None):
    stock = stock_of(folder)
    return torch.stack([stock.logits(stock.inputs(path, question), steering=steering) for question in QUESTIONS])


def test_questions_behind_a_shared_prefix_equal_separate_stock_runs(folder, paths):
    for path in (*paths, paths[0], None):  # the third comes from the feature cache
        assert_close(engine_logits(folder, path)[0], stock_logits(folder, path), **CLOSE)


def test_bfloat16_differs_from_stock_float32_by_rounding_only(folder, paths):
    rounded, expected = ict.load(folder, dtype="bfloat16"), stock_logits(folder, paths[0])
    stepped = []
    with rounded.model.get_output_embeddings().register_forward_hook(lambda *call: stepped.append(call[2][0].float())):
        rounded.generate([[message("user", paths[0], QUESTIONS[0])]], max_new_tokens=1)
    for logits in (engine_logits(folder, paths[0], engine=rounded.engine)[0], stepped[0][None]):
        assert (logits - expected[: len(logits)]).norm() < 0.1 * expected[: len(logits)].norm()


def test_another_image_changes_the_logits(folder, paths):
    assert (engine_logits(folder, paths[0]) - engine_logits(folder, paths[1])).abs().max() > 0.02


@pytest.mark.parametrize("budget", [1, 24, 1024])
def test_steering_equals_the_formula_whatever_the_batch_size(folder, paths, budget, monkeypatch):
    monkeypatch.setattr(checkpoint_of(folder).engine, "max_tokens", budget)
    steerings = [
        None,
        random_steering(folder, "answer"),
        random_steering(folder, gain=True),
        random_steering(folder, "answer", size=-1),
    ]
    logits = engine_logits(folder, paths[0], steerings)
    for ours, steering in zip(logits, steerings, strict=True):
        assert_close(ours, stock_logits(folder, paths[0], steering), **CLOSE)
    assert (logits[1:] - logits[0]).abs().amax((1, 2)).min() > 0.1


@pytest.mark.parametrize("positions", ["all", "answer"])
def test_apply_around_stock_generate_equals_the_formula(folder, paths, positions):
    stock, steering = stock_of(folder), random_steering(folder, positions)
    inputs = stock.inputs(paths[0], QUESTIONS[0])
    expected = stock.contrast([inputs], 5, steering)
    with steering.apply(stock.model):
        assert stock.generate(inputs, 5) == [expected]


@pytest.mark.parametrize("rows", [3, 64])
def test_chats_of_every_shape_in_one_call_equal_stock_generate_one_by_one(folder, vlm, paths, rows, monkeypatch):
    stock, chats = stock_of(folder), chats_of_every_shape(folder, paths)
    monkeypatch.setattr(vlm.engine, "max_rows", rows)
    expected = [stock.generate(stock.chat_inputs(chat), 8)[0] for chat in chats]
    assert vlm.generate(chats, max_new_tokens=8) == expected and len(set(expected)) > 2


@pytest.mark.parametrize("positions", ["all", "answer"])
def test_scores_of_chats_of_every_shape_equal_the_steered_formula(folder, vlm, paths, positions):
    stock, chats, steering = (
        stock_of(folder),
        chats_of_every_shape(folder, paths),
        random_steering(folder, positions, True),
    )
    answers, half = [" no", " the cup"], steering.scaled(0.5)
    expected = torch.zeros(len(chats), len(answers))
    for row, chat in enumerate(chats):
        inputs = stock.chat_inputs(chat)
        for column, answer in enumerate(answers):
            tokens = stock.processor.tokenizer.encode(answer, add_special_tokens=False)
            for index, token in enumerate(tokens):
                expected[row, column] += stock.logits(inputs, tokens[:index], half).log_softmax(-1)[token]
    assert_close(vlm.score(chats, answers, steering=steering, strength=0.5), expected, atol=3e-4, rtol=1e-4)


def test_contrast_equals_a_naive_uncached_loop(folder, vlm, paths):
    stock, steering, path, question = stock_of(folder), random_steering(folder), paths[0], QUESTIONS[0]
    branches = [stock.inputs(path, question, **view) for view in ({}, {"noise": 500}, {"downsample": 32})]
    branches += [stock.inputs(None, question), stock.inputs(path, MISLEADING_ROLE + question)]
    options = {"contrast": ("noise", "no-image", "downsample", "instruction"), "cutoff": 0.01, "max_new_tokens": 5}
    ours = ict.ask(path, question, model=vlm, steering=steering, **options)
    assert ours == stock.contrast(branches, 5, steering, "entropy", 0.01)


def test_region_noise_falls_on_the_box_however_the_pixels_are_laid_out(folder, tmp_path):
    image = Image.new("RGB", (96, 64), "black")
    image.paste("white", (24, 16, 48, 48))
    image.save(tmp_path / "box.png")
    stock = stock_of(folder)
    clean = stock.inputs(tmp_path / "box.png", "?")["pixel_values"]
    noised = (
        stock.inputs(tmp_path / "box.png", "?", noise=999, boxes=((0.25, 0.25, 0.5, 0.75),))["pixel_values"] != clean
    )
    assert noised[clean > 0.8].all() and not noised[clean < -0.8].any() and 0.03 < noised.float().mean() < 0.3


def test_fit_with_refinement_then_evaluate(folder, photos, other_photos, tmp_path):
    options = {"dtype": "float32", "tiles": None if "vipllava" in folder else False}
    steering = ict.fit(
        model=folder,
        images=photos / "images",
        annotations=photos / "instances.json",
        limit=4,
        refine=True,
        epochs=1,
        k=2,
        alpha=1,
        beta=1,
        out=tmp_path / "fit",
        **options,
    )
    assert len(steering.card.refinement) == 1 and np.abs(steering.shifts()).max() > 0
    result = ict.evaluate(
        "pope",
        other_photos / "questions.jsonl",
        images=other_photos / "images",
        limit=2,
        steering=tmp_path / "fit",
        max_new_tokens=2,
        out=tmp_path / "pope",
        **options,
    )
    margins = {method: [one.margin for one in found] for method, found in result.results.responses.items()}
    assert result.metrics["questions"]["n"] == 8 and not np.allclose(margins["greedy"], margins["ICT"])


@pytest.mark.parametrize("gain", [False, True])
def test_an_export_gives_the_hooked_logits_or_is_refused_with_nothing_written(folder, paths, tmp_path, gain):
    stock, steering = stock_of(folder), random_steering(folder, gain=gain)
    steering.save(tmp_path / "steering.safetensors")
    if folder.endswith(("llava_next", "qwen_vl", "qwen_vl_chat")):
        with pytest.raises(ict.IctError, match="mistral decoder has no bias|no architecture in stock"):
            ict.export(tmp_path, tmp_path / "out")
        assert [path.name for path in tmp_path.iterdir()] == ["steering.safetensors"]
        return
    exported, _ = load_pretrained(
        str(ict.export(tmp_path, tmp_path / "out", engine="transformers")),
        dtype=torch.float32,
        device_map=stock.model.device,
    )
    inputs = stock.inputs(paths[0], QUESTIONS[0])
    with steering.apply(stock.model):
        assert_close(exported(**inputs).logits, stock.model(**inputs).logits, **CLOSE)
    assert type(exported) is type(stock.model)
    with pytest.raises(ict.IctError, match="folded in already"), steering.apply(exported):
        pass


@pytest.mark.parametrize("family", ["idefics3", "smolvlm", "internvl", "llava_next", "llava_onevision"])
def test_no_tiles_shortens_the_prefix(models, paths, family):
    chats = [chat_about(paths[0], "?")]
    tiled, whole = (queries_for(checkpoint_of(models(family), tiles).engine, chats)[0] for tiles in (True, False))
    assert whole.length < tiled.length
