"""A refined steering's two thresholds, set on the held-out photos."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ict.calibration.split import Calibration
from ict.calibration.validation import Validation
from ict.data.chats import Chat
from ict.data.objects import with_article
from ict.data.polling import rng_of
from ict.data.views import View
from ict.engine.runner import Engine
from ict.models.heads import Shift
from ict.scoring.yes_no import Array
from ict.settings import Threshold
from ict.training.last_layer import LastLayer
from ict.training.presence import Presence
from ict.training.threshold import ThresholdSearch, cautious_cut, leads_under

ABSENT = 24  # objects that each photo is asked about


@dataclass(frozen=True)
class FalseQuestions:
    """Questions whose answer is no, all asked in one way."""

    chats: list[Chat]
    tiles: bool

    def asked(self, engine: Engine, shift: Shift | None) -> LastLayer:
        with engine.tiling(self.tiles):
            return LastLayer(engine, self.chats, shift)


class OperatingPoints:
    def __init__(self, engine: Engine, calibration: Calibration, validation: Validation, tiles: bool) -> None:
        """`tiles` is the fit's own setting."""
        self.engine, self.calibration, self.validation, self.tiles = engine, calibration, validation, tiles

    @cached_property
    def _false_questions(self) -> list[tuple[FalseQuestions, Array]]:
        """In the fit's own words and in others, with tiles and without. Each has the unsteered model's leads."""
        calibration = self.calibration
        wording, settings = calibration.wording, calibration.settings
        usual, reworded = [], []
        for scene in calibration.held_out:
            view, rng = View(scene.photo), rng_of(scene.photo, "threshold", settings.seed)
            absent = calibration.poll.absent(scene, ABSENT, rng)
            rows = [wording.asking(view, row) for row in scene.answered if row.answer is False]
            usual.append([wording.presence(view, name) for name in absent] + rows)
            template, suffix = Presence(usual_share=0).phrasing(wording, rng)
            questions = [template.format(with_article(name)) + suffix for name in absent[: ABSENT // 2]]
            reworded.append([wording.chat(view, question) for question in questions])
        ways = [(usual, self.tiles), (reworded, self.tiles)]
        if self.engine.family.no_tiles:
            ways.append((usual, False) if self.tiles else (usual[: settings.tiled_photos], True))
        sets = [FalseQuestions([chat for own in chats for chat in own], tiles) for chats, tiles in ways]
        return [(one, leads_under(one.asked(self.engine, None), None)) for one in sets if one.chats]

    def __call__(self, shift: Shift) -> dict[Threshold, Shift]:
        """Empty unless some held-out questions are true and some false. The cautious one is never the bolder."""
        engine, labels = self.engine, self.validation.labels
        if labels.all() or not labels.any():
            return {}
        chats = [question.chat for asked in self.validation.asked.values() for question in asked]
        questions = LastLayer(engine, chats, shift)
        false = [(plain, one.asked(engine, shift)) for one, plain in self._false_questions]

        def over_balanced(moved: Shift) -> float:
            return float(np.quantile(leads_under(questions, moved), 1 - labels.mean()))

        def over_cautious(moved: Shift) -> float:
            cuts = [cautious_cut(plain, leads_under(asked, moved)) for plain, asked in false]
            return max([over_balanced(moved), *cuts])

        balanced, cautious = map(ThresholdSearch(questions).solve, (over_balanced, over_cautious))
        return {"cautious": cautious, "balanced": balanced} if cautious and balanced else {}
