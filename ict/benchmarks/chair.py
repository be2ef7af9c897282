"""CHAIR, from "Object Hallucination in Image Captioning"."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from ict.benchmarks.base import Answered, Benchmark, Column, Dataset, with_photos
from ict.benchmarks.settings import CompareSettings, EvalSettings
from ict.data.fields import Fields
from ict.data.folder import PhotoFolder
from ict.data.ids import read_ids
from ict.data.objects import Lexicon
from ict.data.polling import drawn
from ict.data.questions import Question
from ict.scoring.chair import ChairScores, Truth
from ict.scoring.files import read_captions
from ict.scoring.intervals import Comparison, no_difference
from ict.scoring.results import Item, Results
from ict.scoring.yes_no import Array
from ict.settings import CAPTION_PROMPT, MAX_PROMPT_CHARACTERS, Settings, Several, option


class TruthSettings(Settings):
    objects: Several[Path] = Field(
        min_length=1, description="True objects: COCO instances and captions, or lists by image id. Repeatable."
    )
    synonyms: Path = Field(description="CHAIR's synonym list.")
    ids: Path | None = option(None, "Only the photos in this list of image ids or file names.")


class ChairSettings(TruthSettings, EvalSettings):
    images: Path = Field(description="Folder of the photos to describe.")
    prompt: str = option(CAPTION_PROMPT, "What the model is asked.", min_length=1, max_length=MAX_PROMPT_CHARACTERS)


class CompareChairSettings(TruthSettings, CompareSettings):
    files: Several[Path] = Field(min_length=2, description="Two or more caption files. The first is the baseline.")
    image_field: str | None = option(None, "The field with the photos' ids or paths. Default: found from each file.")


class Chair(Benchmark):
    title = "CHAIR"
    summary = "Invented objects in captions."
    settings = ChairSettings
    compare_settings = CompareChairSettings
    columns = (
        Column("chair_s", compared=True),
        Column("chair_i", compared=True),
        Column("recall", compared=True),
        Column("length", compared=True, percent=False),
    )

    def load(self, settings: ChairSettings) -> Dataset:
        lexicon, paths = Lexicon.read(settings.synonyms), PhotoFolder(settings.images).paths
        truth, names = Truth(settings.objects, lexicon), list(paths)
        if settings.ids:
            names = [names[index] for index in truth.places(read_ids(settings.ids), names, f"from {settings.images}")]
        names = sorted(drawn(names, settings.seed, settings.limit))
        truths = truth.of(names)
        entries = with_photos(
            {"chair": [Question(name, name, settings.prompt, path=paths[name]) for name in names]}, None
        )
        return Dataset(
            [replace(one, objects=shown) for one, shown in zip(entries, truths, strict=True)], lexicon.synonyms
        )

    def read_answered(self, settings: CompareChairSettings) -> Answered:
        lexicon, fields = (
            Lexicon.read(settings.synonyms),
            Fields(image=settings.image_field, reply=settings.reply_field),
        )
        truth, files = Truth(settings.objects, lexicon), {path: read_captions(path, fields) for path in settings.files}
        wanted = read_ids(settings.ids) if settings.ids else [image for image, _ in max(files.values(), key=len)]
        chosen = {}
        for path, found in files.items():
            where = f"from {path}. Choose photos that every file has with --ids"
            chosen[path] = [found[index] for index in truth.places(wanted, [image for image, _ in found], where)]
        images, first = zip(*chosen[settings.files[0]], strict=True)
        items = [
            Item("chair", image, str(image), answer.prompt, str(image), "", objects=objects)
            for image, answer, objects in zip(images, first, truth.of(images), strict=True)
        ]
        answers = {path: [answer for _, answer in found] for path, found in chosen.items()}
        return Answered(items, answers, lexicon.synonyms)

    def scorer(self, results: Results, method: str) -> ChairScores:
        captions = [response.text for response in results.responses[method]]
        return ChairScores(captions, [item.objects or [] for item in results.items], Lexicon(results.synonyms or {}))

    def merit(self, figures: Mapping[str, Any]) -> float:
        """F1, since saying less lowers CHAIR too."""
        precision, recall = 1 - figures["chair_i"], figures["recall"]
        return 2 * precision * recall / (precision + recall or 1)

    def examples(self, results: Results, baseline: str, method: str) -> dict[str, Array]:
        before, after = (np.array([*map(len, self.scorer(results, name).invented)]) for name in (baseline, method))
        return {"Fewer invented objects": after < before, "More invented objects": after > before}

    def verdict(self, row: Comparison, baseline: Comparison, photos: int) -> str:
        gaps = row.against[baseline.method]
        if gaps["chair_s"].sign > 0 and gaps["chair_i"].sign <= 0:
            return f"invents objects in more captions than {baseline.method} does"
        if gaps["chair_i"].sign:
            effect = f"invents {'more' if gaps['chair_i'].sign > 0 else 'fewer'} objects than {baseline.method}"
        else:
            effect = no_difference(f"{baseline.method} in invented objects", gaps["chair_i"], 0.02, photos)
        says_less = gaps["recall"].sign < 0 or gaps["length"].value < -0.15 * baseline.figures["length"]
        return effect + (". It also says less" if says_less else "")
