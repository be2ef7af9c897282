"""Pairs, probes, selection and the detector."""

import json
import shutil

import numpy as np
import pytest
import tiny
import torch
import transformers as hf
from naive import chat_about, checkpoint_of, queries_for, stock_of
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import ict
from ict import fitting
from ict.calibration.detect import Detector
from ict.calibration.split import split_photos
from ict.data.photos import open_photo, read_photo
from ict.probing.pairs import pairs_of
from ict.probing.probes import probe, probe_layer
from ict.probing.store import ActivationStore
from ict.settings import FitSettings
from ict.steering.arrays import top_heads


def test_a_planted_head_is_recovered_with_its_shift(tmp_path):
    rng, store, planted = (
        np.random.default_rng(0),
        ActivationStore(tmp_path / "store"),
        {"image": (2, 1), "object": (0, 3)},
    )
    for shard in range(4):
        photos = {f"{shard}-{n}": {level: rng.standard_normal((2, 2, 3, 4, 8)) for level in planted} for n in range(15)}
        for captured in photos.values():
            for level, (layer, head) in planted.items():
                captured[level][:, 0, layer, head, 5] += 3
        store.add(photos)
    arrays = probe(store, sorted(store.photos()), tmp_path / "probes")
    for level, head in planted.items():
        assert top_heads(arrays[f"{level}.accuracy"], arrays[f"{level}.loss"], 1)[head]
        assert np.allclose(arrays[f"{level}.shift"][head], 3 * np.eye(8)[5], atol=0.4)


def test_probe_accuracy_is_scikit_learns_with_folds_grouped_by_photo():
    rng, photos = np.random.default_rng(1), np.arange(30).repeat(3)
    pairs = (rng.standard_normal((30, 2, 1, 16)).repeat(3, 0) + [[[0.3]], [[0]]]).astype(
        np.float32
    )  # copies would leak
    folds = [(np.r_[2 * a, 2 * a + 1], np.r_[2 * b, 2 * b + 1]) for a, b in GroupKFold(3).split(photos, groups=photos)]
    labels = np.tile([1, 0], 90)
    predicted = cross_val_predict(
        make_pipeline(StandardScaler(), LogisticRegression()), pairs.reshape(180, 16), labels, cv=folds
    )
    assert probe_layer(pairs, photos)["accuracy"][0] == pytest.approx((predicted == labels).mean(), abs=0.02)


def test_ties_in_accuracy_go_to_the_lower_loss():
    assert top_heads(np.array([[1, 1, 1, 0.9]]), np.array([[0.3, 0.1, 0.2, 0.0]]), 2).tolist() == [
        [False, True, True, False]
    ]


def test_the_shifts_are_the_mean_difference_of_stock_activations(model, fit_options, fitted):
    calibration, stock, differences = (
        split_photos(FitSettings(**fit_options, out=fitted)),
        stock_of(model),
        {"image": [], "object": []},
    )
    for pair in (pair for scene in calibration.train for pair in pairs_of(calibration, scene)):
        seen, path = [], pair.view.photo.path
        with stock.layers[2].register_forward_pre_hook(lambda module, args, seen=seen: seen.append(args[0][0, -1])):
            stock.logits(stock.inputs(path, pair.trusted.questions[0]))
            stock.logits(stock.inputs(path, pair.trusted.questions[0], noise=999, boxes=pair.view.boxes))
        differences[pair.level].append((seen[0] - seen[1]).cpu().numpy())
    assert not {s.photo for s in calibration.train} & {s.photo for s in calibration.held_out}
    for level, found in differences.items():
        assert np.allclose(ict.Steering.load(fitted).arrays[f"{level}.shift"][2].ravel(), np.mean(found, 0), atol=1e-4)


def test_noise_depends_on_the_photo_view_and_seed_but_not_on_order(model, photos, monkeypatch):
    monkeypatch.setenv("ICT_CACHE_GB", "0")
    engine, (a, b) = checkpoint_of(model).engine, (photos / f"images/photo{i}.png" for i in (0, 1))
    chats = [chat_about(a, "?", noise=999), chat_about(b, "?", noise=999), chat_about(a, "?", noise=999, seed=1)]
    forward, backward = (engine.last_hidden(queries_for(engine, order)) for order in (chats, chats[::-1]))
    assert torch.allclose(forward, backward.flip(0), atol=1e-5) and not torch.allclose(
        forward[0], forward[2], atol=1e-2
    )


