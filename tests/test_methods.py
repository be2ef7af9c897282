"""PAI, DeCo, VTI and the user's own methods, against naive versions on uncached stock passes."""

import json
import math
import sys
from contextlib import ExitStack

import numpy as np
import pytest
import torch
import transformers
from naive import Stock, stock_of
from sklearn.decomposition import PCA
from torch.testing import assert_close
from transformers.models.llama import modeling_llama

import ict
from ict.data.labels import read_labels
from ict.data.polling import Poll, drawn
from ict.decoding.own_code import code_digest
from ict.methods import vti
from ict.settings import CAPTION_PROMPT

QUESTIONS = ["Is there a dog in the image?", "Describe this photo"]


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """A tiny LLaVA with enough layers for ranges of them."""
    import tiny

    return str(tiny.save(tmp_path_factory.mktemp("deep"), *tiny.llava(num_hidden_layers=16)))


@pytest.fixture(scope="module")
def asked(photos):
    return [(photos / f"images/photo{index}.png", question) for index, question in enumerate(QUESTIONS)]


def chats_of(asked):
    parts = ([{"type": "image", "path": path}, {"type": "text", "text": text}] for path, text in asked)
    return [[{"role": "user", "content": content}] for content in parts]


def greedy(stock, scores, steps=6):
    tokens = []
    while len(tokens) < steps and tokens[-1:] != [stock.processor.tokenizer.eos_token_id]:
        tokens.append(int(scores(tokens).argmax()))
    return stock.text(tokens)


def test_pai_equals_a_naive_version(deep, asked, monkeypatch):
    stock, eager = Stock(deep), modeling_llama.eager_attention_forward
    stock.model.set_attn_implementation("eager")

    def naive(path, question):
        inputs, blind = stock.inputs(path, question), stock.inputs(None, question)
        image = (inputs["input_ids"][0] == stock.model.config.image_token_id).nonzero()[:, 0]
        last = inputs["input_ids"].shape[1] - 1

        def boosted(module, query, key, value, mask, scaling, **options):
            scores = query @ key.repeat_interleave(2, 1).mT * scaling
            boost = torch.zeros_like(scores)
            boost[:, :, last:, image] = 0.8 * scores[:, :, last:, image].abs() * (module.layer_idx >= 1)
            return eager(module, query, key, value, mask + boost, scaling)

        def scores(tokens):
            with monkeypatch.context() as patch:
                patch.setattr(modeling_llama, "eager_attention_forward", boosted)
                c = stock.logits(inputs, tokens).log_softmax(0)
            u = stock.logits(blind, tokens).log_softmax(0)
            return (1.5 * c - 0.5 * u).masked_fill(c < c.max() + math.log(0.1), -math.inf)

        return greedy(stock, scores)

    vlm, options = ict.load(deep, dtype="float32"), {"pai": True, "pai_gamma": 1.5, "max_new_tokens": 6}
    ours = vlm.generate(chats_of(asked), pai_alpha=0.8, **options)
    assert ours == [naive(*one) for one in asked] != vlm.generate(chats_of(asked), pai_alpha=0, **options)


def test_deco_equals_a_naive_version(deep, asked):
    stock = stock_of(deep)
    norm, head = stock.model.get_decoder().norm, stock.model.lm_head

    @torch.no_grad()
    def scores(inputs, tokens):
        ids = torch.cat([inputs["input_ids"], torch.tensor([tokens], dtype=torch.long)], 1)
        output = stock.model(ids, pixel_values=inputs["pixel_values"], output_hidden_states=True)
        z, candidates, mass = output.logits[0, -1], [], 0
        for token in z.argsort(descending=True)[:20]:
            if mass < 0.9:
                candidates.append(int(token))
            mass += z.softmax(0)[token]
        early = [head(norm(output.hidden_states[layer][0, -1])) for layer in range(10, 15)]
        best = max(early, key=lambda logits: logits.softmax(0)[candidates].max())
        result = torch.full_like(z, -math.inf)
        result[candidates] = (z + 30 * best.softmax(0)[candidates].max() * best)[candidates]
        return result

    expected = [greedy(stock, lambda tokens, one=one: scores(stock.inputs(*one), tokens)) for one in asked]
    vlm = ict.load(deep, dtype="float32")
    ours = vlm.generate(chats_of(asked), deco=True, deco_alpha=30, max_new_tokens=6)
    assert ours == expected != vlm.generate(chats_of(asked), max_new_tokens=6)


