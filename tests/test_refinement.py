"""Refinement: its losses, its gradient, and the checks that it must pass."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import NAMES
from hypothesis import assume, given
from hypothesis import strategies as st
from naive import Stock
from PIL import Image

import ict
from ict.data.coco import Scene
from ict.data.objects import Lexicon
from ict.data.photos import read_photo
from ict.data.views import View
from ict.decoding.loop import Generated
from ict.distort import render, stencil
from ict.fitting import caption_check, pipeline, refine
from ict.fitting.anchors import anchors
from ict.fitting.caption_check import ALLOWED, faults_of, harms
from ict.fitting.caption_loss import ABSENT_TILT, PRESENT_TILT, CaptionLoss, lexicon_of
from ict.fitting.crops import cropped
from ict.fitting.held_out import Exam
from ict.fitting.lessons import Lesson, Lessons, from_labels
from ict.fitting.operating_point import balanced
from ict.fitting.pairs import calibrate
from ict.fitting.training import Training
from ict.models.engine import Engine
from ict.models.heads import at_heads
from ict.scoring.yes_no import Answers
from ict.settings import FitSettings


@pytest.fixture
def training(fit_options, tmp_path):
    """A fresh training state, its lessons, and what they need of one photo."""
    stock, calibration = Stock(fit_options["model"]), calibrate(FitSettings(**fit_options, out=tmp_path))
    engine, scene = Engine(stock.model, stock.processor), calibration.train[0]
    lesson = Lesson(scene, View(scene.photo), next(anchors(engine, [scene], "", 0)), 0)
    photo = lesson, next(engine.encoder.encode([lesson.view]))
    return (
        Training(torch.ones(3, 32, device=engine.device), tmp_path / "state"),
        Lessons(engine, calibration.train, {}, from_labels(calibration.train), "", 0),
        photo,
    )


def test_the_gradient_equals_finite_differences_also_when_layers_are_recomputed(training):
    state, lessons, photo = training
    gradient, losses, calls = state.gradient(lessons, *photo)[0], [], []
    for step in (1e-3, -1e-3):
        with at_heads(lessons.engine.sites, state.shift(step * gradient / gradient.norm()).edit()):
            losses.append(lessons.loss(*photo)[0].item())
    assert (losses[0] - losses[1]) / 2e-3 == pytest.approx(gradient.norm().item(), rel=0.02)

    def out_of_memory_once(module, args):
        calls.append(1)
        if len(calls) == 1:
            raise torch.OutOfMemoryError

    lessons.engine.sites[0].register_forward_pre_hook(out_of_memory_once)
    assert torch.allclose(state.gradient(lessons, *photo)[0], gradient, atol=1e-6) and len(calls) == 3


def test_each_name_is_asked_about_as_often_absent_as_present(data, tmp_path):
    settings = FitSettings(images=data / "coco/images", annotations=data / "coco/instances.json", out=tmp_path)
    calibration, rng = calibrate(settings), random.Random(0)
    teach = from_labels(calibration.train + calibration.held_out)
    asked = Counter(item for _ in range(3) for scene in calibration.train for item in teach(scene, rng).items())
    assert all(0.5 < asked[name, True] / asked[name, False] < 2 for name in ("person", "chair", "car", "cup"))


def test_the_operating_point_moves_the_median_margin_to_zero(training, fit_options, tmp_path):
    state, lessons, _ = training
    exam, shift = Exam(calibrate(FitSettings(**fit_options, out=tmp_path))), state.shift(state.best)
    before = np.median(exam.take(lessons.engine, shift).margins)
    moved = balanced(lessons.engine, exam, shift, state.spread, before)
    after = np.median(exam.take(lessons.engine, moved).margins)
    assert abs(after) < 0.3 * abs(before) and not moved.add[:-1].any()


@pytest.mark.parametrize(
    ("aurocs", "invents", "method"),
    [
        ([0.0] * 5, False, "ict"),
        ([0.98, 1.0, 0.5, 0.5, 1.0], False, "refined"),
        ([1.0] * 5, True, "ict"),
    ],
)
def test_refinement_stops_when_it_worsens_and_is_kept_only_if_it_wins_and_spares_captions(
    fit_options, tmp_path, monkeypatch, aurocs, invents, method
):
    scores, metrics = iter(aurocs), Answers.metrics

    def planted(steering, calibration, checkpoint):
        figures = {"accuracy": 1.0, "auroc_within_objects": None}
        monkeypatch.setattr(Answers, "metrics", lambda self: metrics(self) | figures | {"auroc": next(scores)})
        return refine.refine(steering, calibration, checkpoint)

    def captions(engine, requests, method, shift, length):
        text = " ".join(NAMES) if shift and invents else "a photo"
        return [Generated(engine.prompts.tokenizer.encode(text), 0.0) for _ in requests]

    monkeypatch.setattr(pipeline, "refine", planted)
    monkeypatch.setattr(refine, "MOST_DRIFT", 99)
    monkeypatch.setattr(caption_check, "generate", captions)
    card = ict.fit(**fit_options, limit=4, epochs=4 if method == "ict" else 9, out=tmp_path).card
    assert (card.method, len(card.refinement)) == (method, 4)
    assert [found["invented_objects"] for found in card.captions.values()] == ([0, invents] if aurocs[0] else [])


@given(seed=st.integers(0, 2**16))
def test_a_crops_labels_agree_with_its_pixels(tmp_path_factory, seed):
    rng, path = random.Random(seed), tmp_path_factory.mktemp("crop") / "photo.png"
    corners = {name: (rng.randrange(45) / 50, rng.randrange(45) / 50) for name in ("red", "green", "blue")}
    boxes = {name: [(x, y, x + 0.1, y + 0.1)] for name, (x, y) in corners.items()}
    Image.merge("RGB", [stencil((400, 300), one).convert("L") for one in boxes.values()]).save(path)
    found = cropped(Scene(read_photo(path), boxes | {"unboxed": []}, ["dog"]), rng)
    assume(found)
    scene, view = found
    pixels = np.asarray(render(view, lambda image: image))
    shown = dict(zip(boxes, (pixels > 0).sum((0, 1)) / (40 * 30), strict=True)) | {"dog": 0}
    assert scene.boxes and all(shown[name] > 0.45 for name in scene.boxes)
    assert all(shown[name] < 0.1 for name in scene.absent) and "dog" in scene.absent
    assert {name for name in boxes if not shown[name]} <= {*scene.absent}
    assert np.array_equal(pixels[:, ::-1], render(replace(view, mirror=not view.mirror), lambda image: image))


def test_a_captions_faults_are_counted_against_sure_labels_only():
    scene, lexicon = Scene(None, {"dog": [], "person": []}, ["cat"]), Lexicon.everyday(NAMES)
    assert faults_of(scene, "A man, a cup and a car.", [1, 2, 3, 4, 1, 2, 3, 4], lexicon) == [0, 0.5, 0.2]
    assert faults_of(scene, "Two kittens.", [1], lexicon) == [1, 1, 0]
    assert faults_of(Scene(None, {}, ["cat"]), "A hill.", [1], lexicon) == [0, 0, 0]


@given(st.integers(0, 2**16), st.sampled_from(range(3)))
def test_a_clear_rise_is_harm_and_a_fall_or_one_caption_is_not(seed, measure):
    before = np.random.default_rng(seed).random((100, 3))
    rise, one = np.zeros_like(before), np.zeros_like(before)
    rise[:20, measure] = one[0, measure] = 1
    assert harms(before, before + rise) == [list(ALLOWED)[measure]]
    assert not harms(before, before - rise) and not harms(before, before + 0.9 * one - 1e-9)


class Words:
    """A tokenizer with a token for each of these words, and two for any other."""

    KNOWN = "a teddy bear dog cat and wall".split()  # noqa: SIM905

    def encode(self, text, **options):
        return [t for word in text.split() for t in ([self.KNOWN.index(word)] if word in self.KNOWN else [0, 0])]

    def decode(self, tokens):
        return " ".join(self.KNOWN[token] for token in tokens)


def test_tilts_follow_phrases_first_mentions_and_repeats():
    words, scene = Words(), Scene(None, {"teddy bear": [], "dog": []}, ["bear", "cat"])
    tokens = words.encode("a teddy bear and a dog a teddy bear and")
    anchor = {"tokens": tokens, "ids": [words.encode("bear dog cat and")] * len(tokens)}
    objects, repeats = CaptionLoss(words, lexicon_of([scene])).tilts(scene, anchor)
    assert objects[1] == [ABSENT_TILT, PRESENT_TILT, ABSENT_TILT, 0]
    assert objects[2] == [PRESENT_TILT, PRESENT_TILT, ABSENT_TILT, 0]  # after "teddy"
    assert objects[8] == [0, 0, ABSENT_TILT, 0]  # both have been mentioned
    assert np.argwhere(repeats).tolist() == [[9, 3]]


def test_an_object_that_may_or_may_not_be_there_is_named_less():
    """Two photos that the model cannot tell apart share one distribution; only one of them shows a dog."""
    words, scenes = Words(), [Scene(None, {"dog": []}, []), Scene(None, {}, ["dog"])]
    loss, ids = CaptionLoss(words, lexicon_of(scenes)), words.encode("dog wall")
    logits = torch.zeros(1, len(words.KNOWN), requires_grad=True)
    anchor = {"tokens": ids[1:], "ids": [ids], "log_p": logits.log_softmax(1)[:, ids].tolist()}
    adam = torch.optim.Adam([logits], 0.2, betas=(0.8, 0.8))
    for step in range(200):
        adam.param_groups[0]["lr"] = 0.2 * (1 - step / 200)
        adam.zero_grad()
        sum(loss(scene, anchor, logits)[0] for scene in scenes).backward()
        adam.step()
    assert (logits[0, ids[0]] - logits[0, ids[1]]).item() == pytest.approx((ABSENT_TILT + PRESENT_TILT) / 2, abs=0.05)
