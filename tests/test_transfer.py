"""Carrying a steering to another model."""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from naive import checkpoint_of, random_steering, stock_of

import ict
from ict.calibration.split import Wording
from ict.checking.checker import Checker
from ict.data.objects import COCO_NAMES
from ict.data.photos import read_photo
from ict.models.loading import load_pretrained
from ict.scoring.findings import Check, Finding
from ict.steering.hooks import as_shift
from ict.training import trainer
from ict.transferring import pipeline
from ict.transferring.imitation import SURE, scene_of
from ict.transferring.margins import LIKELY, consensus, gap, object_margins

PLAIN, USUAL = Wording(""), Wording(" Please answer yes or no.")


def test_a_steering_and_its_twin_at_other_positions_are_different_inputs(models, tmp_path):
    options = {"model": models("qwen2_vl"), "out": tmp_path / "to.safetensors"}
    assert ict.transfer(random_steering(models("llava"), "answer"), **options).card.positions == "answer"
    with pytest.raises(ict.IctError, match="other settings"):
        ict.transfer(random_steering(models("llava"), "all"), **options)
    assert ict.transfer(random_steering(models("llava"), "all"), replace=True, **options).card.positions == "all"
    assert ict.Steering.load(tmp_path / "to.earlier-1.safetensors").card.positions == "answer"


def test_a_folder_is_refused_as_the_destination_and_keeps_its_name(models, fitted, tmp_path):
    (tmp_path / "mine").mkdir()
    with pytest.raises(ict.IctError, match="is a folder"):
        ict.transfer(fitted, model=models("qwen2_vl"), out=tmp_path / "mine", replace=True)
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


def test_equal_geometry_is_copied_and_another_needs_photos(models, fitted, other_photos, tmp_path):
    source = ict.Steering.load(fitted)
    copied = ict.transfer(fitted, model=models("qwen2_vl"), out=tmp_path / "copy.safetensors")
    assert np.array_equal(copied.shifts(), source.shifts()) and copied.card.target.model_type == "qwen2_vl"
    with pytest.raises(ict.IctError, match="other settings"):
        ict.transfer(fitted, model=models("gemma3"), out=tmp_path / "copy.safetensors")
    with pytest.raises(ict.IctError, match="geometries differ"):
        ict.transfer(fitted, model=models("gemma3"), out=tmp_path / "map.safetensors")


def test_the_map_recovers_shifts_on_permuted_heads(other_photos, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "TransferConfig", partial(pipeline.TransferConfig, map_photos=9))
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
    assert mapped.card.origin["mapped on photos"] == 9


def test_an_unrelated_model_learns_to_answer_as_the_steered_source(models, other_photos, tmp_path):
    folders, paths = (models("llava"), models("gemma3")), sorted((other_photos / "images").iterdir())
    source, photos = random_steering(folders[0], "answer"), [read_photo(path, path.name) for path in paths]
    source.save(tmp_path / "steering.safetensors")
    options = {"model": folders[1], "dtype": "float32", "images": other_photos / "images", "epochs": 8}
    result = ict.transfer(tmp_path, out=tmp_path / "to" / "steering.safetensors", **options)
    assert (result.card.origin["imitated on photos"], result.card.positions) == (10, "all")
    assert result.shifts().shape == result.gains().shape == (3, 4, 16) and len(result.card.fingerprints) == 10

    first, second = (checkpoint_of(folder).engine for folder in folders)
    taught = object_margins(first, as_shift(source), photos, PLAIN, tmp_path / "taught")
    before, after = (
        object_margins(second, shift, photos, PLAIN, tmp_path / name, taught)
        for name, shift in {"before": None, "after": as_shift(result)}.items()
    )
    wanted = {key: {name: taught[key][name] + own for name, own in before[key].items()} for key in before}
    assert gap(wanted, after) < 0.9 * gap(wanted, before)  # by gains alone, with its other answers held


def test_an_interrupted_transfer_resumes_to_the_same_file(models, fitted, other_photos, tmp_path, monkeypatch):
    options = {"model": models("gemma3"), "dtype": "float32", "images": other_photos / "images", "limit": 5}
    unbroken, save = ict.transfer(fitted, out=tmp_path / "a.safetensors", **options), trainer.Trainer.save

    def save_and_stop(self):
        save(self)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer.Trainer, "save", save_and_stop)
        ict.transfer(fitted, out=tmp_path / "b.safetensors", **options)
    monkeypatch.setattr("ict.transferring.margins.Query", None)
    monkeypatch.setattr("ict.training.references.generate", None)
    assert ict.transfer(fitted, out=tmp_path / "b.safetensors", **options).checksum == unbroken.checksum
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.safetensors", "b.safetensors"]


