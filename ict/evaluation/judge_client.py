"""Asking a judge behind an OpenAI-compatible endpoint about photos."""

from collections.abc import Iterator

from ict.data.photos import Photo
from ict.errors import IctError
from ict.evaluation.client import Client, image_part

TOKEN_LIMITS = (512, 4096, 16384)  # a reply that is cut short is asked for again with the next; reasoning counts too
PHOTO_SIDE = 1024

Job = tuple[Photo, str]


def replies(endpoint: str, judge: str, key_variable: str, parallel: int, jobs: list[Job]) -> Iterator[tuple[int, str]]:
    """Each job's place and the judge's reply, as they come. A reply that stays empty or cut short is an error."""
    client = Client(endpoint, judge, key_variable)

    def whole_reply(job: Job) -> str:
        image = job[0].open()
        image.thumbnail((PHOTO_SIDE, PHOTO_SIDE))
        message = {"role": "user", "content": [image_part(image, lossless=False), {"type": "text", "text": job[1]}]}
        for limit in TOKEN_LIMITS:
            choice = client.choice([message], limit)
            text = choice.message.content or ""
            if text.strip() and choice.finish_reason not in ("length", "content_filter", "abort", "error"):
                return client.hide(text)
        raise IctError(f"its reply was empty or cut short ({choice.finish_reason}), with up to {limit} tokens allowed.")

    def failure(job: Job, reason: str) -> str:
        advice = f"Check --endpoint, --judge and ${key_variable}; the replies so far are kept."
        return f"The judge did not answer about {job[0].name}: {reason}\n{advice}"

    return client.each(whole_reply, jobs, parallel, failure)
