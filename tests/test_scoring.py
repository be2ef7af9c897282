"""Scores against published ones and scikit-learn's, and the verdict."""

import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

import ict
from ict.data.objects import Lexicon
from ict.evaluation.comparison import compare
from ict.evaluation.yes_bias import cross_fitted_bias
from ict.scoring.parsing import parse, parse_as_mme, parse_as_pope
from ict.scoring.results import Item, Response, Results
from ict.scoring.yes_no import NEITHER, NO, YES, Answers, best_bias


@pytest.mark.parametrize(
    ("split", "accuracy", "f1"), [("random", 88.01, 87.14), ("popular", 87.43, 86.25), ("adversarial", 85.50, 84.46)]
)
def test_llavas_published_pope_scores(data, split, accuracy, f1):
    scores = ict.score_pope(
        data / f"answers/labels_2023_coco_pope_{split}.json", data / "answers/pope_llava-v1.5-13b.jsonl"
    )
    assert (round(100 * scores["accuracy"], 2), round(100 * scores["f1"], 2)) == (accuracy, f1)


def test_lavins_published_mme_scores(data):
    scores = ict.score_mme(data / "answers/mme_lavin")
    assert [round(scores[name], 2) for name in ("existence", "count", "position", "color")] == [
        185.00,
        88.33,
        63.33,
        75.00,
    ]
    assert [round(scores[name], 1) for name in ("perception", "cognition")] == [963.6, 249.6]


@pytest.mark.parametrize(("name", "expected"), [("greedy", (45.0, 12.8, 79.8)), ("opera", (44.8, 12.8, 78.9))])
def test_published_chair_scores(data, name, expected):
    scores = ict.score_chair(
        data / f"chair/llava-1.5_{name}.jsonl", data / "chair/objects.json", data / "chair/synonyms.txt"
    )
    assert [100 * scores[key] for key in ("chair_s", "chair_i", "recall")] == pytest.approx(expected, abs=0.5)


@pytest.mark.parametrize(
    ("text", "ours", "pope", "mme"),
    [
        ("Yes.", YES, YES, YES),
        ("NO", NO, YES, NO),
        ("", NEITHER, YES, NEITHER),
        ("Not sure", NEITHER, YES, NO),
        ("A snowboard.", NEITHER, YES, NEITHER),
        ("There is no dog in the image.", NO, NO, NEITHER),
        ("There is a dog.", YES, YES, NEITHER),
        ("**Answer:** yes", YES, YES, NEITHER),
        ("No, yes men are absent", NO, NO, NO),
        ("yes or no", NEITHER, NO, YES),
    ],
)
def test_parsers(text, ours, pope, mme):
    assert (parse(text), parse_as_pope(text), parse_as_mme(text)) == (ours, pope, mme)


@pytest.mark.parametrize(
    ("caption", "names"),
    [
        ("Two hot dogs and a dog's knives.", ["hot dog", "dog", "knife"]),
        ("A baby elephant by the train tracks and a passenger train", ["elephant", "train"]),
        ("The seat of a toilet; women on a bus", ["toilet", "person", "bus"]),
        ("A seat. Hot. Dog", ["chair", "dog"]),
    ],
)
def test_mentions(caption, names):
    lexicon = Lexicon.everyday(["hot dog", "dog", "knife", "elephant", "train", "toilet", "chair", "person", "bus"])
    assert lexicon.mentions(caption) == names


def test_chair_takes_its_truth_from_cocos_instances_and_captions(tmp_path):
    images = [{"id": 7, "file_name": "a.jpg"}]
    files = {
        "instances.json": {
            "images": images,
            "categories": [{"id": 1, "name": "dog"}],
            "annotations": [{"image_id": 7, "category_id": 1}],
        },
        "captions.json": {"images": images, "annotations": [{"image_id": 7, "caption": "A kitten."}]},
        "said.json": [{"image": "a.jpg", "text": "A puppy, a puppy and two cars"}],
    }
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    (tmp_path / "synonyms.txt").write_text("dog, puppy\ncat, kitten\ncar\n")
    scores = ict.score_chair(
        tmp_path / "said.json", [tmp_path / "instances.json", tmp_path / "captions.json"], tmp_path / "synonyms.txt"
    )
    assert scores == {"n": 1, "chair_s": 1, "chair_i": 1 / 3, "recall": 0.5, "length": 7}


questions = st.lists(
    st.tuples(st.booleans(), st.integers(-4, 4), st.integers(1, 3), st.sampled_from("abc")), min_size=2
)


