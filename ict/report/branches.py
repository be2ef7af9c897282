"""What each contrast branch does, as in "Delve into Visual Contrastive Decoding"."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from ict.benchmarks.yes_no import YesNoBenchmark
from ict.scoring.results import GREEDY, Results
from ict.scoring.yes_no import Array

MEASURES = ("entropy", "confidence", "distance")


@dataclass(frozen=True)
class BranchAnalysis:
    measures: dict[str, Array]  # of the branch's first token, per question
    says: Counter[str]  # what the branch alone would answer: yes, no or other
    fixed: Array  # per question: greedy was wrong and contrast is right
    broken: Array


def analyse_branches(benchmark: YesNoBenchmark, results: Results) -> dict[str, BranchAnalysis]:
    """For the methods that have one branch and no steering."""
    found = {}
    for method, responses in results.responses.items():
        branches = [response.branch for response in responses if response.branch]
        about = results.methods[method]
        if GREEDY in results.methods and branches and "contrast" in about and "shifts" not in about:
            measures = {name: np.array([getattr(branch, name) for branch in branches]) for name in MEASURES}
            revised = benchmark.examples(results, GREEDY, method)
            says = Counter(branch.says for branch in branches)
            found[method] = BranchAnalysis(measures, says, revised["Fixed"], revised["Broken"])
    return found


def overlap(branches: list[BranchAnalysis]) -> Array:
    """The Jaccard index of the answers that two branches fix."""
    fixed = np.array([branch.fixed for branch in branches])
    return (fixed & fixed[:, None]).sum(-1) / (fixed | fixed[:, None]).sum(-1).clip(min=1)
