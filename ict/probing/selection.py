"""Choosing K, α and β on held-out photos, with "no steering" among the candidates."""

from dataclasses import replace
from itertools import product

from ict.calibration.split import Calibration
from ict.calibration.validation import Validation, merit
from ict.engine.checkpoint import Checkpoint
from ict.runs import journal
from ict.runs.folder import stage
from ict.scoring.yes_no import best_bias
from ict.settings import ProbeSettings
from ict.steering.artifact import Steering
from ict.steering.hooks import as_shift

SHARES_OF_HEADS = (1 / 16, 1 / 8, 1 / 4)
STRENGTHS = (0.0, 0.5, 1.0, 2.0, 4.0)
SWEPT_FIGURES = ("accuracy", "auroc", "yes_ratio", "answer_probability")


def candidates(settings: ProbeSettings, heads: int, object_level: bool = True) -> list[tuple[int, float, float]]:
    """(K, α, β), weakest first. A value that the user set is the only one on its axis."""
    ks = [settings.k] if settings.k else sorted({max(1, round(share * heads)) for share in SHARES_OF_HEADS})
    alphas, betas = (STRENGTHS if value is None else [value] for value in (settings.alpha, settings.beta))
    betas = betas if object_level else [0.0]
    grid = [(k, alpha, beta) for k, alpha, beta in product(ks, alphas, betas) if alpha or beta or k == ks[0]]
    return sorted(grid, key=lambda item: item[0] * (abs(item[1]) + abs(item[2])))


def select(probed: Steering, calibration: Calibration, checkpoint: Checkpoint) -> Steering:
    """The candidate that best tells true from false, with the sweep and the yes-bias on its card.

    Accuracy would reward a lean toward yes, so it only has to be no lower than the unsteered model's.
    The weakest among equals wins.
    """
    settings, validation = calibration.settings, Validation(calibration)
    grid = candidates(settings, probed.arrays["image.accuracy"].size, calibration.has_object_level)
    shifts = [as_shift(probed.ict(k, alpha, beta)) if alpha or beta else None for k, alpha, beta in grid]
    candidate = grid, probed.card.positions, probed.checksum
    inputs = calibration.key, len(calibration.held_out), checkpoint.identity, checkpoint.runtime, *candidate
    done = journal.complete(
        stage(settings.out, "sweep", *inputs),
        {str(number): batch for number, batch in enumerate(validation.batches)},
        lambda todo: validation.run(checkpoint.engine, todo, [None, *shifts]),
        "Choosing K and strengths",
    )
    greedy, *tried = validation.outcomes(list(done.values()))
    scores = [outcome.metrics() for outcome in tried]
    held_out, bias = {"greedy": greedy.metrics()}, None
    floor = held_out["greedy"].get("accuracy") or 0
    ranks = [((score.get("accuracy") or 0) >= floor, merit(score)) for score in scores]
    best = ranks.index(max(ranks))
    if len(validation.labels):
        bias = best_bias(validation.labels, greedy.margins)
        held_out["yes-bias"] = replace(greedy.yes_no, said=(greedy.margins + bias > 0).astype(int)).metrics()
    return probed.ict(*grid[best]).with_card(
        yes_bias=bias,
        held_out=held_out | {"ict": scores[best]},
        sweep=[
            {"k": k, "alpha": alpha, "beta": beta, **{name: score[name] for name in SWEPT_FIGURES if name in score}}
            for (k, alpha, beta), score in zip(grid, scores, strict=True)
        ],
    )
