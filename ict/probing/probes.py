"""A logistic probe per head and level, and the mean-difference shifts."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold
from threadpoolctl import threadpool_limits

from ict.probing.store import ActivationStore, Array
from ict.runs import journal
from ict.steering.artifact import LEVELS

FOLDS = 3


def mean_difference(pairs: Array) -> Array:
    """Eq. 4 of ICT: the mean of trusted minus untrusted, from [pairs, 2, ...]."""
    return pairs[:, 0].mean(0, dtype=np.float64) - pairs[:, 1].mean(0, dtype=np.float64)


def probe_head(pairs: Array, folds: Sequence[tuple[Array, Array]]) -> tuple[float, float]:
    """Held-out accuracy and log loss of telling trusted from untrusted, from [pairs, 2, width]."""
    pairs, margins = pairs.astype(np.float32), np.empty(pairs.shape[:2])
    for train, test in folds:
        features = pairs[train].reshape(2 * len(train), -1)
        mean, spread = features.mean(0), features.std(0) + 1e-8
        probe = LogisticRegression(tol=1e-3).fit((features - mean) / spread, np.tile([1, 0], len(train)))
        margins[test] = ((pairs[test] - mean) / spread @ probe.coef_[0] + probe.intercept_[0]) * [1, -1]
    return float((margins > 0).mean()), float(np.logaddexp(0, -margins).mean())


def probe_layer(pairs: Array, photos: Array) -> dict[str, Any]:
    """From [pairs, 2, heads, width]. All the pairs of a photo, with both their sides, fall in one fold."""
    folds = list(GroupKFold(min(FOLDS, len(set(photos)))).split(photos, groups=photos))
    heads = [pairs[:, :, head] for head in range(pairs.shape[2])]
    with warnings.catch_warnings(), config_context(assume_finite=True, skip_parameter_validation=True):
        warnings.simplefilter("ignore", ConvergenceWarning)  # separable pairs never converge, and need not
        accuracy, loss = zip(*(probe_head(head, folds) for head in heads), strict=True)
    spread = [head[:, 0].std(0, dtype=np.float64).tolist() for head in heads]
    return {"accuracy": accuracy, "loss": loss, "shift": mean_difference(pairs).tolist(), "spread": spread}


def probe(
    store: ActivationStore, photos: Sequence[str], folder: Path, levels: Sequence[str] = LEVELS
) -> dict[str, Array]:
    """For each level: `accuracy` and `loss` as [layers, heads]; `shift` and `spread` as [layers, heads, width]."""
    layers = range(store.shape()[0])

    def work(todo: list[tuple[str, int]]) -> Iterator[dict[str, Any]]:
        with threadpool_limits(1):  # threads only slow products this small
            for level, layer in todo:
                yield probe_layer(*store.layer(level, layer, photos))

    done = journal.complete(folder, {f"{level}.{i}": (level, i) for level in levels for i in layers}, work, "Probing")
    return {
        f"{level}.{name}": np.array([done[f"{level}.{layer}"][name] for layer in layers], dtype=np.float32)
        for level in levels
        for name in ("accuracy", "loss", "shift", "spread")
    }
