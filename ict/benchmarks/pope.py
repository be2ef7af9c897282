"""POPE, from "Evaluating Object Hallucination in Large Vision-Language Models"."""

from typing import Any

from ict.benchmarks.base import Answered, Column, Dataset, listed_item, read_sets, with_photos
from ict.benchmarks.settings import CompareQuestionsSettings, EvalQuestionsSettings
from ict.benchmarks.yes_no import YesNoBenchmark, YesNoSettings
from ict.scoring.files import pair_pope, pope_metrics
from ict.scoring.results import Results
from ict.settings import YES_NO_SUFFIX, option


class PopeSettings(YesNoSettings, EvalQuestionsSettings):
    pass


class ComparePopeSettings(CompareQuestionsSettings):
    split: str | None = option(None, "random, popular or adversarial, if the question file has several.")


class Pope(YesNoBenchmark):
    title = "POPE"
    summary = "Yes/no questions about objects."
    settings = PopeSettings
    compare_settings = ComparePopeSettings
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
        Column("changed"),
    )

    def load(self, settings: PopeSettings) -> Dataset:
        return Dataset(with_photos(read_sets(settings, labelled=True), settings.images, settings.limit, settings.seed))

    def read_answered(self, settings: ComparePopeSettings) -> Answered:
        questions, *files = settings.files
        answers = {}
        for file in files:
            asked, answers[file] = pair_pope(questions, file, settings.fields, settings.subset, settings.split)
        return Answered([listed_item(questions.stem, question) for question in asked], answers)

    def metrics(self, results: Results, method: str) -> dict[str, Any]:
        found = {}
        for name, members in results.sets.items():
            items, responses = [results.items[i] for i in members], [results.responses[method][i] for i in members]
            found[name] = pope_metrics([item.label for item in items], [item.prompt for item in items], responses)
        return found
