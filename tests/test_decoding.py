"""Contrast, sampling and edited photos."""

import math
from types import SimpleNamespace

import pytest
import torch
import transformers
from naive import chat_about, checkpoint_of, random_steering, stock_of
from PIL import Image
from torch.testing import assert_close

import ict
from ict.data.photos import read_photo
from ict.decoding.answering import Answerer
from ict.decoding.plan import Decoding
from ict.decoding.sampling import Sampler
from ict.decoding.settings import DecodingSettings
from ict.engine.policy import Step
from ict.methods.base import Method
from ict.methods.contrast import MISLEADING_ROLE
from ict.methods.edits import Editor, instruction_for, ready_edits
from ict.models.distort import ALPHA_BAR, diffuse

QUESTION = "Is there a dog in the image?"
BRANCHES = ["noise", "no-image", "downsample", "edit", "instruction"]


@pytest.fixture(scope="module")
def path(photos):
    return photos / "images/photo0.png"


@pytest.fixture(scope="module")
def setup(model, photos, path, tmp_path_factory):
    """Options for `ict.ask` with a steering and a ready edit, and the stock inputs of each branch."""
    root, stock = tmp_path_factory.mktemp("decoding"), stock_of(model)
    random_steering(model).save(root / "steering.safetensors")
    (root / "photo0").mkdir()
    Image.open(photos / "images/photo3.png").save(root / "photo0/a-dog.png")
    inputs = {
        "clean": stock.inputs(path, QUESTION),
        "noise": stock.inputs(path, QUESTION, noise=500),
        "no-image": stock.inputs(None, QUESTION),
        "downsample": stock.inputs(path, QUESTION, downsample=32),
        "edit": stock.inputs(root / "photo0/a-dog.png", QUESTION),
        "instruction": stock.inputs(path, MISLEADING_ROLE + QUESTION),
    }
    return {"steering": root, "dtype": "float32", "max_new_tokens": 8}, inputs


CASES = [([name], {}) for name in BRANCHES] + [
    (BRANCHES, {"fusion": f}) for f in ("naive", "entropy", "pdd", "confidence", "unconfidence")
]


@pytest.mark.parametrize(
    ("names", "more"),
    [*CASES, (["noise"], {"steer_branches": False}), (["noise", "no-image"], {"fusion": "naive", "m3id": True})],
)
def test_each_branch_and_fusion_equals_a_naive_loop_under_steering(model, path, setup, names, more):
    options, inputs = setup
    stock, steering = stock_of(model), random_steering(model)
    naive = {
        "fusion": more.get("fusion", "naive"),
        "steer_branches": more.get("steer_branches", True),
        "growing": 1 if "m3id" in more else None,
    }
    expected = stock.contrast([inputs[name] for name in ("clean", *names)], 8, steering, cutoff=0.05, **naive)
    options = options | ({"edits": options["steering"]} if "edit" in names else {})
    assert ict.ask(path, QUESTION, contrast=names, cutoff=0.05, **more, **options) == expected
    assert more.get("fusion") == "confidence" or expected != stock.contrast([inputs["clean"]], 8, steering)


def test_zero_weight_equals_stock_generate_and_streams(model, path, setup):
    pieces = []
    text = ict.ask(
        path, QUESTION, pieces.append, model=model, dtype="float32", contrast="noise", weight=0, max_new_tokens=80
    )
    assert [text] == ["".join(pieces)] == stock_of(model).generate(setup[1]["clean"], 80) and len(pieces) > 5


