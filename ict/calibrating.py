"""`calibrate`: any steering, set to a chosen rate of false yeses on the user's own questions."""

import os

import numpy as np

from ict.benchmarks.base import read_sets, with_photos
from ict.benchmarks.settings import CalibrateSettings
from ict.data.chats import Chat
from ict.data.prompts import with_instruction
from ict.data.views import View
from ict.decoding.plan import for_steering, given_steering
from ict.engine.checkpoint import Checkpoint
from ict.errors import IctError
from ict.models.heads import Shift
from ict.runs import workers
from ict.runs.outputs import check_file
from ict.scoring.yes_no import Answers
from ict.settings import ModelSettings
from ict.steering.artifact import EDITS, Steering
from ict.steering.hooks import as_arrays, as_shift, check_model
from ict.training.last_layer import LastLayer
from ict.training.threshold import ThresholdSearch, leads_under


def calibrate(settings: CalibrateSettings) -> Steering:
    check_file(settings.out)
    if os.path.lexists(settings.out) and not settings.replace:
        raise IctError(f"{settings.out} exists already. Choose another --out, or pass --replace.")
    steering = given_steering(settings)
    card, system = steering.card, settings.system or steering.card.system
    entries = with_photos(read_sets(settings, labelled=True), settings.images, settings.limit, settings.seed)
    labels = np.array([entry.question.label for entry in entries], bool)
    if (false := int((~labels).sum())) * settings.false_yes < 1 - 1e-9 and (settings.false_yes or not false):
        needed = f"at least {np.ceil(1 / settings.false_yes):,.0f}" if settings.false_yes else "some"
        raise IctError(f"That rate takes {needed} questions whose answer is no, and there are {false:,}.")

    def chat(view: View, text: str) -> Chat:
        asked = with_instruction(text, card.question_suffix) if settings.suffix is None else text + settings.suffix
        return Chat.about(view, asked, system=system)

    chats = [chat(View(entry.photo), entry.question.text) for entry in entries]
    checkpoint = Checkpoint.of(for_steering(settings.only(ModelSettings), steering))
    engine, shift = checkpoint.engine, as_shift(steering)
    check_model(steering, engine.model)
    questions, allowed = LastLayer(engine, chats, shift), int(settings.false_yes * false + 1e-9)

    def excess(moved: Shift) -> float:
        """Midway between the last lead that may be a yes and the first that may not, so that rounding flips neither."""
        falling = np.sort(leads_under(questions, moved)[~labels])[::-1]
        return float(falling[allowed - 1 : allowed + 1].mean() if allowed else falling[0] + 0.05 * falling.std())

    moved = ThresholdSearch(questions).solve(excess)
    if moved is None:
        raise IctError("No change of the last layer reaches that rate on these questions. Choose another rate.")
    margins = {"as given": leads_under(questions, shift), "calibrated": leads_under(questions, moved)}

    probes = {name: array for name, array in steering.arrays.items() if not name.startswith(EDITS)}
    result = Steering(card, probes | as_arrays(moved, engine.geometry)).without_scores()
    result = result.with_card(
        method="calibrated",
        threshold=None,
        yes_bias=None,
        suffix=card.suffix if settings.suffix is None else settings.suffix,
        system=system,
        fingerprints=list(dict.fromkeys([*card.fingerprints, *(entry.photo.fingerprint for entry in entries)])),
        target=card.target.model_copy(update={"tiles": checkpoint.tiles}),
        held_out={name: Answers(labels, (one > 0).astype(int), one).metrics() for name, one in margins.items()},
        origin=card.origin | {"calibrated to false yeses": settings.false_yes, "on questions": len(chats)},
    )
    if workers.leader():
        result.save(settings.out, settings.replace)
    return result
