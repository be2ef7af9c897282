"""The text of questions: a conversation's turns, and instructions on how to answer."""

import re
from typing import Any, NamedTuple

LONG_TEXT = 300  # characters
PHOTO_MARK = "<image>"
_ROLES = {"user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant", "system": "system"}
_FORMAT = (
    r"\byes\W*(or|and|/)\W*no\b|\btrue\W*(or|/)\W*false\b|\b(one|single|1|few)[ -](word|phrase|sentence|letter)"
    r"|\b(briefly|concisely|directly|short answer)\b|option's letter"
)
_INSTRUCTION = re.compile(
    rf"\b(answer|reply|respond|response|say|output|use|give|state|write)\b[^?]*({_FORMAT})"
    rf"|({_FORMAT})\w*( only| answer| please)*\W*$|\banswer:\W*$|(回答|作答).*(是|否|词|字)|(是|否|词|字).*(回答|作答)"
    r"|^(please )?((answer|reply|respond) (only |just )?(with|using|in)|(select|choose) the (correct|best))\b",
    re.I,
)
_COMMAND = re.compile(
    r"(please|describe|tell|write|give|provide|generate|list|explain|identify|summari[sz]e|caption (the|this)"
    r"|can you|could you)\b(?!:)|请|描述",
    re.I,
)


def _sentences(text: str) -> list[str]:
    return re.split(r"(?<=[.?!])\s+|(?<=[。？！])(?=.)|\s*\n\s*", text.strip())


def with_instruction(question: str, suffix: str) -> str:
    """The question and the suffix, unless the question already ends by saying how to answer."""
    sentences = _sentences(question)
    asking = [number for number, sentence in enumerate(sentences) if sentence.endswith(("?", "？"))]
    ending = sentences[max(asking, default=0) :]
    return question if any(map(_INSTRUCTION.search, ending)) else question + suffix


def _asks(sentence: str) -> bool:
    return sentence.endswith(("?", "？")) or bool(_INSTRUCTION.search(sentence))


def is_prompt(text: str) -> bool:
    """Whether a text asks for something, as a question or a command, and gives no verdict."""
    text = re.sub(r"<image>|^\W*(user|human):|assistant:\s*$", "", text, flags=re.I).strip()
    sentences = _sentences(text)
    ends_on_verdict = re.search(r"\b(yes|no)\b", sentences[-1], re.I) and not _asks(sentences[-1])
    if ends_on_verdict or re.match(r"\W*(yes|no)\b", text, re.I):
        return False
    telling = sentences if len(text) < LONG_TEXT else sentences[:1]  # a long reply may end by offering more
    return bool(_COMMAND.match(text)) or any(map(_asks, telling))


class Turn(NamedTuple):
    role: str
    text: str  # with PHOTO_MARK where the file places a photo


def conversation(value: Any) -> list[Turn]:
    """From a text, a list of texts, or a list of messages as LLaVA or transformers writes them.

    Raises ValueError for anything else.
    """
    if isinstance(value, dict):
        raise ValueError("the question is an object, not a text or a list of turns")
    if not isinstance(value, list):
        return [Turn("user", "" if value is None else str(value).strip())]
    if all(isinstance(turn, str) for turn in value):
        return [Turn("user", turn.strip()) for turn in value]
    turns = []
    for message in value:
        role = str(message.get("role", message.get("from"))) if isinstance(message, dict) else ""
        if role not in _ROLES:
            raise ValueError(f"a turn must be the user's or the assistant's, not {str(message)[:60]}")
        turns.append(Turn(_ROLES[role], _message_text(message.get("content", message.get("value")))))
    return turns


def user_turns(value: Any) -> tuple[str, ...]:
    """What the user says in a `conversation`. The assistant's messages are reference answers, and are left out."""
    turns = conversation(value)
    if any(turn.role == "system" for turn in turns):
        raise ValueError("a turn must be the user's or the assistant's; give a system prompt with --system")
    texts = [turn.text for turn in turns if turn.role == "user"]
    from_messages = isinstance(value, list) and any(isinstance(turn, dict) for turn in value)
    return tuple(map(without_marks, texts) if from_messages else texts) or ("",)


def without_marks(text: str) -> str:
    return re.sub(rf"{PHOTO_MARK}\n?", "", text).strip()


def _message_text(content: Any) -> str:
    if isinstance(content, list):
        parts = [part for part in content if isinstance(part, dict)]
        texts = (PHOTO_MARK if part.get("type") in ("image", "image_url") else part.get("text") for part in parts)
        content = "\n".join(str(text) for text in texts if text)
    return content.strip() if isinstance(content, str) else ""
