"""Refinement: its examples, its losses and its gradient."""

import math
import random
from collections import Counter
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import NAMES
from hypothesis import assume, given
from hypothesis import strategies as st
from naive import stock_of
from PIL import Image

import ict
from ict import fitting
from ict.calibration.attributes import count_claims
from ict.calibration.detect import with_more_names
from ict.calibration.split import split_photos
from ict.data.objects import plural
from ict.data.photos import read_photo
from ict.data.scenes import Scene, lexicon_of
from ict.data.views import View
from ict.engine.tree import Query
from ict.models.distort import render, stencil
from ict.scoring.yes_no import Answers
from ict.settings import FitSettings
from ict.training import caution, refine
from ict.training.captions import Captions, Mentions
from ict.training.caution import caution_of
from ict.training.config import TrainingConfig
from ict.training.crops import Crops
from ict.training.examples import YesNo
from ict.training.hold import POLAR, Hold
from ict.training.presence import Presence, from_labels
from ict.training.references import ReferenceOutput
from ict.training.trainer import Trainer

ABSENT_TILT, PRESENT_TILT = Captions().absent_tilt, Captions().present_tilt


@pytest.fixture
def calibration(fit_options, tmp_path):
    return split_photos(FitSettings(**fit_options, out=tmp_path))


@pytest.fixture
def trainer(calibration, model):
    data = refine.training_data(calibration, ict.load(model, dtype="float32"))
    return Trainer(TrainingConfig(1), data, torch.ones(3, 32))


def test_the_gradient_equals_finite_differences_of_stock_passes_however_memory_divides_it(trainer, model):
    engine, stock, calls = trainer.data.engine, stock_of(model), []
    views = [
        [one for one in trainer.examples(sample) if (one.chat.views, len(one.chat.messages)) == ([sample.view], 1)]
        for sample in trainer.samples(0)[:3]
    ]
    (prompts,) = engine.prompts([[example.chat for examples in views for example in examples]])

    def gradient():
        return trainer.gradients(views, prompts, lambda: trainer.shift(trainer.values), trainer.values)[0]

    def stock_loss(values):
        total, seen = 0, []
        with (
            ict.Steering.from_arrays(stock.model, *values.view(2, 3, 4, 8)).apply(stock.model),
            stock.model.get_decoder().norm.register_forward_hook(lambda module, args, output: seen.append(output[0])),
        ):
            for example in (example for examples in views for example in examples):
                (view,), answer = example.chat.views, example.objective.answer
                inputs = stock.inputs(view.photo.path, example.chat.questions[0], crop=view.crop, mirror=view.mirror)
                stock.logits(inputs, answer[:-1])
                total += example.objective.loss(engine, seen[-1][-max(1, len(answer)) :]).value.item()
        return total

    together = gradient()
    up, down = (stock_loss(step * together / together.norm()) for step in (1e-3, -1e-3))
    assert (up - down) / 2e-3 == pytest.approx(together.norm().item(), rel=0.02)

    def out_of_memory_until_layers_are_recomputed(module, args):
        calls.append(trainer.gradients.recompute)
        if not trainer.gradients.recompute:
            raise torch.OutOfMemoryError

    engine.decoder.layers[0].mlp.register_forward_pre_hook(out_of_memory_until_layers_are_recomputed)
    assert torch.allclose(gradient(), together, atol=1e-5) and sum(calls) == 2 * len(views)
    assert all(weight.requires_grad and weight.grad is None for weight in engine.model.parameters())


def test_reference_outputs_need_no_float64_on_the_device(trainer, no_float64_on_the_device):
    Captions(length=4).prepare(trainer.data)
    assert no_float64_on_the_device() == len(trainer.data.scenes)


def test_stored_training_is_keyed_by_every_value_of_its_config(trainer):
    changes = [
        {},
        {"rate": 0.01},
        {"sources": (Presence(weight=1),)},
        {"sources": (Presence(),)},
        {"crops": Crops((0.1, 1))},
    ]
    paths = {Trainer(TrainingConfig(1, **change), trainer.data, trainer.spread).path for change in changes}
    assert len(paths) == len(changes) and trainer.path in paths


