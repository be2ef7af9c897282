"""Object names, and finding them in captions."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from ict.errors import IctError
from ict.runs.files import read_text

COCO_NAMES = (  # noqa: SIM905
    "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,stop sign,parking meter,"
    "bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,backpack,umbrella,handbag,tie,suitcase,frisbee,"
    "skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,surfboard,tennis racket,bottle,"
    "wine glass,cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,"
    "chair,couch,potted plant,bed,dining table,toilet,tv,laptop,mouse,remote,keyboard,cell phone,microwave,oven,"
    "toaster,sink,refrigerator,book,clock,vase,scissors,teddy bear,hair drier,toothbrush"
).split(",")

# What people, and models, commonly write for a name. Refinement reads captions with these.
# "Table" and "desk" are left out: COCO boxes dining tables only, so most true mentions would count as invented.
EVERYDAY = {
    "person": "people,man,woman,boy,girl,child,player,individual,pedestrian,passenger,lady",
    "bicycle": "bike",
    "car": "van,sedan,taxi",
    "motorcycle": "motorbike,scooter",
    "airplane": "plane,aircraft,jet",
    "boat": "ship",
    "traffic light": "streetlight",
    "fire hydrant": "hydrant",
    "cat": "kitten",
    "dog": "puppy",
    "cow": "cattle",
    "handbag": "purse",
    "suitcase": "luggage",
    "sports ball": "ball",
    "tennis racket": "racket",
    "cup": "mug",
    "donut": "doughnut",
    "chair": "stool,seat",
    "couch": "sofa",
    "tv": "television,monitor",
    "laptop": "computer",
    "cell phone": "phone,smartphone",
    "oven": "stove",
    "refrigerator": "fridge",
}

_IRREGULAR = {"men": "man", "women": "woman", "children": "child", "mice": "mouse", "geese": "goose", "oxen": "ox"}
_ENDINGS = (("ves", "fe"), ("ves", "f"), ("s", ""), ("es", ""), ("ies", "y"), ("men", "man"))
_ANIMALS = ("bird", "cat", "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe", "animal", "cub")
# CHAIR's two-word phrases whose parts would mislead, each with the one word that it stands for.
_PHRASES = {
    **{(age, animal): animal for age in ("baby", "adult") for animal in _ANIMALS},
    **{("passenger", vehicle): vehicle for vehicle in ("jet", "train")},
    ("bow", "tie"): "tie",
    ("toilet", "seat"): "toilet",
    ("train", "track"): "",
    ("home", "plate"): "",
}


class Lexicon:
    """Maps the words of a caption to object names, by the rules of CHAIR.

    CHAIR's script takes "bus" for a plural, and so never finds it. `official` does the same, as published scores need.
    """

    def __init__(self, synonyms: Mapping[str, Iterable[str]], official: bool = True) -> None:
        self.official = official
        self.synonyms = {name: list(words) for name, words in synonyms.items()}
        self.names = {word.lower(): name for name, words in self.synonyms.items() for word in (*words, name) if word}
        self.names |= {name.lower(): name for name in synonyms}
        self._phrases = {tuple(word.split()): word for word in self.names if " " in word} | _PHRASES
        self._known = {*self.names, *(word for phrase in self._phrases for word in phrase)}

    @classmethod
    def everyday(cls, names: Iterable[str]) -> "Lexicon":
        return cls({name: EVERYDAY.get(name, "").split(",") for name in names}, official=False)

    @classmethod
    def read(cls, path: Path, official: bool = True) -> "Lexicon":
        """One object a line: its name, then its synonyms, between commas."""
        lines = [[word.strip() for word in line.lower().split(",")] for line in read_text(path).splitlines()]
        if not (synonyms := {line[0]: line for line in lines if line[0]}):
            raise IctError(f"{path} lists no objects.")
        return cls(synonyms, official)

    def singular(self, word: str) -> str:
        """Only words of the lexicon matter, so an ending is undone only where that gives one."""
        if self.official and word.endswith("bus"):
            return word[:-1]
        if word in self._known:
            return word
        guesses = [_IRREGULAR.get(word), *(word.removesuffix(old) + new for old, new in _ENDINGS if word.endswith(old))]
        return next((guess for guess in guesses if guess in self._known), word)

    def mentions(self, caption: str) -> list[str]:
        words, joined = [self.singular(word) for word in split_words(caption)], []
        while words:
            phrase = self._phrases.get(tuple(words[:2]))
            joined.append(words[0] if phrase is None else phrase)
            del words[: 1 if phrase is None else 2]
        return [
            self.names[word] for word in joined if word in self.names and not (word == "seat" and "toilet" in joined)
        ]


def split_words(text: str) -> list[str]:
    """Words and punctuation marks. A hyphenated word stays whole."""
    return re.findall(r"\w+(?:-\w+)*|[^\w\s]", text.lower())


def with_article(name: str) -> str:
    return f"{'an' if name[:1].lower() in 'aeiou' else 'a'} {name}"


def object_asked(question: str) -> str | None:
    """The object of a POPE-style question."""
    match = re.match(
        r"(?:<image>)?\s*is there (?:an? )?(.+?) in (?:the|this) (?:iman?ge|picture|photo)", question, re.I
    )
    return match[1].lower() if match else None
