"""`transfer`: a copy where the geometries are equal, or on unlabelled photos a map or else imitation."""

import gc
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ict.calibration.split import GATE_PHOTOS, Wording
from ict.checking.checker import Checker
from ict.data.folder import PhotoFolder
from ict.data.photos import Photo, read_photos
from ict.data.polling import drawn
from ict.decoding.plan import for_steering, given_steering
from ict.engine.checkpoint import Checkpoint
from ict.errors import IctError
from ict.fitting import target_of
from ict.models.heads import Shift
from ict.runs import workers
from ict.runs.files import digest
from ict.runs.folder import locked, stage
from ict.runs.outputs import check_file
from ict.scoring.findings import Check
from ict.settings import ModelSettings, TransferSettings
from ict.steering.artifact import Steering
from ict.steering.card import Card
from ict.steering.engines import takes_shifts_freely
from ict.steering.hooks import as_arrays, as_shift, check_model
from ict.training.config import TrainingConfig
from ict.training.examples import TrainingData
from ict.transferring.imitation import from_margins, imitate, scene_of, sure_scene
from ict.transferring.mapping import activations, carry
from ict.transferring.margins import consensus, gap, object_margins


@dataclass(frozen=True)
class TransferConfig:
    training: TrainingConfig
    map_photos: int = 100
    trial_photos: int = 16
    faithful: float = 0.25  # a map is kept if it leaves this share of the gap between the target and the steered source
    held_out: float = 0.2  # the share of the photos that is kept for the gate


@dataclass(frozen=True)
class Learned:
    shift: Shift
    origin: dict[str, int]  # how, and on how many photos
    checker: Checker | None = None