@given(st.lists(st.floats(-9, 9), min_size=80, max_size=80), st.dictionaries(st.integers(0, 79), st.floats(-9, 9)))
def test_an_object_is_present_if_the_models_are_sure_on_average_and_otherwise_absent(first, second):
    asked = {COCO_NAMES[index]: margin for index, margin in second.items()}
    agreed = consensus({"photo": dict(zip(COCO_NAMES, first, strict=True))}, {"photo": asked})
    scene = scene_of(SimpleNamespace(digest="photo"), agreed)
    for index, name in enumerate(COCO_NAMES):
        sure = np.mean([first[index], second[index]] if index in second else first[index]) >= SURE
        assert (name in scene.boxes, name in scene.absent) == (sure, not sure)


def test_a_second_opinion_is_the_stock_models_margin_on_the_likeliest_names(model, photos, tmp_path):
    stock, engine, photo = stock_of(model), checkpoint_of(model).engine, read_photo(photos / "images/photo0.png")
    first = {photo.digest: {name: index for index, name in enumerate(COCO_NAMES)}}
    second = object_margins(engine, None, [photo], PLAIN, tmp_path, first)[photo.digest]
    assert {*second} == {*COCO_NAMES[-LIKELY:]}
    logits = stock.logits(stock.inputs(photo.path, "Is there a sink in the image?"), [])
    yes, no = (logits[tokens].logsumexp(0) for tokens in (engine.format.yes, engine.format.no))
    assert second["sink"] == pytest.approx((yes - no).item(), abs=1e-3)


@pytest.mark.parametrize("harm", [False, True])
def test_an_imitation_that_does_harm_on_held_out_photos_is_set_aside(
    models, fitted, other_photos, tmp_path, monkeypatch, harm
):
    seen, imitate = {}, pipeline.imitate
    figures = {"questions": 2, "unsteered": 1, "steered": 0, "change": (-1, -1, -1)}
    finding = Finding(skill="reading", tiles=False, figure="accuracy", harm=harm, **figures)

    def noted_imitate(config, data, spread):
        seen["taught"] = {scene.photo.name for scene in data.scenes}
        return imitate(config, data, spread)

    def planted_check(self, steering):
        seen["checked"] = {scene.photo.name for scene in self.scenes}
        return Check(verdict="harm" if harm else "passed", findings=[finding])

    monkeypatch.setattr(pipeline, "GATE_PHOTOS", range(2, 100))
    monkeypatch.setattr(pipeline, "imitate", noted_imitate)
    monkeypatch.setattr(Checker, "__call__", planted_check)
    options = {"model": models("gemma3"), "dtype": "float32", "images": other_photos / "images", "epochs": 1}
    with pytest.raises(ict.IctError, match=r"harm to reading.*to\.rejected") if harm else nullcontext():
        ict.transfer(fitted, out=tmp_path / "to.safetensors", **options)
    (written,) = tmp_path.iterdir()
    assert written.name == ("to.rejected.safetensors" if harm else "to.safetensors")
    result = ict.Steering.load(written)
    assert result.card.check.findings == [finding] and not result.shifts().any()  # Gemma 3 gets gains alone
    assert (len(seen["taught"]), len(seen["checked"] - seen["taught"])) == (8, 2)


def test_photos_without_a_known_object_teach_no(models, fitted, other_photos, tmp_path, monkeypatch):
    photos = [read_photo(path, path.name) for path in (other_photos / "images").iterdir()]
    nothing = {photo.digest: dict.fromkeys(COCO_NAMES, -9.0) for photo in photos}
    monkeypatch.setattr(pipeline, "consensus", lambda *both: nothing)
    options = {"model": models("gemma3"), "dtype": "float32", "images": other_photos / "images"}
    shift = as_shift(ict.transfer(fitted, out=tmp_path / "to.safetensors", **options))
    engine = checkpoint_of(models("gemma3")).engine
    before, after = (
        gap(nothing, object_margins(engine, one, photos, USUAL, tmp_path / name, nothing))
        for name, one in {"before": None, "after": shift}.items()
    )
    assert after < before


def test_a_steering_that_does_nothing_still_does_nothing(models, other_photos, tmp_path):
    random_steering(models("llava"), size=0).save(tmp_path / "steering.safetensors")
    options = {"model": models("gemma3"), "dtype": "float32", "images": other_photos / "images", "limit": 2}
    result = ict.transfer(tmp_path, out=tmp_path / "to.safetensors", **options)
    assert not result.shifts().any() and result.gains() is None
