"""Answers from a model that ict runs itself, for every row of the table."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ict.data.chats import Chat
from ict.decoding.plan import Decoding, Length
from ict.decoding.stored import answer_all
from ict.engine.checkpoint import Checkpoint
from ict.runs.files import digest
from ict.scoring.results import Response
from ict.settings import ModelSettings


class Local:
    def __init__(self, settings: ModelSettings, rows: Mapping[str, Decoding], chats: Sequence[Chat]) -> None:
        self.checkpoint, self.rows, self.chats = Checkpoint.of(settings), dict(rows), chats
        made = [row.method.prepare(self.checkpoint, chats) for row in rows.values()]
        self.identity: dict[str, Any] = self.checkpoint.identity | {"edits": digest(made)}
        self.runtime = self.checkpoint.runtime

    def answer(self, lengths: Sequence[Length], folder: Path) -> tuple[dict[str, list[Response]], dict[str, float]]:
        return answer_all(self.checkpoint, self.rows, self.chats, lengths, folder)
