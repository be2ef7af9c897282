"""AMBER, against its script's counting written out."""

import json
import random
from collections import Counter, defaultdict

import pytest

import ict
from ict.benchmarks import BENCHMARKS
from ict.runs.files import write_json

TYPES = ["generative", "discriminative-hallucination", "discriminative-relation", "relation"]
TYPES += [f"discriminative-attribute-{part}" for part in ("state", "number", "action")]


def make_amber(root, photos=10):
    """In the release's layout, with a question of each type about each photo."""
    queries, labels = [], []
    for kind in TYPES:
        for number in range(photos):
            truth = "no" if "hallucination" in kind or number % 2 else "yes"
            query = "Describe this image." if kind == "generative" else f"Is there a {kind[-6:]} in this image?"
            queries.append({"id": len(queries) + 1, "image": f"photo{number}.png", "query": query})
            labels.append({"id": len(queries), "type": kind, "truth": ["dog"] if kind == "generative" else truth})
    write_json(root / "data/query/query_all.json", queries)
    write_json(root / "data/annotations.json", labels)
    return labels


def script(labels, responses):
    """Accuracy, precision, recall and F1 by dimension, as percentages with the script's padding and rounding."""
    counts = defaultdict(Counter)
    for row in responses:
        kind, truth = labels[row["id"] - 1]["type"], labels[row["id"] - 1]["truth"]
        if kind == "generative":
            continue
        names = ["existence"] if "hallucination" in kind else kind.split("-")[1:] or ["relation"]
        for name in ["discriminative", *names]:
            said_no = row["response"] == "No"
            counts[name].update(n=1, right=row["response"] == truth.title(), no=truth == "no", said_no=said_no)
            counts[name].update(hits=said_no and truth == "no")
    found = {}
    for name, c in counts.items():
        shares = [("right", "n"), ("hits", "said_no"), ("hits", "no")]
        accuracy, p, r = (round(c[part] / (c[whole] + 0.001) * 100, 1) for part, whole in shares)
        padding = 0.1 if name == "existence" else 0.01
        found[name] = [accuracy, p, r, round(2 * p * r / (p + r + padding), 1)]
    return found


def assert_agree(found, expected):
    assert found.keys() - {"generative"} == expected.keys()
    for name, (*rates, f1) in expected.items():
        ours = [100 * found[name][figure] for figure in ("accuracy", "precision", "recall")]
        assert ours == pytest.approx(rates, abs=0.11 if found[name]["n"] < 100 else 0.051)
        assert 100 * found[name]["official_f1"] == pytest.approx(f1)
        assert 100 * found[name]["f1"] == pytest.approx(f1, abs=0.2)


def test_scores_on_the_real_labels_are_the_scripts(data, tmp_path):
    labels, rng = json.loads((data / "amber/annotations.json").read_text()), random.Random(0)
    replies = ["Yes", "No", "No", "no.", "Not sure"]
    rows = [{"id": one["id"], "response": rng.choice([*replies, str(one["truth"]).title()])} for one in labels]
    rng.shuffle(rows)
    write_json(tmp_path / "a.json", rows)
    found = ict.score_amber(data / "amber", tmp_path / "a.json", official=True)
    assert_agree(found, script(labels, rows))
    assert [found[name]["n"] for name in ("existence", "attribute", "relation")] == [4924, 7628, 1664]


def test_an_evaluation_writes_what_the_script_reads(model, other_photos, tmp_path):
    labels, out = make_amber(tmp_path), tmp_path / "run"
    options = {"model": model, "images": other_photos / "images", "dtype": "float32", "max_new_tokens": 2}
    found = ict.evaluate("amber", tmp_path, suffix=" Yes?", out=out, **options)
    prompts = [item.prompt for item in found.results.items]
    assert set(prompts[:10]) == {"Describe this image."} and all(one.endswith("? Yes?") for one in prompts[10:])
    for folder in out.glob("methods/*/"):
        rows = json.loads((folder / "amber.json").read_text())
        assert [list(row.items())[0] for row in rows] == [("id", key) for key in range(1, 71)]
        assert [row["response"] for row in rows[:10]] == [one.text for one in found.results.responses["greedy"][:10]]
        assert_agree(json.loads((folder / "metrics.json").read_text()), script(labels, rows))
    captions = ict.evaluate("amber", tmp_path, dimension="generative", out=tmp_path / "captions", **options)
    assert list(captions.metrics) == ["generative"]
    assert "positive class" in ict.write_report([out, tmp_path / "captions"], out=tmp_path / "r.html").read_text()


def test_verdicts_are_exact_and_an_unreadable_reply_stays_as_it_is(tmp_path):
    make_amber(tmp_path, photos=3)
    for name, replies in {"a": ["No"] * 3, "b": ["yes, a dog.", "There is no dog.", "Not sure"]}.items():
        write_json(tmp_path / f"{name}.json", [{"id": n, "response": text} for n, text in enumerate(replies, 4)])
    found = ict.compare("amber", [tmp_path, tmp_path / "a.json", tmp_path / "b.json"], out=tmp_path / "run")
    rows = json.loads(BENCHMARKS["amber"].files(found.results, "b")["amber.json"])
    assert [row["response"] for row in rows] == ["Yes", "No", "Not sure"]
    (scores,) = ict.score_amber(tmp_path, tmp_path / "b.json").values()
    assert [scores[name] for name in ("accuracy", "precision", "unparsed", "official_accuracy")] == [1 / 3, 1, 1, 0]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"id": 4}], "lacks 2 of the 3 answers on existence"),
        ([{"id": 0}], "no id 0"),
        ([{"id": 4}, {"id": 4}], "duplicate id"),
        ([{"id": 1}], "no discriminative question"),
        ([{"id": 4, "query": "Is the sky blue?"}], "another question"),
    ],
)
def test_answers_that_do_not_fit_are_refused(rows, message, tmp_path):
    make_amber(tmp_path, photos=3)
    write_json(tmp_path / "a.json", [row | {"response": "No"} for row in rows])
    with pytest.raises(ict.IctError, match=message):
        ict.score_amber(tmp_path, tmp_path / "a.json")
