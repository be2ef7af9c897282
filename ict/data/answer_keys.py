"""What counts as the right answer to a question, and so which kind of question it is."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from ict.data.fields import parse_label
from ict.data.short_answers import LETTERS, letters_with_text, normalise, number_of, options_in

Kind = Literal["yes/no", "number", "choice", "text"]
_POLAR = re.compile(r"\W*(is|are|was|were|do|does|did|can|could|has|have|will|would|should)\b", re.I)


@dataclass(frozen=True)
class AnswerKey:
    kind: Kind
    answers: tuple[str, ...]  # any of them is right: yes or no, a number, a letter or a text
    choices: tuple[str, ...] = ()
    category: str = ""

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> Self:
        return cls(value["kind"], tuple(value["answers"]), tuple(value["choices"]), value["category"])


def answer_key(question: str, answers: Sequence[str], choices: Sequence[str], category: str = "") -> AnswerKey:
    """Without `choices`, the question may list its own. Raises ValueError where the answers fit two readings."""
    verdicts = {_verdict(answer, question) for answer in answers}
    written = options_in(question)
    if choices or (written and (None in verdicts or letters_with_text(answers[0], written))):
        options = tuple(choices or written)
        letters = [letter for answer in answers for letter in _letters(answer, options)]
        return AnswerKey("choice", tuple(dict.fromkeys(letters)), options, category)
    if verdicts == {True, False}:
        raise ValueError("both yes and no would be right; keep one answer")
    if None not in verdicts:
        return AnswerKey("yes/no", ("yes" if verdicts.pop() else "no",), category=category)
    for answer in answers:
        if re.fullmatch(r"-?[\d.]+,\d\d?", answer):
            raise ValueError(f"the answer {answer!r} may be one number or two; write a decimal point, or add a space")
    is_number = all(number_of(one.rstrip(".")) is not None and not re.match(r"0\d", one) for one in answers)
    if is_number:
        return AnswerKey("number", tuple(dict.fromkeys(one.rstrip(".") for one in answers)), category=category)
    return AnswerKey("text", tuple(dict.fromkeys(answers)), category=category)


def _verdict(answer: str, question: str) -> bool | None:
    """1, 0, y and n are verdicts only after a question such as "Is there ...?"."""
    if len(answer.removesuffix(".0").rstrip(".")) == 1 and answer.isascii():
        return parse_label(answer) if _POLAR.match(question) and " or " not in question.partition("?")[0] else None
    return parse_label(answer)


def _letters(answer: str, options: Sequence[str]) -> list[str]:
    """From a letter, an option's text, or both."""
    by_text = letters_with_text(answer, options)
    match = re.fullmatch(r"\(?([A-Za-z])(?:[.):]\s*(.*))?", answer, re.S)
    letter, text = (match[1].upper(), match[2]) if match else ("", "")
    option = dict(zip(LETTERS, options, strict=False)).get(letter)
    if option and (not text or normalise(text) == normalise(option)):
        if not text and by_text and letter not in by_text:
            either = f"'{letter}. {option}' or '{by_text[0]}. {answer}'"
            raise ValueError(f"the answer {answer!r} is both a letter and an option's text; write {either}")
        return [letter]
    if by_text:
        return by_text
    why = "; a position could count from 0 or from 1" if answer.isdecimal() else ""
    raise ValueError(f"the answer {answer!r} is neither the letter nor the text of an option in {list(options)}{why}")