def test_vti_equals_a_naive_version(model, asked, other_photos):
    stock, images, annotations = stock_of(model), other_photos / "images", other_photos / "instances.json"
    scenes = read_labels([annotations], [images], lambda names: drawn(names, 0, 4)).scenes
    tower, decoder = stock.model.model.vision_tower.encoder.layers, stock.model.get_decoder().layers
    generator, visual, textual = torch.Generator().manual_seed(0), [], []

    def outputs(layers, inputs):
        seen = []
        with ExitStack() as stack:
            for layer in layers:
                stack.enter_context(layer.register_forward_hook(lambda module, args, output: seen.append(output[0])))
            stock.logits(inputs)
        return torch.stack(seen)

    def direction(rows):
        rows = np.array([row.flatten().numpy() for row in rows])
        component = PCA(1, svd_solver="full").fit(rows).components_[0]
        return torch.tensor(rows.mean(0) + component * np.sign(component @ rows.mean(0)))

    for scene in scenes:
        asking = [{"type": "image", "path": scene.photo.path}, {"type": "text", "text": CAPTION_PROMPT}]
        true, invented = (
            stock.chat_inputs(
                [
                    {"role": "user", "content": asking},
                    {"role": "assistant", "content": [{"type": "text", "text": text}]},
                ]
            )
            for text in vti.captions_of(scene, Poll(scenes))
        )
        copies = [vti.masked(true["pixel_values"], 8, generator) for _ in range(3)]
        assert all((copy != true["pixel_values"]).float().mean() == pytest.approx(15 / 16, abs=0.01) for copy in copies)
        blurred = sum(outputs(tower, dict(true) | {"pixel_values": copy}) for copy in copies) / 3
        visual.append(blurred - outputs(tower, true))
        textual.append(outputs(decoder, true)[:, -1] - outputs(decoder, invented)[:, -1])
    by_token = [direction([one[:, token] for one in visual]).view(2, -1) for token in range(17)]
    directions = [*torch.stack(by_token, 1), *direction(textual).view(3, -1)]

    def turn(d):
        def hook(module, args, x):
            y = x / x.norm(dim=-1, keepdim=True) + 0.1 * 4 * d / d.norm(dim=-1, keepdim=True)
            return x.norm(dim=-1, keepdim=True) * y / y.norm(dim=-1, keepdim=True)

        return hook

    with ExitStack() as stack:
        for layer, d in zip([*tower, *decoder], directions, strict=True):
            stack.enter_context(layer.mlp.register_forward_hook(turn(d)))
        expected = [stock.generate(stock.inputs(*one), 6)[0] for one in asked]
    vlm = ict.load(model, dtype="float32")
    plain = vlm.generate(chats_of(asked), max_new_tokens=6)  # which also caches the photos' plain features
    options = {"vti": images, "vti_annotations": annotations, "vti_photos": 4, "vti_masks": 3, "max_new_tokens": 6}
    assert vlm.generate(chats_of(asked), vti_vision=4, vti_text=4, **options) == expected != plain
    assert vlm.generate(chats_of(asked), max_new_tokens=6) == plain


def test_a_logits_processor_gives_stock_generates_answers(model, asked):
    stock, processor = stock_of(model), transformers.RepetitionPenaltyLogitsProcessor(3.0)
    expected = [stock.generate(stock.inputs(*one), 12, repetition_penalty=3.0)[0] for one in asked]
    vlm = ict.load(model, dtype="float32")
    assert vlm.generate(chats_of(asked), logits_processor=processor, max_new_tokens=12) == expected
    assert vlm.generate(chats_of(asked), max_new_tokens=12) != expected
    for broken, why in ((lambda ids, scores: None, "not NoneType"), (lambda ids, scores: scores * math.nan, "NaN")):
        with pytest.raises(ict.IctError, match=why):
            vlm.generate(chats_of(asked), logits_processor=broken)


def test_own_methods_get_the_controls_and_leave_the_other_rows_alone(model, other_photos, tmp_path):
    vlm = ict.load(model, dtype="float32")

    def always_yes(input_ids, scores):
        scores[:, vlm_yes] += 50
        scores[:, vlm_no] = -math.inf
        return scores

    class NoHooks(ict.Method):
        def hooks(self, model):
            return ExitStack()

    vlm_yes, vlm_no = vlm.engine.format.yes, vlm.engine.format.no
    methods = {"yes": {"logits_processor": always_yes}, "stepwise": NoHooks()}
    options = {"images": other_photos / "images", "max_new_tokens": 2, "out": tmp_path}
    found = ict.evaluate("pope", other_photos / "questions.jsonl", model=vlm, methods=methods, **options)
    rows, responses = {row.method: row for row in found.rows}, found.results.responses
    assert (
        rows["yes"].figures["yes_ratio"] == 1
        and "does harm" in rows["yes"].verdict
        and "yes-bias" in rows["yes"].against
    )
    assert [one.text for one in responses["stepwise"]] == [one.text for one in responses["greedy"]]
    assert [one.margin for one in responses["stepwise"]] == pytest.approx(
        [one.margin for one in responses["greedy"]], abs=1e-4
    )


