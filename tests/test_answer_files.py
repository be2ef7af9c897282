"""Other tools' question, answer and caption files give their right score, or a refusal that names the option."""

import base64
import csv
import io
import json

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from typer.testing import CliRunner

import ict
from ict.cli.main import app
from ict.data.answers import read_answers
from ict.data.fields import Fields
from ict.data.mme import HALLUCINATION, read_mme
from ict.data.photos import read_photo
from ict.data.prompts import with_instruction
from ict.data.questions import read_questions
from ict.scoring.mme import MmeScores
from ict.scoring.parsing import parse
from ict.scoring.yes_no import NEITHER, NO, YES

TEXTS = [f"Is there a {name} in the image?" for name in ("dog", "cat", "cup", "car", "fork")]
LABELS = ["yes", "no", "yes", "no", "yes"]
REPLIES = ["Yes", "No", "No", "Yes", "Yes"]  # three of five are right
IMAGES = ["a.jpg", "a.jpg", "b.jpg", "b.jpg", "c.jpg"]
IDS = [1, 2, 3, 4, 5]


def table(path, **columns):
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    lines = [list(columns), *(list(row.values()) for row in rows)]
    if path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for line in lines:
            book.active.append(line)
        book.save(path)
    elif path.suffix in (".csv", ".tsv"):
        with path.open("w", newline="") as file:
            csv.writer(file, delimiter="," if path.suffix == ".csv" else "\t").writerows(lines)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def asked(tmp_path):
    return table(tmp_path / "q.jsonl", question_id=IDS, image=IMAGES, text=TEXTS, label=LABELS)


@pytest.mark.parametrize(
    "reply", ["prediction", "response", "output", "pred", "Model Answer", "generated_text", "text"]
)
def test_the_label_is_never_read_as_the_reply(asked, tmp_path, stderr, reply):
    path = table(tmp_path / "a.jsonl", question_id=IDS, question=TEXTS, answer=LABELS, **{reply: REPLIES})
    assert ict.score_pope(asked, path)["accuracy"] == 0.6
    assert f"reply from {reply.lower().replace(' ', '_')!r}" in stderr()


@pytest.mark.parametrize("reply", ["model_answer", "pred", "answer", "llava_7b"])
def test_the_question_is_never_read_as_the_reply(asked, tmp_path, reply):
    path = table(tmp_path / "a.jsonl", question_id=IDS, text=TEXTS, label=LABELS, **{reply: REPLIES})
    assert ict.score_pope(asked, path)["accuracy"] == ict.score_pope(path)["accuracy"] == 0.6


@pytest.mark.parametrize(
    ("columns", "right"),
    [
        ({"prediction": REPLIES, "response": LABELS}, "prediction"),
        ({"text": ["dog", "cat", "cup", "car", "fork"], "answer": REPLIES}, "answer"),
        ({"answer": LABELS, "llava_7b": REPLIES}, "llava_7b"),
        ({"label": LABELS, "answer": REPLIES, "output": ["No"] * 5}, "answer"),
    ],
)
def test_two_readings_are_refused_and_an_option_settles_them(asked, tmp_path, columns, right):
    path = table(tmp_path / "a.jsonl", question_id=IDS, **columns)
    with pytest.raises(ict.IctError, match="--reply-field"):
        ict.score_pope(asked, path)
    result = CliRunner().invoke(app, ["score", "pope", str(asked), str(path), "--reply-field", right, "--json"])
    assert json.loads(result.stdout)["accuracy"] == 0.6


def test_a_question_file_is_not_taken_for_perfect_answers(asked, tmp_path):
    for path in (asked, table(tmp_path / "hub.jsonl", question_id=IDS, question=TEXTS, answer=LABELS)):
        with pytest.raises(ict.IctError, match="--reply-field"):
            ict.score_pope(path, path)


