"""`caption`: every photo of a folder, one batch at a time."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from PIL import Image

from ict.data.chats import Chat
from ict.data.folder import PhotoFolder
from ict.data.photos import Photo, read_photo
from ict.data.views import View
from ict.decoding.answering import GENERATED_CHATS, Answerer
from ict.decoding.plan import Decoding, for_steering
from ict.engine.checkpoint import Checkpoint
from ict.errors import IctError, refuse
from ict.evaluation.caption_files import CaptionFile, CaptionJournal, Captions, CaptionSettings, work_folder
from ict.runs import workers
from ict.runs.files import digest, file_digest
from ict.runs.folder import locked, stage
from ict.runs.outputs import check_file
from ict.settings import OPEN_TOKENS, ModelSettings

CPU_BATCH = 16  # a kill loses one batch, and a CPU gains little from a larger one


@dataclass(slots=True)
class Outcome:
    """What became of one photo."""

    key: str = ""  # of its caption in the journal
    new: bool = False
    error: str = ""


class Captioner:
    def __init__(self, settings: CaptionSettings) -> None:
        self.settings, self.decoding = settings, Decoding(settings, settings.seed)
        self.system = settings.system or self.decoding.system
        self.max_new_tokens = settings.max_new_tokens or OPEN_TOKENS
        self._blank = self._chat(Photo.from_image(Image.new("RGB", (224, 224), "grey")))
        self.checkpoint = Checkpoint.of(for_steering(settings.only(ModelSettings), self.decoding.source))
        self.identity = self.checkpoint.identity | {  # with a photo's bytes, all that decides its caption
            "method": self.decoding.about,
            "prompt": self._blank.questions[0],
            "system": self.system,
            "length": self.max_new_tokens,
        }

    def _chat(self, photo: Photo) -> Chat:
        return Chat.about(View(photo), self.settings.prompt + (self.settings.suffix or ""), system=self.system)

    @cached_property
    def _answerer(self) -> Answerer:
        return Answerer(self.checkpoint.engine, [self.decoding], self.max_new_tokens)

    def __call__(self, paths: Iterable[tuple[str, Path]], journal: CaptionJournal) -> list[Outcome]:
        """Each photo's outcome. The journal gets the captions that it lacks."""
        size = CPU_BATCH if self.checkpoint.device.type == "cpu" else GENERATED_CHATS
        outcomes: list[Outcome] = []
        batch: list[tuple[Photo, Outcome]] = []
        for name, path in paths:
            outcomes.append(outcome := Outcome())
            with suppress(OSError):  # `read_photo` says why
                outcome.key = file_digest(path)
            if outcome.key not in journal:
                try:
                    batch.append((read_photo(path, name), outcome))
                except IctError as error:
                    outcome.error = str(error)
            if len(batch) == size:
                self._finish(batch, journal)
                batch = []
        if batch:
            self._finish(batch, journal)
        return outcomes

    def _finish(self, batch: Sequence[tuple[Photo, Outcome]], journal: CaptionJournal) -> None:
        chats = [self._chat(photo) for photo, _ in batch]
        made = self.decoding.method.prepare(self.checkpoint, chats)  # such as edited photos, which count too
        for photo, outcome in batch:
            outcome.key = digest(photo.digest, made) if made else photo.digest
            outcome.new = outcome.key not in journal
        todo = {outcome.key: chat for chat, (_, outcome) in zip(chats, batch, strict=True) if outcome.new}
        results = dict(zip(todo, self._describe(list(todo.values())), strict=True)) if todo else {}
        for photo, outcome in batch:
            result = results.get(outcome.key)
            if isinstance(result, ValueError):
                outcome.error = f"The model cannot take {photo.path}: {result}"
            elif result is not None and outcome.key not in journal:
                journal.add(outcome.key, result)

    def _describe(self, chats: list[Chat]) -> Sequence[str | ValueError]:
        """A photo may have changed since it was read, or have a shape that the processor refuses."""
        answerer = self._answerer
        try:
            ((responses,),) = answerer([chats])
        except ValueError as error:
            if len(chats) > 1:
                return [result for chat in chats for result in self._describe([chat])]
            try:
                list(answerer([[self._blank]]))
            except (ValueError, KeyError):
                raise error from None  # a blank photo fails too, so this one is not the cause
            return [error]
        return [response.text for response in responses]


def caption(settings: CaptionSettings) -> Captions:
    out = settings.out
    check_file(out)
    if out.suffix != ".jsonl":
        raise IctError(f"--out must name a .jsonl file, not {out}.")
    paths = PhotoFolder(settings.images).paths
    if not paths:
        raise IctError(f"{settings.images} holds no photos.")
    captioner = Captioner(settings)
    with locked(work_folder(out)):
        file = CaptionFile(out, captioner.identity | {"folder": str(settings.images.resolve())})
        if workers.leader():
            file.reserve(settings.replace)
        folder = stage(work_folder(out), "captions", captioner.identity, captioner.checkpoint.runtime)
        names = workers.share(list(paths))
        todo = workers.progress(((name, paths[name]) for name in names), len(names), "Captioning")
        outcomes = dict(zip(paths, workers.gather(captioner(todo, CaptionJournal(folder))), strict=True))
        skipped = {name: outcome.error for name, outcome in outcomes.items() if outcome.error}
        if len(skipped) == len(paths):
            refuse(f"No photo in {settings.images} can be used:", list(skipped.values()))
        if workers.leader():
            journal = CaptionJournal(folder)  # with the other processes' captions
            file.write(((name, journal[one.key]) for name, one in outcomes.items() if not one.error), skipped)
    new = sum(outcome.new and not outcome.error for outcome in outcomes.values())
    return Captions(out, len(paths) - len(skipped), new, skipped)
