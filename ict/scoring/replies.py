"""Reading a number, an option or a short text from a reply. A reply that can be read two ways gives None."""

import re
from collections.abc import Sequence
from decimal import Decimal
from functools import lru_cache

from ict.data.answer_keys import AnswerKey
from ict.data.fields import parse_label
from ict.data.short_answers import ARTICLES, LETTERS, NUMBER, letters_with_text, normalise, number_of, words_of
from ict.scoring.parsing import outside_reasoning, parse
from ict.scoring.yes_no import NO, YES

_ANNOUNCED = re.compile(
    r"\b(?:answer|(?:correct|best|right) (?:option|choice))(?: is\b:?| ?:)\s*|答案[是为]?:?\s*", re.I
)
_UNSURE = re.compile(
    r"\b(?:not|cannot|neither|unable|impossible|incorrect|wrong|except)\b|n't\b|\bno (?:idea|way|clue)\b", re.I
)
_INEXACT = re.compile(r"\b(?:(?:more|less|fewer) than|at (?:least|most)|over|under|up to|half)\s+(?:an? )?$", re.I)
_TOTAL = re.compile(rf"(?:total(?: of| is|:)|=) ?({NUMBER.pattern})|({NUMBER.pattern})(?: \w+)? in total", re.I)
_PRONOUN = re.compile(r"\b(?:which|this|that|the|each|no|any|other) one\b|\bone of\b", re.I)
_OPENING_LETTER = re.compile(r"(?i:option |choice )?[(\[]?([A-Z](?= )|[A-Za-z](?=[.):\],\n]|$))[.):\],]*\s*(.*)", re.S)
_OPENING_WORD = re.compile(r"[AI] (?!is\b|(?:or|and) [A-Z]\b)[a-z]")  # as in "A dog"
_NAMED_LETTER = re.compile(r"\(([A-Z])\)|\b(?i:option|choice|is|choose|pick) ([A-Z])\b(?!(?<=[AI]) [a-z]|['-])")


def stated(reply: str) -> str:
    """The reply without its reasoning and markup, from where it last announces its answer."""
    text = re.sub(r"</s>|<\|\w+\|>|\*\*|`|^\s*assistant:", "", outside_reasoning(reply), flags=re.I)
    text = re.split(r"(?<=\S)\s+(?:Question|Q|User|Human):", text)[0]  # a model may go on to ask itself more
    return _ANNOUNCED.split(text)[-1].strip().strip('"“”')


def read_number(reply: str) -> Decimal | None:
    """The one number that the reply gives. In "Two dogs, one black and one white", that is two."""
    text = stated(reply).replace("−", "-")
    opening = re.split(r"[.,;:!]\s|\n", text)[0]
    alone = re.split(r"[.!]\s|\n", text)[0].rstrip(" .")
    if NUMBER.fullmatch(alone) and not re.search(r"\n2\. ", text):  # unless it numbers a list
        return number_of(alone)
    if totals := _TOTAL.findall(text):
        return number_of("".join(totals[-1]))
    if _UNSURE.search(opening):
        return None
    text = re.sub(r"\ba single\b", "1", _PRONOUN.sub(lambda match: " " * len(match[0]), text), flags=re.I)
    matches = list(NUMBER.finditer(text))
    if any(_INEXACT.search(text[: match.start()]) for match in matches):
        return None
    if matches and matches[0].start() < len(opening):
        matches = [match for match in matches if match.start() < len(opening) or match[0].lower() != "one"]
    values = {number_of(match[0]) for match in matches}
    if re.search(r"\bnone\b|\bno \w|\bnobody\b", opening, re.I):
        values.add(Decimal(0))
    return values.pop() if len(values) == 1 else None


def read_choice(reply: str, options: Sequence[str]) -> str | None:
    """The letter of the one option that the reply names, by its letter or by its text."""
    text, by_letter = stated(reply), dict(zip(LETTERS, options, strict=False))
    if (alone := text.strip(" .():[]").upper()) in by_letter:
        return alone
    if by_text := letters_with_text(text, options):
        return by_text[0]
    opening = _OPENING_LETTER.match(text)
    if opening and opening[1].upper() in by_letter and not _OPENING_WORD.match(text):
        return _unless_contradicted(opening[1].upper(), opening[2], options)
    first_sentence = re.split(r"(?<=\w\w)[.!]\s|\n", text)[0]
    named = {"".join(groups) for groups in _NAMED_LETTER.findall(text)} & by_letter.keys()
    found = named or _mentioned(first_sentence, options) or _mentioned(text, options)
    if len(found) != 1 or re.search(r"\b[A-Z]\)? (?:or|and) \(?[A-Z]\b", text):
        return None
    (letter,) = found
    denied = _UNSURE.search(first_sentence) and not _UNSURE.search(by_letter[letter])
    return None if denied else letter


def _unless_contradicted(letter: str, rest: str, options: Sequence[str]) -> str | None:
    """A reply's opening letter, unless the rest denies it, names another option or repeats the list."""
    if letter == "A" and re.search(r"\s\(?B[.)] ", rest):
        return None
    if said := letters_with_text(re.split(r"\.\s|\n", rest)[0], options):
        return letter if letter in said else None
    another = re.match(r"(?:or |and |/ ?)?\(?([A-Z])(?:[.),]|$)", rest)
    if (another and another[1] != letter) or re.match(r"is (?:not|wrong|incorrect)", rest):
        return None
    return letter


def contains(text: str, part: str) -> bool:
    return f" {normalise(part)} " in f" {normalise(text)} "


def _mentioned(text: str, options: Sequence[str]) -> set[str]:
    """An option that occurs only within a longer one, as "red" in "dark red", does not count."""
    if all(map(NUMBER.fullmatch, options)):
        number = read_number(text)
        return set() if number is None else set(letters_with_text(str(number), options))
    names = [re.sub(rf"^({'|'.join(ARTICLES)}) ", "", " ".join(words_of(option))) for option in options]
    rest, found = f" {' '.join(words_of(text))} ", set()
    for letter, option in sorted(zip(LETTERS, names, strict=False), key=lambda one: -len(one[1])):
        if option and f" {option} " in rest:
            rest = rest.replace(f" {option} ", " | ")
            found.add(letter)
    return found


@lru_cache(2**17)  # a table, its intervals and the report all read the same replies
def read_reply(reply: str, key: AnswerKey) -> tuple[str | None, bool]:
    """What the reply is read as, and whether that is right."""
    if key.kind == "number":
        number = read_number(reply)
        return (None, False) if number is None else (str(number), number in map(number_of, key.answers))
    if key.kind == "text":
        text = normalise(stated(reply))
        return text or None, text in map(normalise, key.answers)
    if key.kind == "choice":
        read = read_choice(reply, key.choices)
    else:
        label = parse_label(stated(reply))  # such as "True"
        read = {YES: "yes", NO: "no"}.get(parse(reply) if label is None else int(label))
    return read, read in key.answers