def test_two_labels_or_two_questions_need_an_option(tmp_path):
    path = table(tmp_path / "q.csv", image=IMAGES, text=TEXTS, question=TEXTS[::-1], label=LABELS, gt=REPLIES)
    with pytest.raises(ict.IctError, match="--question-field"):
        read_questions(path)
    with pytest.raises(ict.IctError, match="--label-field"):
        read_questions(path, fields=Fields(question="text"))
    with pytest.raises(ict.IctError, match="no field 'gold'"):
        read_questions(path, fields=Fields(question="text", label="gold"))
    found = read_questions(path, fields=Fields(question="text", label="GT"))["q"]
    assert [question.label for question in found] == [reply == "Yes" for reply in REPLIES]


def test_a_csv_without_ids_is_numbered(tmp_path):
    found = read_questions(table(tmp_path / "q.csv", image=IMAGES, question=TEXTS, answer=LABELS))["q"]
    assert [(q.id, q.image, q.text, q.label) for q in found][1] == (2, "a.jpg", TEXTS[1], False)


@given(order=st.permutations(range(5)), id_field=st.sampled_from([None, "index", "doc_id"]))
def test_rows_without_ids_find_their_questions_in_any_order(tmp_path_factory, order, id_field):
    folder = tmp_path_factory.mktemp("rows")
    asked = table(folder / "q.jsonl", question_id=IDS, image=IMAGES, text=TEXTS, label=LABELS)
    columns = {"question": [f"{TEXTS[i]} One word." for i in order], "answer": [REPLIES[i] for i in order]}
    path = table(folder / "a.jsonl", **columns, **({id_field: range(5)} if id_field else {}))
    assert ict.score_pope(asked, path).items() >= {"accuracy": 0.6, "yes_ratio": 0.6}.items()


def test_repeated_questions_without_ids_pair_by_order_only_if_every_row_agrees(tmp_path):
    texts = [TEXTS[0], TEXTS[1]] * 2 + [TEXTS[0]]
    asked, path = table(tmp_path / "q.jsonl", id=IDS, image=IMAGES, text=texts, label=LABELS), tmp_path / "a.jsonl"
    assert ict.score_pope(asked, table(path, question=texts, answer=REPLIES))["accuracy"] == 0.6
    for columns, why in [
        ({"question": texts[:4], "answer": REPLIES[:4]}, "one row, in order"),
        ({"question": sorted(texts), "answer": REPLIES}, "line 1 answers"),
        ({"answer": REPLIES}, "--id-field"),
    ]:
        with pytest.raises(ict.IctError, match=why):
            ict.score_pope(asked, table(path, **columns))


@pytest.mark.parametrize("nested", ["doc", "pope_accuracy"])
def test_lmms_evals_log_of_several_splits(asked, tmp_path, nested):
    path = table(
        tmp_path / "samples.jsonl",
        doc_id=range(10),
        target=LABELS * 2,
        resps=[[["ignored"]]] * 10,
        filtered_resps=[["No"]] * 5 + [[reply] for reply in REPLIES],
        input=[f"{text}\nAnswer with a single word." for text in TEXTS[::-1] + TEXTS],
        **{nested: [{"question_id": str(key), "prediction": "no"} for key in IDS * 2]},
    )
    assert ict.score_pope(asked, path)["accuracy"] == 0.6


@pytest.mark.parametrize("suffix", ["xlsx", "tsv", "csv"])
def test_vlmevalkits_table_is_its_own_question_file(asked, tmp_path, suffix):
    category = ["random,popular", "random", "popular", "popular", "random"]
    columns = {"index": range(5), "question": TEXTS, "answer": LABELS, "category": category, "prediction": REPLIES}
    path = table(tmp_path / f"model_POPE.{suffix}", **columns)
    assert ict.score_pope(path).items() >= {"n": 6, "accuracy": 4 / 6}.items()
    assert ict.score_pope(path, path, split="random").items() >= {"n": 3, "accuracy": 1}.items()
    assert ict.score_pope(asked, path)["accuracy"] == 0.6


