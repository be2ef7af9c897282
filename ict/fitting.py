"""`fit`: photos, pairs, activations, probes, then refinement."""

from pathlib import Path
from typing import Any, Literal

from ict.calibration.split import Calibration, Wording, calibrate
from ict.engine.checkpoint import Checkpoint
from ict.errors import IctError
from ict.models.prompts import SAMPLE
from ict.probing.capture import capture
from ict.probing.pairs import write_pairs
from ict.probing.probes import probe
from ict.probing.selection import select
from ict.probing.store import ActivationStore
from ict.runs import workers
from ict.runs.files import read_json
from ict.runs.folder import RECORD, claim, locked, reserve, stage, versions
from ict.settings import FitSettings, ModelSettings, ProbeSettings
from ict.steering.artifact import LEVELS, Steering
from ict.steering.card import Card, Target
from ict.steering.finding import FILE
from ict.training.refine import refine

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
    with locked(out):
        reserve(out, [FILE, OPTIONS], settings.replace)
        checkpoint = Checkpoint.of(settings.only(ModelSettings)) if settings.model else None
        calibration = calibrate(settings)
        if settings.beta and not calibration.has_object_level:
            raise IctError("--beta is the strength of the object level, which needs boxes. Name a --detector for them.")
        inputs = {"photos, labels or prompts": calibration.key, **settings.only(ProbeSettings).model_dump()}
        inputs |= checkpoint.identity if checkpoint else {}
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
        store = capture(calibration, checkpoint)
        if until == "capture":
            return None
        steering = select(_probe(store, calibration, checkpoint), calibration, checkpoint)
        if settings.refining:
            steering = refine(steering, calibration, checkpoint)
        if workers.leader():
            destination.write(FILE, steering.to_bytes())
        return steering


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


def _probe(store: ActivationStore, calibration: Calibration, checkpoint: Checkpoint) -> Steering:
    """Both levels' probes and shifts, at zero strength."""
    settings, (layers, heads, _) = calibration.settings, store.shape()
    if settings.k and settings.k > layers * heads:
        raise IctError(f"--k is {settings.k}, but this model has {layers * heads} heads.")
    folder = stage(settings.out, "probes", calibration.key, checkpoint.identity)
    levels = LEVELS if calibration.has_object_level else LEVELS[:1]
    arrays = probe(store, [scene.photo.digest for scene in calibration.train], folder, levels)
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
        fingerprints=[scene.photo.fingerprint for scene in calibration.train + calibration.held_out],
        origin={
            "labels": calibration.origin,
            "photos": len(calibration.train),
            "held-out photos": len(calibration.held_out),
            "versions": versions(),
        },
    )
    return Steering(card, arrays)
