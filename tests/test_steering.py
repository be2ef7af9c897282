"""The steering value and its file."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from naive import chat_about, checkpoint_of, queries_for, stock_of
from safetensors import safe_open
from safetensors.numpy import save_file
from stock import load, random_arrays
from torch.testing import assert_close

import ict
from ict.models.loading import load_pretrained
from ict.runs.files import digest
from ict.steering import storage

QUESTIONS = ["Is there a dog in the image? Please answer yes or no.", "Describe this photo"]
VERSION_1 = Path(__file__).parent / "samples/v1/steering.safetensors"


def test_the_shifts_are_both_levels_chosen_heads_times_their_strengths(fitted):
    steering = ict.Steering.load(fitted)
    expected = np.zeros(steering.card.target.geometry)
    for level, strength in (("image", 2), ("object", 3)):
        accuracy, heads = steering.arrays[f"{level}.accuracy"], steering.arrays[f"{level}.heads"]
        assert heads.sum() == 4 and accuracy[heads].min() >= accuracy[~heads].max()
        for head in zip(*heads.nonzero(), strict=True):
            expected[head] += strength * steering.arrays[f"{level}.shift"][head]
    assert np.allclose(steering.shifts(), expected, atol=1e-6)
    assert np.allclose(steering.part("image").shifts() + steering.part("object").shifts(), expected, atol=1e-6)


def test_random_controls_differ_by_seed_and_keep_the_size(fitted):
    steering = ict.Steering.load(fitted)
    first, second = (steering.part("random-directions", seed).shifts() for seed in (0, 1))
    assert not np.allclose(first, second)
    assert np.allclose(np.linalg.norm(first, axis=-1), np.linalg.norm(steering.shifts(), axis=-1), atol=1e-5)
    heads = steering.part("random-heads").arrays["image.heads"]
    assert heads.sum() == 4 and (heads != steering.arrays["image.heads"]).any()


def test_random_controls_of_a_refined_steering_cover_its_gains_too():
    shipped = ict.Steering.load("smolvlm-256m")
    for part in ("random-heads", "random-directions"):
        control = shipped.part(part)
        for ours, theirs in ((control.shifts(), shipped.shifts()), (control.gains(), shipped.gains())):
            sizes = [np.sort(np.linalg.norm(array, axis=-1)) for array in (ours, theirs)]
            assert np.allclose(*sizes, rtol=1e-4) and not np.allclose(ours, theirs)


KEYS_IN_RUN_FOLDERS = {
    "v1/steering.safetensors": "dc55c1e1ce4ce97f9836",
    "0.2.0/refined.safetensors": "6ae88079d4a180314d06",
}


@pytest.mark.parametrize("name", KEYS_IN_RUN_FOLDERS)
def test_parts_keep_the_keys_that_earlier_run_folders_hold(name):
    steering = ict.Steering.load(VERSION_1.parents[1] / name)
    parts = [steering.part(part, 1) for part in (None, "ict", "image", "object", "random-heads", "random-directions")]
    keys = [digest(part.checksum, part.card.alpha, part.card.beta, part.card.positions) for part in parts]
    assert digest(keys) == KEYS_IN_RUN_FOLDERS[name]


def test_a_version_1_file_opens_whole_and_is_saved_whole(tmp_path):
    steering, stored = ict.Steering.load(VERSION_1), safe_open(VERSION_1, "np").metadata()
    assert json.loads(steering.card.model_dump_json()).items() >= json.loads(stored["ict.card"]).items()
    steering.save(tmp_path / "again")
    again = ict.Steering.load(tmp_path / "again")
    assert (again.card, again.checksum) == (steering.card, steering.checksum)


@pytest.mark.parametrize("control", ["random-heads", "random-directions"])
def test_a_control_is_named_as_one_and_claims_no_scores(control, tmp_path):
    for source in (ict.Steering.load("smolvlm-256m"), ict.Steering.load("smolvlm-256m").ict()):
        drawn = source.part(control, 3)
        drawn.save(tmp_path / "control")
        again = ict.Steering.load(tmp_path / "control")
        assert (again.card.method, again.card.seed, again.card.k, again.card.held_out) == (control, 3, None, {})
        assert again.effect_digest == drawn.effect_digest != source.effect_digest


def test_a_steering_from_arrays_holds_them_and_nothing_of_ict(model, tmp_path):
    stock = load(model)
    shifts, gains = random_arrays(stock)
    held = SimpleNamespace(model=stock, tiles=False)
    ict.Steering.from_arrays(held, torch.tensor(shifts, requires_grad=True), gains, "ours").save(tmp_path / "x")
    steering, stored = ict.Steering.load(tmp_path / "x"), safe_open(tmp_path / "x", "np").metadata()
    assert np.array_equal(steering.shifts(), shifts) and np.array_equal(steering.gains(), gains)
    assert (steering.card.name, steering.card.target.model, steering.card.target.tiles) == ("ours", model, False)
    assert stored["ict.format"] == "2" and not {"k", "alpha", "noise_steps"} & set(json.loads(stored["ict.card"]))
    assert repr(steering) == f"<Steering 'ours' for {model}, at all positions>"


@pytest.mark.parametrize(
    ("shifts", "why"),
    [
        (np.zeros((3, 32)), r"needs \(3, 4, 8\)"),
        (np.full((3, 4, 8), np.nan), "not finite"),
        (np.full((3, 4, 8), 1e300), "not finite"),
        ("shifts.npy", "not an array"),
    ],
)
def test_wrong_arrays_are_refused(model, shifts, why):
    with pytest.raises(ict.IctError, match=why):
        ict.Steering.from_arrays(load(model), shifts)


@pytest.fixture(scope="module")
def shipped():
    return ict.Steering.load("smolvlm-256m")


@given(first=st.floats(-4, 4, width=32), second=st.floats(-4, 4, width=32))
def test_steerings_scale_and_add_as_their_arrays_do(shipped, first, second):
    levels = shipped.ict().with_card(positions="all")
    mixed = np.float32(first) * shipped - levels * second
    assert np.allclose(mixed.shifts(), first * shipped.shifts() - second * levels.shifts(), atol=1e-4)
    assert np.allclose(mixed.gains(), first * shipped.gains(), atol=1e-6)
    assert (mixed.card.method, mixed.card.alpha, mixed.card.held_out) == ("custom", None, {})


def test_what_cannot_be_added_or_scaled_is_refused(shipped):
    with pytest.raises(ict.IctError, match="one model"):
        shipped + ict.Steering.load("smolvlm-500m")
    with pytest.raises(ict.IctError, match="answer positions"):
        shipped + shipped.with_card(positions="answer")
    with pytest.raises(ict.IctError, match="finite number"):
        shipped.scaled(float("nan"))


def test_the_effect_digest_follows_the_effect_alone(shipped):
    gainless = ict.Steering(shipped.card, {"final.shift": shipped.shifts()})
    others = [shipped.scaled(2), shipped.with_card(positions="answer"), gainless, shipped.ict(), shipped.ict(alpha=9)]
    assert len({steering.effect_digest for steering in (shipped, *others)}) == 6
    assert shipped.scaled(2).scaled(0.5).effect_digest == shipped.effect_digest


def test_save_replaces_only_an_intact_steering(shipped, tmp_path):
    path = tmp_path / "x.safetensors"
    for content in (b"notes", VERSION_1.read_bytes()[:-1]):
        path.write_bytes(content)
        with pytest.raises(ict.IctError, match="not an intact steering"):
            shipped.save(path)
        assert path.read_bytes() == content
    ict.Steering.load(VERSION_1).save(path, replace=True)
    assert (tmp_path / "x.earlier-1.safetensors").read_bytes() == content
    shipped.save(path)
    assert ict.Steering.load(path).checksum == shipped.checksum
    with pytest.raises(ict.IctError, match="is a folder"):
        shipped.save(tmp_path)


def test_another_kind_of_file_is_called_what_it_is(tmp_path):
    ict.Steering.load(VERSION_1).save_npz(tmp_path / "npz")
    torch.save(torch.zeros(2), tmp_path / "PyTorch")
    (tmp_path / "JSON").write_text('{"k": 4}')
    (tmp_path / "LFS").write_text("version https://git-lfs.github.com/spec/v1")
    (tmp_path / "safetensors format").write_text("some notes")
    for path in tmp_path.iterdir():
        with pytest.raises(ict.IctError, match=f"not a steering file: it is .*{path.name}"):
            ict.Steering.load(path)


def test_a_steering_is_loaded_and_scaled_without_torch():
    program = "import sys, ict; s = ict.Steering.load('smolvlm-256m'); 2 * s + s; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


def test_capture_reads_the_input_of_o_proj(model, photos):
    stock, engine, path, seen = stock_of(model), checkpoint_of(model).engine, photos / "images/photo0.png", []
    with stock.layers[1].register_forward_hook(lambda module, args, output: seen.append(args[0][0, -1])):
        for question in QUESTIONS:
            stock.logits(stock.inputs(path, question))
    ours = engine.head_outputs(queries_for(engine, [chat_about(path, question) for question in QUESTIONS]))
    assert_close(ours[:, 1].flatten(1), torch.stack(seen), atol=1e-4, rtol=1e-4)


def test_damaged_newer_and_oversized_files_are_refused(fitted, tmp_path, monkeypatch):
    source, path = fitted / "steering.safetensors", tmp_path / "x.safetensors"
    whole = source.read_bytes()
    for content in (
        whole.replace(b'alpha\\":2', b'alpha\\":7'),
        whole[:-9],
        whole[:40],
        b"",
        whole[:-30] + bytes([whole[-30] ^ 1]) + whole[-29:],
    ):
        path.write_bytes(content)
        with pytest.raises(ict.IctError, match="damaged"):
            ict.Steering.load(path)
    for metadata, why in (
        ({**safe_open(source, "np").metadata(), "ict.format": "3"}, "version 3.*Upgrade"),
        ({}, "not a steering"),
    ):
        save_file(dict(ict.Steering.load(source).arrays), path, metadata)
        with pytest.raises(ict.IctError, match=why):
            ict.Steering.load(path)
    monkeypatch.setattr(storage, "MAX_BYTES", 100)
    with pytest.raises(ict.IctError, match="limit"):
        ict.Steering.load(source)


def test_a_hub_id_is_fetched(fitted, monkeypatch):
    asked = []
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *args: asked.append(args) or fitted / args[1])
    assert ict.Steering.load("someone/some-steering").card.k == 4
    assert asked == [("someone/some-steering", "steering.safetensors")]


def test_qwen_vl_pickles_need_consent_and_give_the_same_weights(models, tmp_path):
    folder = tiny.save_qwen_vl(tmp_path / "qwen", chat=False)
    with safe_open(folder / "model.safetensors", "pt") as file:
        weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    torch.save(weights, folder / "pytorch_model-00001-of-00001.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(ict.IctError, match="--allow-pickle"):
        load_pretrained(str(folder))
    loaded = load_pretrained(str(folder), allow_pickle=True, dtype=torch.float32)[0]
    layer, published = loaded.model.layers[1], "transformer.h.1."
    assert torch.equal(layer.mlp.gate_proj.weight, weights[published + "mlp.w2.weight"])
    assert torch.equal(layer.self_attn.k_proj.bias, weights[published + "attn.c_attn.bias"][128:256])
    assert json.loads((folder / "config.json").read_text())["auto_map"]  # which was not followed


def test_qwen_vl_vision_blocks_equal_torchs_own_encoder_layer(models):
    block = stock_of(models("qwen_vl")).model.visual.resblocks[0]
    layer = torch.nn.TransformerEncoderLayer(16, 2, 24, 0, "gelu", 1e-6, batch_first=True, norm_first=True)
    layer.norm1, layer.norm2, layer.linear1, layer.linear2 = (
        block.ln_1,
        block.ln_2,
        block.mlp["c_fc"],
        block.mlp["c_proj"],
    )
    rows = [head * 24 + part * 8 + i for part in range(3) for head in range(2) for i in range(8)]
    attention, packed = layer.self_attn, block.attn["in_proj"]
    attention.in_proj_weight.data, attention.in_proj_bias.data = packed.weight.data[rows], packed.bias.data[rows]
    attention.out_proj = block.attn["out_proj"]
    x = torch.randn(1, 9, 16, device=packed.weight.device)
    assert_close(block(x), layer(x), atol=1e-4, rtol=1e-4)
