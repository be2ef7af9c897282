"""Which field of a file is the id, the image, the question, the label and the reply, by names and contents."""

import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ict.data.prompts import is_prompt
from ict.data.tables import TableRow, column
from ict.errors import IctError
from ict.runs import workers

ROW_NUMBERS = ("index", "idx")  # an id within its own table, but perhaps not in another file
IDS = ("question_id", "questionid", "qid", "id", *ROW_NUMBERS)
IMAGES = (
    *("image", "image_source", "file_name", "image_path", "filename", "image_name", "image_file"),
    *("img", "img_path", "images", "image_id", "img_id"),
)
USUAL_QUESTIONS = ("text", "question")
QUESTIONS = (*USUAL_QUESTIONS, "prompt", "query", "input", "instruction", "turns", "conversations", "messages")
LABELS = ("label", "gt", "gt_answer", "gt_ans", "gt_label", "ground_truth", "truth", "target", "gold", "correct_answer")
REPLIES = (
    *("text", "answer", "ans", "caption", "response", "output", "outputs", "prediction", "pred", "predict"),
    *("reply", "generation", "completion", "filtered_resps"),
)
_MODELS_REPLY = re.compile(r"(model|pred|predicted|generated|llm|raw)_?(answer|ans|response|output|text|caption|pred)")
REMARKS = ("reasoning", "rationale", "explanation", "thinking", "note", "notes", "comment")
KNOWN = frozenset((*IDS, *IMAGES, *QUESTIONS, *LABELS, *REPLIES))
_YES = ("yes", "true", "1", "1.0", "y", "是")
_NO = ("no", "false", "0", "0.0", "n", "否", "不是")


@dataclass(frozen=True)
class Fields:
    """Names of a file's fields. Those left as None are chosen from the file."""

    id: str | None = None
    image: str | None = None
    question: str | None = None
    label: str | None = None
    reply: str | None = None

    @property
    def header(self) -> frozenset[str]:
        """Names that mark the header line of a table."""
        return KNOWN | {column(name) for name in asdict(self).values() if name}


def parse_label(value: Any) -> bool | None:
    word = str(value).strip().lower().rstrip(".。")
    return True if word in _YES else False if word in _NO else None


def single(value: Any) -> Any:
    """Harnesses wrap one value in lists."""
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    return value


def _is_label(text: str) -> bool:
    return parse_label(text) is not None


def _has_verdict(text: str) -> bool:
    return bool(re.search(r"\b(yes|no)\b|^(是|不是|否|没有)", text, re.I)) and not is_prompt(text)


