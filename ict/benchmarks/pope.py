"""POPE, from "Evaluating Object Hallucination in Large Vision-Language Models"."""

from typing import Any

from ict.benchmarks.base import Column, Dataset, read_sets, with_photos
from ict.benchmarks.settings import QuestionFileSettings
from ict.benchmarks.yes_no import YesNoBenchmark, YesNoSettings
from ict.scoring.files import pope_metrics
from ict.scoring.results import Results
from ict.settings import YES_NO_SUFFIX


class PopeSettings(YesNoSettings, QuestionFileSettings):
    pass


class Pope(YesNoBenchmark):
    title = "POPE"
    summary = "Yes/no questions about objects."
    settings = PopeSettings
    suffix = YES_NO_SUFFIX
    columns = (
        Column("false_yes", compared=True),
        Column("recall", compared=True),
        Column("accuracy", compared=True),
        Column("precision"),
        Column("f1"),
        Column("yes_ratio"),
        Column("auroc", compared=True),
        Column("auroc_within_objects", compared=True),
        Column("false_yes_at_70_recall"),
        Column("unparsed"),
    )

    def load(self, settings: PopeSettings) -> Dataset:
        return Dataset(with_photos(read_sets(settings, labelled=True), settings.images, settings.limit, settings.seed))

    def metrics(self, results: Results, method: str) -> dict[str, Any]:
        found = {}
        for name, members in results.sets.items():
            items, responses = [results.items[i] for i in members], [results.responses[method][i] for i in members]
            found[name] = pope_metrics([item.label for item in items], [item.prompt for item in items], responses)
        return found
