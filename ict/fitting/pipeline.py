"""`fit`: photos, pairs, activations, probes, steering."""

from pathlib import Path
from typing import Any, Literal

from ict.errors import IctError
from ict.fitting.capture import capture
from ict.fitting.pairs import Calibration, calibrate, write_pairs
from ict.fitting.probes import probe
from ict.fitting.refine import refine
from ict.fitting.selection import select
from ict.fitting.store import ActivationStore
from ict.models.loading import Checkpoint
from ict.models.prompts import SAMPLE
from ict.runs import workers
from ict.runs.files import read_json, write_json
from ict.runs.folder import claim, locked, stage, versions
from ict.settings import FitSettings, ProbeSettings
from ict.steering.artifact import Steering
from ict.steering.card import Card, Target
from ict.steering.finding import FILE

Stage = Literal["pairs", "capture", "probe"]
OPTIONS = "options.json"


def remembered(out: Path, given: dict[str, Any]) -> FitSettings:
    """The options of a single stage: those given now, over those of the stages before it in this folder."""
    earlier = read_json(out / OPTIONS) if (out / OPTIONS).exists() else {}
    if "images" not in earlier | given:
        raise IctError(f"{out} has no pairs yet. Run `ict pairs --images DIR --out {out}` first.")
    return FitSettings.parse(earlier | given | {"out": out})


def fit(settings: FitSettings, until: Stage = "probe") -> Steering | None:
    """Run the stages up to `until`, reusing each whose inputs are unchanged. The last gives the steering."""
    out = settings.out
    if not settings.model and until != "pairs":
        raise IctError("Name the model to fit with --model.")
    with locked(out):
        calibration = calibrate(settings)
        checkpoint = Checkpoint(settings) if settings.model else None
        inputs = {"photos, labels or prompts": calibration.key, **settings.of(ProbeSettings)}
        inputs |= checkpoint.identity if checkpoint else {}
        pairs = stage(out, "pairs", calibration.key)
        claim(out, "fit", inputs, [FILE], settings.replace, pairs=pairs.relative_to(out).as_posix())
        if workers.leader():
            options = settings.model_dump(exclude_unset=True, exclude={"out", "replace"})
            write_json(out / OPTIONS, {k: str(v.resolve()) if isinstance(v, Path) else v for k, v in options.items()})
            if not (pairs / "pairs.json").exists():
                write_pairs(calibration, pairs)
        if checkpoint is None or until == "pairs":
            return None
        if until == "probe" and (out / FILE).exists():
            workers.say(f"Nothing has changed: {out / FILE} stands.")
            return Steering.load(out / FILE)
        store = capture(calibration, checkpoint)
        if until == "capture":
            return None
        steering = select(_probe(store, calibration, checkpoint), calibration, checkpoint)
        if settings.refining:
            steering = refine(steering, calibration, checkpoint)
        if workers.leader():
            steering.save(out / FILE)
        return steering


def _probe(store: ActivationStore, calibration: Calibration, checkpoint: Checkpoint) -> Steering:
    """Both levels' probes and shifts, at zero strength."""
    settings, (layers, heads, _) = calibration.settings, store.shape()
    if settings.k and settings.k > layers * heads:
        raise IctError(f"--k is {settings.k}, but this model has {layers * heads} heads.")
    folder = stage(settings.out, "probes", calibration.key, checkpoint.identity)
    arrays = probe(store, [scene.photo.digest for scene in calibration.train], folder)
    card = Card(
        target=Target.of(
            checkpoint.engine.model,
            checkpoint.name,
            str(checkpoint.identity["revision"]),
            checkpoint.tiles,
            checkpoint.engine.prompts.text(SAMPLE + settings.suffix),
        ),
        positions=settings.positions or "answer",
        ict_positions=settings.positions or "answer",
        k=0,
        alpha=0,
        beta=0,
        suffix=settings.suffix,
        noise_steps=settings.noise_steps,
        seed=settings.seed,
        fingerprints=[scene.photo.fingerprint for scene in calibration.train + calibration.held_out],
        origin={
            "labels": "annotations" if settings.annotations else f"model-labelled by {settings.detector}",
            "photos": len(calibration.train),
            "held-out photos": len(calibration.held_out),
            "versions": versions(),
        },
    )
    return Steering(card, arrays)