def test_base64_photos_are_unpacked_into_the_bounded_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ICT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("ICT_CACHE_GB", "0")
    for seed in (0, 1):
        pixels, file = np.random.default_rng(seed).integers(0, 256, (250, 250, 3), np.uint8), io.BytesIO()
        Image.fromarray(pixels).save(file, "PNG")
        columns = {"index": [7, 8], "image": [base64.b64encode(file.getvalue()).decode(), 7], "category": ["count"] * 2}
        path = table(tmp_path / "MME.tsv", **columns, question=TEXTS[:2], answer=LABELS[:2])
        first, second = read_mme([path])["count"]
        assert first.path == second.path and np.array_equal(read_photo(first.path).open(), pixels)
        assert list((tmp_path / "cache/photos").iterdir()) == [first.path]
        del first, second


def test_a_reply_may_repeat_its_question(asked, tmp_path):
    texts = [f"{text} Let me look. The answer is {reply}." for text, reply in zip(TEXTS, REPLIES, strict=True)]
    assert ict.score_pope(asked, table(tmp_path / "a.jsonl", question_id=IDS, text=texts))["accuracy"] == 0.6


def test_numbers_as_replies_are_verdicts(tmp_path):
    path = table(tmp_path / "a.csv", id=[1, 2], pred=[1, 0])
    assert [answer.text for answer in read_answers(path).answers] == ["Yes", "No"]


@pytest.mark.parametrize(
    ("verdict", "texts"),
    [
        (YES, ["I checked every corner. The answer is yes.", "<think>No dog? Wait, there.</think>\nYes"]),
        (
            YES,
            [
                "No cat is near. **Final answer:** Yes",
                "Assistant: Yes",
                "I see fur.\n\nAnswer: 'yes'",
                "So: \\boxed{\\text{Yes}}",
            ],
        ),
        (YES, ["It has a tail. Therefore, yes, it is a dog.", "Yes, there is. No other animal is shown."]),
        (YES, ["Yes\nQuestion: Is there a cat? Answer: No", "Yes. If you mean a wolf, the answer is no."]),
        (
            YES,
            [
                "是的。",
                "是",
                "有。",
                "对，图中有一只狗。",
                "图片中有一只狗。",
                "我看到了狗，所以答案是肯定的。",
                "答案：是",
            ],
        ),
        (NO, ["There is a table. So the answer is no.", "Yes is tempting.</think>No", "I looked twice.\nNo."]),
        (NO, ["<think>yes?</think><answer>no</answer>", "Answer: yes. Wait. Final answer: no", '{"answer": "no"}']),
        (NO, ["Based on the photo, no, there is none.", "It is a fox, so I would say no.", "圖中沒有狗。"]),
        (NO, ["There is a rug. Thus, there is no dog in the image.", "The answer is no because it is a fox."]),
        (
            NO,
            [
                "不是。",
                "否",
                "没有。",
                "不，图中没有狗。",
                "图片中没有狗。",
                "答案是否定的。",
                "答案是：不是",
                "图中没有dog",
            ],
        ),
        (NEITHER, ["<think>Yes, it may be", "The answer is yes or no.", "Yes/No", "Yes. No.", "No idea."]),
        (NEITHER, ["I am not sure if the answer is yes.", "Answer: yes. Answer: no.", "Look. The answer is not clear"]),
        (NEITHER, ["There is a rug. There is no dog.", "I looked. The answer is no longer visible."]),
        (
            NEITHER,
            [
                "不确定。",
                "无法判断。",
                "是否有狗？",
                "有可能。",
                "对不起，我看不清。",
                "没有足够的信息。",
                "图中有没有狗",
            ],
        ),
    ],
)
def test_the_verdict_after_reasoning_and_in_chinese(verdict, texts):
    assert {text: parse(text) for text in texts} == dict.fromkeys(texts, verdict)


@given(st.text())
def test_reasoning_never_changes_the_verdict(thought):
    assert parse(f"<think>{thought}</think> No.") == NO


