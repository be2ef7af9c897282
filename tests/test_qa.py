"""`eval qa` and `score qa`."""

import base64
import json

import pyarrow
import pyarrow.parquet
import pytest
from naive import stock_of

import ict
from ict.data.fields import Fields
from ict.data.qa import read_qa
from ict.evaluation.groups import photo_groups
from ict.runs.files import write_lines
from ict.scoring.results import Item, Results

QUIZ = """image,question,answer,A,B,C,category,prediction
a.png,Is there a dog?,no,,,,presence,Yes
a.png,Is there a cat?,no,,,,presence,No.
b.png,Is there a cup?,yes,,,,presence,No
b.png,Is there a car?,yes,,,,presence,Hard to say
c.png,How many?,3,,,,counting,Three cups.
c.png,How many cats?,1,,,,counting,2
d.png,On what?,"['sofa', 'couch']",,,,,The couch.
d.png,Under what?,bed,,,,,It is under a bed.
e.png,Which colour?,B,red,None,,colour,none
"""


@pytest.fixture
def options(model, other_photos, tmp_path):
    images = other_photos / "images"
    return {"model": model, "images": images, "dtype": "float32", "max_new_tokens": 3, "out": tmp_path / "run"}


@pytest.mark.parametrize("spelling", ["PRESENCE", "presence.", "\uff50resence"])
def test_a_category_typed_another_way_is_the_same_category(tmp_path, spelling):
    (tmp_path / "q.csv").write_text(QUIZ.replace("presence", spelling, 1), encoding="utf-8")
    sizes = {name: one["n"] for name, one in ict.score_qa(tmp_path / "q.csv")["categories"].items()}
    assert sizes == {"presence": 4, "counting": 2, "(none)": 2, "colour": 1}


def test_a_mixed_file_is_scored_as_counted_on_paper(tmp_path):
    (tmp_path / "q.csv").write_text(QUIZ)
    found = ict.score_qa(tmp_path / "q.csv")
    whole = {"n": 9, "accuracy": 4 / 9, "false_yes": 1 / 2, "false_no": 1 / 2, "unparsed": 1, "near_misses": 1}
    assert {name: found[name] for name in whole} == whole
    accuracies = {name: one["accuracy"] for name, one in found["categories"].items()}
    assert accuracies == {"presence": 1 / 4, "counting": 1 / 2, "(none)": 1 / 2, "colour": 1}
    assert {name: one["n"] for name, one in found["kinds"].items()} == {
        "yes/no": 4,
        "number": 2,
        "text": 2,
        "choice": 1,
    }


def test_counts_of_one_and_zero_stay_numbers_and_a_copy_of_the_answers_is_refused(tmp_path):
    rows = [{"id": n, "question": "How many?", "answer": n} for n in (0, 1)]
    write_lines(tmp_path / "q.jsonl", rows)
    write_lines(tmp_path / "copy.jsonl", rows)
    write_lines(tmp_path / "a.jsonl", [{"id": n, "text": "1"} for n in (1, 0)])
    assert ict.score_qa(tmp_path / "q.jsonl", tmp_path / "a.jsonl")["accuracy"] == 0.5
    with pytest.raises(ict.IctError, match="may hold the true answers"):
        ict.score_qa(tmp_path / "q.jsonl", tmp_path / "copy.jsonl")


@pytest.mark.parametrize(
    "choices",
    [["x y", "z"], "x y|z", "x y; z", '["x y", "z"]', "['x y' 'z']", {"A": "x y", "B": "z"}, ["A. x y", "B. z"]],
)
def test_choices_in_any_usual_form(choices, tmp_path):
    write_lines(tmp_path / "q.jsonl", [{"image": "a", "question": "Which?", "options": choices, "answer": "z"}])
    (question,) = read_qa(tmp_path / "q.jsonl", Fields()).questions
    assert (question.last_turn, question.key.answers) == ("Which?\nA. x y\nB. z", ("B",))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"choices": ["x", "y"], "answer": 1}, "count from 0 or from 1"),
        ({"choices": ["x", "y"], "answer": "C"}, "neither the letter nor the text"),
        ({"choices": ["B", "A"], "answer": "A"}, "both a letter and an option"),
        ({"choices": "x, y"}, "separated by"),
        ({"A": "x", "B": "", "C": "y"}, "an option is empty"),
        ({"answer": "2,5"}, "decimal point"),
        ({"answer": ["yes", "no"]}, "both yes and no"),
        ({"answer": []}, "no answer"),
        ({"question": [{"role": "tool", "content": "x"}]}, "a turn must be"),
        ({"image": ["photo0.png", "lost.png"]}, "lost.png"),
    ],
)
def test_a_bad_row_is_named_before_any_model_loads(row, message, options, tmp_path):
    write_lines(tmp_path / "q.jsonl", [{"image": "photo0.png", "question": "Which?", "answer": "x"} | row])
    with pytest.raises(ict.IctError, match=f"line 1: .*{message}"):
        ict.evaluate("qa", tmp_path / "q.jsonl", **options | {"model": "never/loaded"})