def test_strengths_that_overflow_are_refused_and_save_nothing(fit_options, tmp_path):
    with pytest.raises(ict.IctError, match="not finite"):
        ict.fit(**fit_options | {"dtype": "float16"}, alpha=1e6, k=4, beta=0, out=tmp_path)
    assert not (tmp_path / "steering.safetensors").exists()


def test_a_fit_asks_its_questions_under_the_system_prompt(fit_options, fitted, tmp_path):
    steering = ict.fit(**fit_options, system="You are helpful", k=4, alpha=2, beta=3, out=tmp_path)
    assert steering.card.system == "You are helpful"
    assert not np.allclose(steering.shifts(), ict.Steering.load(fitted).shifts(), atol=1e-3)


@pytest.mark.parametrize(
    ("figures", "chosen"),
    [({}, 0), ({3: (0.9, 0.5), 5: (0.6, 0.7), 9: (0.6, 0.7)}, 5), ({3: (0.6, 0.6), 5: (0.4, 0.9)}, 3)],
)
def test_ict_is_chosen_by_auroc_if_accuracy_holds_and_the_weakest_wins_ties(
    fit_options, tmp_path, monkeypatch, figures, chosen
):
    """`figures` are the accuracy and the AUROC of some candidates. The others, and greedy, score a half."""
    places = iter(range(1000))

    def planted(self):
        accuracy, auroc = figures.get(next(places), (0.5, 0.5))
        return {"accuracy": accuracy, "auroc": auroc, "auroc_within_objects": None}

    monkeypatch.setattr("ict.calibration.validation.Outcome.metrics", planted)
    card = ict.fit(**fit_options, out=tmp_path, refine=False).card
    assert (card.sweep[0]["alpha"], card.sweep[0]["beta"]) == (0, 0)
    assert {"k": card.k, "alpha": card.alpha, "beta": card.beta}.items() <= card.sweep[chosen].items()


def test_stages_equal_one_fit_and_are_reused_until_an_input_changes(fit_options, fitted, photos, tmp_path, monkeypatch):
    shutil.copytree(photos / "images", tmp_path / "images")
    out = tmp_path / "run"
    fitting.fit(
        fitting.remembered(out, {"images": tmp_path / "images", "annotations": photos / "instances.json"}), "pairs"
    )
    fitting.fit(fitting.remembered(out, {"model": fit_options["model"], "dtype": "float32"}), "capture")
    monkeypatch.setattr("ict.probing.capture.capture_pairs", None)
    staged = fitting.fit(fitting.remembered(out, {"k": 4, "alpha": 2, "beta": 3}))
    assert staged.checksum == ict.Steering.load(fitted).checksum
    with pytest.raises(ict.IctError, match=r"other settings or inputs \(k\)"):
        fitting.fit(fitting.remembered(out, {"k": 2}))
    assert fitting.fit(fitting.remembered(out, {"k": 2, "replace": True})).card.k == 2
    assert ict.Steering.load(out / "earlier/1").checksum == staged.checksum
    monkeypatch.undo()
    for path in (tmp_path / "images").iterdir():
        open_photo(path).rotate(180).save(path)
    changed = fitting.fit(fitting.remembered(out, {"replace": True}))
    assert not np.allclose(changed.arrays["image.shift"], staged.arrays["image.shift"], atol=1e-3)


def test_too_few_photos_are_refused_before_the_model_loads(fit_options, tmp_path, monkeypatch):
    monkeypatch.setattr("ict.models.loading.load_pretrained", None)
    with pytest.raises(ict.IctError, match="Too few photos"):
        ict.fit(**fit_options, limit=2, out=tmp_path)


def test_non_finite_activations_are_reported(fit_options, tmp_path):
    folder = str(tiny.save(tmp_path / "model", *tiny.llava()))
    broken = checkpoint_of(folder).engine.model
    broken.get_decoder().layers[0].mlp.down_proj.weight.data[0, 0] = torch.inf
    broken.save_pretrained(folder)
    with pytest.raises(ict.IctError, match=r"photo\d.png.*not finite"):
        ict.fit(**fit_options | {"model": folder}, out=tmp_path / "run")


