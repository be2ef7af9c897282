"""Carrying a steering to another model: by a copy, or on unlabelled photos by a map or by imitation."""

import gc
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from ict.data.photos import Photo, PhotoFolder, read_photos
from ict.data.polling import drawn
from ict.errors import IctError
from ict.fitting.caption_check import MOST_PHOTOS, check_captions
from ict.fitting.imitation import imitate, scene_of
from ict.fitting.lessons import LOSS
from ict.fitting.mapping import activations, carry
from ict.fitting.opinions import consensus, gap, opinions
from ict.models.heads import Shift
from ict.models.loading import Checkpoint
from ict.models.prompts import SAMPLE
from ict.runs import workers
from ict.runs.files import digest
from ict.runs.folder import locked
from ict.settings import ModelSettings, TransferSettings
from ict.steering.artifact import Steering
from ict.steering.card import Target
from ict.steering.hooks import as_arrays, as_shift, check_model

PHOTOS, MAP_PHOTOS, TRIAL_PHOTOS = 250, 100, 16
HELD_OUT, LEAST_HELD_OUT = 0.2, 10  # for imitation's caption check, which on fewer photos would go by chance
FAITHFUL = 0.25  # a map is kept if it leaves this share of the gap between the target and the steered source


@dataclass(frozen=True)
class Learned:
    shift: Shift
    origin: dict[str, int]  # how, and on how many photos
    captions: dict[str, dict[str, float]] = field(default_factory=dict)
    harm: str = ""


def _photos(settings: TransferSettings) -> list[Photo]:
    if not settings.images:
        return []
    paths = PhotoFolder(settings.images).paths
    chosen = read_photos({name: paths[name] for name in drawn(paths, settings.seed, settings.limit or PHOTOS)})
    photos = list({photo.digest: photo for photo in chosen.values()}.values())
    if len(photos) < 2:
        raise IctError(f"Transfer needs at least two different photos; {settings.images} has {len(photos)}.")
    return photos


def _learn(
    steering: Steering, target: Checkpoint, photos: Sequence[Photo], settings: TransferSettings, folder: Path
) -> Learned:
    """The mapped shift if the target then answers as the steered source does, else the imitating one."""
    card, shift, seed = steering.card, as_shift(steering), settings.seed
    source = settings.of(ModelSettings) | {"model": card.target.model, "tiles": card.target.tiles}
    engine = Checkpoint(ModelSettings.parse(source)).engine
    check_model(steering, engine.model)
    steered = opinions(engine, shift, photos, card.question_suffix, folder / "source")
    ours = activations(engine, photos[:MAP_PHOTOS], card.question_suffix, seed)
    del engine
    gc.collect()  # one model in memory at a time

    engine, trial = target.engine, photos[-TRIAL_PHOTOS:]
    theirs = activations(engine, photos[:MAP_PHOTOS], card.question_suffix, seed)
    mapped = carry(shift, ours, theirs)
    plain = opinions(engine, None, trial, card.question_suffix, folder / "target", steered)
    tried = opinions(engine, mapped, trial, card.question_suffix, folder / "mapped", steered)
    before, after = gap(steered, plain), gap(steered, tried)
    if after <= FAITHFUL * before or not mapped.add.any():  # a steering that does nothing has nothing to teach
        return Learned(mapped, {"mapped on photos": len(photos)})

    own = opinions(engine, None, photos, card.question_suffix, folder / "target", steered)  # reuses the trial's
    agreed, held_out = consensus(steered, own), min(int(HELD_OUT * len(photos)), MOST_PHOTOS)
    scenes = [scene_of(photo, agreed) for photo in photos]
    train = scenes[:-held_out] if held_out >= LEAST_HELD_OUT else scenes
    shift = imitate(engine, train, agreed, theirs.float().std(0), card.question_suffix, seed, settings.epochs, folder)
    origin = {"imitated on photos": len(train)}
    if train is scenes:
        workers.say(f"Captions were not checked: that takes {LEAST_HELD_OUT / HELD_OUT:.0f} photos.")
        return Learned(shift, origin)
    checked = check_captions(engine, scenes[-held_out:], "transferred", shift, folder / "captions")
    return Learned(shift, origin | {"model-labelled held-out photos": held_out}, *checked)


def _write(result: Steering, out: Path) -> None:
    if out.exists():
        names = (out.with_stem(f"{out.stem}.earlier-{number}") for number in count(1))
        out.rename(next(name for name in names if not name.exists()))
    result.save(out)


def transfer(settings: TransferSettings) -> Steering:
    steering, out = Steering.load(str(settings.steering)), settings.out
    if not settings.model:
        raise IctError("Name the model to carry the steering to, with --model.")
    card, photos = steering.card, _photos(settings)
    tiles = card.target.tiles if settings.tiles is None else settings.tiles
    checkpoint = Checkpoint(ModelSettings.parse(settings.of(ModelSettings) | {"tiles": tiles}))
    learning = [*(photo.digest for photo in photos), settings.epochs, LOSS] if photos else []
    inputs = digest(steering.checksum, card.alpha, card.beta, checkpoint.identity, learning, settings.seed)
    if out.exists():
        if (earlier := Steering.load(out)).card.origin.get("inputs") == inputs:
            return earlier
        if not settings.replace:
            raise IctError(f"{out} was made with other settings. Choose another --out, or pass --replace.")

    unfinished = out.with_name(f"{out.name}.unfinished-{inputs}")  # what a killed run resumes from
    if photos:
        with locked(unfinished):
            learned = _learn(steering, checkpoint, photos, settings, unfinished)
        positions = "answer" if learned.shift.answer_only else "all"
        result = Steering(card, as_arrays(learned.shift, checkpoint.engine.geometry))
        result = result.with_card(method="transferred", positions=positions, captions=learned.captions)
        origin, harm = learned.origin, learned.harm
    elif checkpoint.engine.geometry == card.target.geometry:
        result, origin, harm = steering.with_card(captions={}), {"copied": True}, ""
    else:
        raise IctError(
            f"The geometries differ ({card.target.geometry} and {checkpoint.engine.geometry}), so the shifts cannot "
            "be copied. Give unlabelled photos to learn on, with --images."
        )
    result = result.with_card(
        target=Target.of(
            checkpoint.engine.model,
            checkpoint.name,
            str(checkpoint.identity["revision"]),
            checkpoint.tiles,
            checkpoint.engine.prompts.text(SAMPLE + card.question_suffix),
        ),
        fingerprints=list(dict.fromkeys([*card.fingerprints, *(photo.fingerprint for photo in photos)])),
        origin={"transferred from": card.target.model, **origin, "inputs": inputs},
        yes_bias=None,  # this and the scores were the source's
        held_out={},
        sweep=[],
        refinement=[],
    )
    path = out.with_stem(f"{out.stem}.rejected") if harm else out
    workers.wait()  # every process has looked at the old file
    if workers.leader():
        _write(result, path)
        if photos:
            shutil.rmtree(unfinished)
    if harm:
        workers.wait()  # a launcher kills the leader when another process fails
        raise IctError(
            f"The transfer gave the held-out captions more {harm}, so it is in {path} and not in {out}. "
            "Try more photos, or fit the target with `ict fit`."
        )
    return result
