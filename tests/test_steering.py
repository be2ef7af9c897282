"""The steering file, and `apply` around a stock model."""

import json

import numpy as np
import pytest
import tiny
import torch
from naive import Stock, checkpoint_of, random_steering, stock_of
from PIL import Image
from safetensors import safe_open
from safetensors.numpy import save_file
from torch.testing import assert_close

import ict
from ict.data.photos import read_photo
from ict.data.views import View
from ict.models.loading import load_pretrained
from ict.steering import artifact

QUESTIONS = ["Is there a dog in the image? Please answer yes or no.", "Describe this photo"]


def hooks(model):
    return sum(len(module._forward_pre_hooks) + len(module._forward_hooks) for module in model.modules())


def batch(stock, photos, side):
    images = [Image.open(photos / f"images/photo{index}.png") for index in range(2)]
    texts = [stock.prompt(question) for question in QUESTIONS]
    inputs = stock.processor(images=images, text=texts, padding=True, padding_side=side, return_tensors="pt")
    return inputs.to(stock.model.device)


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


def test_zero_strength_changes_nothing(model, fitted, photos):
    stock = stock_of(model)
    inputs = stock.inputs(photos / "images/photo0.png", QUESTIONS[0])
    with ict.Steering.load(fitted).ict(alpha=0, beta=0).apply(stock.model):
        steered = stock.logits(inputs)
    assert torch.equal(steered, stock.logits(inputs))


@pytest.mark.parametrize("positions", ["all", "answer"])
@pytest.mark.parametrize("use_cache", [True, False])
def test_padded_batches_equal_single_uncached_runs(model, photos, positions, use_cache):
    stock, steering = stock_of(model), random_steering(model, positions)
    singles = [stock.inputs(photos / f"images/photo{index}.png", question) for index, question in enumerate(QUESTIONS)]
    with steering.apply(stock.model):
        texts = stock.generate(batch(stock, photos, "left"), 6, use_cache=use_cache)
        padded = batch(stock, photos, "right")
        logits = stock.model(**padded).logits[[0, 1], padded["attention_mask"].sum(1) - 1]
    assert texts == [stock.contrast([inputs], 6, steering) for inputs in singles]
    assert_close(logits, torch.stack([stock.logits(x, steering=steering) for x in singles]), atol=1e-4, rtol=1e-4)


def test_the_model_is_left_as_it_was_after_an_exception(model, fitted):
    stock, steering = stock_of(model), ict.Steering.load(fitted)
    before = hooks(stock.model)
    with pytest.raises(ict.IctError, match="steered already"), steering.apply(stock.model):
        assert hooks(stock.model) > before
        steering.apply(stock.model).__enter__()
    assert hooks(stock.model) == before


def test_the_wrong_model_is_refused_and_another_dtype_is_not(model, models, fitted, tmp_path):
    steering = ict.Steering.load(fitted)
    twin = load_pretrained(str(tiny.save(tmp_path, *tiny.llava(), seed=1)))[0]
    for other, why in ((twin, "other weights"), (stock_of(models("gemma3")).model, "is a gemma3")):
        with pytest.raises(ict.IctError, match=why), steering.apply(other):
            pass
    for dtype in (torch.bfloat16, torch.float16):
        rounded = load_pretrained(model, dtype=dtype)[0]
        with steering.apply(rounded):
            assert hooks(rounded)


def test_a_model_spread_over_devices_is_steered(model, photos, tmp_path):
    stock, steering = stock_of(model), random_steering(model)
    parts = [
        "vision_tower",
        "multi_modal_projector",
        *(f"language_model.{n}" for n in ("embed_tokens", "norm", "rotary_emb", "layers.0")),
    ]
    places = {"lm_head": "cpu"} | {f"model.{part}": "cpu" for part in parts}
    places |= {f"model.language_model.layers.{layer}": "disk" for layer in (1, 2)}
    spread = load_pretrained(model, dtype=torch.float32, device_map=places, offload_folder=tmp_path)[0]
    inputs = stock.inputs(photos / "images/photo0.png", QUESTIONS[0])
    expected = stock.logits(inputs, steering=steering).cpu()
    with steering.apply(spread), torch.no_grad():
        assert_close(spread(**inputs.to("cpu")).logits[0, -1], expected, atol=1e-4, rtol=1e-4)


class Int8Linear(torch.nn.Module):
    """Like a quantiser's layer: no float weight to read."""

    def __init__(self, linear):
        super().__init__()
        self.in_features, self.scale = linear.in_features, linear.weight.detach().abs().max() / 127
        self.weight = torch.nn.Parameter((linear.weight / self.scale).round().to(torch.int8), requires_grad=False)

    def forward(self, x):
        return x @ (self.weight * self.scale).T


def test_a_quantised_model_is_steered(model, photos):
    quantised, steering = Stock(model), random_steering(model)
    for layer in quantised.model.get_decoder().layers:
        layer.self_attn.o_proj = Int8Linear(layer.self_attn.o_proj)
    inputs = quantised.inputs(photos / "images/photo0.png", QUESTIONS[0])
    with steering.apply(quantised.model):
        logits = quantised.logits(inputs)
    assert (logits - stock_of(model).logits(inputs, steering=steering)).norm() < 0.1 * (
        logits - quantised.logits(inputs)
    ).norm()


def test_capture_reads_the_input_of_o_proj(model, photos):
    stock, engine, path, seen = stock_of(model), checkpoint_of(model).engine, photos / "images/photo0.png", []
    with stock.layers[1].register_forward_hook(lambda module, args, output: seen.append(args[0][0, -1])):
        for question in QUESTIONS:
            stock.logits(stock.inputs(path, question))
    ours = engine.head_outputs(next(engine.encoder.encode([View(read_photo(path))])), QUESTIONS)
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
        ({**safe_open(source, "np").metadata(), "ict.format": "2"}, "version 2.*Upgrade"),
        ({}, "not a steering"),
    ):
        save_file(dict(ict.Steering.load(source).arrays), path, metadata)
        with pytest.raises(ict.IctError, match=why):
            ict.Steering.load(path)
    monkeypatch.setattr(artifact, "MAX_BYTES", 100)
    with pytest.raises(ict.IctError, match="limit"):
        ict.Steering.load(source)


def test_a_hub_id_is_fetched(fitted, monkeypatch):
    asked = []
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *args: asked.append(args) or fitted / args[1])
    assert ict.Steering.load("someone/some-steering").card.k == 4
    assert asked == [("someone/some-steering", "steering.safetensors")]


def test_answer_positions_cannot_be_exported(fitted, tmp_path):
    with pytest.raises(ict.IctError, match="answer positions"):
        ict.export(fitted, tmp_path / "out")
    assert not list(tmp_path.iterdir())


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
