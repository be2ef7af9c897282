"""Asking the battery with and without a steering, with tiles and without."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from ict.calibration.attributes import colours_in
from ict.calibration.split import GATE_PHOTOS, Wording
from ict.checking import battery
from ict.checking.battery import SkillQuestion
from ict.checking.scores import findings
from ict.data.polling import Poll
from ict.data.scenes import Scene
from ict.decoding.plan import Decoding, Length
from ict.decoding.settings import DecodingSettings
from ict.decoding.stored import answer_all
from ict.engine.checkpoint import Checkpoint
from ict.runs.files import digest
from ict.scoring.findings import Check, Finding
from ict.scoring.results import Response
from ict.steering.artifact import Steering

CAPTION_TOKENS, ANSWER_TOKENS = 128, 12


class Checker:
    """The unsteered model is asked once, however many steerings are checked."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        scenes: Sequence[Scene],
        tiled_photos: int,
        system: str | None,
        seed: int,
        stage: Callable[..., Path],
    ) -> None:
        """Scenes may have no labels. `stage` gives a folder for stored work, from a name and more inputs."""
        self.checkpoint, self.scenes, self.system, self.seed, self.stage = checkpoint, scenes, system, seed, stage
        self.tiled = scenes[:tiled_photos] if checkpoint.engine.family.no_tiles else []

    def __call__(self, steering: Steering) -> Check:
        found: list[Finding] = []
        for tiles, questions in self._questions.items():
            with self.checkpoint.engine.tiling(tiles):
                unsteered, steered = (self._answers(questions, one, tiles) for one in (None, steering))
            found += findings(questions, unsteered, steered, self.scenes, tiles)
        check = Check(verdict="passed", photos=len(self.scenes), tiled_photos=len(self.tiled), findings=found)
        if check.harms or len(self.scenes) < GATE_PHOTOS[0]:
            check.verdict = "harm" if check.harms else "unchecked"
        return check

    @cached_property
    def _questions(self) -> dict[bool, list[SkillQuestion]]:
        """By whether they are asked with tiles. Those show one picture for each photo of the sample."""
        engine, scenes, seed = self.checkpoint.engine, self.scenes, self.seed
        boxes = [(scene.photo.digest, scene.boxes) for scene in scenes]
        colours = colours_in(engine, scenes, Wording("", self.system), self.stage("colours", digest(boxes)))
        poll, takes_two = Poll(scenes), len(scenes) > 1 and not engine.family.reads_question
        plain = list(battery.without_photos())
        tiled: list[SkillQuestion] = []
        for index, scene in enumerate(scenes):
            other = scenes[index - 1]
            labelled = list(battery.about_labels(scene, poll, colours.get(scene.photo.digest), seed))
            own = [*labelled, *battery.about_photo(scene.photo, seed)]
            plain += own
            plain += battery.about_two_photos(scene, other, seed) if takes_two else ()
            if index < battery.READING_PHOTOS:
                plain += battery.about_a_word(scene.photo, other.photo if takes_two else None, seed)
            if index < len(self.tiled):
                tiled += own if labelled else battery.about_a_word(scene.photo, None, seed)
        return {False: plain} | ({True: tiled} if tiled else {})

    def _answers(self, questions: Sequence[SkillQuestion], steering: Steering | None, tiles: bool) -> list[Response]:
        decoding = Decoding(DecodingSettings(steering=steering))
        chats = [question.chat.with_system(self.system) for question in questions]
        lengths = [
            Length(CAPTION_TOKENS, False)
            if question.skill == "captions"
            else Length(ANSWER_TOKENS, bool(question.key and question.key.kind == "yes/no"))
            for question in questions
        ]
        folder = self.stage("check", tiles, steering and steering.effect_digest)
        responses, _ = answer_all(self.checkpoint, {"": decoding}, chats, lengths, folder)
        return responses[""]