def test_each_name_is_asked_about_as_often_absent_as_present(data, tmp_path):
    settings = FitSettings(images=data / "coco/images", annotations=data / "coco/instances.json", out=tmp_path)
    calibration, rng = split_photos(settings), random.Random(0)
    teach = from_labels(calibration.train + calibration.held_out)
    asked = Counter(item for _ in range(3) for scene in calibration.train for item in teach(scene, rng).items())
    assert all(0.5 < asked[name, True] / asked[name, False] < 2 for name in ("person", "chair", "car", "cup"))


@pytest.mark.parametrize(("aurocs", "method"), [([0.0] * 6, "ict"), ([0.98, 1.0, 0.5, 0.5, 1.0, 1.0], "refined")])
def test_refinement_stops_when_it_worsens_and_is_kept_only_if_it_wins(
    fit_options, tmp_path, monkeypatch, aurocs, method
):
    scores, metrics, run = iter(aurocs), Answers.metrics, refine.Refinement.run

    def planted(self):
        figures = {"accuracy": 1.0, "auroc_within_objects": None}
        monkeypatch.setattr(Answers, "metrics", lambda self: metrics(self) | figures | {"auroc": next(scores)})
        return run(self)

    monkeypatch.setattr(refine.Refinement, "run", planted)
    monkeypatch.setattr(refine, "TrainingConfig", partial(TrainingConfig, max_drift=99))
    card = ict.fit(**fit_options, limit=4, epochs=4 if method == "ict" else 9, out=tmp_path).card
    assert (card.method, len(card.refinement), card.check.verdict) == (method, 4, "unchecked")


@pytest.mark.parametrize(("accuracy", "wins"), [(0.9, True), (0.83, True), (0.75, False)])
def test_a_better_auroc_wins_unless_accuracy_clearly_falls(accuracy, wins):
    plain = {"accuracy": 0.84, "auroc": 0.9, "auroc_within_objects": None}
    assert (
        refine._wins({"greedy": plain, "ict": plain, "refined": plain | {"accuracy": accuracy, "auroc": 0.93}}) == wins
    )


@pytest.mark.parametrize(("family", "learn"), [("llava_next", None), ("qwen3_vl", None), ("llava", "gains")])
def test_gains_alone_are_learned_where_shifts_could_not_be_served(
    fit_options, models, tmp_path, monkeypatch, family, learn
):
    monkeypatch.setattr(refine, "_wins", lambda figures: True)
    monkeypatch.setattr(refine, "TrainingConfig", partial(TrainingConfig, max_drift=99))
    steering = ict.fit(**fit_options | {"model": models(family)}, limit=4, epochs=1, learn=learn, out=tmp_path / "fit")
    assert steering.gains().any() and not steering.shifts().any() and not steering.at("balanced").shifts().any()
    assert (ict.export(steering, tmp_path / "export") / "config.json").exists()


def test_a_fit_continues_from_a_steering_and_holds_out_only_new_photos(
    fit_options, fitted, other_photos, model, tmp_path, monkeypatch
):
    monkeypatch.setattr(refine, "_wins", lambda figures: True)
    monkeypatch.setattr(fitting, "capture", None)  # the start's probes are kept
    start = ict.Steering.load(fitted).with_card(positions="all")
    with pytest.raises(ict.IctError, match="0 are new to the steering"):
        ict.fit(**fit_options, start=start, out=tmp_path / "seen")
    both = {key: [fit_options[key], other_photos / fit_options[key].name] for key in ("images", "annotations")}
    options = fit_options | both | {"start": start, "start_strength": 0.5, "epochs": 0, "out": tmp_path / "fit"}
    split = split_photos(FitSettings(**options), start.card.fingerprints)
    assert split.held_out and all(scene.photo.path.is_relative_to(other_photos) for scene in split.held_out)
    steering = ict.fit(**options)
    assert np.array_equal(steering.shifts()[:-1], 0.5 * start.shifts()[:-1]) and len(steering.card.fingerprints) == 18


