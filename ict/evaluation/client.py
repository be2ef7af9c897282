"""Requests to an OpenAI-compatible server. Its key is never part of an error or a reply."""

import base64
import io
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from threading import Event
from typing import Any

from PIL import Image

from ict.errors import IctError, missing_extra

RETRIES = 12  # for a busy server. The client library waits as it is asked to, or else for about a minute in all


def image_part(image: Image.Image, lossless: bool) -> dict[str, Any]:
    """The pixels alone, without the file's metadata."""
    buffer, kind = io.BytesIO(), "png" if lossless else "jpeg"
    Image.frombytes(image.mode, image.size, image.tobytes()).save(buffer, kind, quality=90, compress_level=1)
    url = f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


class Client:
    """For one model. It learns from the server's refusals what options that takes."""

    def __init__(self, endpoint: str, model: str, key_variable: str) -> None:
        try:
            import openai
        except ImportError as error:
            raise missing_extra("endpoint", "An endpoint") from error
        self.openai, self.model = openai, model
        self.key = os.environ.get(key_variable, "").strip()
        if not (self.key.isascii() and self.key.isprintable()):  # the HTTP library's error would quote it
            raise IctError(f"${key_variable} holds characters that cannot be part of a key.")
        # With no key given, the client would send OPENAI_API_KEY to whatever endpoint was named.
        self.client = openai.OpenAI(base_url=endpoint, api_key=self.key or "none", organization="", project="")
        self.rejected: set[str] = set()
        self.stopped = Event()

    def choice(self, messages: list[Any], limit: int, **wanted: Any) -> Any:
        """The greedy reply of up to `limit` tokens. Options that the server refuses are left out."""
        client = self.client  # with the library's few retries, so that a wrong endpoint fails soon
        while not self.stopped.is_set():
            length = "max_completion_tokens" if "max_tokens" in self.rejected else "max_tokens"
            offered = {"temperature": 0, length: limit, **wanted}
            options = {name: value for name, value in offered.items() if name not in self.rejected}
            try:
                return client.chat.completions.create(model=self.model, messages=messages, **options).choices[0]
            except (self.openai.RateLimitError, self.openai.InternalServerError):
                if client is not self.client:
                    raise
                client = self.client.with_options(max_retries=RETRIES)
            except (self.openai.BadRequestError, self.openai.UnprocessableEntityError) as error:
                named = {name for name in options if name in str(error)}
                if not named or "max_completion_tokens" in named:  # a reply is never asked for without a limit
                    raise
                self.rejected |= named
        raise CancelledError

    def hide(self, text: str) -> str:
        return text.replace(self.key, "[key]") if len(self.key) >= 8 else text  # a shorter one is a placeholder

    def each[Job, Result](
        self, ask: Callable[[Job], Result], jobs: Sequence[Job], parallel: int, failure: Callable[[Job, str], str]
    ) -> Iterator[tuple[int, Result]]:
        """Each job's place and result, as they come. `failure` words the error for a job and a reason.

        After a failure no request is started, and the replies to those that are open are still given.
        """
        failures = []

        def attempt(job: Job) -> list[Result]:
            try:
                return [] if self.stopped.is_set() else [ask(job)]
            except (self.openai.OpenAIError, AttributeError, IndexError, TypeError, ValueError) as error:
                failures.append(failure(job, self.hide(str(error))))  # not the error itself, which may quote the key
                self.stopped.set()
            except CancelledError:
                pass
            return []

        pool = ThreadPoolExecutor(parallel)
        try:
            places = {pool.submit(attempt, job): place for place, job in enumerate(jobs)}
            for future in as_completed(places):
                yield from ((places[future], result) for result in future.result())
        finally:
            self.stopped.set()
            pool.shutdown(wait=False, cancel_futures=True)
            self.client.close()
        if failures:
            raise IctError(failures[0])
