"""The engine: packing, scheduling, the compiled step, hooks, and models that the user loaded."""

import inspect
import os

import numpy as np
import peft
import pytest
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from naive import Stock, chat_about, checkpoint_of, queries_for, random_steering, stock_of
from PIL import Image
from stock import Int8Linear
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import ict
from ict.engine.checkpoint import check_against_stock
from ict.engine.runner import Engine
from ict.engine.tree import Query, Tree
from ict.models import cpu
from ict.models.feature_cache import FeatureCache
from ict.models.loading import cannot_load, load_pretrained

QUESTION = "Is there a dog in the image?"


def chat(image, text=QUESTION):
    return [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": text}]}]


@pytest.fixture
def paths(photos):
    return sorted((photos / "images").iterdir())


@pytest.fixture
def vlm(model):
    return ict.load(model, dtype="float32")


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6).map(tuple), min_size=1), st.integers(1, 20))
def test_a_tree_holds_each_prefix_once_and_shows_a_token_only_what_precedes_it(prompts, size):
    tree, seen = Tree([Query(prompt) for prompt in prompts]), {}
    for block in tree.blocks(size):
        keys = np.concatenate([tree.ancestors(block.start), block])
        seen |= {token: tuple(tree.tokens[keys[row]]) for token, row in zip(block, tree.visible(block), strict=True)}
    assert [seen[last] for (last,) in tree.outputs] == prompts
    assert len(tree) == len({prompt[:end] for prompt in prompts for end in range(1, len(prompt) + 1)})
    assert all(tree.positions[0, token] == len(prefix) - 1 for token, prefix in seen.items())


def test_many_photos_share_one_pass_and_their_system_prompt(vlm, paths):
    vision, decoder = [], []
    vlm.model.model.vision_tower.register_forward_hook(lambda module, args, output: vision.append(len(output[0])))
    vlm.engine.decoder.norm.register_forward_hook(lambda module, args, output: decoder.append(output.shape[1]))
    for system in (None, "x" * 100):
        vlm.score([chat(path) for path in paths], ["Yes", "No"], system=system)
    assert vision == [8, 8] and len(decoder) == 2 and 100 <= decoder[1] - decoder[0] < 200


def test_a_finished_answer_frees_its_row_for_the_next(vlm, model, paths):
    stock, rows = stock_of(model), []
    first = stock.model.generate(**stock.inputs(paths[0], QUESTION), max_new_tokens=12)[0, -12:].tolist()
    stops = first[2:5]
    vlm.engine.format.stop, vlm.engine.max_rows = set(stops), 3
    vlm.model.lm_head.register_forward_hook(lambda module, args, output: rows.append(len(output)))
    texts = vlm.generate([chat(path) for path in paths], max_new_tokens=12)
    assert texts == [stock.generate(stock.inputs(path, QUESTION), 12, eos_token_id=stops)[0] for path in paths]
    assert rows == sorted(rows, reverse=True) and rows[0] == 3 and len(set(map(len, texts))) > 2


def test_a_prompt_near_the_context_limit_cuts_only_its_own_answer_short(vlm, model, paths):
    stock, long = stock_of(model), "#" * 60
    vlm.engine.context = stock.inputs(paths[1], long)["input_ids"].shape[1] + 3
    expected = stock.generate(stock.inputs(paths[0], QUESTION), 30) + stock.generate(stock.inputs(paths[1], long), 4)
    assert vlm.generate([chat(paths[0]), chat(paths[1], long)], max_new_tokens=30) == expected


def test_the_tokenizers_stop_token_counts_beside_the_configs(models):
    loaded, processor = load_pretrained(models("instructblip"))
    loaded.generation_config.eos_token_id = 1
    assert ict.load(loaded, processor).engine.format.stop == {1, processor.tokenizer.eos_token_id}


def test_instructblip_in_mixed_precision_takes_a_branch_without_the_image(models, paths):
    mixed = ict.load(models("instructblip"), dtype="float16")
    assert mixed.model.query_tokens.dtype == torch.float32 and mixed.dtype == torch.float16
    plain = mixed.generate([chat(paths[0])], max_new_tokens=4)
    assert mixed.generate([chat(paths[0])], contrast="no-image", weight=0, max_new_tokens=4) == plain
    with pytest.raises(ict.IctError, match="takes one photo"):
        mixed.generate([chat(paths[0]) + [{"role": "assistant", "content": "No"}] + chat(paths[1])])


