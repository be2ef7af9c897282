"""AMBER, from "An LLM-free Multi-dimensional Benchmark for MLLMs Hallucination Evaluation"."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field

from ict.benchmarks.base import Answered, Column, Dataset, Entry, Scorer, listed_item, with_photos
from ict.benchmarks.settings import CompareSettings, EvalSettings
from ict.benchmarks.yes_no import YesNoBenchmark, YesNoSettings
from ict.data.amber import GENERATIVE, read_amber
from ict.data.chats import Chat
from ict.data.fields import Fields
from ict.errors import IctError
from ict.runs.files import json_text
from ict.scoring.amber import SCORED, amber_metrics, members_by_dimension, no_as_positive, pair_amber
from ict.scoring.intervals import Comparison
from ict.scoring.results import Results
from ict.scoring.yes_no import NO, YES, Array
from ict.settings import YES_NO_SUFFIX, Several, option

FOR_SCRIPT = "amber.json"


class AmberSettings(YesNoSettings, EvalSettings):
    files: Several[Path] = Field(min_length=1, max_length=1, description="AMBER's data folder.")
    images: Path = Field(description="Folder of AMBER's photos.")
    dimension: Several[Literal["generative", "existence", "attribute", "relation"]] = option(
        (), "Only generative, existence, attribute or relation. Repeatable."
    )


class CompareAmberSettings(CompareSettings):
    partial: bool = option(False, "Score a dimension although answers are missing, if every file lacks the same.")
    id_field: str | None = option(None, "The field with the ids, in each file that has it.")


class Amber(YesNoBenchmark):
    title = "AMBER"
    summary = "AMBER's yes/no questions on existence, attributes and relations, and its captions."
    note = 'Precision, recall and F1 have "no" as the positive class.'
    settings = AmberSettings
    compare_settings = CompareAmberSettings
    suffix = YES_NO_SUFFIX
    more_results = (FOR_SCRIPT,)
    columns = (
        Column("accuracy", compared=True),
        Column("precision"),
        Column("recall"),
        Column("f1", compared=True),
        Column("false_yes", compared=True),
        *(Column(f"{dimension}_accuracy") for dimension in SCORED),
        Column("auroc", compared=True),
        Column("unparsed"),
        Column("length", percent=False),
    )

    def load(self, settings: AmberSettings) -> Dataset:
        parts = read_amber(settings.files[0], settings.dimension)
        return Dataset(with_photos(parts, settings.images, settings.limit, settings.seed))

    def read_answered(self, settings: CompareAmberSettings) -> Answered:
        folder, *files = settings.files
        parts, fields = read_amber(folder), Fields(settings.id_field, reply=settings.reply_field)
        paired = {file: pair_amber(parts, file, fields, settings.partial) for file in files}
        asked = {file: [(part, question) for part, question, _ in found] for file, found in paired.items()}
        for file in files:
            if asked[file] != asked[files[0]]:
                raise IctError(f"{files[0]} and {file} answer different questions, so they cannot be compared.")
        answers = {file: [answer for *_, answer in found] for file, found in paired.items()}
        return Answered([listed_item(*one) for one in asked[files[0]]], answers)

    def chat(self, entry: Entry, instructed: Callable[[str], str]) -> Chat:
        """A caption is asked for in AMBER's own words."""
        return super().chat(entry, str if entry.set == GENERATIVE else instructed)

    def scorer(self, results: Results, method: str) -> Scorer:
        answers, labelled = self.answers(results, method), np.array(results.labelled, int)
        dimensions = members_by_dimension([results.items[index].set for index in labelled])
        captions = results.sets.get(GENERATIVE, [])
        words = [len(results.responses[method][index].text.split()) for index in captions]

        def figures(weights: Array | None) -> dict[str, float | None]:
            weights = np.ones(len(results.items)) if weights is None else weights
            found: dict[str, Any] = {"length": _mean(words, weights[captions])} if captions else {}
            if len(labelled):
                weights = weights[labelled]
                rates = answers.rates(weights)
                found |= {name: rates[name] for name in ("false_yes", "yes_ratio", "auroc")}
                found["false_no"] = 1 - (rates["recall"] or 0)  # AMBER's own recall is that of "no"
                found |= no_as_positive(answers.labels, answers.said, weights)
            for name, members in dimensions.items():
                found[f"{name}_accuracy"] = _mean(answers.right[members], weights[members])
            return found

        return figures

    def _as_script_reads(self, results: Results, method: str) -> list[str]:
        """A reply without a verdict stays as it is, and the script then counts it as wrong, as ict does."""
        texts = [response.text for response in results.responses[method]]
        for index, said in zip(results.labelled, self.answers(results, method).said.tolist(), strict=True):
            texts[index] = {YES: "Yes", NO: "No"}.get(said, texts[index])
        return texts

    def metrics(self, results: Results, method: str) -> dict[str, Any]:
        items, texts = results.items, self._as_script_reads(results, method)
        found = amber_metrics([item.set for item in items], [item.label for item in items], texts)
        if captions := results.sets.get(GENERATIVE):
            found[GENERATIVE] = {"n": len(captions), "length": self.scorer(results, method)(None)["length"]}
        return found

    def files(self, results: Results, method: str) -> dict[str, str]:
        pairs = zip((item.question_id for item in results.items), self._as_script_reads(results, method), strict=True)
        return {FOR_SCRIPT: json_text([{"id": key, "response": text} for key, text in sorted(pairs)])}

    def verdict(self, row: Comparison, baseline: Comparison, photos: int) -> str:
        if "accuracy" not in row.figures:
            return f"has no score until AMBER's script reads {FOR_SCRIPT}"
        return super().verdict(row, baseline, photos)


def _mean(values: Any, weights: Array) -> float | None:
    """None where a resample misses all of the questions."""
    return float(np.average(values, weights=weights)) if weights.any() else None
