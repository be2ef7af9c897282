"""Evaluating a model behind a server on this machine."""

import base64
import io
import json
import math
import subprocess
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image
from server import serve

import ict

pytest.importorskip("openai")
KEY = "sk-not-a-real-key"


def reply(text, likeliest=None):
    top = [{"token": token, "logprob": math.log(p)} for token, p in (likeliest or {}).items()]
    logprobs = {"content": [top[0] | {"top_logprobs": top}]} if top else None
    return 200, {"choices": [{"message": {"content": text}, "finish_reason": "stop", "logprobs": logprobs}]}


def sees_dogs(body):
    if "dog" in body["messages"][-1]["content"][-1]["text"]:
        return reply("Yes.", {" Yes": 0.6, "yes": 0.2, "No": 0.1, "The": 0.05})
    return reply("No.", {"No": 0.9, "The": 0.01})


@contextmanager
def endpoint(respond, seen):
    def handle(request):
        seen.append(json.loads(request.rfile.read(int(request.headers["Content-Length"]))))
        seen[-1]["key"] = request.headers["Authorization"]
        status, value = respond(seen[-1])
        return status, json.dumps(value).encode(), None

    with serve(handle, {"Retry-After-Ms": "1"}) as url:
        yield f"{url}/v1"


@pytest.fixture
def run(other_photos, tmp_path, monkeypatch):
    monkeypatch.setenv("ICT_API_KEY", KEY)
    given = {"images": other_photos / "images", "model": "served", "out": tmp_path / "run"}
    return lambda url, **more: ict.evaluate("pope", other_photos / "questions.jsonl", endpoint=url, **given | more)


def test_answers_and_margins_come_from_the_server_and_no_key_is_stored(run, other_photos, tmp_path):
    with endpoint(sees_dogs, seen := []) as url:
        results = run(url.replace("/v1", f"/{KEY}/v1"), system="Be brief.").results
    for item, response in zip(results.items, results.responses["greedy"], strict=True):
        expected = ("Yes.", math.log(0.8 / 0.1)) if "dog" in item.prompt else ("No.", math.log(0.01 / 0.9))
        assert (response.text, response.margin) == (expected[0], pytest.approx(expected[1]))
    assert "yes-bias" in results.methods and len(seen) == 40
    assert {(body["model"], body["temperature"], body["key"]) for body in seen} == {("served", 0, f"Bearer {KEY}")}
    system, user = seen[0]["messages"]
    sent = Image.open(io.BytesIO(base64.b64decode(user["content"][0]["image_url"]["url"].partition(",")[2])))
    assert system == {"role": "system", "content": "Be brief."}
    assert any(np.array_equal(sent, Image.open(path)) for path in other_photos.glob("images/*"))
    ict.write_report(tmp_path / "run", out=tmp_path / "report.html")
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


def test_a_server_without_log_probabilities_gives_answers_alone(run):
    def respond(body):
        return (400, {"error": {"message": "top_logprobs is unknown"}}) if "logprobs" in body else reply("Yes")

    with endpoint(respond, []) as url:
        found = run(url)
    assert [*found.results.methods] == ["greedy"]
    assert (found.metrics["questions"]["false_yes"], found.metrics["questions"]["auroc"]) == (1, None)


def test_requests_are_concurrent_retried_and_never_paid_for_twice(run):
    seen, together, state = [], threading.Barrier(4, timeout=30), {"broken": True}

    def respond(body):
        number = next(index for index, one in enumerate(seen) if one is body)
        if number < 4:
            together.wait()
            return 429, {"error": {"message": "slow down"}}
        return (
            (401, {"error": {"message": f"Wrong key {KEY}"}}) if number >= 24 and state["broken"] else sees_dogs(body)
        )

    with endpoint(respond, seen) as url:
        with pytest.raises(ict.IctError, match=r"Wrong key \[key\]"):
            run(url)
        state["broken"], before = False, len(seen)
        run(url)
    assert len(seen) - before == 40 - 20


def test_later_turns_carry_the_servers_earlier_answers(other_photos, tmp_path):
    (tmp_path / "q.jsonl").write_text(json.dumps({"question_id": 1, "image": "photo0.png", "text": ["One?", "Two?"]}))
    with endpoint(lambda body: reply(f"after {len(body['messages'])}"), seen := []) as url:
        options = {"images": other_photos / "images", "model": "served", "endpoint": url, "out": tmp_path / "run"}
        (response,) = ict.evaluate("open", tmp_path / "q.jsonl", **options).results.responses["greedy"]
    assert (response.earlier, response.text) == (("after 1",), "after 3") and "logprobs" not in seen[0]
    assert seen[1]["messages"][1] == {"role": "assistant", "content": "after 1"}


@pytest.mark.parametrize("option", [{"steering": "smolvlm-256m"}, {"contrast": "noise"}, {"tiles": False}])
def test_an_option_that_could_not_reach_the_server_is_refused(run, option):
    with pytest.raises(ict.IctError, match=f"{[*option][0]} cannot reach"):
        run("http://127.0.0.1:9/v1", **option)


def test_two_runs_are_compared_answer_by_answer_and_torch_is_never_imported(run, other_photos, tmp_path):
    questions = other_photos / "questions.jsonl"
    with endpoint(lambda body: reply("No"), []) as url:
        call = f"ict.evaluate('pope', '{questions}', images='{other_photos}', model='m', endpoint='{url}', out='no')"
        code = f"import ict, sys; {call}; assert 'torch' not in sys.modules"
        subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    with endpoint(sees_dogs, []) as url:
        run(url)
    files = [tmp_path / name / "questions.answers.jsonl" for name in ("no", "run")]
    rows = ict.compare("pope", [questions, *files], out=tmp_path / "compared").rows
    assert [row.figures["changed"] for row in rows] == [0, questions.read_text().count("dog")]