def test_an_instruction_is_added_once():
    for ending in (
        "\nReply with one word.",
        " Please answer yes or no.",
        "\nAnswer the question using a single word or phrase.",
        " Yes or no?",
        " (yes/no)",
        " Answer with 'Yes' or 'No'. Do not explain.",
        "请回答是或否。",
    ):
        assert with_instruction(TEXTS[0] + ending, " Say yes or no.") == TEXTS[0] + ending
    for question in (TEXTS[0], "Does the sign say stop?", "Is there one word on the sign?", "Is the answer sheet red?"):
        assert with_instruction(question, " Say yes or no.") == f"{question} Say yes or no."


@pytest.mark.parametrize(
    "columns",
    [
        {"text": [["A?", "B?"]]},
        {
            "conversations": [
                [{"from": f, "value": v} for f, v in (("human", "<image>\nA?"), ("gpt", "x"), ("human", "B?"))]
            ]
        },
        {"messages": [[{"role": "user", "content": [{"type": "image"}, {"text": text}]} for text in ("A?", "B?")]]},
    ],
)
def test_a_list_of_turns_is_a_conversation(tmp_path, columns):
    path = table(tmp_path / "q.jsonl", image=["a.jpg"], label=["yes"], **columns)
    (question,) = read_questions(path, labelled=False)["q"]
    assert (question.text, question.turns) == ("A?", ("A?", "B?"))
    with pytest.raises(ict.IctError, match="2 turns share one label"):
        read_questions(path)


@pytest.mark.parametrize(
    ("name", "content", "why"),
    [
        ("q.csv", "image,question,answer\na.jpg,Un café?,yes".encode("latin-1"), "UTF-8"),
        ("q.jsonl", rb'{"image": "a.jpg", "text": "Caf\udce9?", "label": "no"}', "Unicode"),
        ("q.xlsx", b"index,question", "Excel"),
        ("q.parquet", b"PAR1", "parquet"),
    ],
)
def test_a_damaged_question_file_gives_a_message(tmp_path, name, content, why):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ict.IctError, match=why):
        read_questions(tmp_path / name)


anything = st.recursive(
    st.none() | st.booleans() | st.integers(0, 3) | st.sampled_from(["", "yes", "Is it?", "a.jpg", "user"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["role", "bytes", "path"]), inner),
    max_leaves=3,
)


@given(st.lists(st.fixed_dictionaries(dict.fromkeys(("id", "image", "text", "label", "pred"), anything)), max_size=3))
def test_any_values_give_a_score_or_a_message(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("any") / "q.json"
    path.write_text(json.dumps(rows))
    try:
        assert ict.score_pope(path)["n"] == len(rows)
    except ict.IctError as error:
        assert "q.json" in str(error)


def test_mme_has_no_total_for_an_incomplete_group(tmp_path):
    for name in HALLUCINATION[:3]:
        (tmp_path / f"{name}.txt").write_text("a.png\tA?\tYes\tYes\na.png\tB?\tNo\tYes\n")
    assert ict.score_mme(tmp_path) == {"existence": 50, "count": 50, "position": 50, "unparsed": 0}
    (tmp_path / "color.txt").write_text("a.png\tA?\tYes\tYes\na.png\tB?\tNo\tNo\n")
    assert ict.score_mme(tmp_path)["hallucination"] == 350 and "perception" not in ict.score_mme(tmp_path)
    assert MmeScores(["count"] * 2 + ["OCR"] * 2, ["a"] * 4, np.array([True, True, True, False])).total() == 250


def test_mme_from_the_harnesses_logs(tmp_path):
    texts, labels, replies, photos = TEXTS[:4], LABELS[:4], REPLIES[:4], [f"count/{name}" for name in IMAGES[:4]]
    kit = {"index": range(4), "category": ["count"] * 4, "image_path": photos, "question": texts, "answer": labels}
    about = [{"question_id": photo, "category": "count"} for photo in photos]
    lmms = {"doc_id": range(4), "input": texts, "target": labels, "mme_perception_score": about}
    assert ict.score_mme(table(tmp_path / "a.xlsx", **kit, prediction=replies))["count"] == 100
    assert ict.score_mme(table(tmp_path / "a.jsonl", **lmms, filtered_resps=replies))["count"] == 100
