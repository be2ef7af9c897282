"""POPE-style questions from labelled photos, for calibration and for users' own benchmarks."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path, PurePosixPath

from ict.data.labels import read_labels
from ict.data.objects import with_article
from ict.data.photos import Box, Photo
from ict.data.questions import SPLITS
from ict.data.scenes import Scene
from ict.errors import IctError
from ict.runs import workers
from ict.runs.files import digest, lines_text, seed_of
from ict.runs.folder import claim, locked
from ict.runs.outputs import EARLIER, Destination, check_folder
from ict.settings import BuildQuestionsSettings


def question_about(name: str) -> str:
    return f"Is there {with_article(name)} in the image?"


def rng_for(name: str, *purpose: object) -> random.Random:
    """Draws for one photo that depend on no other photo, nor on its folder or file format."""
    return random.Random(seed_of(PurePosixPath(name).stem, *purpose))


def rng_of(photo: Photo, *purpose: object) -> random.Random:
    """`rng_for`, with other draws for photos of one stem in different subfolders."""
    return rng_for(photo.name, *purpose, *PurePosixPath(photo.name).parent.parts)


def _shared_stems(names: Iterable[str]) -> set[str]:
    """The names whose stem another has too. Their whole path must seed their draws."""
    stems = {name: PurePosixPath(name).stem for name in names}
    counts = Counter(stems.values())
    return {name for name, stem in stems.items() if counts[stem] > 1}


def drawn(names: Iterable[str], seed: int, limit: int | None = None) -> list[str]:
    """Photos in a seeded order. A larger limit keeps those of a smaller one."""
    names = list(names)
    shared = _shared_stems(names)

    def place(name: str) -> tuple[float, str]:
        rng = rng_for(name, "order", seed, name) if name in shared else rng_for(name, "order", seed)
        return rng.random(), name

    return sorted(names, key=place)[:limit]


class Poll:
    """Knows which objects are frequent, and which occur together."""

    def __init__(self, scenes: Sequence[Scene]) -> None:
        self._shared = _shared_stems(scene.photo.name for scene in scenes)
        self.frequency = Counter(name for scene in scenes for name in scene.boxes)
        self.together: dict[str, Counter[str]] = defaultdict(Counter)
        for scene in scenes:
            for name in scene.boxes:
                self.together[name].update(scene.boxes.keys())

    def affinity(self, scene: Scene, name: str) -> float:
        """How strongly the scene's objects suggest another: the sum of P(name | present object)."""
        return sum(self.together[present][name] / self.frequency[present] for present in scene.boxes)

    def objects(self, scene: Scene, split: str, seed: int, most: int = 3) -> list[tuple[str, bool]]:
        """Up to `most` present objects, the same in every split, each followed by an absent one."""
        photo = scene.photo.name
        rng = rng_for(photo, "poll", seed, photo) if photo in self._shared else rng_for(photo, "poll", seed)
        present = rng.sample(list(scene.boxes), min(most, len(scene.boxes), len(scene.absent)))
        absent = rng.sample(scene.absent, len(scene.absent))
        if split == "popular":
            absent.sort(key=lambda name: -self.frequency[name])
        elif split == "adversarial":
            absent.sort(key=lambda name: -self.affinity(scene, name))
        return [item for yes, no in zip(present, absent, strict=False) for item in ((yes, True), (no, False))]

    def absent(self, scene: Scene, count: int, rng: random.Random) -> list[str]:
        """Absent objects, in turn from each of the three splits."""
        shuffled = rng.sample(scene.absent, len(scene.absent))
        popular = sorted(shuffled, key=lambda name: -self.frequency[name])
        adversarial = sorted(shuffled, key=lambda name: -self.affinity(scene, name))
        return list(dict.fromkeys(chain(*zip(adversarial, popular, shuffled, strict=True))))[:count]


def _with_subjects(scene: Scene, counts: Counter[str]) -> Scene:
    """The scene, with its rows that ask whether an object is there as labels of that object."""
    verdicts = {row.subject: row.answer for row in scene.answered if row.subject}
    counts["rows left out because they ask about no object's presence"] += sum(not r.subject for r in scene.answered)
    present: dict[str, list[Box]] = {name: [] for name, is_there in verdicts.items() if is_there}
    absent = {*scene.absent, *verdicts} - present.keys()
    return Scene(scene.photo, present | scene.boxes, sorted(absent))


def write_questions(settings: BuildQuestionsSettings) -> list[Path]:
    """POPE's three splits for the user's own annotated photos."""
    check_folder(settings.out)
    labels = read_labels(settings.annotations, settings.images)
    counts = labels.counts
    scenes = [_with_subjects(scene, counts) for scene in labels.scenes]
    usable = [scene for scene in scenes if scene.boxes and scene.absent]
    counts["photos left out for lack of a present and an absent object"] = len(scenes) - len(usable)
    workers.say_counts(+counts)
    if not usable:
        sources = ", ".join(map(str, settings.annotations))
        raise IctError(f"No photo in {sources} has both a present and an absent object to ask about.")
    workers.say(f"The questions name their photos by their paths under {labels.root}.")
    poll, files = Poll(scenes), {}
    for split in SPLITS:
        asked = [(scene, *item) for scene in scenes for item in poll.objects(scene, split, settings.seed)]
        files[f"pope_{split}.jsonl"] = [
            {
                "question_id": key,
                "image": scene.photo.name,
                "text": question_about(name),
                "label": "yes" if yes else "no",
            }
            for key, (scene, name, yes) in enumerate(asked, 1)
        ]
    with locked(settings.out):
        earlier = Destination(settings.out)
        for name, rows in files.items():  # `claim` cannot tell a correction in a folder that has no ledger
            path = settings.out / name
            differs = path.is_file() and path.read_bytes() != lines_text(rows).encode()
            if differs and not (settings.replace or earlier.is_ours(name)):
                raise IctError(
                    f"{path} has changed since ict wrote it, or was made from other inputs. Choose another --out, "
                    f"or pass --replace to move it to {settings.out / EARLIER}."
                )
        destination = claim(settings.out, "questions", {"questions": digest(files)}, list(files), settings.replace)
        for name, rows in files.items():
            destination.write_lines(name, rows)
    return [settings.out / name for name in files]