def test_photos_and_turns_reach_the_model_as_stock_transformers_gives_them(model, options, tmp_path):
    def said(role, *parts):
        photos = {n: {"type": "image", "path": options["images"] / f"photo{n}.png"} for n in range(4)}
        return {"role": role, "content": [photos.get(part) or {"type": "text", "text": part} for part in parts]}

    llava = [("human", "<image>\nWhat is it?"), ("gpt", "A cat."), ("human", "<image>\nAnd this?"), ("gpt", "dog")]
    rows = [
        {"image": ["photo0.png", "photo1.png"], "question": "Which?", "choices": ["dog", "cat"], "answer": "cat"},
        {"image": "photo2.png|photo3.png", "question": [{"from": who, "value": text} for who, text in llava]},
        {"image": "photo1.png", "question": ["Is there a cat?", "Is there a dog?"], "answer": "no"},
        {"image": "photo2.png", "question": "How many? Answer with a digit.", "answer": 2},
        {"image": "photo3.png", "question": "A cup?", "history": [["A dog?", "No"]], "answer": True},
    ]
    write_lines(tmp_path / "q.jsonl", rows)
    found, stock = ict.evaluate("qa", tmp_path / "q.jsonl", whole_answers=True, **options), stock_of(model)

    def reply(*chat):
        return stock.generate(stock.chat_inputs(list(chat)), 3)[0]

    opening, short = said("user", 1, "Is there a cat?"), "\nAnswer with a single word or phrase."
    assert [one.text for one in found.results.responses["greedy"]] == [
        reply(said("user", 0, 1, "Which?\nA. dog\nB. cat\nAnswer with the option's letter.")),
        reply(said("user", 2, "What is it?"), said("assistant", "A cat."), said("user", 3, "And this?" + short)),
        reply(opening, said("assistant", reply(opening)), said("user", "Is there a dog? Please answer yes or no.")),
        reply(said("user", 2, "How many? Answer with a digit.")),
        reply(said("user", 3, "A dog?"), said("assistant", "No"), said("user", "A cup? Please answer yes or no.")),
    ]
    assert found.results.items[1].history == [["user", "What is it?"], ["assistant", "A cat."]]
    metrics = json.loads((options["out"] / "metrics.json").read_text())
    assert metrics["q"] == ict.score_qa(tmp_path / "q.jsonl", options["out"] / "q.answers.jsonl")
    stored = Results.load(options["out"]).responses
    assert [a == b for a, b in zip(stored["greedy"], stored["yes-bias"], strict=True)] == [1, 1, 0, 1, 0]


def test_the_overlap_guard_sees_a_second_photo(fitted, photos, options, tmp_path):
    pair = [str(options["images"] / "photo0.png"), str(photos / "images/photo3.png")]
    write_lines(tmp_path / "q.jsonl", [{"image_1": pair[0], "image_2": pair[1], "question": "Same?", "answer": "no"}])
    for name, path in zip("ab", (options["images"], photos / "images"), strict=True):
        (tmp_path / name).symlink_to(path)
    with pytest.raises(ict.IctError, match=r"(?s)fitted on 1 of these.*photo3.png"):
        ict.evaluate("qa", tmp_path / "q.jsonl", **options | {"steering": fitted, "images": tmp_path})


def test_lists_of_embedded_photos_are_unpacked(photos, tmp_path):
    files = [(photos / f"images/photo{n}.png").read_bytes() for n in (0, 1)]
    row = {"images": [{"bytes": one, "path": None} for one in files], "question": "Same?", "answer": "no"}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "q.parquet")
    listed = [base64.b64encode(one).decode() for one in files]
    (tmp_path / "q.tsv").write_text(f"index\timage\tquestion\tanswer\n0\t{listed}\tSame?\tno\n")
    for name in ("q.parquet", "q.tsv"):
        (question,) = read_qa(tmp_path / name, Fields()).questions
        assert [path.read_bytes() for _, path in question.images] == files


@pytest.mark.parametrize(
    ("rows", "groups"),
    [("ab bc d ef fg h", "001223"), ("ra rb rc ra", "0120"), ("a a a b", "0001"), ("ab ba ab", "000")],
)
def test_rows_that_share_a_photo_are_resampled_together(rows, groups):
    items = [Item("q", 0, "", "", first, "", more_photos=more) for first, *more in rows.split()]
    found = photo_groups(items).tolist()
    assert [found.index(one) for one in found] == [groups.index(one) for one in groups]