class Transfer:
    def __init__(self, settings: TransferSettings) -> None:
        if not settings.model:
            raise IctError("Name the model to carry the steering to, with --model.")
        check_file(settings.out)
        self.settings, self.config = settings, TransferConfig(TrainingConfig(settings.epochs))
        self.steering = given_steering(settings)
        self.wording = Wording(self.steering.card.question_suffix, settings.system or self.steering.card.system)
        self.photos = self._read_photos()
        self.target = Checkpoint.of(for_steering(settings.only(ModelSettings), self.steering))
        learning = [[photo.digest for photo in self.photos], self.config, self.wording, settings.seed]
        learning.append(settings.tiled_photos)
        source = [self.steering.effect_digest, self.steering.checksum, self.steering.card.target]
        self.key = digest(source, self.target.identity, learning if self.photos else None)

    def _read_photos(self) -> list[Photo]:
        settings = self.settings
        if not settings.images:
            return []
        paths = PhotoFolder(settings.images).paths
        chosen = read_photos({name: paths[name] for name in drawn(paths, settings.seed, settings.limit or 250)})
        photos = list({photo.digest: photo for photo in chosen.values()}.values())
        workers.say_counts({"copies of another photo": len(chosen) - len(photos)} if len(photos) < len(chosen) else {})
        if len(photos) < 2:
            raise IctError(f"Transfer needs at least two different photos; {settings.images} has {len(photos)}.")
        return photos

    def run(self) -> Steering:
        out = self.settings.out
        if finished := self._finished(out):
            return finished
        unfinished = out.with_name(f"{out.name}.unfinished-{self.key}")  # what a killed run resumes from
        result, harm = self._learned(unfinished) if self.photos else (self._copied(), "")
        path = out.with_stem(f"{out.stem}.rejected") if harm else out
        workers.wait()  # every process has looked at the old file
        if workers.leader():
            result.save(path, replace=True)
            if self.photos:
                shutil.rmtree(unfinished)
        if harm:
            workers.wait()  # a launcher kills the leader when another process fails
            raise IctError(
                f"The transfer does harm to {harm}, so it is in {path} and not in {out}. "
                "Try more photos, or fit the target with `ict fit`."
            )
        return result

    def _finished(self, out: Path) -> Steering | None:
        """The result, if it is there already. Any other file there needs --replace."""
        if not os.path.lexists(out):
            return None
        with suppress(IctError):
            earlier = Steering.load(out)
            if earlier.card.origin.get("key") == self.key:
                return earlier
        if not self.settings.replace:
            raise IctError(f"{out} was made with other settings. Choose another --out, or pass --replace.")
        return None

    def _card_changes(self, origin: dict[str, int]) -> dict[str, object]:
        source = self.steering.card
        return {
            "target": target_of(self.target, self.wording),
            "fingerprints": list(dict.fromkeys([*source.fingerprints, *(photo.fingerprint for photo in self.photos)])),
            "origin": {"transferred from": source.target.model, **origin, "key": self.key},
        }

    def _copied(self) -> Steering:
        source, target = self.steering.card.target.geometry, self.target.engine.geometry
        residual, hidden = self.steering.residual(), self.target.engine.decoder.config.hidden_size
        if source != target or (residual is not None and residual.shape[1] != hidden):
            raise IctError(
                f"The geometries differ ({source} and {target}), so the shifts cannot be copied. "
                "Give unlabelled photos to learn on, with --images."
            )
        scores: dict[str, object] = {"yes_bias": None, "sweep": [], "refinement": []}
        return self.steering.without_scores().with_card(**self._card_changes({"copied": True}), **scores)

    def _learned(self, folder: Path) -> tuple[Steering, str]:
        with locked(folder):
            learned = self._learn(folder)
            card = Card.model_validate(
                self._card_changes(learned.origin)
                | {"method": "transferred", "positions": "answer" if learned.shift.answer_only else "all"}
                | {"seed": self.settings.seed, **vars(self.wording)}
            )
            steering = Steering(card, as_arrays(learned.shift, self.target.engine.geometry))
            check = learned.checker(steering) if learned.checker else Check(verdict="unchecked")
        return steering.with_card(check=check), check.harms

    def _learn(self, folder: Path) -> Learned:
        """The mapped shift if the target then answers as the steered source does, else the imitating one."""
        config, photos, wording, seed = self.config, self.photos, self.wording, self.settings.seed
        runtime, shift = self.target.runtime, as_shift(self.steering)

        def stage_of(name: str, *more: object) -> Path:
            return stage(folder, name, runtime, *more)

        source = for_steering(self.settings.only(ModelSettings, model=None, tiles=None), self.steering)
        engine, mapped_on = Checkpoint(source).engine, photos[: config.map_photos]
        check_model(self.steering, engine.model)
        steered = object_margins(engine, shift, photos, wording, stage_of("source"))
        source_activations = activations(engine, mapped_on, wording, seed)
        del engine
        gc.collect()  # one model in memory at a time

        engine, trial = self.target.engine, photos[-config.trial_photos :]
        target_activations = activations(engine, mapped_on, wording, seed)
        mapped = carry(shift, source_activations, target_activations)
        ask_target = partial(object_margins, engine, wording=wording, first=steered)
        before = gap(steered, ask_target(None, trial, folder=stage_of("trial")))
        after = gap(steered, ask_target(mapped, trial, folder=stage_of("mapped")))
        if after <= config.faithful * before or not (
            mapped.add.any() or shift.residual is not None
        ):  # then it does nothing
            return Learned(mapped, {"mapped on photos": len(mapped_on)})

        agreed = consensus(steered, ask_target(None, photos, folder=stage_of("target")))
        taught, held_out = self._split(photos)
        train = [scene_of(photo, agreed) for photo in taught]
        teacher = from_margins([scene.photo for scene in train], agreed)
        data = TrainingData(engine, train, teacher, wording, seed, stage_of)
        shifts = takes_shifts_freely(engine.decoder.config.model_type)
        shift = imitate(replace(config.training, shifts=shifts), data, target_activations.float().std(0))
        origin = {"imitated on photos": len(train)}
        if not held_out:
            workers.say(f"The steering is unchecked: a check takes {GATE_PHOTOS[0] / config.held_out:.0f} photos.")
            return Learned(shift, origin)
        origin["model-labelled held-out photos"] = len(held_out)
        sure = [sure_scene(photo, agreed) for photo in held_out]
        checker = Checker(self.target, sure, self.settings.tiled_photos, wording.system, seed, stage_of)
        return Learned(shift, origin, checker)

    def _split[T](self, scenes: Sequence[T]) -> tuple[Sequence[T], Sequence[T]]:
        count = min(int(self.config.held_out * len(scenes)), GATE_PHOTOS[-1])
        return (scenes[:-count], scenes[-count:]) if count in GATE_PHOTOS else (scenes, [])
