"""Answers from a model behind an OpenAI-compatible server. No weights are loaded."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import batched, chain, zip_longest
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from ict.benchmarks.settings import EvalSettings
from ict.data.chats import Chat, Message
from ict.data.photos import Photo
from ict.decoding.plan import Length
from ict.errors import IctError
from ict.evaluation.client import Client, image_part
from ict.runs import journal
from ict.runs.files import digest
from ict.scoring.results import GREEDY, Response
from ict.settings import host_of

LIKELIEST = 20  # tokens whose log-probabilities are asked for, which is the most that servers allow
LOSSLESS_PIXELS = 4_000_000  # a larger photo goes as a JPEG, since servers limit a request's size

Job = tuple[Chat, int]  # with the most tokens that its answer may have


def margin_of(logprobs: Any) -> float | None:
    """The log-odds of yes against no at the first token. A side that is not listed counts as the least that is."""
    listed = logprobs.content[0].top_logprobs if logprobs and logprobs.content else None
    values = [(one.token.strip(" Ġ▁").lower(), one.logprob) for one in listed or () if one.logprob is not None]
    if not values:
        return None
    least = min(value for _, value in values)
    yes, no = ([value for token, value in values if token == word] or [least] for word in ("yes", "no"))
    return float(np.logaddexp.reduce(yes) - np.logaddexp.reduce(no))


def _interleaved(jobs: Sequence[Job], lanes: int) -> list[Job]:
    """Requests that are open together show different photos, so that a server can cache each photo once."""
    by_photos = defaultdict(list)
    for job in dict.fromkeys(jobs):
        by_photos[tuple(view.photo.digest for view in job[0].views)].append(job)
    turns = (chain(*zip_longest(*together)) for together in batched(by_photos.values(), lanes))
    return list(filter(None, chain(*turns)))


class Served:
    """The server's greedy answers, as the table's one row."""

    def __init__(self, settings: EvalSettings, chats: Sequence[Chat], margins: bool) -> None:
        self.settings, self.chats, self.margins = settings, chats, margins
        self.identity: dict[str, Any] = {"model": settings.model, "endpoint": host_of(settings.endpoint)}
        self.runtime = [urlsplit(settings.endpoint or "").path]

    def answer(self, lengths: Sequence[Length], folder: Path) -> tuple[dict[str, list[Response]], dict[str, float]]:
        jobs = [(chat, length.max_new_tokens) for chat, length in zip(self.chats, lengths, strict=True)]
        return {GREEDY: _answers(self.settings, jobs, self.margins, folder)}, {}


def _answers(settings: EvalSettings, jobs: Sequence[Job], margins: bool, folder: Path) -> list[Response]:
    """Each is stored as it comes. `margins` asks for log-probabilities."""
    wanted = {"logprobs": True, "top_logprobs": LIKELIEST} if margins else {}

    @lru_cache(2 * settings.parallel)
    def shown(photo: Photo) -> dict[str, Any]:
        return image_part(photo.open(), lossless=photo.size[0] * photo.size[1] <= LOSSLESS_PIXELS)

    def sent(message: Message) -> dict[str, Any]:
        parts = [{"type": "text", "text": one} if isinstance(one, str) else shown(one.photo) for one in message.parts]
        return {"role": message.role, "content": parts if message.role == "user" else message.text}

    def failure(job: Job, reason: str) -> str:
        advice = f"Check --endpoint, --model and ${settings.key_variable}; the answers so far are kept."
        return f"The server did not answer {job[0].questions[-1][:60]!r}: {reason}\n{advice}"

    def work(todo: list[Job]) -> Iterator[tuple[int, dict[str, Any]]]:
        client = Client(settings.endpoint or "", settings.model, settings.key_variable)

        def answer(job: Job) -> dict[str, Any]:
            (chat, limit), earlier = job, list[str]()
            while True:
                choice = client.choice([*map(sent, chat.messages)], limit, **wanted)
                text = client.hide(choice.message.content or "").strip()
                if choice.finish_reason in ("abort", "error"):
                    raise IctError(f"it broke its answer off ({choice.finish_reason}).")
                if choice.finish_reason == "length" and not text:
                    raise IctError(f"it wrote nothing in {limit} tokens. If it reasons first, raise --max-new-tokens.")
                if not chat.follow_ups:
                    return Response(text, margin_of(choice.logprobs), earlier=tuple(earlier)).to_json()
                chat = chat.continued(text)
                earlier.append(text)

        return client.each(answer, todo, settings.parallel, failure)

    keys = {job: digest(job[0].content, job[1], margins) for job in _interleaved(jobs, settings.parallel)}
    done = journal.complete_unordered(folder, {key: job for job, key in keys.items()}, work, "Asking the server")
    return [Response.from_json(done[keys[job]]) for job in jobs]
