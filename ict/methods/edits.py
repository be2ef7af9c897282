"""The edit branch's photos: InstructPix2Pix moves each toward the thing asked about."""

import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from PIL import Image

from ict.data.folder import PhotoFolder
from ict.data.objects import with_article
from ict.data.photos import Photo, read_photos
from ict.errors import IctError, missing_extra, refuse
from ict.models.loading import cannot_load, revision_of
from ict.runs import workers
from ict.runs.cache import DiskCache
from ict.runs.files import digest, seed_of

Wanted = tuple[Photo, str]  # a photo and the instruction for it
_PICTURE = r"(?:image|imange|picture|photo)"
# After Table 5 of "Delve into Visual Contrastive Decoding". A question that fits no rule is its own instruction.
_RULES = (
    (rf"(?:is|are) there (.+?)(?: in (?:the|this) {_PICTURE})?", r"\1"),
    (rf"does this {_PICTURE} describe a place of (.+)", r"a \1"),
    (rf"is this an? {_PICTURE} of (.+)", r"\1"),
    (r"is this (movie|artwork) (.+)", r"This \1 is \2"),
    (r"does this artwork (exist|belong) (.+)", r"This artwork \1s \2"),
    (r"is (the (?:person|actor) .+?) ((?:called|named) .+)", r"\1 is \2"),
    (r"(?:is|are) (the (?:word .+|.+ (?:left|right|above|under|below|top|behind|middle)\b.*))", r"\1"),
)


def instruction_for(prompt: str) -> str:
    question, mark, _ = prompt.strip().partition("?")
    for pattern, replacement in _RULES:
        if match := re.fullmatch(pattern, question, re.I):
            return re.sub(r"^a (\w.*)", lambda found: with_article(found[1]), match.expand(replacement))
    return question + mark


def file_name(instruction: str) -> str:
    return re.sub(r"\W+", "-", instruction.lower()).strip("-")[:100]


def ready_edits(wanted: Iterable[Wanted], root: Path) -> dict[Wanted, Photo]:
    """From the user's folder, where a photo's edits lie under its path without the extension, or under its stem."""
    folder, names = PhotoFolder(root), {}
    for photo, instruction in wanted:
        own = PurePosixPath(photo.name)
        whole = photo.path.absolute() if photo.path and photo.path.name == own.name else own
        names[photo, instruction] = f"{whole.with_suffix('').as_posix()}/{file_name(instruction)}.png"
    found = {key: folder.find(name) or "" for key, name in names.items()}
    missing = {
        f"{PurePosixPath(key[0].name).with_suffix('')}/{file_name(key[1])}.png" for key in found if not found[key]
    }
    refuse(f"{root} lacks these edits:", sorted(missing))
    owners: dict[str, Photo] = {}
    for (photo, _), name in found.items():
        if (owner := owners.setdefault(name, photo)).digest != photo.digest:
            raise IctError(
                f"{root / name} could be an edit of {owner.name} or of {photo.name}. "
                "Put each photo's edits under its whole path."
            )
    photos = read_photos({name: folder.paths[name] for name in owners})
    return {key: photos[name] for key, name in found.items()}


@dataclass(frozen=True)
class Editor:
    """All that decides an edit, besides the photo and the instruction."""

    pipeline: str
    revision: str
    seed: int
    dtype: torch.dtype
    text_guidance: float = 20.0
    steps: int = 20
    attempts: int = 3  # with other seeds, when the pipeline's safety checker blacks an edit out

    def run(self, wanted: Iterable[Wanted], device: torch.device) -> Iterator[Image.Image]:
        try:
            from diffusers import StableDiffusionInstructPix2PixPipeline
        except ImportError as error:
            raise missing_extra("edit", "The edit branch") from error
        try:
            pipeline: Any = StableDiffusionInstructPix2PixPipeline.from_pretrained(
                self.pipeline, dtype=self.dtype, use_safetensors=True
            )
        except (OSError, ValueError) as error:
            raise cannot_load(self.pipeline, error) from error
        pipeline.to(device).set_progress_bar_config(disable=True)
        for photo, instruction in wanted:
            yield self._edit(pipeline, photo, instruction)

    def _edit(self, pipeline: Any, photo: Photo, instruction: str) -> Image.Image:
        image, side = photo.open(), pipeline.unet.config.sample_size * pipeline.vae_scale_factor
        small = image.copy()
        small.thumbnail((side, side))
        generator = torch.Generator().manual_seed(seed_of(photo.digest, instruction, self.seed))
        for _ in range(self.attempts):
            result = pipeline(
                instruction,
                small,
                num_inference_steps=self.steps,
                guidance_scale=self.text_guidance,
                generator=generator,
            )
            if not any(result.nsfw_content_detected or ()):
                return result.images[0].resize(image.size, Image.Resampling.LANCZOS)
        raise IctError(
            f"The editor's safety checker blacked out every edit of {photo.name} toward {instruction!r}. "
            "Leave that question out, or give ready edits with --edits."
        )


def made_edits(wanted: Iterable[Wanted], pipeline: str, device: torch.device, seed: int) -> dict[Wanted, Photo]:
    """By InstructPix2Pix, each made once and then cached."""
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    editor, cache = Editor(pipeline, revision_of(pipeline, "model_index.json"), seed, dtype), DiskCache("edits")
    paths = {key: cache.path(f"{digest(editor, key[0].digest, key[1])}.png") for key in wanted}
    todo = {path.name: key for key, path in paths.items() if not path.exists()}
    workers.wait()
    if mine := workers.share(list(todo)):
        edits = workers.progress(editor.run([todo[name] for name in mine], device), len(mine), "Editing")
        for name, image in zip(mine, edits, strict=True):
            png = io.BytesIO()
            image.save(png, "PNG")
            cache.put(name, png.getvalue())
    workers.wait()
    photos = read_photos({path.name: path for path in paths.values()})
    return {key: photos[path.name] for key, path in paths.items()}