@given(questions.filter(lambda rows: len({row[0] for row in rows}) == 2))
def test_weighted_figures_equal_scikit_learns_and_a_count_of_pairs(rows):
    labels, margins, weights, objects = map(np.array, zip(*rows, strict=True))
    rates = Answers(labels, (margins > 0).astype(int), margins / 2, list(objects)).rates(weights.astype(float))
    for name in ("precision", "recall", "f1"):
        assert rates[name] == pytest.approx(
            getattr(metrics, f"{name}_score")(labels, margins > 0, sample_weight=weights, zero_division=0)
        )
    assert rates["accuracy"] == pytest.approx(metrics.accuracy_score(labels, margins > 0, sample_weight=weights))
    assert rates["auroc"] == pytest.approx(metrics.roc_auc_score(labels, margins, sample_weight=weights))
    false, recall, _ = metrics.roc_curve(labels, margins, sample_weight=weights, drop_intermediate=False)
    assert rates["false_yes_at_70_recall"] == pytest.approx(false[recall >= 0.7].min())
    pairs = [
        ((np.sign(a[1] - b[1]) + 1) / 2, a[2] * b[2]) for a in rows for b in rows if a[0] and not b[0] and a[3] == b[3]
    ]
    assert rates["auroc_within_objects"] == (
        pytest.approx(np.average([p for p, _ in pairs], weights=[w for _, w in pairs])) if pairs else None
    )


@given(questions)
def test_no_bias_beats_the_best_bias(rows):
    labels, margins, _, _ = map(np.array, zip(*rows, strict=True))
    right = [((margins + bias > 0) == labels).sum() for bias in (best_bias(labels, margins), *np.arange(-5.5, 6))]
    assert right[0] == max(right)


def test_the_verdict_tells_a_yes_bias_from_a_real_improvement():
    rng, labels = np.random.default_rng(0), np.tile([True, False], 600)
    greedy, photos = 1.5 * labels + rng.standard_normal(1200) - 2, [str(index // 6) for index in range(1200)]
    margins = {"greedy": greedy, "yes-bias": greedy + cross_fitted_bias(labels, greedy, photos).mean(), "same": greedy}
    margins |= {
        "planted bias": greedy + 1.25,
        "timid": greedy - 1,
        "real": greedy + labels + 0.75,
        "noisy": greedy + 1.25 + rng.standard_normal(1200),
    }
    answers = {name: [Response("Yes" if m > 0 else "No", m) for m in values] for name, values in margins.items()}
    asked = [Item("x", 0, "", "?", photo, "", label) for label, photo in zip(labels, photos, strict=True)]
    rows = {
        row.method: row for row in compare(Results("pope", "m", asked, answers, dict.fromkeys(margins, {}), "real"))
    }
    assert rows["planted bias"].against["greedy"]["accuracy"][1] > 0.05
    assert "does not clearly tell true from false better" in rows["planted bias"].verdict
    assert "does harm" in rows["planted bias"].verdict and "does harm" not in rows["same"].verdict
    assert "more false noes" in rows["timid"].verdict and "false noes" not in rows["planted bias"].verdict
    assert "is better than a yes-bias" in rows["real"].verdict
    assert "is worse than a yes-bias" in rows["noisy"].verdict
    assert "is no different from greedy" in rows["same"].verdict


def test_intervals_resample_photos_not_questions():
    def width(photos):
        asked = [Item("x", 0, "", "?", photo, "", True) for photo in photos]
        answers = {"greedy": [Response("No")] * 400, "other": [Response("No")] * 200 + [Response("Yes")] * 200}
        _, low, high = compare(Results("pope", "m", asked, answers, dict.fromkeys(answers, {}), "other"))[1].against[
            "greedy"
        ]["accuracy"]
        return high - low

    assert width(range(400)) == pytest.approx(2 * 1.96 * 0.5 / 400**0.5, rel=0.15)
    assert width(np.arange(400) // 16) == pytest.approx(2 * 1.96 * 0.5 / 25**0.5, rel=0.15)


@pytest.mark.parametrize(
    ("photos", "flipped", "verdict"),
    [(12, 0, "too few to tell"), (12, 2, "too few to tell"), (40, 20, "too few to tell"), (400, 2, "is no different")],
)
def test_a_likeness_is_claimed_only_where_the_photos_can_show_it(photos, flipped, verdict):
    asked = [Item("x", 0, "", "?", photo, "", True) for photo in range(photos)]
    greedy = [Response("Yes"), Response("No")] * (photos // 2)
    answers = {"greedy": greedy, "other": greedy[:flipped][::-1] + greedy[flipped:]}
    assert verdict in compare(Results("pope", "m", asked, answers, dict.fromkeys(answers, {}), "other"))[1].verdict


def test_help_scoring_and_reporting_load_no_torch():
    code = (
        "import sys, ict.cli.main, ict.report.page; assert not {'torch', 'transformers', 'sklearn'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_verdict_tells_when_more_captions_invent_although_the_share_of_mentions_is_the_same():
    asked = [Item("chair", 0, "", "?", index, "", objects=["dog"]) for index in range(60)]
    texts = {"greedy": ["dog cat cat cat", "dog", "dog"] * 20, "spread": ["dog cat"] * 60}
    answers = {name: [Response(text) for text in found] for name, found in texts.items()}
    results = Results("chair", "m", asked, answers, dict.fromkeys(texts, {}), "spread", {"dog": [], "cat": []})
    assert "in more captions" in compare(results)[1].verdict
