"""Every row's response to every question, in batches that are kept as they finish."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ict.data.chats import Chat
from ict.decoding.answering import Answerer, Cost, batches_of
from ict.decoding.plan import Decoding, Length
from ict.engine.checkpoint import Checkpoint
from ict.runs import journal
from ict.runs.files import digest
from ict.scoring.results import Response


def answer_all(
    checkpoint: Checkpoint, rows: dict[str, Decoding], chats: Sequence[Chat], lengths: Sequence[Length], folder: Path
) -> tuple[dict[str, list[Response]], dict[str, float]]:
    """The responses by row, and each row's milliseconds a token on the answers that were generated whole."""
    found: dict[tuple[str, Chat, Length], Response] = {}
    costs = {name: Cost() for name in rows}
    for length in sorted(set(lengths)):

        def work(todo: list[list[Chat]], length: Length = length) -> Iterator[Any]:
            answerer = Answerer(checkpoint.engine, list(rows.values()), *length)
            for by_row in answerer(todo):
                yield [
                    {"responses": [response.to_json() for response in responses], **vars(decoder.cost)}
                    for decoder, responses in zip(answerer.decoders, by_row, strict=True)
                ]

        batches = batches_of(
            [chat for chat, own in zip(chats, lengths, strict=True) if own == length], length.first_token
        )
        keys = [digest(length, [chat.content for chat in batch]) for batch in batches]
        done = journal.complete(folder, dict(zip(keys, batches, strict=True)), work, "Answering")
        for key, batch in zip(keys, batches, strict=True):
            for name, row in zip(rows, done[key], strict=True):
                for chat, response in zip(batch, row["responses"], strict=True):
                    found[name, chat, length] = Response.from_json(response)
                if not length.first_token:  # first tokens come from a pass that all rows share
                    costs[name].seconds += row["seconds"]
                    costs[name].tokens += row["tokens"]
    responses = {name: [found[name, *asked] for asked in zip(chats, lengths, strict=True)] for name in rows}
    return responses, {name: 1e3 * cost.seconds / cost.tokens for name, cost in costs.items() if cost.tokens}
