"""The judge's client, against a server on this machine."""

import json
import time
import traceback
from contextlib import contextmanager

import pytest
from server import serve

from ict import IctError
from ict.data.photos import read_photo
from ict.evaluation.judge_client import replies

pytest.importorskip("openai")
KEY = "sk-not-a-real-key"


@contextmanager
def serve_chat(respond, seen):
    """`respond(body)` gives a status and a JSON value. Each request's body and key are added to `seen`."""

    def reply(request):
        body = json.loads(request.rfile.read(int(request.headers["Content-Length"])))
        body |= {"prompt": body["messages"][0]["content"][1]["text"], "key": request.headers["Authorization"]}
        seen.append(body)
        status, value = respond(body)
        return status, json.dumps(value).encode(), None

    with serve(reply, {"Retry-After-Ms": "1"}) as url:
        yield f"{url}/v1"


def says(text, reason="stop"):
    return 200, {"choices": [{"message": {"content": text}, "finish_reason": reason}]}


def fails(status, message):
    return status, {"error": {"message": message}}


@pytest.fixture
def seen():
    return []


@pytest.fixture
def ask(photos, seen, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    photo = read_photo(photos / "images/photo0.png")

    def run(respond, count=1, parallel=1):
        with serve_chat(respond, seen) as url:
            found = sorted(replies(url, "judge", "JUDGE_KEY", parallel, [(photo, str(job)) for job in range(count)]))
        return [reply for _, reply in found]

    return run


def test_replies_come_with_the_places_of_their_jobs(ask, seen):
    def respond(body):
        time.sleep(0.1 * (body["prompt"] == "0"))
        return says(body["prompt"])

    assert ask(respond, 6, 3) == list("012345")
    assert {(body["temperature"], body["key"]) for body in seen} == {(0, f"Bearer {KEY}")}


def test_a_reasoning_model_is_asked_without_the_options_that_it_rejects(ask, seen):
    def respond(body):
        if "max_tokens" in body:
            return fails(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        if "temperature" in body:
            return fails(400, "Unsupported value: 'temperature' does not support 0 with this model.")
        return says("whole") if body["max_completion_tokens"] > 2000 else says("", "length")

    assert ask(respond, 3) == ["whole"] * 3
    assert sum("temperature" in body for body in seen) == 2


def test_no_request_goes_without_a_limit(ask, seen):
    with pytest.raises(IctError, match="too large"):
        ask(lambda body: fails(400, "'max_tokens' or 'max_completion_tokens' is too large"))
    assert all(body.keys() & {"max_tokens", "max_completion_tokens"} for body in seen)


@pytest.mark.parametrize("reply", [says("Accuracy: 7 3\nDetail: 5 1", "length"), says(" "), says(None)])
def test_a_reply_that_is_cut_short_or_empty_is_never_given(ask, reply):
    with pytest.raises(IctError, match="empty or cut short"):
        ask(lambda body: reply)


def test_a_busy_server_is_waited_for(ask):
    responses = iter([fails(429, "slow down")] * 6 + [fails(503, "restarting"), says("at last")])
    assert ask(lambda body: next(responses)) == ["at last"]


def test_a_server_that_stays_down_ends_the_run(ask):
    with pytest.raises(IctError, match="restarting"):
        ask(lambda body: fails(503, "restarting"))


def test_an_error_cancels_the_pending_requests_and_hides_the_key(ask, seen):
    with pytest.raises(IctError, match=r"Wrong key \[key\]") as caught:
        ask(lambda body: fails(401, f"Wrong key {KEY}"), 40, 2)
    assert len(seen) <= 2 and KEY not in "".join(traceback.format_exception(caught.value))


def test_the_key_is_hidden_in_replies_and_no_other_key_is_sent(ask, seen, monkeypatch):
    assert ask(lambda body: says(body["key"])) == ["Bearer [key]"]
    monkeypatch.delenv("JUDGE_KEY")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert ask(lambda body: says(body["key"])) == ["Bearer none"]
