"""An export gives the steered logits in stock transformers, and is otherwise its source."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file
from stock import CLOSE, by_formula, inputs_for, load, logits_of, random_arrays
from torch.testing import assert_close
from transformers import AutoProcessor

from ict import IctError, Steering, export
from ict.steering import export as exporting


@pytest.fixture(scope="module")
def steering(model):
    stock = load(model)
    return Steering.from_arrays(stock, *random_arrays(stock))


def weights_in(folder):
    return {key: value for path in Path(folder).glob("*.safetensors") for key, value in load_file(path).items()}


def text_config(folder):
    return json.loads(Path(folder, "config.json").read_text())["text_config"]


def assert_exports_exactly(folder, shifts, gains, out):
    stock, inputs = load(folder), inputs_for(folder)
    steering = Steering.from_arrays(stock, shifts, gains)
    exported, loading = load(
        export(steering, out, engine="transformers" if shifts.any() else ()), output_loading_info=True
    )
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    with by_formula(stock, shifts, 0 * shifts if gains is None else gains):
        assert_close(logits_of(exported, inputs), logits_of(stock, inputs), **CLOSE)
    with pytest.raises(IctError, match="folded in already|other weights"), steering.apply(exported):
        pass


@pytest.mark.parametrize("family", [family for family in tiny.BUILDERS if family != "llava_next"])
def test_an_export_gives_the_steered_logits(models, family, tmp_path):
    shifts, gains = random_arrays(load(models(family)))
    gains[0, 0] = -1  # a head that is switched off
    assert_exports_exactly(models(family), shifts, gains, tmp_path / "both")
    assert_exports_exactly(models(family), shifts, None, tmp_path / "shifts")


@pytest.mark.parametrize("family", ["llava", "llava_next", "qwen2_vl", "qwen3_vl", "gemma3"])
def test_gains_alone_change_only_weights_in_any_architecture(models, family, tmp_path):
    folder = Path(models(family))
    shifts, gains = random_arrays(load(folder))
    assert_exports_exactly(folder, 0 * shifts, gains, tmp_path)
    assert (tmp_path / "config.json").read_bytes() == (folder / "config.json").read_bytes()
    before, after = weights_in(folder), weights_in(tmp_path)
    changed = [key for key in after if not torch.equal(before[key], after[key])]
    assert len(changed) == 3 and all(key.endswith("o_proj.weight") for key in changed)


@pytest.mark.parametrize("shared", [False, True])
def test_qwen3_keeps_its_shifts_where_vllm_reads_them(models, tmp_path, shared):
    shifts, _ = random_arrays(load(models("qwen3_vl")))
    shifts = shifts[:, [0, 0, 2, 2]] if shared else shifts
    assert_exports_exactly(models("qwen3_vl"), shifts, None, tmp_path)
    dropped = [value for key, value in weights_in(tmp_path).items() if key.endswith("o_proj.bias")]
    assert len(dropped) == 3 and not torch.cat(dropped).any()
    assert text_config(tmp_path)["num_key_value_heads"] == (2 if shared else 4)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_shifts_that_an_engine_cannot_load_are_refused_with_the_way_out(models, tmp_path, family):
    stock = load(models(family))
    steering = Steering.from_arrays(stock, *random_arrays(stock))
    for engines in ((), ("vllm", "llama.cpp")):
        with pytest.raises(IctError, match=r"llama.cpp cannot load.*--learn gains.*--engine: transformers, vllm"):
            export(steering, tmp_path / "out", engine=engines)
    assert not os.listdir(tmp_path)


def test_no_tiles_for_llama_cpp_sets_the_size_that_it_cuts_by(models, tmp_path):
    stock = load(models("idefics3"))
    export(Steering.from_arrays(stock, *random_arrays(stock)), tmp_path, tiles=False, engine="llama.cpp")
    processor = AutoProcessor.from_pretrained(tmp_path).image_processor
    assert processor.size["longest_edge"] == processor.max_image_size["longest_edge"]


def test_a_flat_qwen2_vl_config_takes_the_switch(models, tmp_path):
    folder = shutil.copytree(models("qwen2_vl"), tmp_path / "flat")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config.pop("text_config") | config))
    assert_exports_exactly(folder, *random_arrays(load(folder)), tmp_path / "out")


@pytest.mark.parametrize("family", ["idefics3", "instructblip"])
def test_all_but_the_steered_weights_is_the_sources(models, tmp_path, family):
    source, out = shutil.copytree(models(family), tmp_path / "source"), tmp_path / "out"
    (source / "README.md").write_text("the model's own card")
    files = [path.relative_to(source) for path in source.rglob("*") if path.is_file()]
    for name in files:
        (source / name).chmod(0o664 if name.suffix == ".safetensors" else 0o640)
    (source / "pytorch_model.bin").write_text("unsteered")
    stock = load(source)
    steering = Steering.from_arrays(stock, random_arrays(stock)[0])
    export(steering.with_card(target=steering.card.target.model_copy(update={"tiles": False})), out)

    assert {path.relative_to(out) for path in out.rglob("*") if path.is_file()} == {*files, Path("STEERING.md")}
    assert all((out / name).stat().st_mode == (source / name).stat().st_mode for name in files)
    differing = {name.name for name in files if (out / name).read_bytes() != (source / name).read_bytes()}
    assert {name for name in differing if not name.startswith("model")} == {"config.json"}
    assert text_config(out) == text_config(source) | {"attention_bias": True}
    after = weights_in(out)
    assert all(torch.equal(value, after[key]) for key, value in weights_in(source).items())


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("idefics3", {"do_image_splitting": False}),
        ("smolvlm", {"do_image_splitting": False}),
        ("internvl", {"crop_to_patches": False}),
        ("llava_next", {"image_grid_pinpoints": [[32, 32]]}),
        ("llava_onevision", {"image_grid_pinpoints": [[32, 32]]}),
    ],
)
def test_no_tiles_is_honoured_by_the_stock_processor(models, tmp_path, family, options):
    folder = models(family)
    shifts, gains = random_arrays(load(folder))
    export(Steering.from_arrays(load(folder), 0 * shifts, gains), tmp_path, tiles=False)
    inputs = inputs_for(tmp_path)
    assert torch.equal(inputs["pixel_values"], inputs_for(folder, **options)["pixel_values"])
    assert logits_of(load(tmp_path), inputs).shape[1] < inputs_for(folder)["input_ids"].shape[1]


def test_a_saved_steering_is_exported_at_a_strength(model, steering, tmp_path):
    steering.save(tmp_path / "steering.safetensors")
    exported, stock, inputs = load(export(tmp_path, tmp_path / "out", strength=0.5)), load(model), inputs_for(model)
    with by_formula(stock, steering.shifts() / 2, steering.gains() / 2):
        assert_close(logits_of(exported, inputs), logits_of(stock, inputs), **CLOSE)


def test_what_cannot_be_folded_is_refused_with_nothing_written(model, models, steering, tmp_path):
    tuned, half, mistral = load(model), load(model, dtype=torch.float16), load(models("llava_next"))
    tuned.get_decoder().layers[1].self_attn.q_proj.weight.data *= 1.05
    tuned.save_pretrained(tmp_path / "tuned")
    half.save_pretrained(tmp_path / "half")
    for why, refused, source in [
        ("answer positions", steering.with_card(positions="answer"), None),
        ("other weights", steering, tmp_path / "tuned"),
        ("overflow float16", steering.scaled(1e6), tmp_path / "half"),
        ("mistral decoder has no bias", Steering.from_arrays(mistral, np.ones((3, 4, 8))), None),
        ("no architecture in stock", steering, models("qwen_vl")),
    ]:
        with pytest.raises(IctError, match=why):
            export(refused, tmp_path / "out", source)
    assert sorted(os.listdir(tmp_path)) == ["half", "tuned"]


def test_the_current_folder_can_be_the_destination_while_it_is_empty(model, steering, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export(steering, ".")
    assert set(os.listdir()) == {*os.listdir(model), "STEERING.md"}
    with pytest.raises(IctError, match="current folder"):
        export(steering, ".", replace=True)


def test_the_destination_is_checked_before_the_model_is_looked_for(steering, tmp_path, monkeypatch):
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "out.unfinished").mkdir()
    (tmp_path / "out.unfinished/checkpoint").write_text("mine")
    for out, why in {"": "not empty", "notes": "not a folder", "notes/x": "not a folder", "out": "in the way"}.items():
        with pytest.raises(IctError, match=why):
            export(steering, tmp_path / out, model=tmp_path)
    monkeypatch.setattr(os, "access", lambda *args: False)  # a mode would not stop root
    with pytest.raises(IctError, match="read-only"):
        export(steering, tmp_path / "new", model=tmp_path)


def test_replace_moves_an_earlier_folder_aside_but_never_the_source(model, steering, tmp_path):
    out = shutil.copytree(model, tmp_path / "out")
    with pytest.raises(IctError, match="holds the source"):
        export(steering, out, model=out, replace=True)
    export(steering, out, replace=True)
    assert [text_config(tmp_path / name)["attention_bias"] for name in ("out", "out.earlier-1")] == [True, False]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("exists", [False, True])
def test_a_killed_export_hides_nothing_and_the_next_clears_it(model, steering, tmp_path, exists):
    out = tmp_path / "out"
    if exists:
        out.mkdir()
    if not (child := os.fork()):
        try:
            exporting.write_text = lambda *args: os._exit(9)  # after the weights, and with no cleaning up
            export(steering, out)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    assert not list(tmp_path.rglob(".*")) and not (out / "config.json").exists()
    export(steering, out)
    assert os.listdir(tmp_path) == ["out"] and set(os.listdir(out)) == {*os.listdir(model), "STEERING.md"}
