"""Asking a judge behind an OpenAI-compatible endpoint about photos."""

import base64
import io
import os
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from threading import Event
from typing import Any

from ict.data.photos import Photo
from ict.errors import IctError, missing_extra

RETRIES = 12  # for a busy server. The client library waits as it is asked to, or else for about a minute in all
TOKEN_LIMITS = (512, 4096, 16384)  # a reply that is cut short is asked for again with the next; reasoning counts too
PHOTO_SIDE = 1024


def _message(photo: Photo, prompt: str) -> dict[str, Any]:
    image, buffer = photo.open(), io.BytesIO()
    image.thumbnail((PHOTO_SIDE, PHOTO_SIDE))
    image.save(buffer, "JPEG", quality=90)
    url = "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
    return {
        "role": "user",
        "content": [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": prompt}],
    }


class _Judge:
    """One judge, which learns from the server's refusals what options it takes."""

    def __init__(self, endpoint: str, name: str, key_variable: str) -> None:
        try:
            import openai
        except ImportError as error:
            raise missing_extra("judge", "The judge") from error
        self.openai, self.name, self.key_variable = openai, name, key_variable
        self.key = os.environ.get(key_variable, "").strip()
        if not (self.key.isascii() and self.key.isprintable()):  # the HTTP library's error would quote it
            raise IctError(f"${key_variable} holds characters that cannot be part of a key.")
        # With no key given, the client would send OPENAI_API_KEY to whatever endpoint was named.
        self.client = openai.OpenAI(base_url=endpoint, api_key=self.key or "none", organization="", project="")
        self.rejected: set[str] = set()
        self.stopped = Event()
        self.failure: IctError | None = None

    def reply(self, job: tuple[Photo, str]) -> str:
        """A whole reply. After one failure, no further request is started."""
        try:
            return self._hide(self._whole_reply(_message(*job)))
        except (self.openai.OpenAIError, AttributeError, IndexError, TypeError, ValueError) as error:
            advice = f"Check --endpoint, --judge and ${self.key_variable}; the replies so far are kept."
            message = f"The judge did not answer about {job[0].name}: {self._hide(str(error))}\n{advice}"
            self.failure = self.failure or IctError(message)
            self.stopped.set()
        except CancelledError:
            pass
        raise self.failure or CancelledError  # outside the handler, whose error may quote the key

    def _whole_reply(self, message: dict[str, Any]) -> str:
        for limit in TOKEN_LIMITS:
            choice = self._request(message, limit).choices[0]
            text = choice.message.content or ""
            if text.strip() and choice.finish_reason not in ("length", "content_filter", "abort", "error"):
                return text
        raise IctError(f"its reply was empty or cut short ({choice.finish_reason}), with up to {limit} tokens allowed.")

    def _request(self, message: dict[str, Any], limit: int) -> Any:
        client = self.client  # with the library's few retries, so that a wrong endpoint fails soon
        while not self.stopped.is_set():
            options: dict[str, Any] = {} if "temperature" in self.rejected else {"temperature": 0}
            for name in ("max_tokens", "max_completion_tokens"):
                if name not in self.rejected:
                    options[name] = limit
                    break
            try:
                messages: Any = [message]
                return client.chat.completions.create(model=self.name, messages=messages, **options)
            except (self.openai.RateLimitError, self.openai.InternalServerError):
                if client is not self.client:
                    raise
                client = self.client.with_options(max_retries=RETRIES)
            except (self.openai.BadRequestError, self.openai.UnprocessableEntityError) as error:
                named = {name for name in options if name in str(error)}
                if not named:
                    raise
                self.rejected |= named
        raise CancelledError

    def _hide(self, text: str) -> str:
        return text.replace(self.key, "[key]") if len(self.key) >= 8 else text  # a shorter one is a placeholder


def replies(
    endpoint: str, judge: str, key_variable: str, parallel: int, jobs: list[tuple[Photo, str]]
) -> Iterator[str]:
    """Yield the judge's reply to each job, in order. A reply that stays empty or cut short is an error.

    Args:
        endpoint: The server's URL, usually ending in /v1.
        judge: The model's name there.
        key_variable: The environment variable that holds the key, if one is needed.
        parallel: How many requests may be open at once.
        jobs: Each a photo and a prompt.

    Example:
        texts = list(replies("http://localhost:8000/v1", "judge", "ICT_JUDGE_KEY", 4, jobs))
    """
    asked = _Judge(endpoint, judge, key_variable)
    pool = ThreadPoolExecutor(parallel)
    try:
        yield from pool.map(asked.reply, jobs)
    finally:
        asked.stopped.set()
        pool.shutdown(wait=False, cancel_futures=True)
        asked.client.close()