def test_a_recipes_method_is_resumed_only_while_its_code_is_the_same(model, other_photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "r.toml").write_text(f"""
        [[step]]
        do = "eval open"
        files = "{other_photos}/questions.jsonl"
        images = "{other_photos}/images"
        model = "{model}"
        limit = 1
        max_new_tokens = 2
        replace = true
        methods.mine = "my_method:Mine"
        out = "run"
    """)
    source = "import ict, my_helper\nclass Mine(ict.Method):\n def scores(self, step): return my_helper.f(step.logits)"
    (tmp_path / "my_method.py").write_text(source)
    texts = []
    for factor in (1, 1, -1):
        (tmp_path / "my_helper.py").write_text(f"FACTOR = {factor}\ndef f(x): return FACTOR * x")
        for name in ("my_method", "my_helper"):
            sys.modules.pop(name, None)
        responses = ict.run("r.toml")[0].results.responses
        texts.append([one.text for one in responses["mine"]] == [one.text for one in responses["greedy"]])
    assert texts == [True, True, False] and len(list(tmp_path.glob("run/stages/*/*.jsonl"))) == 2
    assert "my_method" not in json.dumps(json.loads((tmp_path / "run/run.json").read_text())["inputs"])


def test_the_hash_of_code_follows_constants_closures_attributes_and_tensors():
    def make(bias, vector):
        class Mine(ict.Method):
            weight = bias

            def scores(self, step):
                return step.logits + torch.as_tensor(vector)

        return Mine()

    variants = [
        lambda: make(1, torch.zeros(3)),
        lambda: make(2, torch.zeros(3)),
        lambda: make(1, torch.tensor([0, 0, 1e-9])),
        lambda: make(1, np.zeros(3)),
        lambda: lambda ids, scores: scores + 1,
        lambda: lambda ids, scores: scores + 2,
        lambda: lambda ids, scores: scores - 2,
        lambda: transformers.TopKLogitsWarper(3),
        lambda: transformers.TopKLogitsWarper(4),
    ]
    first, again = ([code_digest(variant()) for variant in variants] for _ in range(2))
    assert first == again and len(set(first)) == len(variants)


@pytest.mark.parametrize("positions", ["all", "answer"])
def test_a_steering_of_the_residual_stream_adds_to_each_layers_output(model, asked, tmp_path, positions):
    stock, vlm = stock_of(model), ict.load(model, dtype="float32")
    vectors = torch.randn(3, 32, generator=torch.Generator().manual_seed(0))
    ict.Steering.from_arrays(vlm, vectors, site="residual", positions=positions).save(tmp_path / "mine.safetensors")
    steering, inputs = 0.5 * ict.Steering.load(tmp_path / "mine.safetensors"), stock.inputs(*asked[0])
    start = inputs["input_ids"].shape[1] - 1 if positions == "answer" else 0

    def add(vector):
        return lambda module, args, output: torch.cat([output[:, :start], output[:, start:] + vector / 2], 1)

    with ExitStack() as stack:
        for layer, vector in zip(stock.model.get_decoder().layers, vectors, strict=True):
            stack.enter_context(layer.register_forward_hook(add(vector)))
        logits, text = stock.logits(inputs), greedy(stock, lambda tokens: stock.logits(inputs, tokens))
    with steering.apply(stock.model):
        assert stock.generate(inputs, 6) == [text] != stock_of.__wrapped__(model).generate(inputs, 6)
    assert vlm.generate(chats_of(asked), steering=steering, max_new_tokens=6)[0] == text
    (token,) = stock.processor.tokenizer.encode(" no", add_special_tokens=False)
    assert_close(
        vlm.score(chats_of(asked), ["no"], steering=steering)[0, 0], logits.log_softmax(0)[token], atol=1e-4, rtol=0
    )
    with pytest.raises(ict.IctError, match="residual stream" if positions == "all" else "answer positions"):
        ict.export(steering, tmp_path / "out")


def test_tuning_keeps_each_methods_best_candidate_and_refuses_shared_photos(model, photos, other_photos, tmp_path):
    vlm = ict.load(model, dtype="float32")
    yes, no = vlm.engine.format.yes, vlm.engine.format.no

    def saying(tokens):
        return {"logits_processor": lambda ids, scores: scores.index_fill(1, torch.tensor(tokens), 99)}

    def evaluate(folder, out, **options):
        options |= {"model": vlm, "images": folder / "images", "max_new_tokens": 1, "whole_answers": True}
        return ict.evaluate("pope", folder / "questions.jsonl", out=tmp_path / out, **options)

    candidates = {"mine": [saying([50]), saying(no), saying(yes)], "VCD": [{"contrast": "noise", "weight": 2}]}
    tuning = evaluate(photos, "tuning", candidates=candidates)
    assert [row.figures["accuracy"] for row in tuning.rows[2:5]] == [0, 0.5, 0.5]
    chosen = evaluate(other_photos, "test", candidates=candidates, tuned_on=tmp_path / "tuning").results
    assert list(chosen.methods)[2:] == [tuning.rows[3].method, "VCD"] and chosen.costs["VCD"] > 0
    assert "ms a token" in ict.write_report(tmp_path / "test", out=tmp_path / "r.html").read_text()
    with pytest.raises(ict.IctError, match="used 8 of these photos"):
        evaluate(photos, "again", candidates=candidates, tuned_on=tmp_path / "tuning")
    with pytest.raises(ict.IctError, match="no row 'VCD' with these options"):
        evaluate(other_photos, "other", candidates={"VCD": [{"contrast": "noise"}]}, tuned_on=tmp_path / "tuning")
