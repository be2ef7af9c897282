"""The options and the files of `caption`. Captions stay on disk, so their number does not decide the memory used."""

import json
import os
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from ict.decoding.settings import AskSettings
from ict.errors import IctError
from ict.runs.files import file_digest, lines_text, read_json, write_json
from ict.runs.folder import changed_inputs
from ict.runs.outputs import EARLIER, Destination
from ict.settings import CAPTION_PROMPT, MAX_PROMPT_CHARACTERS, option


class CaptionSettings(AskSettings):
    images: Path = Field(description="Folder of photos; subfolders are searched.")
    out: Path = Field(description="The .jsonl file to write: a row for each photo, with `image` and `text`.")
    prompt: str = option(CAPTION_PROMPT, "What the model is asked.", min_length=1, max_length=MAX_PROMPT_CHARACTERS)
    replace: bool = option(False, "Move a file that was edited or made otherwise to earlier/, instead of stopping.")


@dataclass(frozen=True)
class Captions:
    """What `ict.caption` did."""

    path: Path
    count: int  # rows in the file
    new: int  # those that no earlier call had made
    skipped: dict[str, str]  # by photo, why it has no row


def skipped_file(out: Path) -> Path:
    return out.with_suffix(".skipped.jsonl")


def work_folder(out: Path) -> Path:
    return out.with_name(f".{out.name}.work")


class CaptionJournal:
    """Finished captions by key, in the lines of `ict.runs.journal`. Only their places are held in memory."""

    def __init__(self, folder: Path) -> None:
        self._own = folder / f"{uuid.uuid4().hex}.jsonl"
        self._places: dict[str, tuple[Path, int]] = {}
        for part in sorted(folder.glob("*.jsonl")):
            with part.open("rb") as lines:
                start = 0
                for line in lines:
                    with suppress(ValueError):  # torn by a kill or a full disk, so that photo is done again
                        self._places[json.loads(line)[0]] = (part, start)
                    start += len(line)

    def __contains__(self, key: str) -> bool:
        return key in self._places

    def __getitem__(self, key: str) -> str:
        part, start = self._places[key]
        with part.open("rb") as lines:
            lines.seek(start)
            return json.loads(lines.readline())[1]

    def add(self, key: str, text: str) -> None:
        self._own.parent.mkdir(parents=True, exist_ok=True)
        with self._own.open("ab") as lines:
            self._places[key] = (self._own, lines.tell())
            lines.write(lines_text([[key, text]]).encode())


class CaptionFile:
    """The result. It is written again only if it is unchanged, and was made from the same `inputs`."""

    def __init__(self, out: Path, inputs: dict[str, Any]) -> None:
        self.out, self.inputs, self.destination = out, inputs, Destination(out.parent)

    def _record(self, file: Path) -> Path:
        """Where the inputs behind this content are noted."""
        return work_folder(self.out) / f"inputs-{file_digest(file)}.json"

    def reserve(self, replace: bool) -> None:
        names = [self.out.name, skipped_file(self.out).name]
        self.destination.reserve(names, replace)
        if not self.out.exists():
            return
        record = self._record(self.out)
        before = read_json(record) if record.is_file() else {}
        changed = changed_inputs(self.inputs, before)
        if changed and not replace:
            why = (
                f"other settings or inputs ({', '.join(changed)})"
                if before
                else "settings that are no longer on record"
            )
            raise IctError(
                f"{self.out} was made with {why}. Choose another --out, "
                f"or pass --replace to move it to {self.out.parent / EARLIER}."
            )
        if changed:
            self.destination.move_aside(names)

    def write(self, rows: Iterable[tuple[str, str]], skipped: Mapping[str, str]) -> None:
        whole = work_folder(self.out) / "next.jsonl"
        with whole.open("w", encoding="utf-8") as file:
            file.writelines(lines_text([{"image": image, "text": text}]) for image, text in rows)
            file.flush()
            os.fsync(file.fileno())
        write_json(self._record(whole), self.inputs)
        self.destination.move_in(self.out.name, whole)
        if skipped or skipped_file(self.out).exists():
            listed = ({"image": image, "error": reason} for image, reason in skipped.items())
            self.destination.write_lines(skipped_file(self.out).name, listed)
