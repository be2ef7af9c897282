"""An evaluation's questions and every method's responses, as a run folder holds them."""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from ict.errors import IctError
from ict.runs.files import read_json, read_text
from ict.runs.folder import read_record

GREEDY, YES_BIAS = "greedy", "yes-bias"
ANSWER_FILE = "answer file"  # in the description of a method whose answers were read from one
INDEX, QUESTIONS, COSTS = "methods/index.json", "methods/questions.jsonl", "methods/costs.json"


@dataclass(frozen=True)
class Item:
    """One question of a run."""

    set: str  # its file or subtask
    question_id: int | str
    image: str
    prompt: str
    photo: str  # the hash of the photo's bytes, or its name where only answer files were read
    path: str
    label: bool | None = None
    objects: list[str] | None = None  # those that the photo shows
    follow_ups: list[str] | None = None
    truth: Any = None  # JSON: whatever else its benchmark's scorer needs
    more_images: list[str] | None = None  # the names of the photos after the first
    more_photos: list[str] | None = None  # and their hashes
    history: list[list[str]] | None = None  # the role and text of each given message before the prompt

    def to_json(self) -> dict[str, Any]:
        optional = ("follow_ups", "truth", "more_images", "more_photos", "history")
        return {name: value for name, value in vars(self).items() if value is not None or name not in optional}


@dataclass(frozen=True)
class BranchFigures:
    """What a contrast branch alone makes of the first token."""

    entropy: float
    confidence: float
    distance: float  # Hellinger's, from the clean distribution
    says: str  # yes, no or other


@dataclass(frozen=True)
class Response:
    text: str
    margin: float | None = None  # the log-odds of yes against no, at the first token
    branch: BranchFigures | None = None
    earlier: tuple[str, ...] = ()  # the replies to the turns before the last
    judged_accuracy: float | None = None
    judged_detail: float | None = None

    def to_json(self) -> dict[str, Any]:
        found = {name: value for name, value in vars(self).items() if value not in (None, ())}
        return found | ({"branch": asdict(self.branch)} if self.branch else {})

    @classmethod
    def from_json(cls, row: dict[str, Any]) -> Self:
        known = {name: value for name, value in row.items() if name in cls.__dataclass_fields__}
        known["branch"] = BranchFigures(**row["branch"]) if "branch" in row else None
        known["earlier"] = tuple(row.get("earlier", ()))
        return cls(**known)


@dataclass
class Results:
    benchmark: str
    model: str
    items: list[Item]
    responses: dict[str, list[Response]]  # by method, in the items' order
    methods: dict[str, dict[str, Any]]  # how each answered
    main: str  # the method that was asked for; the others stand beside it
    synonyms: dict[str, list[str]] | None = field(default=None, repr=False)  # for finding objects in captions
    costs: dict[str, float] = field(default_factory=dict)  # by method, the decoder's milliseconds a token

    @cached_property
    def sets(self) -> dict[str, list[int]]:
        members = defaultdict(list)
        for index, item in enumerate(self.items):
            members[item.set].append(index)
        return dict(members)

    @cached_property
    def labelled(self) -> list[int]:
        """The yes/no questions."""
        return [index for index, item in enumerate(self.items) if item.label is not None]

    @property
    def baseline(self) -> str | None:
        """Among answers that were read from files, the first file's. A model's run has its controls instead."""
        first, about = next(iter(self.methods.items()))
        return first if self.benchmark == "judge" or ANSWER_FILE in about else None

    def __repr__(self) -> str:
        return f"<Results of {self.benchmark}: {len(self.items):,} questions, by {', '.join(self.methods)}>"

    @classmethod
    def load(cls, folder: Path) -> Self:
        benchmark = read_record(folder)["kind"]
        if not (folder / INDEX).exists():
            raise IctError(f"{folder} holds no finished evaluation. Run its command again to resume it.")
        try:
            about = read_json(folder / INDEX)
            places = about.pop("folders")
            results = cls(benchmark, items=[Item(**row) for row in _lines(folder / QUESTIONS)], responses={}, **about)
            results.costs = read_json(folder / COSTS) if (folder / COSTS).exists() else {}
            for method, place in places.items():
                files = {name: folder / "methods" / place / f"{name}.answers.jsonl" for name in results.sets}
                rows = {(name, row["question_id"]): row for name, path in files.items() for row in _lines(path)}
                results.responses[method] = [
                    Response.from_json(rows[one.set, one.question_id]) for one in results.items
                ]
        except (json.JSONDecodeError, KeyError, TypeError, AttributeError) as error:
            raise IctError(f"{folder / 'methods'} is damaged. Run the evaluation again with --replace.") from error
        return results


def _lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in read_text(path).split("\n") if line]