def test_first_token_margins_equal_the_formula_and_share_one_pass(model, path, setup):
    engine, stock, passes = checkpoint_of(model).engine, stock_of(model), []
    subsets = [("noise",), ("no-image",), ("downsample",), ("noise", "no-image"), ("noise", "no-image", "downsample")]
    decodings = [Decoding(DecodingSettings(contrast=subset, fusion="naive")) for subset in subsets]
    answerer = Answerer(engine, decodings, 1, first_token=True)
    answerer._verdicts = dict.fromkeys(range(999), "Yes")  # so that no answer goes on
    with engine.decoder.layers[0].register_forward_hook(lambda *call: passes.append(1)):
        (responses,) = answerer([[chat_about(path, QUESTION)]])
    z = {name: stock.logits(inputs) for name, inputs in setup[1].items()}
    ids = stock.processor.tokenizer.convert_tokens_to_ids
    for subset, (response,) in zip(subsets, responses, strict=True):
        p = (z["clean"] + sum(z["clean"] - z[name] for name in subset)).double().softmax(0)
        odds = p[ids(["yes", "Yes", "Ġyes"])].sum() / p[ids(["no", "No", "Ġno", "ĠNo"])].sum()
        assert response.margin == pytest.approx(math.log(odds), abs=1e-3)
    assert len(passes) == 1


def test_sampling_follows_transformers_warpers_within_the_cutoff():
    clean, scores = torch.tensor([[3.0, 2.8, 2.5, 2.0, 1.9, -1.0]]), torch.tensor([[0.0, 1.0, 2.0, 0.5, -1.0, 9.0]])
    method, draws = Method(), torch.arange(4000) / 4000
    method.scores = lambda step: scores.expand(4000, -1)
    tokens, _ = Sampler(method, 0.1, 0.7, 4, 0.9).choose(Step(clean.expand(4000, -1), None, None), draws)
    kept = transformers.TopKLogitsWarper(4)(None, scores.index_fill(1, torch.tensor([5]), -math.inf) / 0.7)
    expected = transformers.TopPLogitsWarper(0.9)(None, kept).softmax(1)[0]
    assert_close(tokens.bincount(minlength=6) / 4000, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("temperature", [1e-40, 1e-300])
def test_a_vanishing_temperature_is_greedy(model, path, setup, temperature):
    text = ict.ask(path, QUESTION, model=model, dtype="float32", sample=True, temperature=temperature, max_new_tokens=6)
    assert [text] == stock_of(model).generate(setup[1]["clean"], 6)


@pytest.mark.parametrize("first_token", [False, True])
def test_sampled_answers_depend_on_the_seed_and_not_on_the_batch(model, photos, first_token):
    engine, chats = (
        checkpoint_of(model).engine,
        [chat_about(photos / f"images/photo{i}.png", QUESTION) for i in range(3)],
    )
    decodings = [Decoding(DecodingSettings(sample=True, contrast="noise"), seed) for seed in (0, 1)]
    found = Answerer(engine, decodings, 6, first_token)([chats, chats[2:]])
    together, alone = ([[response.text for response in row] for row in batch] for batch in found)
    assert [row[2:] for row in together] == alone and together[0] != together[1]


@pytest.mark.parametrize(
    "options",
    [{"weight": 2}, {"fusion": "pdd"}, {"noise_steps": 9}, {"contrast": "noise", "downsample": 8}, {"strength": 2}],
)
def test_an_option_that_would_be_ignored_is_refused(path, options):
    with pytest.raises(ict.IctError, match=f"{list(options)[-1]} needs"):
        ict.ask(path, QUESTION, model="never/loaded", **options)


def test_photos_of_one_stem_never_share_a_ready_edit(photos, tmp_path):
    for index, name in enumerate(["in/a/001.png", "in/b/001.png", "edits/001/a-dog.png"]):
        (tmp_path / name).parent.mkdir(parents=True)
        Image.open(photos / f"images/photo{index}.png").save(tmp_path / name)
    wanted = [(read_photo(tmp_path / "in" / name, name), "a dog") for name in ("a/001.png", "b/001.png")]
    with pytest.raises(ict.IctError, match="could be an edit of a/001.png or of b/001.png"):
        ready_edits(wanted, tmp_path / "edits")
    for index, folder in enumerate("ab"):
        (tmp_path / "own" / folder / "001").mkdir(parents=True)
        Image.open(photos / f"images/photo{index + 3}.png").save(tmp_path / "own" / folder / "001/a-dog.png")
    assert [edit.name for edit in ready_edits(wanted, tmp_path / "own").values()] == [
        "a/001/a-dog.png",
        "b/001/a-dog.png",
    ]


def test_an_edit_that_the_safety_checker_blacked_out_is_never_used(path):
    class Pipeline:
        unet, vae_scale_factor = SimpleNamespace(config=SimpleNamespace(sample_size=8)), 4

        def __init__(self, *flags):
            self.flags = iter(flags)

        def __call__(self, instruction, image, **options):
            flagged = next(self.flags)
            picture = Image.new("RGB", image.size, "black" if flagged else "red")
            return SimpleNamespace(images=[picture], nsfw_content_detected=[flagged])

    editor = Editor("any", "", 0, torch.float32)
    assert editor._edit(Pipeline(True, False), read_photo(path), "a dog").getpixel((0, 0)) == (255, 0, 0)
    with pytest.raises(ict.IctError, match="safety checker"):
        editor._edit(Pipeline(True, True, True), read_photo(path), "a dog")


def test_edits_run_through_a_diffusers_pipeline_once(model, path, tmp_path, monkeypatch):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"block_out_channels": (8, 8), "norm_num_groups": 4, "layers_per_block": 1}
    sides = {
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    }
    tokenizer = transformers.CLIPTokenizer(
        vocab={"<|startoftext|>": 0, "<|endoftext|>": 1, "a</w>": 2}, merges=[], model_max_length=16
    )
    words = transformers.CLIPTextConfig(
        vocab_size=3,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        bos_token_id=0,
        eos_token_id=1,
    )
    diffusers.StableDiffusionInstructPix2PixPipeline(
        diffusers.AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2, **blocks
        ),
        transformers.CLIPTextModel(words),
        tokenizer,
        diffusers.UNet2DConditionModel(
            16, in_channels=8, cross_attention_dim=8, attention_head_dim=2, **sides, **blocks
        ),
        diffusers.DDIMScheduler(),
        None,
        None,
        requires_safety_checker=False,
    ).save_pretrained(tmp_path / "editor")
    monkeypatch.setenv("ICT_CACHE", str(tmp_path))
    options = {
        "model": model,
        "dtype": "float32",
        "contrast": "edit",
        "editor": tmp_path / "editor",
        "max_new_tokens": 6,
    }
    first = ict.ask(path, QUESTION, **options)
    (edit,), stock = (tmp_path / "edits").iterdir(), stock_of(model)
    monkeypatch.setattr("ict.methods.edits.Editor.run", None)
    assert (
        first
        == ict.ask(path, QUESTION, **options)
        == stock.contrast([stock.inputs(p, QUESTION) for p in (path, edit)], 6)
    )


