"""The judge, against a server on this machine."""

import json

import pytest
from server import serve

import ict
from ict.evaluation.judge import read_scores

KEY = "sk-not-a-real-key"


@pytest.mark.parametrize(
    ("reply", "scores"),
    [
        ("Accuracy: 7 3\nDetail: 5 6", [[7, 5], [3, 6]]),
        ("**Accuracy:** 7/10, 3/10\nDetailedness: 5.5 6", [[7, 5.5], [3, 6]]),
        ("Accuracy: 70 3\nDetail: 5 6", None),
        ("Both are fine", None),
    ],
)
def test_reading_a_judges_reply(reply, scores):
    assert read_scores(reply) == scores


def test_the_judge_sees_both_orders_and_its_key_is_never_written(other_photos, tmp_path, monkeypatch):
    pytest.importorskip("openai")
    monkeypatch.setenv("ICT_JUDGE_KEY", KEY)
    for name in ("plain", "good"):
        rows = [
            {"question_id": i, "image": f"photo{i}.png", "prompt": f"Describe {i}.", "text": f"{name} text"}
            for i in range(10)
        ]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    seen = []

    def respond(request):
        picture, words = json.loads(request.rfile.read(int(request.headers["Content-Length"])))["messages"][0][
            "content"
        ]
        seen.append((request.headers["Authorization"], picture["image_url"]["url"][:15]))
        first, second = (8, 4) if "[Answer 1]\ngood" in words["text"] else (4, 8)  # and it likes the first by a point
        reply = f"I got {KEY}" if "Describe 0" in words["text"] else f"Accuracy: {first + 1} {second}\nDetail: 5 5"
        return 200, json.dumps({"choices": [{"message": {"content": reply}}]}).encode(), None

    with serve(respond) as url:
        options = {"images": other_photos / "images", "endpoint": url, "judge": "j", "out": tmp_path / "run"}
        for _ in range(2):
            result = ict.evaluate("judge", [tmp_path / "plain.jsonl", tmp_path / "good.jsonl"], **options)
        assert seen == [(f"Bearer {KEY}", "data:image/jpeg")] * 20
        monkeypatch.delenv("ICT_JUDGE_KEY")
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        ict.evaluate(
            "judge", [tmp_path / "plain.jsonl", tmp_path / "good.jsonl"], **options | {"out": tmp_path / "again"}
        )
        assert seen[-1][0] == "Bearer none"
    assert [(row.method, row.figures["judged_accuracy"], row.figures["unreadable"]) for row in result.rows] == [
        ("plain", 4.5, 2),
        ("good", 8.5, 2),
    ]
    assert not any(KEY.encode() in path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file())
    assert "Judged answers" in ict.write_report(tmp_path / "run", out=tmp_path / "r.html").read_text()
