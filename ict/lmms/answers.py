"""Answering the harness's requests as its tasks ask. Nothing here needs lmms-eval itself."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image

from ict.data.chats import Chat, Message
from ict.data.photos import Photo
from ict.data.views import View
from ict.decoding.plan import Decoding, for_steering, load_steering
from ict.decoding.settings import AskSettings
from ict.engine.checkpoint import Checkpoint
from ict.errors import IctError
from ict.settings import ModelSettings
from ict.vlm import answer


@dataclass(frozen=True)
class Request:
    prompt: str
    visuals: Sequence[Any]
    generation: dict[str, Any]  # the task's generation_kwargs


class Harness:
    def __init__(self, settings: AskSettings) -> None:
        self.given = {name: getattr(settings, name) for name in settings.model_fields_set}
        if settings.steering:
            self.given["steering"] = load_steering(settings.steering)
        self.checkpoint = Checkpoint.of(for_steering(settings.only(ModelSettings), self.given.get("steering")))

    def _settings(self, generation: dict[str, Any]) -> AskSettings:
        """The task's decoding options. Those of --model_args take their place."""
        task = {"max_new_tokens": generation.get("max_new_tokens")}
        if generation.get("num_beams", 1) > 1 and not self.given.get("opera"):
            raise IctError("The task asks for beam search. Pass opera=true, or --gen_kwargs num_beams=1.")
        temperature = generation.get("temperature")
        samples = generation.get("do_sample", bool(temperature)) and temperature != 0  # the harness's 0 means greedy
        if self.given.get("sample", samples):
            task |= {"sample": True, "temperature": temperature or 1}
            task |= {name: generation.get(name) or None for name in ("top_k", "top_p")}
        return AskSettings.parse(task | self.given, "the task's generation_kwargs")

    def answer(self, requests: Sequence[Request]) -> list[str]:
        groups: dict[str, list[int]] = defaultdict(list)
        for index, request in enumerate(requests):
            groups[repr(request.generation)].append(index)
        texts = [""] * len(requests)
        for members in groups.values():
            generation = requests[members[0]].generation
            settings = self._settings(generation)
            chats = [_chat(requests[index], settings.suffix or "") for index in members]
            found = answer(self.checkpoint, chats, Decoding(settings, settings.seed), settings)
            for index, text in zip(members, found, strict=True):
                texts[index] = _as_scored(text, generation.get("until"))
        return texts


def _chat(request: Request, suffix: str) -> Chat:
    if not all(isinstance(visual, Image.Image) for visual in request.visuals):
        raise IctError("ict answers questions about images, and this task has other media.")
    views = [View(Photo.from_image(visual)) for visual in request.visuals]
    return Chat((Message("user", (*views, request.prompt + suffix)),))


def _as_scored(text: str, until: str | list[str] | None) -> str:
    """Cut at the task's stops, except the blank line that lmms-eval adds to all: it would end a caption early.

    A bare "Yes." loses its full stop, which the harness's POPE would count as a wrong answer.
    """
    for stop in [until] if isinstance(until, str) else until or []:
        text = text.partition(stop)[0] if stop.strip() else text
    return re.sub(r"(?i)\A(yes|no)[.!]\Z", r"\1", text)