@pytest.mark.parametrize(
    ("question", "instruction"),
    [
        ("Is there a car in the image? Please answer yes or no.", "a car"),
        ("Is there a elephant in this image?", "an elephant"),
        ("Are there a total of two trains in the picture?", "a total of two trains"),
        ("Is the vase on the left of the toothbrush?", "the vase on the left of the toothbrush"),
        ("Is this movie titled a beautiful mind (2001)?", "This movie is titled a beautiful mind (2001)"),
        (
            "Is the person inside the red bounding box called Sally Field?",
            "the person inside the red bounding box is called Sally Field",
        ),
        ("Does this image describe a place of windmill?", "a windmill"),
        ("Is this a photo of Clearwater Beach, Florida?", "Clearwater Beach, Florida"),
        ("Does this artwork exist in the form of painting?", "This artwork exists in the form of painting"),
        ('Is the word in the logo "cold drinks"?', 'the word in the logo "cold drinks"'),
        ("May I cross the street?", "May I cross the street?"),
    ],
)
def test_instructions_are_those_of_table_5(question, instruction):
    assert instruction_for(question) == instruction


def test_noise_follows_vcds_schedule():
    assert [round(math.sqrt(ALPHA_BAR[step]), 3) for step in (500, 999)] == [0.863, 0.285]
    noised = diffuse(torch.ones(100_000), 999, 0)
    assert (noised.mean().item(), noised.var().item()) == pytest.approx((0.285, 1 - 0.285**2), abs=0.01)