def test_the_hold_is_zero_for_the_unsteered_model_alone_and_covers_every_kind_of_prompt(trainer):
    engine, draw = trainer.data.engine, Hold(reading_share=0.5).prepare(trainer.data)
    examples = [one for sample in trainer.samples(0) for one in draw(sample, random.Random(0))]
    chats = [
        chat
        for seed in range(3)
        for scene in trainer.data.scenes
        for chat in Hold().chats(scene, replace(trainer.data, seed=seed), POLAR)
    ]
    assert {(len(chat.views), len(chat.messages)) for chat in chats} == {(0, 1), (1, 1), (1, 3), (2, 1)}
    (prompts,) = engine.prompts([[one.chat for one in examples]])

    def loss(shift):
        hidden = engine.teacher_force([Query(prompts[one.chat], shift, one.objective.answer) for one in examples])
        return max(one.objective.loss(engine, own).value.item() for one, own in zip(examples, hidden, strict=True))

    assert loss(None) < 1e-3 and loss(trainer.shift(torch.ones_like(trainer.start))) > 0.1


@given(st.integers(1, 6), st.booleans(), st.integers(0, 99))
def test_a_count_is_claimed_only_from_few_large_boxes_that_are_all_there(count, detected, seed):
    large, small = (0, 0, 0.2, 0.2), (0, 0, 0.01, 0.01)
    boxes = {"bus": [large] * count, "cup": [large, small], "person": [large]}
    scene = Scene(None, boxes, [], partly_boxed=frozenset(["person"]), detected=detected)
    claims = count_claims(scene, "{number} {things}", random.Random(seed))
    right = {1: "one bus", 2: "two buses", 3: "three buses", 4: "four buses"}.get(count)
    assert [text for text, true in claims.items() if true] == ([right] if right and not detected else [])
    assert len(claims) in (0, 2)


def test_a_detector_adds_only_names_that_the_labels_lack_and_captions_ignore_them(calibration, monkeypatch):
    def detect(photos, settings, names):
        assert "tree" in names and not {*names} & {*NAMES}
        return [Scene(photo, {"tree": [(0, 0, 1, 1)]}, ["lamp"]) for photo in photos], None

    monkeypatch.setattr("ict.calibration.detect.detect_scenes", detect)
    assert with_more_names(calibration.train, calibration.settings) == calibration.train
    widened = with_more_names(calibration.train, calibration.settings.model_copy(update={"detector": "any"}))
    for scene, before in zip(widened, calibration.train, strict=True):
        assert scene.boxes == before.boxes | {"tree": []} and scene.absent == [*before.absent, "lamp"]
    assert {*lexicon_of(widened).synonyms} == {*NAMES}


@given(seed=st.integers(0, 2**16))
def test_a_crops_labels_agree_with_its_pixels(tmp_path_factory, seed):
    rng, path = random.Random(seed), tmp_path_factory.mktemp("crop") / "photo.png"
    corners = {name: (rng.randrange(45) / 50, rng.randrange(45) / 50) for name in ("red", "green", "blue")}
    boxes = {name: [(x, y, x + 0.1, y + 0.1)] for name, (x, y) in corners.items()}
    Image.merge("RGB", [stencil((400, 300), one).convert("L") for one in boxes.values()]).save(path)
    found = Crops().draw(Scene(read_photo(path), boxes | {"unboxed": []}, ["dog"]), rng)
    assume(found)
    scene, view = found
    pixels = np.asarray(render(view, lambda image: image))
    shown = dict(zip(boxes, (pixels > 0).sum((0, 1)) / (40 * 30), strict=True)) | {"dog": 0}
    assert scene.boxes and all(shown[name] > 0.45 for name in scene.boxes)
    assert all(shown[name] < 0.1 for name in scene.absent) and "dog" in scene.absent
    assert {name for name in boxes if not shown[name]} <= {*scene.absent}
    assert np.array_equal(pixels[:, ::-1], render(replace(view, mirror=not view.mirror), lambda image: image))


@pytest.mark.parametrize("framing", [{"mirror": True}, {"crop": (0, 0, 0.5, 1)}])
def test_noised_boxes_follow_the_photo_when_it_is_mirrored_or_cropped(tmp_path, framing):
    boxes = ((0.1, 0.2, 0.3, 0.6),)
    stencil((40, 30), boxes).save(tmp_path / "photo.png")
    view = View(read_photo(tmp_path / "photo.png"), **framing)
    clean, noised = (
        render(one, lambda image: {"pixel_values": torch.tensor(np.array(image)).float()})["pixel_values"]
        for one in (view, replace(view, noise=999, boxes=boxes))
    )
    assert torch.equal(clean != noised, clean > 0)


