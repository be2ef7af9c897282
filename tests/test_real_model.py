"""SmolVLM-256M with its real weights and the shipped steering, in float32."""

import subprocess
import sys
from importlib.resources import files

import pytest
import torch
from naive import Stock, chat_about, checkpoint_of, queries_for
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import pipeline

import ict
from ict.calibration.detect import Detector
from ict.data.photos import read_photo
from ict.steering.hooks import as_shift

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
CAT = files("skimage") / "data/chelsea.png"
PLAIN_TRANSFORMERS = """
import sys
sys.modules["ict"] = None
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoProcessor
assert AutoProcessor.from_pretrained("export").image_processor.do_image_splitting
model = AutoModelForImageTextToText.from_pretrained("export", dtype=torch.float32)
with torch.no_grad():
    save_file({"logits": model(**load_file("inputs")).logits[0, -1]}, "logits")
"""


def test_the_steered_engine_equals_stock_under_the_default_tiling(tmp_path):
    Image.open(CAT).crop((0, 60, 451, 170)).save(tmp_path / "strip.png")  # four tiles and an overview
    stock, engine, steering = Stock(MODEL), checkpoint_of(MODEL).engine, ict.Steering.load("smolvlm-256m")
    questions = [f"Is there a {name} in the image? Please answer yes or no." for name in ("cat", "bus")]
    queries = queries_for(engine, [chat_about(tmp_path / "strip.png", one) for one in questions], as_shift(steering))
    logits = engine.logits(engine.last_hidden(queries))
    assert queries[0].length > 5 * 64 and [stock.text([token]) for token in logits.argmax(1)] == ["Yes", "No"]
    expected = stock.logits(stock.inputs(tmp_path / "strip.png", questions[1]), steering=steering)
    assert_close(logits[1], expected, atol=1e-3, rtol=0)


def test_owl_vit_finds_the_cat_where_transformers_own_pipeline_does():
    name, names = "google/owlvit-base-patch32", ["bus", "cat"]
    detector = Detector(name, names, torch.device("cpu"), torch.float32)
    detector(read_photo(files("skimage") / "data/coffee.png"))  # the text tower runs on this one alone
    score, *box = detector(read_photo(CAT))["boxes"]["cat"][0]
    best = pipeline("zero-shot-object-detection", name, device="cpu")(Image.open(CAT), ["a photo of a cat"])[0]
    assert score == pytest.approx(best["score"], abs=1e-3)
    assert box == pytest.approx(
        [min(1, max(0, v / s)) for v, s in zip(best["box"].values(), (451, 300) * 2, strict=True)], abs=0.01
    )


def test_the_shipped_steering_exported_gives_the_hooked_logits_without_ict(tmp_path):
    stock = Stock(MODEL)
    inputs = stock.processor(
        images=[Image.open(CAT)], text=stock.prompt("What is it?"), do_image_splitting=False, return_tensors="pt"
    )
    save_file(dict(inputs), tmp_path / "inputs")
    ict.export("smolvlm-256m", tmp_path / "export")
    subprocess.run([sys.executable, "-c", PLAIN_TRANSFORMERS], cwd=tmp_path, check=True)
    with ict.Steering.load("smolvlm-256m").apply(stock.model.cpu()), torch.no_grad():
        assert_close(load_file(tmp_path / "logits")["logits"], stock.model(**inputs).logits[0, -1], atol=1e-4, rtol=0)
