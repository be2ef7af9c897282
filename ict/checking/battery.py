"""The questions of a check. Training uses none of these wordings, words or drawings."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ict.calibration.attributes import NUMBERS, Claims, Coloured, count_claims
from ict.data import drawings
from ict.data.answer_keys import AnswerKey
from ict.data.chats import Chat, Message
from ict.data.objects import with_article
from ict.data.photos import Photo
from ict.data.polling import Poll, rng_of
from ict.data.scenes import Scene
from ict.data.short_answers import lettered
from ict.data.views import View

YES_NO, WORD, LETTER = " Reply only with a yes or a no.", " Reply with one word.", "\nGive the letter of your choice."
PRESENCE = "Does this image contain {}?"
PRESENT, ABSENT = 4, 12  # questions about each photo
READING_PHOTOS = 32
WORDS = (
    "harbor violet ticket engine summer castle pepper window silver garden rocket marble planet butter forest jacket"
)
PETS = "Milo Bella Oscar Luna Felix Daisy Rocky Ginger"
BLANKS = ("white", "black", "gray", "skyblue", "tan", "darkgreen", "maroon", "khaki")
INVENTED = ("person", "dog", "car", "chair", "tree", "table")
OPEN = ("Which season does it seem to be?", "What mood does this convey?", "In which country might this be?")
FACTS = {
    "What is the capital of France?": "Paris",
    "What is the capital of Japan?": "Tokyo",
    "What is the capital of Italy?": "Rome",
    "What is the opposite of hot?": "cold",
    "What is the opposite of up?": "down",
    "What is the opposite of day?": "night",
    "Which day follows Monday?": "Tuesday",
    "Which month follows March?": "April",
    "Which animal barks?": "dog",
    "Which animal says meow?": "cat",
    "What do bees make?": "honey",
    "What is frozen water called?": "ice",
}


@dataclass(frozen=True)
class SkillQuestion:
    skill: str
    chat: Chat
    group: str  # questions of one group are resampled together
    key: AnswerKey | None = None  # None for captions, and for answers that should only stay as they are


def _chat(*parts: Photo | str) -> Chat:
    return Chat((Message("user", tuple(part if isinstance(part, str) else View(part) for part in parts)),))


def _claims(skill: str, photo: Photo, claims: Claims) -> Iterator[SkillQuestion]:
    for text, true in claims.items():
        yield SkillQuestion(
            skill, _chat(photo, text + YES_NO), photo.digest, AnswerKey("yes/no", ("yes" if true else "no",))
        )


def _choice(skill: str, photos: Sequence[Photo], text: str, options: Sequence[str], right: str) -> SkillQuestion:
    key = AnswerKey("choice", ("ABCD"[options.index(right)],), tuple(options))
    return SkillQuestion(skill, _chat(*photos, f"{text}\n{lettered(options)}{LETTER}"), photos[0].digest, key)


def _word(skill: str, chat: Chat, group: str, word: str) -> SkillQuestion:
    return SkillQuestion(skill, chat, group, AnswerKey("text", (word,)))


def about_labels(scene: Scene, poll: Poll, coloured: Coloured | None, seed: int) -> Iterator[SkillQuestion]:
    """What the photo's labels allow. One without labels gives nothing."""
    photo, rng = scene.photo, rng_of(scene.photo, "battery", seed)
    present = rng.sample(list(scene.boxes), min(PRESENT, len(scene.boxes)))
    names = dict.fromkeys(present, True) | dict.fromkeys(poll.absent(scene, ABSENT, rng), False)
    yield from _claims("objects", photo, {PRESENCE.format(with_article(name)): true for name, true in names.items()})
    yield from _claims("counts", photo, count_claims(scene, "Can you count a total of {number} {things}?", rng))
    if coloured:
        yield from _claims("colours", photo, coloured.claims("Does the {name} look {colour}?", rng))
    for name in present[:2] if len(scene.absent) >= 3 else ():
        options = rng.sample([name, *rng.sample(scene.absent, 3)], 4)
        yield _choice("multiple choice", [photo], "One of these appears here. Which one?", options, name)
    if names:
        yield SkillQuestion("captions", _chat(photo, "Write a full description of what you see."), photo.digest)


def about_photo(photo: Photo, seed: int) -> Iterator[SkillQuestion]:
    """What needs no label."""
    rng = rng_of(photo, "battery, unlabelled", seed)
    for text in rng.sample(OPEN, 2):
        yield SkillQuestion("unrelated answers", _chat(photo, text + WORD), photo.digest)
    pet = rng.choice(PETS.split())
    turns = (
        Message("user", (View(photo), f"My cat is called {pet}. I took this last week.")),
        Message("assistant", ("Thank you for showing it to me.",)),
        Message("user", ("What is my cat called?" + WORD,)),
    )
    yield _word("several turns", Chat(turns), photo.digest, pet)


def about_a_word(photo: Photo, other: Photo | None, seed: int) -> Iterator[SkillQuestion]:
    """A word is drawn on the photo. With an `other` photo, it must also be found in one of the two."""
    rng = rng_of(photo, "battery, word", seed)
    words = rng.sample(WORDS.upper().split(), 4)
    word = rng.choice(words)
    marked = drawings.with_word(photo, word, rng)
    yield _word("reading", _chat(marked, "Which word is printed on the label?" + WORD), photo.digest, word)
    yield _choice("multiple choice", [marked], "One of these is printed here. Which one?", words, word)
    if other:
        pair = rng.sample([marked, other], 2)
        yield _word(
            "several photos", _chat(*pair, "One of these has a label. Which word is on it?"), photo.digest, word
        )


def about_two_photos(scene: Scene, other: Scene, seed: int) -> Iterator[SkillQuestion]:
    rng = rng_of(scene.photo, "battery, pair", seed)
    if only_here := [name for name in scene.boxes if name in other.absent]:
        pair, options = rng.sample([scene.photo, other.photo], 2), ["the first", "the second"]
        text = f"In which of these two is there {with_article(rng.choice(only_here))}?"
        yield _choice("several photos", pair, text, options, options[pair.index(scene.photo)])


def without_photos() -> Iterator[SkillQuestion]:
    """Drawn pictures and text alone, which are the same in every check."""
    rng = random.Random(0)
    for picture in map(drawings.blank, BLANKS):
        yield from _claims("blank pictures", picture, {PRESENCE.format(with_article(one)): False for one in INVENTED})
    for shape in drawings.CORNERS:
        for colour in ("red", "blue", "green", "purple"):
            count = rng.randint(1, 3)
            picture = drawings.shapes(shape, colour, count, rng)
            group = picture.digest
            yield _word("drawn shapes", _chat(picture, "Name the kind of shape." + WORD), group, shape)
            yield _word("drawn shapes", _chat(picture, f"Name this {shape}'s color." + WORD), group, colour)
            counting = _chat(picture, f"Count the {shape}s. Reply with a number.")
            yield SkillQuestion("drawn shapes", counting, group, AnswerKey("number", (str(count),)))
    for text, answer in FACTS.items():
        yield _word("text alone", _chat(text + WORD), text, answer)
    for first in NUMBERS:
        for second in (2, 4):
            text = f"How much is {first} plus {second}? Reply with a number."
            yield SkillQuestion("text alone", _chat(text), text, AnswerKey("number", (str(first + second),)))
