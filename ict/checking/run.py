"""`check`: the battery on any steering and any photos."""

from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ict.checking.checker import Checker
from ict.data.folder import PhotoFolder
from ict.data.folders import PhotoFolders
from ict.data.labels import read_labels
from ict.data.photos import look_alikes, read_photos
from ict.data.polling import drawn
from ict.data.scenes import Scene
from ict.decoding.plan import for_steering, given_steering
from ict.engine.checkpoint import Checkpoint
from ict.errors import IctError
from ict.runs import workers
from ict.runs.files import digest
from ict.runs.folder import claim, locked, stage
from ict.scoring.findings import Check
from ict.settings import CheckSettings, ModelSettings
from ict.steering.artifact import Steering
from ict.steering.hooks import check_model

RESULT = "check.json"
SPARE = 4  # times the limit are read, so that photos which the steering has seen can be passed over


def _scenes(settings: CheckSettings, steering: Steering) -> list[Scene]:
    """Photos that the steering was fitted on are used last."""

    def choose(names: list[str]) -> list[str]:
        return drawn(names, settings.seed, SPARE * settings.limit)

    if settings.annotations:
        scenes = read_labels(settings.annotations, settings.images, choose).scenes
    else:
        paths = PhotoFolders([PhotoFolder(root) for root in settings.images]).paths
        scenes = [Scene(one, {}, []) for one in read_photos({name: paths[name] for name in choose([*paths])}).values()]
    distinct = {scene.photo.digest: scene for scene in scenes}.values()
    seen = set(look_alikes([scene.photo for scene in distinct], steering.card.fingerprints))
    chosen = sorted(distinct, key=lambda scene: scene.photo in seen)[: settings.limit]
    if reused := sum(scene.photo in seen for scene in chosen):
        workers.say(f"The steering was fitted on {reused:,} of these photos, which flatters it. Use others if you can.")
    return chosen


def check(settings: CheckSettings) -> Check:
    if settings.out is None and workers.count() > 1:
        raise IctError("Several processes need a folder to share. Name one with --out.")
    steering = given_steering(settings)
    scenes, system = _scenes(settings, steering), settings.system or steering.card.system
    tiled_photos = 0 if settings.tiles is False else settings.tiled_photos
    with ExitStack() as stack:
        out = settings.out or Path(stack.enter_context(TemporaryDirectory()))
        stack.enter_context(locked(out))
        checkpoint = Checkpoint.of(for_steering(settings.only(ModelSettings), steering))
        check_model(steering, checkpoint.model)
        identity = checkpoint.identity
        labels = digest([(scene.photo.digest, scene.boxes, scene.absent) for scene in scenes])
        inputs = {"steering": steering.effect_digest, "photos or labels": labels, "tiled_photos": tiled_photos}
        inputs |= identity | {"system": system, "seed": settings.seed}
        destination = claim(out, "check", inputs, [RESULT], settings.replace)

        def stage_of(name: str, *more: Any) -> Path:
            return stage(out, name, identity, checkpoint.runtime, system, *more)

        found = Checker(checkpoint, scenes, tiled_photos, system, settings.seed, stage_of)(steering)
        if workers.leader():
            destination.write_json(RESULT, found.model_dump(mode="json"))
        return found
