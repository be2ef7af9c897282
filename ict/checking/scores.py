"""From the battery's answers to findings, by the benchmarks' own scorers."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from ict.checking.battery import SkillQuestion
from ict.data.objects import split_words
from ict.data.scenes import Scene, lexicon_of
from ict.scoring.chair import ChairScores
from ict.scoring.files import yes_no_answers
from ict.scoring.findings import Finding
from ict.scoring.intervals import Bootstrap, Interval, Scorer
from ict.scoring.qa import QaScores, share
from ict.scoring.replies import contains
from ict.scoring.results import Response
from ict.scoring.yes_no import Array

# The change in each figure that is no harm yet. Its sign is the direction in which the figure gets worse.
ALLOWED = {
    "false_yes": 0.015,
    "recall": -0.03,
    "auroc": -0.01,
    "accuracy": -0.03,
    "chair_i": 0.01,
    "objects_named": -0.05,
    "repetition": 0.03,
    "unchanged": -0.5,  # these answers have no key, so only a change in most of them counts
}
YES_NO_FIGURES = {
    "objects": ("false_yes", "recall", "auroc"),
    "counts": ("false_yes", "accuracy", "auroc"),
    "colours": ("false_yes", "accuracy", "auroc"),
    "blank pictures": ("false_yes",),
}
FEWEST_GROUPS = 6  # below this, resampling says nothing


def is_harm(figure: str, change: Interval) -> bool:
    """Worse by more than is allowed, and by more than chance."""
    allowed = ALLOWED[figure]
    return change.value / allowed > 1 and change.sign == np.sign(allowed)


def repetition(text: str) -> float:
    """The share of its runs of four words that came before."""
    words = split_words(text)
    runs = list(zip(words, words[1:], words[2:], words[3:], strict=False))
    return (len(runs) - len(set(runs))) / max(1, len(runs))


def _mean(figure: str, values: Array, weights: Array | None) -> dict[str, float | None]:
    return {figure: share(values, np.ones(len(values)) if weights is None else weights)}


def caption_scorer(texts: Sequence[str], scenes: Sequence[Scene]) -> Scorer:
    """Only what is surely absent counts as invented, and only what is surely present as missed."""
    lexicon = lexicon_of(scenes)
    possible = [lexicon.synonyms.keys() - scene.absent for scene in scenes]
    present = [scene.boxes.keys() - scene.extra for scene in scenes]
    invented, found = (ChairScores(texts, truths, lexicon) for truths in (possible, present))
    repeated = np.array([repetition(text) for text in texts])

    def figures(weights: Array | None) -> dict[str, float | None]:
        chair = {"chair_i": invented(weights)["chair_i"], "objects_named": found(weights)["recall"]}
        return {**chair, **_mean("repetition", repeated, weights)}

    return figures


def _scorer(
    asked: Sequence[SkillQuestion],
    responses: Sequence[Response],
    unsteered: Sequence[Response],
    scenes: Mapping[str, Scene],
) -> Scorer:
    skill, texts = asked[0].skill, [response.text for response in responses]
    keys = [question.key for question in asked if question.key]
    if skill in YES_NO_FIGURES:
        answers = yes_no_answers([key.answers == ("yes",) for key in keys], [""] * len(keys), responses)
        return lambda weights: {name: rate for name, rate in answers.rates(weights).items() if name in ALLOWED}
    if skill == "captions":
        return caption_scorer(texts, [scenes[question.group] for question in asked])
    if not keys:
        pairs = zip(texts, unsteered, strict=True)
        return partial(_mean, "unchanged", np.array([split_words(a)[:1] == split_words(b.text)[:1] for a, b in pairs]))
    named = [key.kind == "text" and contains(text, key.answers[0]) for key, text in zip(keys, texts, strict=True)]
    return partial(_mean, "accuracy", QaScores(keys, texts).right | np.array(named))


def findings(
    questions: Sequence[SkillQuestion],
    unsteered: Sequence[Response],
    steered: Sequence[Response],
    scenes: Sequence[Scene],
    tiles: bool,
) -> Iterator[Finding]:
    by_digest, by_skill = {scene.photo.digest: scene for scene in scenes}, defaultdict(list)
    for index, question in enumerate(questions):
        by_skill[question.skill].append(index)
    for skill, members in by_skill.items():
        asked, plain = [questions[i] for i in members], [unsteered[i] for i in members]
        groups = np.unique([question.group for question in asked], return_inverse=True)[1]
        before, after = (
            Bootstrap(_scorer(asked, [responses[i] for i in members], plain, by_digest), groups)
            for responses in (unsteered, steered)
        )
        for figure, change in after.minus(before).items():
            if figure in YES_NO_FIGURES.get(skill, ALLOWED):
                yield Finding(
                    skill=skill,
                    tiles=tiles,
                    figure=figure,
                    questions=len(members),
                    unsteered=before.figures[figure] or 0.0,
                    steered=after.figures[figure] or 0.0,
                    change=change,
                    harm=bool(groups.max() + 1 >= FEWEST_GROUPS and is_harm(figure, change)),
                )
