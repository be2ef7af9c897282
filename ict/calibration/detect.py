"""Labels from a zero-shot detector. Only confident presences and absences count."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForZeroShotObjectDetection, AutoProcessor

from ict.data.objects import COCO_NAMES, MORE_NAMES, with_article
from ict.data.photos import Box, Photo
from ict.data.scenes import Scene, merged
from ict.errors import IctError
from ict.models.loading import cannot_load, no_progress_bars, pick_device, pick_dtype, revision_of
from ict.runs import journal
from ict.runs.files import read_text
from ict.runs.folder import stage
from ict.settings import FitSettings

DEFAULT_DETECTOR = "IDEA-Research/grounding-dino-tiny"
KEPT_BOXES = 20  # per name
# (present above, absent below). Detectors that score the words of a caption are more generous than OWL's queries.
THRESHOLDS = {"words": (0.4, 0.2), "queries": (0.15, 0.02)}


def read_vocabulary(path: Path | None) -> list[str]:
    if path is None:
        return COCO_NAMES
    names = list(dict.fromkeys(filter(None, map(str.strip, read_text(path).splitlines()))))
    if len(names) < 2:
        raise IctError(f"{path} must list at least two object names, one a line.")
    return names


class _Once(torch.nn.Module):
    """A text tower that is given the same queries for every photo, and so runs once."""

    def __init__(self, tower: torch.nn.Module) -> None:
        super().__init__()
        self.tower, self.output = tower, None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.output is None:
            self.output = self.tower(*args, **kwargs)
        return self.output


class Detector:
    def __init__(self, name: str, names: list[str], device: torch.device, dtype: torch.dtype) -> None:
        try:
            self.processor = AutoProcessor.from_pretrained(name, trust_remote_code=False)
            with no_progress_bars():
                self.model = AutoModelForZeroShotObjectDetection.from_pretrained(
                    name, trust_remote_code=False, use_safetensors=True, device_map=device
                ).eval()
        except (OSError, ValueError) as error:
            raise cannot_load(name, error) from error
        self.names, self.dtype = names, dtype
        self._highest: dict[str, float] = {}  # each name's best score in the latest photo
        self.kind = "words" if hasattr(self.model.config, "max_text_len") else "queries"
        if self.model.config.model_type in ("owlvit", "owlv2"):
            towers = getattr(self.model, self.model.config.model_type)
            towers.text_model = _Once(towers.text_model)

    @torch.no_grad()
    def __call__(self, photo: Photo) -> dict[str, Any]:
        """For each name, its best boxes as [score, left, top, right, bottom], and its highest score on any box."""
        image, found = photo.open(), {}
        for name, scores, boxes in self._by_words(image) if self.kind == "words" else self._by_queries(image):
            best = scores.argsort(descending=True)[:KEPT_BOXES]
            best = best[scores[best] >= scores.max().clamp(max=0.01)]
            rows = torch.cat([scores[best, None], boxes[best].clamp(0, 1)], 1)
            found[name] = rows.cpu().double().round(decimals=4).tolist()  # some devices have no float64
        return {"kind": self.kind, "boxes": found, "highest": dict(self._highest)}

    def _by_words(self, image: Any) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
        """Grounding DINO. Its decoded labels may be empty or merged, so each name is scored on its own tokens."""
        tokenizer, limit = self.processor.tokenizer, self.model.config.max_text_len - 2
        groups: list[list[tuple[str, int]]] = [[]]
        for name in self.names:
            size = len(tokenizer.tokenize(name.lower()))
            if sum(used + 1 for _, used in groups[-1]) + size + 1 > limit:
                groups.append([])
            groups[-1].append((name, size))
        for group in groups:
            text = " ".join(f"{name.lower()} ." for name, _ in group)
            output = self.model(**self.processor(images=image, text=text, return_tensors="pt").to(self.model.device))
            centres, sizes = output.pred_boxes[0].split(2, dim=1)
            boxes, start = torch.cat([centres - sizes / 2, centres + sizes / 2], 1), 1
            for name, size in group:
                yield name, output.logits[0, :, start : start + size].sigmoid().mean(1), boxes
                start += size + 1

    def _by_queries(self, image: Any) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
        """OWL-ViT and its kind: a list of queries in, each box with the index of its best query out."""
        queries = [f"a photo of {with_article(name)}" for name in self.names]
        inputs = self.processor(images=image, text=[queries], truncation=True, return_tensors="pt")
        with torch.autocast(self.model.device.type, self.dtype, enabled=self.dtype != torch.float32):
            output = self.model(**inputs.to(self.model.device))
        output.logits, output.pred_boxes = output.logits.float(), output.pred_boxes.float()
        (result,) = self.processor.post_process_grounded_object_detection(
            output, threshold=0.0, target_sizes=[(image.height, image.width)]
        )
        boxes = result["boxes"] / result["boxes"].new_tensor(image.size * 2)
        for index, name in enumerate(self.names):
            chosen = result["labels"] == index
            # A box that a similar name has won does not show the object, but it does put its absence in doubt.
            self._highest[name] = output.logits[0, :, index].max().sigmoid().item()
            if chosen.any():
                yield name, result["scores"][chosen], boxes[chosen]


def detect_scenes(
    photos: Sequence[Photo], settings: FitSettings, names: list[str] | None = None
) -> tuple[list[Scene], Counter[str]]:
    """The scenes, and counts of what the detector missed or doubted. Detections are stored with their scores."""
    names, detector = names or read_vocabulary(settings.vocabulary), settings.detector or DEFAULT_DETECTOR
    device = pick_device(settings.device)
    dtype = pick_dtype(settings.dtype, device)

    def work(todo: list[Photo]) -> Iterator[dict[str, Any]]:
        return map(Detector(detector, names, device, dtype), todo)

    folder = stage(settings.out, "detections", detector, revision_of(detector), names, dtype)
    detections = journal.complete(folder, {photo.digest: photo for photo in photos}, work, "Detecting")
    scenes, counts = [], Counter[str]()
    for photo in photos:
        found = detections[photo.digest]
        high, low = THRESHOLDS[found["kind"]]
        high, low = settings.present_above or high, settings.absent_below or low
        if low > high:
            raise IctError(f"--absent-below ({low}) must not exceed --present-above ({high}).")
        best = {name: rows[0][0] for name, rows in sorted(found["boxes"].items())}
        # Once an object is surely there, its weaker boxes are noised too: a missed instance would spoil the pair.
        boxes = {
            name: [tuple(row[1:]) for row in found["boxes"][name] if row[0] >= (high + low) / 2]
            for name, score in best.items()
            if score >= high
        }
        highest = best | found["highest"]
        absent = [name for name in names if highest.get(name, 0) < low]
        counts["photos in which no object was surely found"] += not boxes
        counts["uncertain labels left out"] += len(names) - len(boxes) - len(absent)
        scenes.append(Scene(photo, boxes, absent, detected=True))
    return scenes, +counts


def with_detected_boxes(scenes: Sequence[Scene], settings: FitSettings, counts: Counter[str]) -> list[Scene]:
    """The scenes, with boxes for those that have none.

    Where a photo's objects are labelled, the detector only places them. Where it has only rows, it names them too.
    """
    boxed = {}
    if listed := [scene for scene in scenes if scene.boxes and not scene.has_box]:
        names = sorted({name for scene in listed for name in scene.boxes})
        detected, _ = detect_scenes([scene.photo for scene in listed], settings, names)
        for scene, found in zip(listed, detected, strict=True):
            boxes = {name: found.boxes.get(name, []) for name in scene.boxes}
            counts["present objects that the detector did not find"] += sum(not own for own in boxes.values())
            boxed[scene.photo] = replace(scene, boxes=boxes, detected=True)
    if unlisted := [scene for scene in scenes if scene.answered and not (scene.boxes or scene.absent)]:
        detected, doubts = detect_scenes([scene.photo for scene in unlisted], settings)
        counts.update(doubts)
        for scene, found in zip(unlisted, detected, strict=True):
            denied = {row.subject for row in scene.answered if row.answer is False}
            boxes = {name: own for name, own in found.boxes.items() if name not in denied}
            boxed[scene.photo] = replace(merged([scene, replace(found, boxes=boxes)], counts), detected=True)
    return [boxed.get(scene.photo, scene) for scene in scenes]


def with_more_names(scenes: Sequence[Scene], settings: FitSettings) -> list[Scene]:
    """The scenes, with model-labelled presences and absences of the vocabulary's names that no label covers.

    A model that has been taught only its labels' names goes on inventing other objects.
    """
    if settings.annotations and not settings.detector:
        return list(scenes)
    known = {name for scene in scenes for name in (*scene.boxes, *scene.absent)}
    vocabulary = read_vocabulary(settings.vocabulary) if settings.vocabulary else MORE_NAMES
    names = [name for name in vocabulary if name not in known]
    if not (names and known) or (settings.vocabulary and not settings.annotations):
        return list(scenes)
    detected, _ = detect_scenes([scene.photo for scene in scenes], settings, names)
    widened = []
    for scene, found in zip(scenes, detected, strict=True):
        asked = {row.subject for row in scene.answered}
        present: dict[str, list[Box]] = {name: [] for name in found.boxes if name not in asked}
        absent = [name for name in found.absent if name not in asked]
        widened.append(
            replace(scene, boxes=scene.boxes | present, absent=scene.absent + absent, extra=frozenset(names))
        )
    return widened