class FieldChooser:
    """Chooses among the fields of one file, and refuses where two readings are possible."""

    def __init__(self, path: Path, rows: Sequence[TableRow], given: Fields | None = None) -> None:
        self.path, self.rows = path, rows
        self.names = list(dict.fromkeys(name for row in rows for name in row.cells if name))
        self.given = {role: column(name) for role, name in asdict(given or Fields()).items() if name}
        if self.given.get("id") not in (None, *self.names):  # one option serves both files of a join
            workers.say(f"{path} has no field {self.given.pop('id')!r}.")
        for role, name in self.given.items():
            if name not in self.names:
                raise IctError(f"{path} has no field {name!r} for --{role}-field. It has: {', '.join(self.names)}.")

    def for_questions(self, labelled: bool) -> Fields:
        question = self._one("question", self._questions())
        label = self._one("label", self._labels()) if labelled else None
        return self._announce(Fields(self._first("id", IDS), self._first("image", IMAGES), question, label))

    def for_qa(self) -> Fields:
        """An answer may be any text, so its content does not tell it from a reply."""
        question = self._one("question", self._questions())
        label = self._one("label", self._present(("answer", "answers", *LABELS)))
        return self._announce(Fields(self._first("id", IDS), self._first("image", IMAGES), question, label))

    def for_answers(self, prefer_image_id: bool = False) -> Fields:
        reply = self._one("reply", self._replies())
        if reply is None:
            raise IctError(
                f"No field of {self.path} looks like a model's replies. It has: {', '.join(self.names)}. "
                "Name the right one with --reply-field."
            )
        question = self._first("question", [name for name in self._questions() if name != reply])
        image = self._first("image", ("image_id", *IMAGES) if prefer_image_id else IMAGES)
        return self._announce(Fields(self._first("id", IDS), image, question, reply=reply))

    def _questions(self) -> list[str]:
        names = self._present(QUESTIONS)
        names = [name for name in names if self._mostly(name, is_prompt)] or names
        return [name for name in names if name in USUAL_QUESTIONS] or names

    def _labels(self) -> list[str]:
        """Beside a field that can only be the label, `answer` is the reply."""
        names = self._present((*LABELS, "answer"))
        names = [name for name in names if self._mostly(name, _is_label)] or names
        return [name for name in names if name != "answer"] or names

    def _replies(self) -> list[str]:
        """`text` is the question in some tools' files, and `answer` is the label in others'."""
        named = [*REPLIES, *filter(_MODELS_REPLY.fullmatch, self.names)]
        names = [name for name in named if name in self.names and name not in self.given.values()]
        unknown = [name for name in self.names if name not in (*KNOWN, *REMARKS, *named, *self.given.values())]
        if "text" in names and self._text_is_prompt(has_rival=len(names) > 1 or any(map(self._is_prose, unknown))):
            names.remove("text")
        labels = [name for name in self.names if name in (*LABELS, self.given.get("label"))]
        answer_may_be_label = (
            "answer" in names
            and all(map(_is_label, self._texts("answer")))
            and all(self._same("answer", label) for label in labels)
        )
        if answer_may_be_label and len(names) > 1:
            others = [name for name in names if name != "answer"]
            if any(name not in ("text", "caption") or self._mostly(name, _has_verdict) for name in others):
                names = others
        elif answer_may_be_label or (labels and not names):
            names += [name for name in unknown if self._mostly(name, _has_verdict)]
        elif names == ["answer"]:  # it may hold reference texts
            names += filter(self._is_prose, unknown)
        return names

    def _text_is_prompt(self, has_rival: bool) -> bool:
        texts = self._texts("text")
        repeated = len(texts) > 1 and len(set(texts)) == 1 and not _has_verdict(texts[0])
        asks = self._mostly("text", is_prompt)
        if has_rival:
            return asks or repeated
        prompts = [name for name in self._present(QUESTIONS) if name != "text"]
        repeats_prompt = (row.text("text") in row.text(name) for name in prompts for row in self.rows)
        return asks and all(repeats_prompt)  # a reply may end on a question of its own

    def _is_prose(self, name: str) -> bool:
        """Whether a field holds sentences that differ from row to row."""
        if not all(isinstance(row.get(name), str | None) for row in self.rows):
            return False
        varied = len(set(self._texts(name))) > 1
        return varied and self._mostly(name, lambda text: text.count(" ") > 1 and not is_prompt(text))

    def _present(self, names: Sequence[str]) -> list[str]:
        names = [name for name in names if name in self.names and name not in self.given.values()]
        return [n for n in names if any(row.get(n) not in (None, "") for row in self.rows)]

    def _texts(self, name: str) -> list[str]:
        values = (single(row.get(name)) for row in self.rows)
        return [str(value).strip() for value in values if isinstance(value, str | int | float) and value != ""]

    def _mostly(self, name: str, test: Callable[[str], bool]) -> bool:
        texts = self._texts(name)
        sample = texts[:: len(texts) // 200 + 1]
        return 2 * sum(map(test, sample)) > len(sample)

    def _same(self, one: str, other: str) -> bool:
        texts = ([str(single(row.get(name))).strip() for name in (one, other)] for row in self.rows)
        return all(a == b or (_is_label(a) and parse_label(a) == parse_label(b)) for a, b in texts)

    def _first(self, role: str, names: Sequence[str]) -> str | None:
        return self.given.get(role) or next(iter(self._present(names)), None)

    def _one(self, role: str, names: Sequence[str]) -> str | None:
        if role in self.given or not names:
            return self.given.get(role)
        for rival in names[1:]:
            if not self._same(names[0], rival):
                raise IctError(
                    f"In {self.path}, the {role} could be {names[0]!r} or {rival!r}. Choose with --{role}-field."
                )
        return names[0]

    def _announce(self, chosen: Fields) -> Fields:
        parts = [f"{role} from {name!r}" for role, name in asdict(chosen).items() if name]
        if parts:
            workers.say(f"Reading {self.path}: {', '.join(parts)}.")
        return chosen
