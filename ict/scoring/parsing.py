"""Reading yes, no or neither from an answer, and each benchmark's official rule beside that."""

import re
import unicodedata
from collections.abc import Callable

from ict.scoring.yes_no import NEITHER, NO, YES

_VARIANTS = str.maketrans("’沒對圖裡無確", "'没对图里无确")
_LEAD_IN = re.compile(r"^(?:based on|looking at|according to|judging|from|after|upon|in th(?:e|is))\b[^,]*, ")
_THOUGHT = r"(?:think|thinking|thought|reasoning)"
_TAGGED = re.compile(
    r"<(?:answer|conclusion)>(.*?)(?:</|$)|\\boxed\{(?:\\text\w*\{)?(.*?)\}|<\|begin_of_box\|>(.*?)<", re.S | re.I
)
_ANNOUNCED = re.compile(
    r"(?P<final>final |最终)?(?:\b(?:answer|verdict|conclusion)(?: to (?:the|this|your) question)?(?: is\b| ?[:=-])"
    r"|(?:答案|回答|结论)(?:应该)?(?:[是为](?![,。.!]|的|$)|:)|答:)[\s:]*(?=(?P<rest>[^.!?。\n]*))"
)
_CONCLUDING = re.compile(
    r"(?:(?:so|therefore|thus|hence|overall|in (?:conclusion|summary|short))\b|所以|因此|综上(?:所述)?)\W*"
)
_HEDGE = re.compile(
    r"\b(?:if|whether|unless|maybe|perhaps|sure|cannot|can't|don't (?:think|know))\b|如果|可能|也许|不确定|无法"
)
_UNDECIDED = re.compile(
    r"(?:yes\W+(?:or |and )?no|no\W+(?:or )?yes)\W*$|yes (?:or |and )no\b|no or yes\b|no (?:idea|way to|clue)\b"
    r"|是否|是不是|有没有|是或|是还是|没有(?:办法|足够|把握)"
)
_ALONE = r"(?=\s*(?:$|[,;:(–—-]))"
_YES = re.compile(rf"(?:yes|是的?|对的?|有的?|没错|存在|肯定的?){_ALONE}|是的")
_NO = re.compile(rf"(?:no|不是?的?|否|没有|无|不对|不存在|否定的?){_ALONE}")
_IN_THE_PICTURE = r"(?:这张|该)?(?:图片?|图像|照片|画面)(?:中|里|上)?面?"


def _sentences(text: str) -> list[str]:
    parts = (part.strip(" \t,:;#>-") for part in re.split(r"[.!。\n]|(?<=\?)", text))
    return [part for part in parts if re.search(r"\w", part)]


def _bare(sentence: str) -> int:
    """A yes or no that stands alone, or before a comma."""
    if _UNDECIDED.match(sentence):
        return NEITHER
    return YES if _YES.match(sentence) else NO if _NO.match(sentence) else NEITHER


def _stated(sentence: str) -> int:
    """Also a sentence that plainly says there is, or is not, such a thing."""
    if (verdict := _bare(sentence)) != NEITHER or _UNDECIDED.match(sentence):
        return verdict
    sentence = sentence.lstrip("([{<`_")
    if word := re.match(r"(yes|no)(?![a-z])(?! doubt|-one)", sentence):
        return YES if word[1] == "yes" else NO
    if re.match(r"there( is| are|'s)( no| not|n't)\b(?! way| enough| doubt)", sentence):
        return NO
    if re.match(r"there( is| are|'s) an? ", sentence):
        return NEITHER if re.search(r"\b(no|not|but|chance|possibility)\b", sentence) else YES
    if _HEDGE.search(sentence) or re.search(r"但|吗|\?|办法|足够|有没有|是否", sentence):
        return NEITHER
    if re.match(rf"(?:{_IN_THE_PICTURE})?并?(?:没有|不存在)|不是", sentence):
        return NO
    present = re.match(rf"{_IN_THE_PICTURE}(?:确实)?(?:有|存在)|有[一两]", sentence)
    return YES if present and "没有" not in sentence else NEITHER


