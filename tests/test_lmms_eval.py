"""The plugin: its answers, and the real lmms-eval driving it on a local task."""

import json
from dataclasses import dataclass

import pytest
from naive import random_steering
from PIL import Image

import ict
from ict.decoding.settings import AskSettings
from ict.lmms.answers import Harness, Request

TASK = """
task: local_pope
dataset_path: json
dataset_kwargs: {{data_files: {{test: {root}/questions.jsonl}}}}
test_split: test
output_type: generate_until
doc_to_visual: !function local.visual
doc_to_text: text
doc_to_target: label
generation_kwargs: {{max_new_tokens: 4}}
metric_list: [{{metric: exact_match, aggregation: mean, higher_is_better: true}}]
"""


def test_lmms_eval_and_eval_pope_give_the_same_answers(model, other_photos, tmp_path):
    evaluator = pytest.importorskip("lmms_eval.evaluator")
    from lmms_eval.tasks import TaskManager

    (tmp_path / "task.yaml").write_text(TASK.format(root=other_photos))
    opening = f"from PIL import Image\ndef visual(doc): return [Image.open('{other_photos}/images/' + doc['image'])]"
    (tmp_path / "local.py").write_text(opening)
    random_steering(model).save(tmp_path / "steering.safetensors")
    theirs = evaluator.simple_evaluate(
        model="ict",
        model_args=f"steering={tmp_path},contrast=noise+no-image,noise_steps=999,dtype=float32",
        tasks=["local_pope"],
        task_manager=TaskManager(include_path=str(tmp_path), include_defaults=False),
    )["samples"]["local_pope"]
    options = {"contrast": ["noise", "no-image"], "dtype": "float32", "max_new_tokens": 4, "whole_answers": True}
    ict.evaluate(
        "pope",
        other_photos / "questions.jsonl",
        images=other_photos / "images",
        steering=tmp_path,
        out=tmp_path / "run",
        **options,
    )
    ours = [json.loads(line)["text"] for line in (tmp_path / "run/questions.answers.jsonl").read_text().splitlines()]
    assert [sample["filtered_resps"][0] for sample in theirs] == ours and len(set(ours)) > 5


def test_a_bare_yes_or_no_is_given_as_the_harnesss_pope_scores_it(model, monkeypatch):
    monkeypatch.setattr("ict.lmms.answers.answer", lambda *arguments: ["Yes.", "No.", "No. It is a cat."])
    assert Harness(AskSettings(model=model)).answer([Request("?", [], {})] * 3) == ["Yes", "No", "No. It is a cat."]


def test_the_harnesss_own_pope_scores_those_answers(model, monkeypatch):
    pope = pytest.importorskip("lmms_eval.tasks.pope.utils")
    monkeypatch.setattr("ict.lmms.answers.answer", lambda *arguments: ["Yes."])
    ours = Harness(AskSettings(model=model)).answer([Request("?", [], {})])
    scores = [pope.pope_process_results({"answer": "yes", "question_id": 1}, texts) for texts in (["Yes."], ours)]
    assert [score["pope_accuracy"]["score"] for score in scores] == [0, 1]


def test_a_tasks_decoding_options_are_followed_or_refused(model, photos):
    vlm, image = ict.load(model, dtype="float32"), Image.open(photos / "images/photo0.png")
    harness, short = Harness(AskSettings(model=vlm)), {"max_new_tokens": 6}
    tasks = [short | {"temperature": 0, "do_sample": False, "top_p": 1.0}, short | {"temperature": 0.7, "top_k": 20}]
    greedy = ict.ask(image, "?", model=vlm, **short)
    sampled = ict.ask(image, "?", model=vlm, sample=True, temperature=0.7, top_k=20, **short)
    assert harness.answer([Request("?", [image], task) for task in tasks]) == [greedy, sampled] and greedy != sampled
    with pytest.raises(ict.IctError, match="beam search"):
        harness.answer([Request("?", [image], {"num_beams": 3})])


def test_a_method_that_is_a_dataclass_reaches_the_harness(model):
    @dataclass
    class Forced(ict.Method):
        token: int

        def scores(self, step):
            return step.logits.index_fill(1, step.position.new_tensor([self.token]), 1e4)

    harness = Harness(AskSettings(model=model, method=Forced(7)))
    (text,) = harness.answer([Request("Why?", [Image.new("RGB", (32, 32))], {"max_new_tokens": 1})])
    assert text == harness.checkpoint.engine.format.decode([7])
