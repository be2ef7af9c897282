"""Carrying a steering to another model."""

from contextlib import nullcontext

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from naive import checkpoint_of, random_steering, stock_of

import ict
from ict.data.objects import COCO_NAMES
from ict.data.photos import read_photo
from ict.data.views import View
from ict.decoding.loop import Generated
from ict.fitting import caption_check, training, transfer
from ict.fitting.imitation import SURE, scene_of
from ict.fitting.opinions import NAMING, STEM, margins, name_scores, opinions
from ict.models.loading import load_pretrained
from ict.steering.hooks import as_shift


def test_equal_geometry_is_copied_and_another_needs_photos(models, fitted, other_photos, tmp_path):
    source = ict.Steering.load(fitted)
    copied = ict.transfer(fitted, model=models("qwen2_vl"), out=tmp_path / "copy.safetensors")
    assert np.array_equal(copied.shifts(), source.shifts()) and copied.card.target.model_type == "qwen2_vl"
    with pytest.raises(ict.IctError, match="other settings"):
        ict.transfer(fitted, model=models("gemma3"), out=tmp_path / "copy.safetensors")
    with pytest.raises(ict.IctError, match="geometries differ"):
        ict.transfer(fitted, model=models("gemma3"), out=tmp_path / "map.safetensors")


def test_the_map_recovers_shifts_on_permuted_heads(other_photos, tmp_path):
    folder = str(tiny.save(tmp_path / "source", *tiny.llava(num_key_value_heads=4)))
    permuted, processor = load_pretrained(folder, dtype=torch.float32)
    orders = [[2, 0, 3, 1], [1, 2, 3, 0], [3, 2, 1, 0]]
    for layer, order in zip(permuted.get_decoder().layers, orders, strict=True):
        index, attention = torch.arange(32).view(4, 8)[order].flatten(), layer.self_attn
        for projection in (attention.q_proj, attention.k_proj, attention.v_proj):
            projection.weight.data = projection.weight.data[index]
        attention.o_proj.weight.data = attention.o_proj.weight.data[:, index]
    permuted.save_pretrained(tmp_path / "target")
    processor.save_pretrained(tmp_path / "target")
    source = random_steering(folder)
    source.save(tmp_path / "steering.safetensors")
    mapped = ict.transfer(
        tmp_path,
        model=tmp_path / "target",
        dtype="float32",
        images=other_photos / "images",
        out=tmp_path / "to.safetensors",
    )
    expected = np.stack([layer[order] for layer, order in zip(source.shifts(), orders, strict=True)])
    assert np.linalg.norm(mapped.shifts() - expected) < 0.1 * np.linalg.norm(expected)
    assert mapped.card.origin["mapped on photos"] == 10


def test_an_unrelated_model_learns_to_answer_as_the_steered_source(models, other_photos, tmp_path):
    folders, paths = (models("llava"), models("gemma3")), sorted((other_photos / "images").iterdir())
    source, photos = random_steering(folders[0], "answer"), [read_photo(path, path.name) for path in paths]
    source.save(tmp_path / "steering.safetensors")
    options = {"model": folders[1], "dtype": "float32", "images": other_photos / "images", "epochs": 8}
    result = ict.transfer(tmp_path, out=tmp_path / "to" / "steering.safetensors", **options)
    assert (result.card.origin["imitated on photos"], result.card.positions) == (10, "all")
    assert result.shifts().shape == result.gains().shape == (3, 4, 16) and len(result.card.fingerprints) == 10

    first, second = (checkpoint_of(folder).engine for folder in folders)
    taught = opinions(first, as_shift(source), photos, "", 0, tmp_path / "taught")
    before, after = (
        margins(opinions(second, shift, photos, "", 0, tmp_path / name, like=taught), photos)
        for name, shift in {"before": None, "after": as_shift(result)}.items()
    )
    wanted = (margins(taught, photos) + before) / 2
    assert abs(after - wanted).mean() < 0.8 * abs(before - wanted).mean()


