"""A conversation: turns of text and photos, as a value that can be hashed and compared."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from PIL import Image

from ict.data.photos import Photo, read_photo
from ict.data.views import View
from ict.errors import IctError
from ict.settings import MAX_PROMPT_CHARACTERS

Messages = Sequence[Mapping[str, Any]]  # transformers' own format
ImageSource = str | Path | Image.Image
ROLES = ("system", "user", "assistant")


@dataclass(frozen=True)
class Message:
    role: str
    parts: tuple[str | View, ...]

    def __post_init__(self) -> None:
        text = self.text
        if len(text) > MAX_PROMPT_CHARACTERS and self.role != "assistant":
            raise IctError(f"A message has {len(text):,} characters; the limit is {MAX_PROMPT_CHARACTERS:,}.")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise IctError(f"The text {text[:80]!a} is not valid Unicode. Give it as UTF-8.") from None

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))


@dataclass(frozen=True)
class Chat:
    messages: tuple[Message, ...]
    follow_ups: tuple[str, ...] = ()  # further questions, each asked once the model has answered the one before

    @classmethod
    def about(cls, view: View, question: str, *follow_ups: str, system: str | None = None) -> Self:
        return cls((Message("user", (view, question)),), follow_ups).with_system(system)

    @property
    def views(self) -> list[View]:
        return [part for message in self.messages for part in message.parts if isinstance(part, View)]

    @property
    def questions(self) -> list[str]:
        return [message.text for message in self.messages if message.role == "user"]

    @property
    def content(self) -> list[Any]:
        """All that the model is given, as JSON values. A photo counts by its bytes, not by its name."""
        turns = [
            [message.role, *(part if isinstance(part, str) else part.content for part in message.parts)]
            for message in self.messages
        ]
        return [turns, self.follow_ups]

    def with_system(self, system: str | None) -> Self:
        """With this system prompt, unless the chat has its own."""
        if not system or self.messages[0].role == "system":
            return self
        return replace(self, messages=(Message("system", (system,)), *self.messages))

    def with_views(self, change: Callable[[View], View | None]) -> Self:
        """With every view changed, or left out where `change` gives None."""
        messages = []
        for message in self.messages:
            parts = (change(part) if isinstance(part, View) else part for part in message.parts)
            messages.append(Message(message.role, tuple(part for part in parts if part is not None)))
        return replace(self, messages=tuple(messages))

    def with_preamble(self, text: str) -> Self:
        """With this text before the words of the last question."""
        messages = list(self.messages)
        last = max(index for index, message in enumerate(messages) if message.role == "user")
        parts = list(messages[last].parts)
        if words := [index for index, part in enumerate(parts) if isinstance(part, str)]:
            parts[words[0]] = f"{text}{parts[words[0]]}"
        else:
            parts.append(text)
        messages[last] = Message("user", tuple(parts))
        return replace(self, messages=tuple(messages))

    def continued(self, reply: str) -> Self:
        """With the model's reply, and the next follow-up question."""
        turns = Message("assistant", (reply,)), Message("user", self.follow_ups[:1])
        return replace(self, messages=self.messages + turns, follow_ups=self.follow_ups[1:])


def photo_from(source: Any) -> Photo:
    if isinstance(source, Image.Image):
        return Photo.from_image(source)
    if isinstance(source, str) and source.startswith(("http://", "https://", "data:image/")):
        from transformers.image_utils import load_image

        try:
            return Photo.from_image(load_image(source, timeout=60))
        except Exception as error:  # the HTTP library's own errors, or Pillow's
            raise IctError(f"Cannot read the image at {source[:80]}: {str(error)[:200]}") from error
    if isinstance(source, str | Path):
        return read_photo(Path(source).expanduser())
    raise IctError(f"An image must be a path, a URL or a PIL image, not {type(source).__name__}.")


def read_chats(chats: Sequence[Messages]) -> list[Chat]:
    """From transformers' message format. A photo that several chats show is read once."""
    if not isinstance(chats, list | tuple) or not all(isinstance(chat, list | tuple) for chat in chats):
        raise IctError("`chats` must be a list of conversations, each a list of messages. For one, pass [chat].")
    views: dict[Any, View] = {}

    def read_part(part: Any) -> str | View:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind == "text" and isinstance(part.get("text"), str):
            return part["text"]
        if kind not in ("image", "image_url"):
            raise IctError(f"A part of a message must be text or an image, not {str(part)[:80]}.")
        source = next((part[key] for key in ("image", "path", "url", "image_url") if key in part), None)
        source = source.get("url") if isinstance(source, Mapping) else source
        key = source if isinstance(source, str | Path) else id(source)
        if key not in views:
            views[key] = View(photo_from(source))
        return views[key]

    def read_message(message: Any) -> Message:
        if not isinstance(message, Mapping) or message.get("role") not in ROLES:
            raise IctError(f"A message needs a role ({', '.join(ROLES)}) and content: {str(message)[:80]}")
        content = message.get("content")
        parts = content if isinstance(content, list | tuple) else [{"type": "text", "text": content}]
        return Message(message["role"], tuple(map(read_part, parts)))

    found = []
    for index, messages in enumerate(chats):
        try:
            found.append(Chat(tuple(map(read_message, messages))))
        except IctError as error:
            raise IctError(f"chats[{index}]: {error}") from error
        if not found[-1].questions:
            raise IctError(f"chats[{index}] has no message from the user.")
    return found
