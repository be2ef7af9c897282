"""`fit`: photos, pairs, activations, probes, then refinement."""

from pathlib import Path
from typing import Any, Literal

from ict.calibration.detect import read_vocabulary
from ict.calibration.split import Calibration, Wording, split_photos
from ict.decoding.plan import load_steering
from ict.engine.checkpoint import Checkpoint
from ict.errors import IctError
from ict.models.prompts import SAMPLE
from ict.probing.capture import capture
from ict.probing.pairs import write_pairs
from ict.probing.probes import probe
from ict.probing.selection import select
from ict.runs import workers
from ict.runs.files import digest, read_json
from ict.runs.folder import RECORD, claim, locked, reserve, stage, versions
from ict.settings import FitSettings, ModelSettings, ProbeSettings
from ict.steering.artifact import LEVELS, Steering
from ict.steering.card import Card, Target
from ict.steering.finding import FILE
from ict.steering.hooks import check_model
from ict.training.refine import Refinement

Stage = Literal["pairs", "capture", "probe"]
OPTIONS = "options.json"


def remembered(out: Path, given: dict[str, Any]) -> FitSettings:
    """The options of a single stage: those given now, over those of the stages before it in this folder."""
    earlier = read_json(out / OPTIONS) if (out / OPTIONS).exists() and (out / RECORD).exists() else {}
    options = (earlier if isinstance(earlier, dict) else {}) | given
    if not options.keys() & {"images", "annotations"}:
        raise IctError(f"{out} has no pairs yet. Run `ict pairs --images DIR --out {out}` first.")
    return FitSettings.parse(options | {"out": out})


def fit(settings: FitSettings, until: Stage = "probe") -> Steering | None:
    """Run the stages up to `until`, reusing each whose inputs are unchanged. The last gives the steering."""
    out = settings.out
    if not settings.model and until != "pairs":
        raise IctError("Name the model to fit with --model.")
    start = _start(settings)
    with locked(out):
        reserve(out, [FILE, OPTIONS], settings.replace)
        checkpoint = Checkpoint.of(settings.only(ModelSettings)) if settings.model else None
        calibration = split_photos(settings, start.card.fingerprints if start else ())
        if settings.beta and not calibration.has_object_level:
            raise IctError("--beta is the strength of the object level, which needs boxes. Name a --detector for them.")
        inputs = {"photos, labels or prompts": calibration.key, **settings.only(ProbeSettings).model_dump()}
        inputs |= (checkpoint.identity if checkpoint else {}) | _refining_inputs(settings, start)
        pairs = stage(out, "pairs", calibration.key)
        destination = claim(out, "fit", inputs, [FILE], settings.replace, pairs=pairs.relative_to(out).as_posix())
        if workers.leader():
            destination.write_json(OPTIONS, _given(settings))
            if not (pairs / "pairs.json").exists():
                write_pairs(calibration, pairs)
        if checkpoint is None or until == "pairs":
            return None
        if until == "probe" and (out / FILE).exists():
            workers.say(f"Nothing has changed, so {out / FILE} is kept.")
            return Steering.load(out / FILE)
        if until == "capture":
            capture(calibration, checkpoint)
            return None
        if start:
            check_model(start, checkpoint.model)
        steering = select(_probe(calibration, checkpoint, start), calibration, checkpoint)
        if settings.refining:
            steering = Refinement(steering, calibration, checkpoint, start).run()
        if workers.leader():
            destination.write(FILE, steering.to_bytes())
        return steering


def _start(settings: FitSettings) -> Steering | None:
    if settings.start is None:
        return None
    start = load_steering(settings.start).scaled(settings.start_strength)
    if start.card.positions != "all" or start.residual() is not None:
        raise IctError("--start takes a steering of the heads at all positions, such as a refined one.")
    if settings.learn == "gains" and start.shifts().any():
        raise IctError("The steering of --start has shifts, so the result could not be gains alone. Leave one out.")
    return start


def _refining_inputs(settings: FitSettings, start: Steering | None) -> dict[str, Any]:
    """What decides refinement alone, where it is not the default."""
    inputs = settings.model_dump(mode="json", include={"learn", "tiled_photos"}, exclude_defaults=True)
    if start:
        inputs["start"] = start.effect_digest
    if settings.detector and settings.annotations:
        scores = settings.present_above, settings.absent_below
        inputs["more names"] = digest(settings.detector, read_vocabulary(settings.vocabulary), scores)
    return inputs if settings.refining else {}


def _given(settings: FitSettings) -> dict[str, Any]:
    options = settings.model_dump(mode="json", exclude_unset=True, exclude={"out", "replace"})
    for name in options:
        value = getattr(settings, name)
        if isinstance(value, Path):
            options[name] = str(value.resolve())
        elif isinstance(value, tuple):
            options[name] = [str(path.resolve()) for path in value]
    return options


def target_of(checkpoint: Checkpoint, wording: Wording) -> Target:
    engine = checkpoint.engine
    prompt = engine.format.sample(SAMPLE + wording.suffix)
    return Target.of(engine.model, checkpoint.name, checkpoint.revision, checkpoint.tiles, prompt)


def _probe(calibration: Calibration, checkpoint: Checkpoint, start: Steering | None) -> Steering:
    """Both levels' probes and shifts, at zero strength. Those of the steering to start from are kept."""
    settings = calibration.settings
    if start and start.levels:
        arrays = dict(start.ict(k=0).arrays)
    else:
        store = capture(calibration, checkpoint)
        folder = stage(settings.out, "probes", calibration.key, checkpoint.identity)
        levels = LEVELS if calibration.has_object_level else LEVELS[:1]
        arrays = probe(store, [scene.photo.digest for scene in calibration.train], folder, levels)
    if settings.k and settings.k > arrays["image.accuracy"].size:
        raise IctError(f"--k is {settings.k}, but this model has {arrays['image.accuracy'].size} heads.")
    seen = start.card.fingerprints if start else []
    card = Card(
        target=target_of(checkpoint, calibration.wording),
        positions=settings.positions or "answer",
        ict_positions=settings.positions or "answer",
        k=0,
        alpha=0,
        beta=0,
        suffix=settings.suffix,
        system=settings.system,
        noise_steps=settings.noise_steps,
        seed=settings.seed,
        fingerprints=list(dict.fromkeys([*seen, *(scene.photo.fingerprint for scene in calibration.scenes)])),
        origin={
            "labels": calibration.origin,
            "photos": len(calibration.train),
            "held-out photos": len(calibration.held_out),
            **({"photos of the steering that it started from": len(seen)} if start else {}),
            "versions": versions(),
        },
    )
    return Steering(card, arrays)
