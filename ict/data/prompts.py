"""The text of questions: a conversation's turns, and instructions on how to answer."""

import re
from typing import Any

LONG_TEXT = 300  # characters
_FORMAT = (
    r"\byes\W*(or|and|/)\W*no\b|\btrue\W*(or|/)\W*false\b|\b(one|single|1|few)[ -](word|phrase|sentence|letter)"
    r"|\b(briefly|concisely|directly|short answer)\b|option's letter"
)
_INSTRUCTION = re.compile(
    rf"\b(answer|reply|respond|response|say|output|use|give|state|write)\b[^?]*({_FORMAT})"
    rf"|({_FORMAT})\w*( only| answer| please)*\W*$|\banswer:\W*$|(回答|作答).*(是|否|词|字)|(是|否|词|字).*(回答|作答)",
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


def user_turns(value: Any) -> tuple[str, ...]:
    """From a text, a list of texts, or a list of messages as LLaVA or transformers writes them.

    The assistant's messages are reference answers, and are left out. Raises ValueError for anything else.
    """
    if isinstance(value, dict):
        raise ValueError("the question is an object, not a text or a list of turns")
    if not isinstance(value, list):
        return ("" if value is None else str(value).strip(),)
    if all(isinstance(turn, str) for turn in value):
        return tuple(turn.strip() for turn in value) or ("",)
    turns = []
    for message in value:
        role = message.get("role", message.get("from")) if isinstance(message, dict) else None
        if role in ("user", "human"):
            turns.append(_message_text(message.get("content", message.get("value"))))
        elif role not in ("assistant", "gpt"):
            raise ValueError(f"a turn must be the user's or the assistant's, not {str(message)[:60]}")
    return tuple(turns) or ("",)


def _message_text(content: Any) -> str:
    if isinstance(content, list):
        content = "\n".join(str(part["text"]) for part in content if isinstance(part, dict) and part.get("text"))
    return content.replace("<image>", "").strip() if isinstance(content, str) else ""
