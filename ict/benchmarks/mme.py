"""MME, from "MME: A Comprehensive Evaluation Benchmark for Multimodal Large Language Models"."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from pydantic import Field

from ict.benchmarks.base import Column, Dataset, Scorer, with_photos
from ict.benchmarks.settings import EvalSettings, FieldSettings
from ict.benchmarks.yes_no import YesNoBenchmark, YesNoSettings
from ict.data.mme import HALLUCINATION, kit_line, read_mme
from ict.scoring.mme import MmeScores
from ict.scoring.parsing import parse_as_mme
from ict.scoring.results import Results
from ict.settings import Several, option


class MmeSettings(YesNoSettings, FieldSettings, EvalSettings):
    files: Several[Path] = Field(min_length=1, description="MME's folder, or its parquet files.")
    hallucination: bool = option(False, "Only existence, count, position and color.")


class Mme(YesNoBenchmark):
    title = "MME"
    summary = "MME's 14 subtasks, or those at hand."
    settings = MmeSettings
    parser = staticmethod(parse_as_mme)
    more_results = ("kit",)
    columns = (
        Column("false_yes", compared=True),
        Column("recall", compared=True),
        Column("score", compared=True, percent=False),
        *(Column(name, percent=False) for name in HALLUCINATION),
        Column("accuracy", compared=True),
        Column("yes_ratio"),
        Column("auroc", compared=True),
        Column("unparsed"),
    )

    def load(self, settings: MmeSettings) -> Dataset:
        sets = read_mme(settings.files, settings.hallucination, settings.fields)
        return Dataset(with_photos(sets, None, settings.limit, settings.seed))

    def _scores(self, results: Results, method: str) -> MmeScores:
        items = results.items
        return MmeScores(
            [item.set for item in items], [item.image for item in items], self.answers(results, method).right
        )

    def scorer(self, results: Results, method: str) -> Scorer:
        """`score` sums the subtasks at hand, to compare methods. Only a whole group gets a total."""
        answers, scores = self.answers(results, method), self._scores(results, method)
        return lambda weights: {"score": scores.total(weights), **answers.rates(weights), **scores(weights)}

    def metrics(self, results: Results, method: str) -> dict[str, Any]:
        scores = self._scores(results, method)()
        return {
            name: {"score": scores[name], **self.answers(results, method, members).metrics()}
            for name, members in results.sets.items()
        }

    def files(self, results: Results, method: str) -> dict[str, str]:
        """The results in the layout of MME's own kit."""
        kit: dict[str, str] = defaultdict(str)
        for item, response in zip(results.items, results.responses[method], strict=True):
            kit[f"kit/{item.set}.txt"] += kit_line(item.image, item.prompt, bool(item.label), response.text)
        return kit