def _announced(text: str) -> set[int]:
    """Verdicts after "the answer is" and the like. A final answer overrides those before it."""
    verdicts: set[int] = set()
    for match in _ANNOUNCED.finditer(text):
        lead = re.split(r"[.!?。\n]", text[: match.start()])[-1]
        rest = match["rest"].strip()
        verdict = _bare(re.sub(r" (?:because|since|as)\b", ",", rest))
        if verdict == NEITHER and match.start() <= len("the "):
            verdict = _stated(rest)
        if verdict != NEITHER and not _HEDGE.search(lead) and not re.search(r"\b(?:if|unless)\b|如果", rest):
            verdicts = {verdict} if match["final"] else verdicts | {verdict}
    return verdicts


def _concluded(last: str, opening: int) -> int:
    """The last sentence's verdict. After "therefore", a statement counts too, unless the reply opened with one."""
    if ending := re.search(r"\b(?:so|therefore|thus|i(?:'d| would) say),? (yes|no)$", last):
        return _bare(ending[1])
    if concluding := _CONCLUDING.match(last):
        rest = _LEAD_IN.sub("", last[concluding.end() :])
        return _stated(rest) if opening == NEITHER else _bare(rest)
    return _bare(last)


def outside_reasoning(text: str) -> str:
    """What a reply says after its reasoning, or within its answer tags."""
    text = re.split(rf"(?i)</{_THOUGHT}>", unicodedata.normalize("NFKC", text))[-1]
    text = re.split(rf"(?i)<{_THOUGHT}>", text)[0]  # reasoning that was cut short has no verdict
    tagged = _TAGGED.findall(text)
    return "".join(tagged[-1]) if tagged else text


def parse(text: str) -> int:
    """The verdict that a reply opens with or concludes on, outside its reasoning. Two that conflict give neither."""
    text = outside_reasoning(text).lower().translate(_VARIANTS)
    text = re.sub(r"</s>|<\|\w+\|>|[*\"“”「」`{}\[\]]|(?<!\w)'|'(?!\w)", "", text).strip()
    text = re.sub(r"^(?:assistant|a|response|(?:answer )?yes or no):", "", text).strip()
    text = re.split(r"(?<=\S)\s+(?:question|q|user|human):", text)[0]  # a model may go on to ask itself more
    if not (sentences := _sentences(text)):
        return NEITHER
    first, last = _LEAD_IN.sub("", sentences[0]), _LEAD_IN.sub("", sentences[-1])
    opening = _bare(first)
    verdicts = _announced(text)
    if not verdicts and not _HEDGE.search(last) and not last.endswith("?"):
        verdicts = {_concluded(last, opening)} - {NEITHER}
    if not (verdicts and re.search("final answer|最终", text)):
        verdicts |= {opening} - {NEITHER}
    if verdicts:
        return verdicts.pop() if len(verdicts) == 1 else NEITHER
    verdict = _stated(first)
    retracted = any(re.search(r"\bthere( is| are|'s)( no| not|n't)\b", sentence) for sentence in sentences[1:])
    return NEITHER if verdict == YES and first.startswith("there") and retracted else verdict


def parse_as_pope(text: str) -> int:
    """POPE's script: anything without "No", "no" or "not" in its first sentence is a yes, an empty answer too."""
    return NO if {"No", "no", "not"} & set(text.split(".")[0].replace(",", "").split(" ")) else YES


def parse_as_mme(text: str) -> int:
    """MME's kit: "yes", then "no", within the first four characters."""
    start = text.lower()[:4]
    return YES if "yes" in start else NO if "no" in start else NEITHER


def parse_as_amber(text: str) -> int:
    """AMBER's script: exactly "Yes" or "No"."""
    return {"Yes": YES, "No": NO}.get(text, NEITHER)


Parser = Callable[[str], int]
