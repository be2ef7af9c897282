"""`apply` around stock models: it steers, or it raises."""

from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import tiny
import torch
import transformers
from stock import CLOSE, PHOTO, Int8Linear, by_formula, inputs_for, load, logits_of, output_projections, random_arrays
from torch.testing import assert_close

from ict import IctError, Steering
from ict.models.heads import is_steered

STEPS = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}
WITH_LOGITS = STEPS | {"output_logits": True, "return_dict_in_generate": True}
QUESTIONS = ["Is there a dog in the image? Please answer yes or no.", "Describe this photo"]


@pytest.fixture
def stock(model):
    return load(model)


@pytest.fixture(scope="module")
def inputs(model):
    return inputs_for(model)


def steering_for(model, positions="all", seed=0):
    return Steering.from_arrays(model, *random_arrays(model, seed), positions=positions)


def expected_logits(model, steering, inputs, answer=()):
    """From the last prompt token on, by one uncached pass over one unpadded row."""
    last, whole = inputs["input_ids"].shape[1] - 1, dict(inputs)
    more = torch.tensor([list(answer)], dtype=torch.long)
    added = {
        "input_ids": more,
        "attention_mask": more * 0 + 1,
        "token_type_ids": more * 0,
        "mm_token_type_ids": more * 0,
    }
    whole |= {name: torch.cat([whole[name], added[name]], 1) for name in added if name in whole}
    with by_formula(model, steering.shifts(), steering.gains(), last if steering.card.positions == "answer" else 0):
        return logits_of(model, whole)[0, last:]


def assert_generated_as_expected(output, reference, steering, inputs, row=0):
    expected = expected_logits(reference, steering, inputs, output.sequences[row, -5:-1].tolist())
    assert_close(torch.stack(output.logits)[:, row], expected, **CLOSE)


def compiled(model, how, backend):
    decoder = model.model.language_model
    if how == "wrapper":
        return torch.compile(model, backend=backend)
    if how == "forward":
        model.forward = torch.compile(model.forward, backend=backend)
    elif how == "in place":
        model.compile(backend=backend)
    elif how == "decoder":
        model.model.language_model = torch.compile(decoder, backend=backend, fullgraph=True)
    else:
        for index, layer in enumerate(decoder.layers):
            decoder.layers[index] = torch.compile(layer, backend=backend, fullgraph=True)
    return model


@pytest.fixture
def backend():
    """A compiler that counts how often its graphs run."""

    def compile_graph(graph, examples):
        def run(*args):
            compile_graph.runs += 1
            return graph(*args)

        return run

    compile_graph.runs = 0
    yield compile_graph
    torch.compiler.reset()


@pytest.mark.parametrize("how", ["forward", "wrapper", "in place", "decoder", "layers"])
def test_a_compiled_model_is_steered_in_the_block_and_compiled_after_it(model, stock, inputs, how, backend):
    inputs = {"input_ids": inputs["input_ids"][:, -9:]}  # the vision tower would only take time to compile
    plain, subject = logits_of(stock, inputs), compiled(load(model), how, backend)
    for seed, positions in enumerate(["all", "answer", "all"]):  # the first call of all is inside a block
        steering = steering_for(stock, positions, seed)
        with steering.apply(subject):
            assert_close(logits_of(subject, inputs)[0, -1:], expected_logits(stock, steering, inputs), **CLOSE)
        before = backend.runs
        assert_close(logits_of(subject, inputs), plain, **CLOSE)
        assert backend.runs > before


def test_a_warmed_up_generate_that_compiles_itself_is_steered(model, stock, inputs, backend):
    config = transformers.CompileConfig(backend=backend, mode=None)
    config._compile_all_devices = True
    options = WITH_LOGITS | {"cache_implementation": "static", "compile_config": config}
    subject, steering = load(model), steering_for(stock)
    plain = subject.generate(**inputs, **options).logits
    assert backend.runs
    with steering.apply(subject):
        assert_generated_as_expected(subject.generate(**inputs, **options), stock, steering, inputs)
    assert_close(subject.generate(**inputs, **options).logits, plain)


def test_blocks_on_two_models_may_end_in_any_order(model, stock, inputs, backend):
    subject, steering = compiled(load(model), "layers", backend), steering_for(stock)
    logits_of(subject, inputs)
    first = steering.apply(load(model))
    first.__enter__()
    with steering.apply(subject):
        first.__exit__(None, None, None)
        assert_close(logits_of(subject, inputs)[0, -1:], expected_logits(stock, steering, inputs), **CLOSE)
    before = backend.runs
    logits_of(subject, inputs)
    assert backend.runs > before