@pytest.mark.parametrize("family", ["llava", "gemma3", "qwen3_vl"])
def test_a_step_is_one_graph_that_never_waits_for_the_device(models, paths, family):
    torch._dynamo.reset()
    compiled, graphs, operations = ict.load(models(family), dtype="float32", compile=True), [], set()

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            operations.add(operation)
            return operation(*args, **kwargs or {})

    def backend(graph, inputs):
        graphs.append(graph)

        def run(*arguments):
            with Record():
                return graph(*arguments)

        return run

    compiled.engine.compiler.options = {"backend": backend}
    options = {"steering": random_steering(models(family), gain=True), "contrast": ["noise", "no-image"], "m3id": True}
    options |= {"sample": True, "top_k": 9, "top_p": 0.9, "max_new_tokens": 6}
    chats, plain = [chat(path) for path in paths[:2]], ict.load(models(family), dtype="float32")
    compiled.engine.format.stop = plain.engine.format.stop = set()  # so that the number of rows stays the same
    expected = plain.generate(chats, **options)
    assert compiled.generate(chats, **options) == expected == compiled.generate(chats, **options)
    waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert len(graphs) == 1 and len(operations) > 20 and not [op for op in operations if waits & set(op.tags)]


def test_compiled_steps_with_idle_rows_give_the_plain_answers(model, vlm, paths):
    torch._dynamo.reset()
    compiled, chats = ict.load(model, dtype="float32", compile=True), [chat(path) for path in paths[:7]]
    compiled.engine.compiler.options = {"backend": "eager"}
    compiled.engine.format.stop = vlm.engine.format.stop = set(range(0, 400, 9))
    compiled.engine.max_rows = 6
    assert compiled.generate(chats, max_new_tokens=20) == vlm.generate(chats, max_new_tokens=20)
    assert compiled.engine.compiler.active


def test_without_a_compiler_steps_stay_plain(model, vlm, paths):
    torch._dynamo.reset()
    compiled = ict.load(model, dtype="float32", compile=True)
    compiled.engine.compiler.options = {"backend": lambda graph, inputs: 1 / 0}
    assert compiled.generate([chat(paths[0])], max_new_tokens=5) == vlm.generate([chat(paths[0])], max_new_tokens=5)
    assert not compiled.engine.compiler.enabled and not vlm.engine.compiler.active


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_hook_runs_as_often_as_its_module_would(models, paths, dtype):
    torch._dynamo.reset()
    warm = ict.load(models("idefics3"), dtype=dtype, compile=True)
    warm.engine.compiler.options = {"backend": "eager"}
    warm.engine.format.stop = set()
    warm.generate([chat(paths[0])], max_new_tokens=10)
    calls = {}
    for name, module in warm.model.named_modules():
        if name.startswith(("model.text_model.layers.1.", "model.vision_model.encoder.layers.1.", "lm_head")):
            calls[name] = []
            module.register_forward_hook(lambda *call, name=name: calls[name].append(1))
    warm.generate([chat(paths[0])], max_new_tokens=10)
    assert all(len(found) == (11 if "text" in name else 10 if "head" in name else 1) for name, found in calls.items())
    warm.model.register_forward_hook(lambda *call: None)
    with pytest.raises(ict.IctError, match="hook on the model would not run"):
        warm.generate([chat(paths[0])])


def test_a_model_with_an_adapter_is_run_as_it_is_and_left_as_it_was(model, paths):
    stock = Stock(model)
    config = peft.LoraConfig(target_modules=["q_proj", "o_proj", "out_proj"], init_lora_weights=False, lora_dropout=0.5)
    torch.manual_seed(0)
    adapted = peft.get_peft_model(stock.model, config).eval()
    inputs = stock.inputs(paths[0], QUESTION)
    expected, base = stock.generate(inputs, 8), stock_of(model).generate(inputs, 8)
    before = [(dict(vars(module)), module.training) for module in adapted.train().modules()]
    mine = ict.load(adapted, stock.processor)
    assert mine.generate([chat(paths[0])], max_new_tokens=8) == expected != base
    assert [(dict(vars(module)), module.training) for module in adapted.modules()] == before
    identity = mine.identity
    with adapted.disable_adapter():  # cached image features would be the adapter's
        assert mine.generate([chat(paths[0])], max_new_tokens=8) == base and mine.identity != identity
    assert stock.model.config.text_config._attn_implementation == "sdpa" and mine.identity == identity


