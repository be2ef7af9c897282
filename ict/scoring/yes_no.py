"""Figures for yes/no answers. Each takes a weight per question, so that photos can be resampled."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
YES, NO, NEITHER = 1, 0, -1
RECALL = 0.7


class Ranking:
    """Margins sorted once into ties, within groups."""

    def __init__(self, labels: Array, margins: Array, groups: Array) -> None:
        self.labels = labels
        values, rank = np.unique(margins, return_inverse=True)
        ties, self.tie = np.unique(groups * len(values) + rank, return_inverse=True)
        _, self.start, self.group = np.unique(ties // len(values), return_index=True, return_inverse=True)
        self.values = values[ties % len(values)]

    def counts(self, weights: Array) -> tuple[Array, Array]:
        """The weight of true and of false questions in each tie, by rising margin."""
        return np.bincount(self.tie, weights * self.labels), np.bincount(self.tie, weights * ~self.labels)

    def auroc(self, weights: Array) -> float | None:
        """Of all (true, false) pairs within a group, the share in which the true one has the larger margin."""
        true, false = self.counts(weights)
        below = false.cumsum() - false
        below -= below[self.start][self.group]
        pairs = np.bincount(self.group, true) @ np.bincount(self.group, false)
        return float(true @ (below + false / 2) / pairs) if pairs else None

    def roc(self, weights: Array) -> tuple[Array, Array]:
        """False-yes rates and recalls, as the threshold falls."""
        true, false = (np.append(0, side[::-1].cumsum()) for side in self.counts(weights))
        return false / (false[-1] or 1), true / (true[-1] or 1)


@dataclass(frozen=True)
class Answers:
    labels: Array  # bool
    said: Array  # YES, NO or NEITHER
    margins: Array | None = None
    objects: Sequence[str | None] | None = None

    @cached_property
    def pooled(self) -> Ranking | None:
        return None if self.margins is None else Ranking(self.labels, self.margins, np.zeros(len(self.labels), int))

    @cached_property
    def by_object(self) -> Ranking | None:
        if self.margins is None or self.objects is None:
            return None
        # A question that names no object is alone in its group, and so in no pair.
        keys = [name or f"\0{index}" for index, name in enumerate(self.objects)]
        numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        return Ranking(self.labels, self.margins, np.array([numbers[key] for key in keys]))

    @property
    def right(self) -> Array:
        return self.said == self.labels

    def rates(self, weights: Array | None = None) -> dict[str, float | None]:
        """An answer that is neither yes nor no is wrong, and is not a yes."""
        weights = np.ones(len(self.labels)) if weights is None else weights
        yes = self.said == YES
        hits, said_yes, true = (float(weights @ mask) for mask in (yes & self.labels, yes, self.labels))
        false = float(weights @ ~self.labels)
        auroc, false_yes = self.pooled.auroc(weights) if self.pooled else None, None
        if self.pooled and auroc is not None:
            false_rates, recall = self.pooled.roc(weights)
            false_yes = float(false_rates[np.searchsorted(recall, RECALL - 1e-12)])
        return {
            "accuracy": float(weights @ self.right / weights.sum()),
            "false_yes": (said_yes - hits) / false if false else None,
            "precision": hits / said_yes if said_yes else 0.0,
            "recall": hits / true if true else 0.0,
            "f1": 2 * hits / (said_yes + true) if hits else 0.0,
            "yes_ratio": said_yes / float(weights.sum()),
            "auroc": auroc,
            "auroc_within_objects": self.by_object.auroc(weights) if self.by_object else None,
            "false_yes_at_70_recall": false_yes,
        }

    def metrics(self) -> dict[str, Any]:
        return {"n": len(self.labels), **self.rates(), "unparsed": int((self.said == NEITHER).sum())}


def best_bias(labels: Array, margins: Array) -> float:
    """The constant that, added to every margin, answers the most questions rightly. Ties go to the smallest."""
    ranking = Ranking(labels, margins, np.zeros(len(labels), int))
    true, false = ranking.counts(np.ones(len(labels)))
    edges = np.concatenate([ranking.values[:1] - 1, ranking.values, ranking.values[-1:] + 1])
    biases, right = -(edges[1:] + edges[:-1]) / 2, np.append(0, (false - true).cumsum())
    return float(biases[np.lexsort((abs(biases), -right))[0]])
