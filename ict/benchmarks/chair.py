"""CHAIR, from "Object Hallucination in Image Captioning"."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import Field

from ict.benchmarks.base import Benchmark, Column, Dataset, with_photos
from ict.benchmarks.settings import EvalSettings
from ict.data.folder import PhotoFolder
from ict.data.objects import Lexicon
from ict.data.polling import drawn
from ict.data.questions import Question
from ict.scoring.chair import ChairScores, Truth
from ict.scoring.intervals import Comparison, no_difference
from ict.scoring.results import Results
from ict.scoring.yes_no import Array
from ict.settings import CAPTION_PROMPT, MAX_PROMPT_CHARACTERS, Several, option


class ChairSettings(EvalSettings):
    images: Path = Field(description="Folder of the photos to describe.")
    objects: Several[Path] = Field(
        min_length=1, description="True objects: COCO instances and captions, or lists by image id. Repeatable."
    )
    synonyms: Path = Field(description="CHAIR's synonym list.")
    prompt: str = option(CAPTION_PROMPT, "What the model is asked.", min_length=1, max_length=MAX_PROMPT_CHARACTERS)


class Chair(Benchmark):
    title = "CHAIR"
    summary = "Invented objects in captions."
    settings = ChairSettings
    columns = (
        Column("chair_s", compared=True),
        Column("chair_i", compared=True),
        Column("recall", compared=True),
        Column("length", compared=True, percent=False),
    )

    def load(self, settings: ChairSettings) -> Dataset:
        lexicon, paths = Lexicon.read(settings.synonyms), PhotoFolder(settings.images).paths
        names = sorted(drawn(paths, settings.seed, settings.limit))
        truths = Truth(settings.objects, lexicon).of(names)
        entries = with_photos(
            {"chair": [Question(name, name, settings.prompt, path=paths[name]) for name in names]}, None
        )
        return Dataset(
            [replace(one, objects=truth) for one, truth in zip(entries, truths, strict=True)], lexicon.synonyms
        )

    def scorer(self, results: Results, method: str) -> ChairScores:
        captions = [response.text for response in results.responses[method]]
        return ChairScores(captions, [item.objects or [] for item in results.items], Lexicon(results.synonyms or {}))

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