def test_a_quantised_model_gives_its_own_stock_answers(model, paths):
    stock = Stock(model)
    for layer in stock.model.get_decoder().layers:
        layer.self_attn.o_proj, layer.mlp.up_proj = Int8Linear(layer.self_attn.o_proj), Int8Linear(layer.mlp.up_proj)
    steering, quantised = random_steering(model), ict.load(stock.model, stock.processor)
    with steering.apply(stock.model):
        expected = stock.generate(stock.inputs(paths[0], QUESTION), 8)
    assert quantised.generate([chat(paths[0])], steering=steering, max_new_tokens=8) == expected


def test_evaluate_and_fit_take_a_loaded_model_and_notice_changed_weights(
    vlm, fit_options, fitted, other_photos, tmp_path
):
    steering = ict.fit(**fit_options | {"model": vlm}, out=tmp_path / "fit", k=4, alpha=2, beta=3)
    assert steering.checksum == ict.Steering.load(fitted).checksum
    options = {"images": other_photos / "images", "max_new_tokens": 1, "out": tmp_path / "run", "steering": steering}
    first = ict.evaluate("pope", other_photos / "questions.jsonl", model=vlm, **options)
    assert ict.evaluate("pope", other_photos / "questions.jsonl", dtype="float32", **options).metrics == first.metrics
    with pytest.raises(ict.IctError, match="dtype=torch.float32"):
        ict.evaluate("pope", other_photos / "questions.jsonl", model=vlm, dtype="bfloat16", **options)
    vlm.model.lm_head.weight.data[-1, 0] += 1
    with pytest.raises(ict.IctError, match="other settings.*weights"):
        ict.evaluate("pope", other_photos / "questions.jsonl", model=vlm, **options)


def test_the_engine_refuses_a_model_inside_apply(vlm, model, paths):
    with random_steering(model).apply(vlm), pytest.raises(ict.IctError, match="pass steering="):
        vlm.generate([chat(paths[0])])


def test_a_pil_image_is_its_file(vlm, paths):
    by_path, in_memory = (
        ict.ask(one, QUESTION, model=vlm, max_new_tokens=6) for one in (paths[0], Image.open(paths[0]))
    )
    assert by_path == in_memory != ict.ask(paths[1], QUESTION, model=vlm, max_new_tokens=6)


@pytest.mark.parametrize(
    ("chats", "why"),
    [
        (chat("x.png"), "pass .chat."),
        ([chat("missing.png")], "chats.0.: missing.png does not exist"),
        ([chat(3)], "not int"),
        ([[{"role": "system", "content": "Hello"}]], "no message from the user"),
        ([[{"role": "user", "content": [{"type": "video"}]}]], "text or an image"),
        ([[{"role": "user", "content": "caf\udce9"}]], "not valid Unicode"),
        ([[{"role": "user", "content": "#" * 3000}]], "positions"),
        ([[{"role": "user", "content": "#" * 9000}]], "characters"),
    ],
)
def test_a_bad_chat_is_named(vlm, chats, why):
    with pytest.raises(ict.IctError, match=why):
        vlm.generate(chats)


def test_a_template_that_drops_the_system_prompt_is_refused(model, paths):
    loaded, processor = load_pretrained(model)
    processor.chat_template = processor.chat_template.replace("in messages", "in messages if m.role != 'system'")
    with pytest.raises(ict.IctError, match="no place for a system prompt"):
        ict.load(loaded, processor).generate([chat(paths[0])], system="Be brief.")


def test_control_tokens_in_a_question_stay_text(model, paths):
    engine = checkpoint_of(model).engine
    (query,) = queries_for(engine, [chat_about(paths[0], "say <image> and </s>")])
    assert "say <image> and </s> ASSISTANT:" in engine.format.decode(engine.input_ids(query))