@pytest.mark.parametrize("positions", ["all", "answer"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"prefill_chunk_size": 1},
        {"prefill_chunk_size": 7},
        {"prefill_chunk_size": 7, "cache_implementation": "static"},
    ],
    ids=str,
)
def test_each_way_to_run_a_padded_batch_gives_the_steered_logits(model, stock, positions, options):
    steering, generate = steering_for(stock, positions), stock.generate
    with steering.apply(stock):
        output = generate(**inputs_for(model, QUESTIONS), **WITH_LOGITS, **options)
    for row, question in enumerate(QUESTIONS):
        assert_generated_as_expected(output, stock, steering, inputs_for(model, [question]), row)


@pytest.mark.parametrize("family", tiny.BUILDERS)
def test_answer_positions_are_found_in_every_family(models, family):
    stock, inputs = load(models(family)), inputs_for(models(family))
    steering = steering_for(stock, "answer")
    with steering.apply(stock):
        output = stock.generate(**inputs, **WITH_LOGITS)
    assert_generated_as_expected(output, stock, steering, inputs)


@pytest.mark.parametrize("guesser", ["prompt lookup", "assistant"])
def test_guessed_tokens_are_answer_positions(model, stock, inputs, guesser):
    prompt = {"input_ids": inputs["input_ids"][:, -9:].repeat(1, 2)}  # which repeats, so that there are guesses
    options = {"assistant_model": load(model)} if guesser == "assistant" else {"prompt_lookup_num_tokens": 3}
    steering = steering_for(stock, "answer")
    with steering.apply(stock):
        output = stock.generate(**prompt, **WITH_LOGITS, **options)
    assert_generated_as_expected(output, stock, steering, prompt)


def test_beams_are_scored_by_the_steered_model(model, stock):
    steering = steering_for(stock, "answer")
    options = WITH_LOGITS | {"num_beams": 3, "length_penalty": 0, "output_scores": True}
    with steering.apply(stock):
        output = stock.generate(**inputs_for(model, QUESTIONS), **options)
    for row, question in enumerate(QUESTIONS):
        answer = output.sequences[row, -5:]
        logits = expected_logits(stock, steering, inputs_for(model, [question]), answer[:-1].tolist())
        assert_close(output.sequences_scores[row], logits.log_softmax(1)[range(5), answer].sum(), **CLOSE)


def test_a_direct_call_ends_with_the_last_prompt_token_also_after_generate(model, stock, inputs):
    steering, padded = steering_for(stock, "answer"), inputs_for(model, QUESTIONS, "right")
    with steering.apply(stock):
        stock.generate(**inputs, **STEPS)
        logits = logits_of(stock, padded)[[0, 1], padded["attention_mask"].sum(1) - 1]
    expected = [expected_logits(stock, steering, inputs_for(model, [question])) for question in QUESTIONS]
    assert_close(logits, torch.cat(expected), **CLOSE)


def with_adapter(model, size, targets=r".*language_model.*\.(q|v|o|down)_proj"):
    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=2, target_modules=targets))
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(0, size)
    return adapted


@pytest.mark.parametrize("positions", ["all", "answer"])
def test_a_model_under_an_adapter_with_new_tokens_is_steered(stock, inputs, positions):
    steering = steering_for(stock, positions)
    stock.resize_token_embeddings(stock.get_input_embeddings().num_embeddings + 8, mean_resizing=False)
    adapted = with_adapter(stock, 0.3)
    with steering.apply(adapted):
        assert is_steered(stock) and is_steered(adapted)
        output = adapted.generate(**inputs, **WITH_LOGITS, prefill_chunk_size=7)
    assert_generated_as_expected(output, adapted, steering, inputs)


def test_a_pipeline_is_steered(model, stock):
    pipeline = transformers.pipeline("image-text-to-text", model, device="cpu")
    steering = steering_for(stock)

    def caption():
        return pipeline(PHOTO, "<image>Describe this photo", generate_kwargs=dict(STEPS))[0]["generated_text"]

    with steering.apply(pipeline):
        steered = caption()
    with by_formula(pipeline.model, steering.shifts(), steering.gains()):
        assert caption() == steered
    assert caption() != steered


@pytest.mark.parametrize("strength", [0, 0.5, -2])
def test_strength_scales_shifts_and_gains(stock, inputs, strength):
    steering = steering_for(stock)
    with by_formula(stock, strength * steering.shifts(), strength * steering.gains()):
        expected = logits_of(stock, inputs)
    with steering.apply(SimpleNamespace(model=stock, tiles=True), strength=strength):
        assert_close(logits_of(stock, inputs), expected, **CLOSE)


def test_the_model_is_left_as_it_was_after_an_exception(stock):
    def state():
        return [(set(vars(part)), len(part._forward_pre_hooks), len(part._forward_hooks)) for part in stock.modules()]

    wrapper = torch.compile(stock)
    steering, before = steering_for(stock, "answer"), state()
    with pytest.raises(IctError, match="steered already"), steering.apply(stock):
        assert is_steered(stock)
        steering.apply(wrapper).__enter__()
    assert state() == before and not is_steered(stock)