def test_an_interrupted_transfer_resumes_to_the_same_file(models, fitted, other_photos, tmp_path, monkeypatch):
    options = {"model": models("gemma3"), "dtype": "float32", "images": other_photos / "images", "limit": 5}
    unbroken, save = ict.transfer(fitted, out=tmp_path / "a.safetensors", **options), training.Training.save

    def save_and_stop(self):
        save(self)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(training.Training, "save", save_and_stop)
        ict.transfer(fitted, out=tmp_path / "b.safetensors", **options)
    monkeypatch.setattr("ict.fitting.opinions.name_scores", None)
    monkeypatch.setattr("ict.fitting.anchors.anchors", None)
    assert ict.transfer(fitted, out=tmp_path / "b.safetensors", **options).checksum == unbroken.checksum
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.safetensors", "b.safetensors"]


@given(st.dictionaries(st.sampled_from(COCO_NAMES), st.floats(-9, 9), min_size=1))
def test_captions_are_steered_away_from_doubtful_and_unasked_objects(agreed):
    scene = scene_of(None, agreed)
    assert sorted([*scene.boxes, *scene.absent]) == sorted(COCO_NAMES)
    assert {*scene.boxes} == {name for name, margin in agreed.items() if margin >= SURE}


@pytest.mark.parametrize("invents", [False, True])
def test_an_imitation_that_harms_held_out_captions_is_set_aside(
    models, fitted, other_photos, tmp_path, monkeypatch, invents
):
    seen, imitate, check = {}, transfer.imitate, transfer.check_captions

    def captions(engine, requests, method, shift, length):
        text = " ".join(COCO_NAMES) if shift and invents else "a photo"
        return [Generated(engine.prompts.tokenizer.encode(text), 0.0) for _ in requests]

    def noting(function):
        def noted(engine, scenes, *rest):
            seen[function] = {scene.photo.name for scene in scenes}
            return function(engine, scenes, *rest)

        return noted

    monkeypatch.setattr(caption_check, "generate", captions)
    monkeypatch.setattr(transfer, "LEAST_HELD_OUT", 2)
    monkeypatch.setattr(transfer, "imitate", noting(imitate))
    monkeypatch.setattr(transfer, "check_captions", noting(check))
    options = {"model": models("gemma3"), "dtype": "float32", "images": other_photos / "images", "epochs": 1}
    with pytest.raises(ict.IctError, match=r"more invented objects.*to\.rejected") if invents else nullcontext():
        ict.transfer(fitted, out=tmp_path / "to.safetensors", **options)
    (written,) = tmp_path.iterdir()
    assert written.name == ("to.rejected.safetensors" if invents else "to.safetensors")
    assert [found["invented_objects"] for found in ict.Steering.load(written).card.captions.values()] == [0, invents]
    assert (len(seen[imitate]), len(seen[check] - seen[imitate])) == (8, 2)


def test_a_steering_that_does_nothing_still_does_nothing(models, other_photos, tmp_path):
    random_steering(models("llava"), size=0).save(tmp_path / "steering.safetensors")
    options = {"model": models("gemma3"), "dtype": "float32", "images": other_photos / "images", "limit": 2}
    result = ict.transfer(tmp_path, out=tmp_path / "to.safetensors", **options)
    assert not result.shifts().any() and result.gains() is None


def test_name_scores_are_the_stock_models_log_probabilities(model, photos):
    stock, engine, path = stock_of(model), checkpoint_of(model).engine, photos / "images/photo0.png"
    scores = name_scores(engine, next(engine.encoder.encode([View(read_photo(path))])))
    inputs = stock.inputs(path, NAMING)
    for name in ("dog", "traffic light"):
        stem, whole = (stock.processor.tokenizer.encode(t, add_special_tokens=False) for t in (STEM, f"{STEM} {name}"))
        steps = [stock.logits(inputs, whole[:n]).log_softmax(0)[whole[n]] for n in range(len(stem), len(whole))]
        assert scores[COCO_NAMES.index(name)].item() == pytest.approx(sum(steps).item(), abs=1e-3)
