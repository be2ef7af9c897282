"""Open-ended questions. They have no score until a judge reads the answers."""

import numpy as np

from ict.benchmarks.base import Benchmark, Column, Dataset, Scorer, read_sets, with_photos
from ict.benchmarks.settings import EvalQuestionsSettings
from ict.scoring.intervals import Comparison
from ict.scoring.results import Results


class OpenEnded(Benchmark):
    title = "Open questions"
    summary = "Open-ended questions, for a judge to read."
    columns = (Column("length", compared=True, percent=False),)

    def load(self, settings: EvalQuestionsSettings) -> Dataset:
        return Dataset(with_photos(read_sets(settings, labelled=False), settings.images, settings.limit, settings.seed))

    def scorer(self, results: Results, method: str) -> Scorer:
        words = [len(response.text.split()) for response in results.responses[method]]
        return lambda weights: {"length": float(np.average(words, weights=weights))}

    def verdict(self, row: Comparison, baseline: Comparison, photos: int) -> str:
        return "has no score until a judge reads it"
