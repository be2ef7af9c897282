"""The forms that a short answer takes: normalised words, a number, or one of several lettered options."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from string import ascii_uppercase as LETTERS

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "  # noqa: SIM905
    "seventeen eighteen nineteen".split()
)
_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
_VALUES = {word: value for value, word in enumerate(_SMALL)} | {word: 10 * n for n, word in enumerate(_TENS, 2)}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 1000, "million": 10**6, "billion": 10**9}
_BELOW_100 = rf"(?:(?:{'|'.join(_TENS)})(?:[ -](?:{'|'.join(_SMALL[1:10])})\b)?|{'|'.join(_SMALL)})\b"
_SCALE = rf"(?:{'|'.join(_SCALES)})\b"
_DIGITS = r"(?!\d+(?:st|nd|rd|th)\b)-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?"
NUMBER = re.compile(
    rf"(?<![\w.])(?:{_DIGITS}|{_BELOW_100}|a(?= {_SCALE}))(?: {_SCALE}(?: (?:and )?{_BELOW_100})?)*", re.I
)
_VQA_DIGITS = {"none": "0"} | {word: str(value) for value, word in enumerate(_SMALL[:11])}
ARTICLES = ("a", "an", "the")
_OPTION_MARK = re.compile(r"(?<![^\s,;:?])(?:\(([A-Za-z])\)|([A-Za-z])[.):](?=\s)|([A-Z])[.)](?![A-Z]\.))\s*")


def words_of(text: str) -> list[str]:
    """In lower case, without punctuation, and with digits for the numbers up to ten."""
    text = re.sub(r"(?<=\d),(?=\d)|\.(?!\d)|['’。]", "", unicodedata.normalize("NFKC", text).casefold())
    return [_VQA_DIGITS.get(word, word) for word in re.sub(r'[;/\[\]"“”{}()=+\\_><@`,?!-]', " ", text).split()]


def normalise(text: str) -> str:
    """As VQA's scorer does: the words without articles. A last word stays, since "vitamin A" has no article."""
    words = words_of(text)
    return " ".join([word for word in words[:-1] if word not in ARTICLES] + words[-1:]) or text.strip()


def number_of(text: str) -> Decimal | None:
    """The value of a text that is one number, in digits or in words."""
    if not NUMBER.fullmatch(text):
        return None
    total = group = Decimal(0)
    for word in re.split(r" |(?<=[a-z])-", text.lower().replace(",", "").replace(" and ", " ")):
        if word not in _SCALES:
            group += 1 if word == "a" else _VALUES[word] if word in _VALUES else Decimal(word)
        elif _SCALES[word] < 1000:
            group *= _SCALES[word]
        else:
            total, group = total + group * _SCALES[word], Decimal(0)
    return total + group


def options_in(text: str) -> list[str]:
    """The options that a text lists as "A. red B. green", "(a) red (b) green" and the like."""
    marks: list[re.Match[str]] = []
    for mark in _OPTION_MARK.finditer(text):
        letter = "".join(mark.groups("")).upper()
        if letter == LETTERS[len(marks) : len(marks) + 1]:
            marks.append(mark)
        elif letter == "A":  # the earlier ones were part of the question
            marks = [mark]
    if len(marks) < 2:
        return []
    options = [text[mark.end() : after.start()] for mark, after in zip(marks, marks[1:], strict=False)]
    last = re.split(r"\n|\s(?:Answer|Please|Reply|Respond|Choose|Select)\b", text[marks[-1].end() :])[0]
    options = [re.sub(r"(?:[\s,;.?]|\bor\s*$)+$", "", option) for option in (*options, last)]
    return options if all(options) else []


def lettered(options: Sequence[str]) -> str:
    return "\n".join(f"{letter}. {option}" for letter, option in zip(LETTERS, options, strict=False))


def letters_with_text(text: str, options: Sequence[str]) -> list[str]:
    """The letters of the options that say what the text says. Normalising comes last, since it drops signs."""
    pairs, text = list(zip(LETTERS, options, strict=False)), text.rstrip(". ")
    same = [letter for letter, option in pairs if option.rstrip(". ").casefold() == text.casefold()]
    if re.match(r"\(?[Aa][.):]", text):  # a letter, which normalising would take for an article
        return same
    if (number := number_of(text)) is not None:
        return same or [letter for letter, option in pairs if number_of(option) == number]
    return same or [letter for letter, option in pairs if normalise(option) == normalise(text)]