def test_grounding_dino_scores_each_name_on_its_own_tokens(photos, tmp_path, no_float64_on_the_device):
    words = [f"[unused{i}]" for i in range(1030)]
    words[0], words[100:103], words[1012], words[1029] = "[PAD]", ["[UNK]", "[CLS]", "[SEP]"], ".", "?"
    tokenizer = hf.BertTokenizer(vocab={word: i for i, word in enumerate([*words, "dog", "hot", "cat", "[MASK]"])})
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = hf.GroundingDinoConfig(
        backbone_config=hf.SwinConfig(embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, out_indices=[2, 3, 4]),
        text_config=hf.BertConfig(vocab_size=len(tokenizer), **sizes),
        **{"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32},
        num_queries=6,
        max_text_len=8,
    )
    torch.manual_seed(0)
    hf.GroundingDinoForObjectDetection(config).save_pretrained(tmp_path)
    hf.GroundingDinoProcessor(
        hf.GroundingDinoImageProcessor(size={"shortest_edge": 128, "longest_edge": 256}), tokenizer
    ).save_pretrained(tmp_path)
    detector, photo = (
        Detector(str(tmp_path), ["Dog", "hot dog", "cat"], torch.device("cpu"), torch.float32),
        read_photo(photos / "images/photo0.png"),
    )
    found = detector(photo)["boxes"]
    inputs = detector.processor(images=open_photo(photo.path), text=[["dog", "hot dog"]], return_tensors="pt")
    output = detector.model(**inputs)
    scores = output.logits[0, :, 3:5].sigmoid().mean(1)
    (stock,) = detector.processor.post_process_grounded_object_detection(output, inputs["input_ids"], threshold=-1)
    assert no_float64_on_the_device() == 3
    assert list(found) == ["Dog", "hot dog", "cat"]  # the last did not fit in the first caption
    assert found["hot dog"][0] == pytest.approx(
        [scores.max().item(), *stock["boxes"][scores.argmax()].clamp(0, 1).tolist()], abs=1e-3
    )


def test_only_confident_detections_become_labels_and_they_are_stored(photos, model, tmp_path, monkeypatch):
    def fake(photo):
        dog = [[0.9, 0, 0, 0.5, 0.5], [0.03, 0.5, 0.5, 1, 1]] if photo.name != "photo0.png" else [[0.01, 0, 0, 1, 1]]
        return {"kind": "queries", "boxes": {"dog": dog, "cat": [[0.01, 0, 0, 1, 1]]}, "highest": {"cat": 0.1}}

    (tmp_path / "names.txt").write_text("dog\ncat\ncup\n")
    settings = FitSettings(images=photos / "images", detector=model, vocabulary=tmp_path / "names.txt", out=tmp_path)
    for detector in (lambda *args: fake, None):
        monkeypatch.setattr("ict.calibration.detect.Detector", detector)
        calibration = split_photos(settings)
        assert {json.dumps([s.boxes, s.absent]) for s in calibration.train} == {
            '[{"dog": [[0, 0, 0.5, 0.5]]}, ["cup"]]'
        }
        assert calibration.counts["photos in which no object was surely found"] == 1
        assert calibration.counts["uncertain labels left out"] == 8


def test_questions_are_built_as_pope_builds_them(other_photos, tmp_path):
    files = ict.questions(images=other_photos / "images", annotations=other_photos / "instances.json", out=tmp_path)
    coco = json.loads((other_photos / "instances.json").read_text())
    present = {(f"photo{a['image_id']}.png", coco["categories"][a["category_id"]]["name"]) for a in coco["annotations"]}
    frequency = {c["name"]: sum(name == c["name"] for _, name in present) for c in coco["categories"]}
    for file in files:
        rows = [json.loads(line) for line in file.read_text().splitlines()]
        assert [row["label"] for row in rows] == ["yes", "no"] * 20
        assert all(((row["image"], row["text"].split()[3]) in present) == (row["label"] == "yes") for row in rows)
        for row in rows[1::4] if "popular" in file.name else []:
            assert frequency[row["text"].split()[3]] == max(
                n for name, n in frequency.items() if (row["image"], name) not in present
            )
