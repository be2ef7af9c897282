"""The report's figures, each returned as an image that the page embeds."""

import base64
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ict.data.photos import open_photo
from ict.report.branches import MEASURES, BranchAnalysis, overlap
from ict.scoring.intervals import Comparison
from ict.scoring.results import GREEDY
from ict.scoring.yes_no import Answers
from ict.steering.artifact import Steering

STYLE: Any = {
    "text.parse_math": False,  # method names are users' text
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "figure.constrained_layout.use": True,
    "figure.figsize": (4.6, 3.5),
}


def embedded(data: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def thumbnail(path: Path) -> str:
    image, buffer = open_photo(path), io.BytesIO()
    image.thumbnail((360, 270))
    image.save(buffer, "JPEG", quality=80)
    return embedded(buffer.getvalue(), "jpeg")


def _axes(**options: Any) -> Any:
    return Figure().add_subplot(**options)


def _done(axes: Any) -> str:
    buffer = io.BytesIO()
    axes.figure.savefig(buffer, format="png", dpi=150, pil_kwargs={"compress_level": 3})
    return embedded(buffer.getvalue(), "png")


def _line(name: str) -> dict[str, Any]:
    return {"label": f" {name[:40]}", **({"color": "0.35", "linestyle": "--", "zorder": 3} if name == GREEDY else {})}


def roc(methods: Mapping[str, Answers]) -> str:
    axes = _axes(xlabel="false yes, %", ylabel="recall, %", xlim=(0, 100), ylim=(0, 101))
    for name, answers in methods.items():
        if answers.pooled:
            false, recall = answers.pooled.roc(np.ones(len(answers.labels)))
            (line,) = axes.plot(100 * false, 100 * recall, linewidth=1.3, **_line(name))
            point = [
                100 * (answers.said[side] == 1).sum() / max(1, side.sum()) for side in (~answers.labels, answers.labels)
            ]
            axes.plot(*point, "o", color=line.get_color(), markersize=5, zorder=line.get_zorder())
    axes.legend(loc="lower right")
    return _done(axes)


def radar(subtasks: Sequence[str], rows: Sequence[Comparison]) -> str:
    axes = _axes(polar=True, ylim=(0, 200), yticks=[50, 100, 150, 200])
    angles = np.linspace(0, 2 * np.pi, len(subtasks) + 1) + np.pi / 4
    axes.set_xticks(angles[:-1] % (2 * np.pi), [name.replace("_", "\n") for name in subtasks])
    axes.tick_params(axis="y", labelsize=6)
    for row in rows:
        axes.plot(angles, [row.figures[name] for name in (*subtasks, subtasks[0])], linewidth=1.3, **_line(row.method))
    axes.figure.legend(loc="outside lower center", ncols=3)
    return _done(axes)


def heat_map(steering: Steering, level: str) -> str:
    axes = _axes(xlabel="layer", ylabel="head")
    shown = axes.imshow(100 * steering.arrays[f"{level}.accuracy"].T, origin="lower", aspect="auto", cmap="Blues")
    if steering.card.alpha if level == "image" else steering.card.beta:
        axes.scatter(*steering.arrays[f"{level}.heads"].nonzero(), s=10, color="#ff7f0e")
    axes.locator_params(integer=True)
    axes.figure.colorbar(shown, label="probe accuracy, %")
    return _done(axes)


def sweep(steering: Steering, name: str) -> str:
    """One panel per K, with α across and β up."""
    points: list[Any] = steering.card.sweep
    ks, alphas, betas = (sorted({point[key] for point in points}) for key in ("k", "alpha", "beta"))
    grids = np.full((len(ks), len(betas), len(alphas)), np.nan)
    for point in points:
        unsteered = not (point["alpha"] or point["beta"])
        grids[
            slice(None) if unsteered else ks.index(point["k"]), betas.index(point["beta"]), alphas.index(point["alpha"])
        ] = 100 * point[name]
    panels = Figure(figsize=(4.6, 2)).subplots(1, len(ks), sharey=True, squeeze=False)[0]
    for axes, k, grid in zip(panels, ks, grids, strict=True):
        axes.imshow(
            grid, origin="lower", cmap="Blues", vmin=np.nanmin(grids), vmax=2 * np.nanmax(grids) - np.nanmin(grids) + 1
        )
        axes.set(
            title=f"K = {k:g}",
            xlabel="α",
            xticks=range(len(alphas)),
            xticklabels=alphas,
            yticks=range(len(betas)),
            yticklabels=betas,
        )
        for (row, column), value in np.ndenumerate(grid):
            axes.text(column, row, f"{value:.3g}", ha="center", va="center", fontsize=7)
    panels[0].set_ylabel("β")
    return _done(panels[0])


def curves(series: Mapping[str, Sequence[tuple[float, float]]], xlabel: str) -> str:
    axes = _axes(xlabel=xlabel, ylabel="%")
    for name, points in series.items():
        axes.plot([x for x, _ in points], [100 * y for _, y in points], "o-", label=name)
        axes.set_xticks([x for x, _ in points])
    axes.legend()
    return _done(axes)


def distributions(branches: Mapping[str, BranchAnalysis]) -> list[tuple[str, str]]:
    figures = []
    for measure in MEASURES:
        axes = _axes(xlabel=measure, ylabel="questions")
        bins = np.histogram_bin_edges(np.concatenate([branch.measures[measure] for branch in branches.values()]), 30)
        for name, branch in branches.items():
            axes.hist(branch.measures[measure], bins, histtype="step", linewidth=1.3, **_line(name))
        axes.legend()
        figures.append((f"Each branch's {measure} at the first token.", _done(axes)))
    return figures


def overlaps(branches: Mapping[str, BranchAnalysis]) -> str:
    axes, grid = _axes(), overlap(list(branches.values()))
    axes.imshow(grid, cmap="Blues", vmin=0, vmax=2)
    axes.set_xticks(range(len(grid)), list(branches), rotation=30, ha="right")
    axes.set_yticks(range(len(grid)), list(branches))
    for (row, column), value in np.ndenumerate(grid):
        axes.text(column, row, f"{value:.2f}", ha="center", va="center", fontsize=8)
    return _done(axes)
