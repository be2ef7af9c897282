"""How sure the unsteered model must be before it says yes. Training keeps that, so that false yeses do not rise."""

from collections.abc import Iterator, Sequence

import numpy as np
from sklearn.linear_model import LogisticRegression

from ict.data.chats import Chat
from ict.data.polling import Poll, question_about, rng_of
from ict.data.views import View
from ict.engine.tree import Query
from ict.runs import journal
from ict.runs.files import digest
from ict.scoring.yes_no import Array
from ict.training.examples import TrainingData

PHOTOS, PRESENT, ABSENT = 40, 3, 6  # the sample, and the objects that each photo of it is asked about
CHATS = 256  # in a batch
MOST = 3.0  # odds of 20 to 1. A sample of this size cannot show more


def caution_of(margins: Array, labels: Array) -> float:
    """The log-odds that an object is there when the margin is zero, if as many are present as absent.

    A model that leans toward yes gets 0, which is the balanced threshold.
    """
    if labels.all() or not labels.any():
        return 0.0
    curve = LogisticRegression(class_weight="balanced").fit(margins[:, None], labels)
    return float(np.clip(curve.intercept_[0], 0, MOST))


def cautions(data: TrainingData, suffixes: Sequence[str]) -> dict[str, float]:
    """For each suffix, since a few words after the question can change a model's false yeses severalfold."""
    engine, poll, asked = data.engine, Poll(data.scenes), []
    for scene in data.scenes[:PHOTOS]:
        rng = rng_of(scene.photo, "caution", data.seed)
        names = rng.sample(list(scene.boxes), min(PRESENT, len(scene.boxes))) + poll.absent(scene, ABSENT, rng)
        asked += [(View(scene.photo), question_about(name), name in scene.boxes) for name in names]
    chats = {
        f"{index} {suffix}": data.wording.chat(view, question + suffix)
        for index, (view, question, _) in enumerate(asked)
        for suffix in suffixes
    }

    def work(batches: Sequence[Sequence[Chat]]) -> Iterator[list[float]]:
        for batch, prompts in zip(batches, engine.prompts(batches), strict=True):
            yield engine.margin_of(engine.last_hidden([Query(prompts[chat]) for chat in batch])).tolist()

    folder = data.stage("caution", digest([chat.content for chat in chats.values()]))
    margins = journal.complete_batches(folder, chats, CHATS, work, "Finding the unsteered threshold")
    labels = np.array([present for _, _, present in asked], bool)
    return {
        suffix: caution_of(np.array([margins[f"{index} {suffix}"] for index in range(len(asked))]), labels)
        for suffix in suffixes
    }