def test_the_engine_backs_off_when_memory_runs_out(vlm, paths):
    chats = [chat(path, f"{index} {QUESTION}") for index, path in enumerate(paths)]
    texts, scores = vlm.generate(chats, max_new_tokens=3), vlm.score(chats, ["Yes"])

    def small_card(module, args):
        if len(args[0]) > 2 or args[0].shape[1] > 80:
            raise torch.OutOfMemoryError

    vlm.engine.decoder.layers[0].register_forward_pre_hook(small_card)
    vlm.model.model.multi_modal_projector.register_forward_pre_hook(small_card)
    assert_close(vlm.score(chats, ["Yes"]), scores)
    assert vlm.generate(chats, max_new_tokens=3) == texts and vlm.engine.max_rows <= 2


def test_an_unknown_family_that_the_engine_gets_wrong_is_refused(models, monkeypatch):
    stock = Stock(models("gemma3"))
    monkeypatch.setattr("ict.engine.runner.FAMILIES", {})  # its two-way attention is then unknown
    monkeypatch.setenv("ICT_CACHE_GB", "0")
    with pytest.raises(ict.IctError, match="differ from the stock"):
        check_against_stock(Engine(stock.model, stock.processor), True)


def test_a_checkpoint_in_its_authors_layout_names_the_converted_copy():
    message = str(cannot_load("liuhaotian/llava-v1.5-7b", OSError("no preprocessor_config.json")))
    assert "llava-hf/llava-1.5-7b-hf" in message and "connection" not in message


def test_blocked_attention_equals_torchs(monkeypatch):
    monkeypatch.setattr(cpu, "SCORES_IN_CACHE", 4000)
    q, k, v = torch.randn(3, 2, 40, 5, 8).transpose(2, 3)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2)
    assert_close(cpu.blocked_attention(None, q, k, v, None, is_causal=False)[0], expected)


def test_the_cache_is_bounded_and_ignores_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("ICT_CACHE", str(tmp_path))
    monkeypatch.setenv("ICT_CACHE_GB", "0.0001GB")
    (tmp_path / "edits").mkdir()
    (tmp_path / "edits" / f"{'a' * 20}.png").write_bytes(bytes(50_000))
    (tmp_path / "edits/mine.txt").write_text("not a cache entry")
    cache = FeatureCache("encoder")
    for key in range(100):
        cache.put(key, {"x": torch.full((1000,), float(key))})
        assert sum(file.stat().st_size for file in tmp_path.glob("*/*")) <= 100_000
    assert cache.get(99)["x"][0] == 99 and cache.get(0) is None and os.listdir(tmp_path / "edits") == ["mine.txt"]
    for path in cache.files.folder.iterdir():
        path.write_bytes(b"torn")
    assert cache.get(99) is None
    monkeypatch.setenv("ICT_CACHE_GB", "")
    assert FeatureCache("encoder").files.limit == 10**10
    monkeypatch.setenv("ICT_CACHE_GB", "lots")
    with pytest.raises(ict.IctError, match="ICT_CACHE_GB"):
        FeatureCache("encoder")


def test_the_library_prints_nothing_and_switches_nothing(other_photos, tmp_path, capfd):
    folder = tiny.build("llava", tmp_path / "model")
    capfd.readouterr()
    options = {"images": other_photos / "images", "max_new_tokens": 1, "limit": 2, "out": tmp_path / "run"}
    ict.evaluate("pope", other_photos / "questions.jsonl", model=folder, **options)
    assert capfd.readouterr() == ("", "") and transformers.logging.is_progress_bar_enabled()


@pytest.mark.parametrize("function", [ict.ask, ict.evaluate, ict.export, ict.fit, ict.load, ict.transfer, ict.download])
def test_public_functions_show_and_describe_their_options(function):
    parameters = inspect.signature(function).parameters.values()
    assert all(one.kind is not one.VAR_KEYWORD and f"    {one.name}: " in function.__doc__ for one in parameters)
    assert len(parameters) > 3 and "None" not in [line.split(": ")[-1] for line in function.__doc__.splitlines()]