def test_claims_use_english_plurals():
    many = "knives, shelves, scarves, tomatoes, giraffes, pianos, people, buses"
    assert ", ".join(map(plural, ["knife", "shelf", "scarf", "tomato", "giraffe", "piano", "person", "bus"])) == many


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
    reference = ReferenceOutput(tokens, [words.encode("bear dog cat and")] * len(tokens), [])
    objects, repeats = (
        one.tolist() for one in Captions().tilts(scene, reference, Mentions(words, lexicon_of([scene])))
    )
    assert objects[1] == [ABSENT_TILT, PRESENT_TILT, ABSENT_TILT, 0]
    assert objects[2] == [PRESENT_TILT, PRESENT_TILT, ABSENT_TILT, 0]  # after "teddy"
    assert objects[8] == [0, 0, ABSENT_TILT, 0]  # both have been mentioned
    assert np.argwhere(repeats).tolist() == [[9, 3]]


def test_an_object_that_may_or_may_not_be_there_is_named_less():
    """Two photos that the model cannot tell apart share one distribution; only one of them shows a dog."""
    words, scenes = Words(), [Scene(None, {"dog": []}, []), Scene(None, {}, ["dog"])]
    mentions, ids = Mentions(words, lexicon_of(scenes)), words.encode("dog wall")
    logits = torch.zeros(1, len(words.KNOWN), requires_grad=True)
    reference = ReferenceOutput(ids[1:], [ids], logits.log_softmax(1)[:, ids].tolist())
    objectives = [Captions().objective(scene, reference, mentions) for scene in scenes]
    adam = torch.optim.Adam([logits], 0.2, betas=(0.8, 0.8))
    for step in range(200):
        adam.param_groups[0]["lr"] = 0.2 * (1 - step / 200)
        adam.zero_grad()
        sum(one.loss(SimpleNamespace(logits=lambda hidden: hidden), logits).value for one in objectives).backward()
        adam.step()
    assert (logits[0, ids[0]] - logits[0, ids[1]]).item() == pytest.approx((ABSENT_TILT + PRESENT_TILT) / 2, abs=0.05)


@given(st.integers(0, 2**16), st.floats(-1, 1.2))
def test_caution_is_the_log_odds_of_presence_at_a_margin_of_zero(seed, lean):
    """With margins from N(±1 - lean, 1), Bayes' rule gives log-odds of 2 × lean there."""
    labels = np.arange(12_000) % 3 == 0
    margins = np.random.default_rng(seed).normal(2 * labels - 1 - lean)
    assert caution_of(margins, labels) == pytest.approx(max(0, 2 * lean), abs=0.2)
    assert caution_of(margins[labels], labels[labels]) == 0


@pytest.mark.parametrize(("probability", "says"), [(0.8, -1), (0.95, 1)])
def test_a_cautious_loss_teaches_yes_only_above_its_odds(probability, says):
    margin = torch.zeros(1, requires_grad=True)
    YesNo(probability, 1, math.log(9)).loss(SimpleNamespace(margin_of=lambda hidden: hidden), margin).value.backward()
    assert -margin.grad.sign() == says


def test_each_suffix_is_taught_at_the_stock_models_own_threshold(trainer, model, monkeypatch):
    stock, engine, (scene, *_) = stock_of(model), trainer.data.engine, trainer.data.scenes
    monkeypatch.setattr(caution, "caution_of", lambda margins, labels: margins[0])  # the first photo's first question
    monkeypatch.setattr(caution, "question_about", lambda name: "Is it?")
    presence, rng = Presence(wordings=("{}?",), blank_share=0), random.Random(0)
    draw, sample = presence.prepare(trainer.data), trainer.samples(0)[0]
    taught = {one.chat.questions[0].partition("?")[2]: one.objective for _ in range(60) for one in draw(sample, rng)}
    assert {*taught} == {trainer.data.wording.suffix, *presence.other_suffixes}
    for suffix, objective in taught.items():
        logits = stock.logits(stock.inputs(scene.photo.path, "Is it?" + suffix), ())
        assert objective.caution == pytest.approx(engine.margin(logits).flatten()[-1].item(), abs=1e-3)
    assert not any(one.objective.caution for one in Presence(cautious=False).prepare(trainer.data)(sample, rng))
