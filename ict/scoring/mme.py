"""MME's scores."""

from collections.abc import Sequence

import numpy as np

from ict.data.mme import COGNITION, HALLUCINATION, PERCEPTION
from ict.scoring.yes_no import Array

GROUPS = {"hallucination": HALLUCINATION, "perception": PERCEPTION, "cognition": COGNITION}


class MmeScores:
    def __init__(self, subtasks: Sequence[str], images: Sequence[str], right: Array) -> None:
        pair = np.unique(
            [f"{subtask}/{image}" for subtask, image in zip(subtasks, images, strict=True)], return_inverse=True
        )[1]
        # A subtask scores 100 × (accuracy + the share of photos with both answers right).
        self.points = 100.0 * right + 100.0 * (np.bincount(pair, ~right) == 0)[pair]
        self.members = {name: np.array(subtasks) == name for name in dict.fromkeys(subtasks)}

    def subtasks(self, weights: Array | None = None) -> dict[str, float]:
        weights = np.ones(len(self.points)) if weights is None else weights
        with np.errstate(invalid="ignore"):  # a resample may miss a small subtask
            return {name: float(weights[m] @ self.points[m] / weights[m].sum()) for name, m in self.members.items()}

    def total(self, weights: Array | None = None) -> float:
        """The sum over the subtasks that are present. It compares methods on the same questions, and nothing else."""
        return sum(self.subtasks(weights).values())

    def __call__(self, weights: Array | None = None) -> dict[str, float]:
        """Each subtask, and the total of each group that has all of its subtasks."""
        scores = self.subtasks(weights)
        complete = {group: names for group, names in GROUPS.items() if scores.keys() >= set(names)}
        return scores | {group: sum(scores[name] for name in names) for group, names in complete.items()}
