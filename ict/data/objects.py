"""Object names, and finding them in captions."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Self

from ict.data.categories import COCO_NAMES as COCO_NAMES
from ict.data.categories import IRREGULAR, as_words
from ict.errors import IctError
from ict.runs.files import read_text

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

# Everyday things beyond COCO's 80. Surfaces such as "sky" and "wall" are left out, because detectors miss them.
_MORE_NAMES = (
    "awning,balloon,banner,barrel,basket,bathtub,belt,blanket,box,bracelet,bridge,bucket,building,bush,"
    "cabinet,camera,candle,cart,chimney,counter,curtain,desk,door,drawer,dress,faucet,fence,fireplace,"
    "flag,flower,glove,goggles,guitar,hat,headphones,helmet,house,jacket,jar,ladder,lamp,mirror,"
    "mountain,napkin,necklace,net,newspaper,pan,pen,picture frame,pillow,plate,pole,poster,railing,rock,"
    "rope,rug,scarf,shelf,shoe,sign,speaker,staircase,statue,street lamp,sunglasses,tent,tomato,towel,"
    "tower,toy,trash can,tray,tree,watch,wheel,window"
)
MORE_NAMES = _MORE_NAMES.split(",")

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
        self.names = {words: name for name, words in as_words(synonyms).items()}
        self.names |= {_key(word): name for name, words in self.synonyms.items() for word in words if _key(word)}
        self.names |= {_key(name): name for name in synonyms}
        self.phrases = _PHRASES | {tuple(word.split()): word for word in self.names if " " in word}
        if official:  # CHAIR's script joins two words at most, so it finds a stove and an oven in this one
            self.phrases.pop(("stove", "top", "oven"), None)
        self._longest = max(map(len, self.phrases))
        self._known = {*self.names, *(word for phrase in self.phrases for word in phrase)}

    @classmethod
    def everyday(cls, names: Iterable[str]) -> "Lexicon":
        return cls({name: EVERYDAY.get(name, "").split(",") for name in names}, official=False)

    @classmethod
    def read(cls, path: Path, official: bool = True) -> Self:
        """One object a line: its name, then its synonyms, between commas, semicolons or tabs."""
        synonyms: dict[str, list[str]] = {}
        for line in read_text(path).lower().splitlines():
            cells = (word.strip().strip('"').strip() for word in re.split(r"[,;\t|]", line))
            if words := [word for word in cells if word]:
                synonyms.setdefault(words[0], []).extend(words)
        if not synonyms:
            raise IctError(f"{path} lists no objects.")
        return cls(synonyms, official)

    def name_of(self, category: str) -> str:
        """The object that a category of an annotation file stands for."""
        return self.names.get(_key(category)) or self.names.get(as_words([category])[category], category)

    def singular(self, word: str) -> str:
        """Only words of the lexicon matter, so an ending is undone only where that gives one."""
        if self.official and word.endswith("bus"):
            return word[:-1]
        if word in self._known:
            return word
        guesses = [IRREGULAR.get(word), *(word.removesuffix(old) + new for old, new in _ENDINGS if word.endswith(old))]
        return next((guess for guess in guesses if guess in self._known), word)

    def lemmas(self, caption: str) -> list[str]:
        return [*map(self._singular_once, split_words(caption))]

    @cached_property
    def _singular_once(self) -> Callable[[str], str]:
        return cache(self.singular)

    def mentions(self, caption: str) -> list[str]:
        """The objects that a caption names, in order. The longest phrase wins."""
        words, joined = self.lemmas(caption), []
        while words:
            starts = (tuple(words[:length]) for length in range(self._longest, 1, -1))
            phrase = next((start for start in starts if start in self.phrases), None)
            joined.append(self.phrases[phrase] if phrase else words[0])
            del words[: len(phrase) if phrase else 1]
        return [
            self.names[word] for word in joined if word in self.names and not (word == "seat" and "toilet" in joined)
        ]


def _key(name: str) -> str:
    return " ".join(split_words(name))


def split_words(text: str) -> list[str]:
    """Words and punctuation marks. A hyphenated word stays whole."""
    return re.findall(r"\w+(?:-\w+)*|[^\w\s]", unicodedata.normalize("NFC", text).lower().replace("_", " "))


def with_article(name: str) -> str:
    return f"{'an' if name[:1].lower() in 'aeiou' else 'a'} {name}"


def plural(name: str) -> str:
    *start, last = name.split() or [name]
    irregular = {one: many for many, one in IRREGULAR.items()} | {"person": "people", "sheep": "sheep"}
    if last in irregular:
        last = irregular[last]
    elif last.endswith(("ife", "lf", "arf", "eaf", "oaf")):
        last = last.removesuffix("e").removesuffix("f") + "ves"
    elif last.endswith(("ss", "us", "sh", "ch", "x", "ato")):
        last += "es"
    elif not last.endswith("s"):
        last = re.sub(r"(?<![aeiou])y$", "ie", last) + "s"
    return " ".join([*start, last])


@lru_cache(2**17)
def object_asked(question: str) -> str | None:
    """The object of a POPE-style question."""
    start = r"(?:<image>|user:|question:|\s)*"
    match = re.match(start + r"is there (?:an? )?(.+?) in (?:the|this) (?:iman?ge|picture|photo)", question, re.I)
    return match[1].lower() if match else None