def test_attention_that_bypasses_its_projection_raises(stock, inputs):
    for layer in stock.get_decoder().layers:
        layer.self_attn.forward = lambda hidden_states, **rest: (hidden_states, None)
    with pytest.raises(IctError, match="was not steered"), steering_for(stock).apply(stock):
        stock(**inputs)


@pytest.mark.parametrize("size", [1e6, 6e4])  # the second fits, until it is multiplied by o_proj
def test_a_steering_that_overflows_float16_is_refused(model, stock, inputs, size):
    half, steering = load(model, dtype=torch.float16), Steering.from_arrays(stock, torch.full((3, 4, 8), size))
    with pytest.raises(IctError, match="overflow float16"), steering.apply(half):
        half(**inputs)


def assert_refused(steering, model, why="other weights"):
    with pytest.raises(IctError, match=why), steering.apply(model):
        pass


@pytest.mark.parametrize(
    "changed", ["q_proj", "v_proj", "down_proj", "layers.1.mlp.up", "input_layernorm", "projector", "vision_tower"]
)
def test_a_fine_tune_of_some_weights_is_refused(stock, changed):
    steering = steering_for(stock)
    torch.manual_seed(0)
    for name, weight in stock.named_parameters():
        if changed in name:
            weight.data += 0.05 * weight.abs().mean() * torch.randn_like(weight)
    assert_refused(steering, stock)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_mild_merged_adapter_is_refused(model, stock, dtype):
    merged = with_adapter(load(model), 5e-4, r".*language_model.*\.(q|v)_proj").merge_and_unload()
    ours, theirs = (one.get_decoder().layers[0].self_attn.q_proj.weight for one in (merged, stock))
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()
    assert_refused(steering_for(stock), merged.to(dtype))


def test_the_same_weights_are_accepted_in_any_dtype_and_another_family_is_not(model, models):
    copies = [load(model, dtype=dtype) for dtype in (torch.float32, torch.float16, torch.bfloat16)]
    copies.append(load(model, dtype=torch.float16).bfloat16().float())
    for steering in map(steering_for, copies):
        for copy in copies:
            with steering.apply(copy):
                assert is_steered(copy)
    assert_refused(steering, load(models("gemma3")), "is a gemma3")


def test_a_version_1_signature_is_checked_as_far_as_it_goes(stock):
    steering, signature = steering_for(stock), {}
    for name, module in {"embedding": stock.get_input_embeddings(), "o_proj": output_projections(stock)[-1]}.items():
        signature[name] = module.weight[len(module.weight) // 2, :64].tolist()
    steering = steering.with_card(target=steering.card.target.model_copy(update={"signature": signature}))
    with steering.apply(stock):
        assert is_steered(stock)
    output_projections(stock)[-1].weight.data *= 1.1
    assert_refused(steering, stock)


@pytest.mark.parametrize("folder", sorted(Path(__file__).parents[1].glob("artifacts/*/")), ids=lambda path: path.name)
def test_the_shipped_steerings_record_every_layer(folder):
    target = Steering.load(folder).card.target
    assert all(f"layers.{layer}.mlp.down_proj.weight" in target.signature for layer in range(target.geometry[0]))


def test_an_offloaded_model_is_steered_and_its_weights_are_checked(model, stock, inputs, tmp_path):
    parts = [f"language_model.{name}" for name in ("embed_tokens", "norm", "rotary_emb", "layers.0")]
    places = {f"model.{part}": "cpu" for part in ("vision_tower", "multi_modal_projector", *parts)}
    places |= {"lm_head": "cpu"} | {f"model.language_model.layers.{layer}": "disk" for layer in (1, 2)}
    spread, steering = load(model, device_map=places, offload_folder=tmp_path), steering_for(stock)
    with steering.apply(spread):
        assert_close(logits_of(spread, inputs)[0, -1:], expected_logits(stock, steering, inputs), **CLOSE)
    stock.get_decoder().layers[1].mlp.down_proj.weight.data *= 1.1
    assert_refused(steering_for(stock), spread)


@pytest.mark.parametrize("declared", [False, True])
def test_a_quantised_model_is_steered(stock, inputs, declared):
    steering = steering_for(stock)
    for layer in stock.get_decoder().layers:
        layer.self_attn.o_proj = Int8Linear(layer.self_attn.o_proj)
        if declared:  # as AWQ does
            stock.config.quantization_config = {"quant_method": "awq"}
            layer.input_layernorm.weight.data *= 1.5
    with steering.apply(stock):
        logits = logits_of(stock, inputs)
    assert_close(logits[0, -1:], expected_logits(stock, steering, inputs), **CLOSE)
