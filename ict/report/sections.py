"""The report's sections: one for each evaluation, and one for each fit."""

from dataclasses import dataclass, field
from pathlib import Path

from ict.benchmarks import benchmark_named
from ict.benchmarks.base import Benchmark
from ict.benchmarks.mme import Mme
from ict.benchmarks.yes_no import YesNoBenchmark
from ict.evaluation.comparison import compare, controls_of
from ict.methods.contrast import ContrastConfig
from ict.report import figures, tables
from ict.report.branches import MEASURES, analyse_branches
from ict.report.tables import Table, figure
from ict.runs.files import file_digest, read_json
from ict.runs.folder import read_record
from ict.scoring.intervals import Comparison
from ict.scoring.results import YES_BIAS, Results
from ict.steering.artifact import Steering
from ict.steering.finding import FILE

GALLERY, DRAWN = 4, 8  # examples of each kind; methods in one figure
SWEPT = {"noise": "noise_steps", "downsample": "downsample"}


@dataclass(frozen=True)
class GalleryCard:
    image: str
    picture: str  # empty if there is none to show
    moved: bool  # whether the photo has moved or changed
    prompt: str
    truth: str
    answers: dict[str, str]  # by method


@dataclass
class Section:
    title: str
    run: str  # the name of its first folder
    about: str
    verdict: str = ""
    notes: list[str] = field(default_factory=list)
    tables: list[tuple[str, Table]] = field(default_factory=list)
    figures: list[tuple[str, str]] = field(default_factory=list)  # caption, image
    galleries: dict[str, list[GalleryCard]] = field(default_factory=dict)
    verdicts: list[str] = field(default_factory=list)


def evaluation_section(results: Results, runs: dict[Path, str]) -> Section:
    """`runs` names the folders that the results come from."""
    rows, benchmark = compare(results), benchmark_named(results.benchmark)
    photos = len({photo for item in results.items for photo in (item.photo, *(item.more_photos or []))})
    section = Section(
        f"{benchmark.title or results.benchmark}: {Path(results.model).name}",
        next(iter(runs.values())),
        f"{len(results.items):,} questions about {photos:,} photos, from {', '.join(results.sets)}. "
        f"Runs: {', '.join(runs.values())}.",
        next(row.verdict for row in rows if row.method == results.main),
        verdicts=[row.verdict for row in rows if row.verdict and row.method != results.main],
    )
    if overlap := max(read_record(folder).get("overlap", 0) for folder in runs):
        section.notes.append(f"The steering was fitted on {overlap} of these photos, so these figures flatter it.")
    if bias := results.methods.get(YES_BIAS):
        section.notes.append(
            f"The yes-bias adds {bias['bias']:+.2f} to the log-odds of yes. It was tuned on {bias['tuned on']}."
        )
    section.tables.append(
        (f"Rates are percentages. {benchmark.note}".strip(), tables.figures_table(benchmark, rows, results.costs))
    )
    if differences := tables.differences_table(benchmark, rows):
        section.tables.append(("Differences, with paired 95% intervals that resample photos.", differences))
    if parts := tables.breakdown_table(benchmark, results):
        section.tables.append(("Accuracy on each part of the questions.", parts))
    drawn = [row for index, row in enumerate(rows) if index < DRAWN or row.method == results.main]
    if isinstance(benchmark, Mme):
        section.figures.append(("Scores by subtask, out of 200.", figures.radar(list(results.sets), drawn)))
    if isinstance(benchmark, YesNoBenchmark) and results.labelled:
        caption = "ROC curves; each dot is where a method answers. A yes-bias only moves the dot along greedy's curve."
        answers = {row.method: benchmark.answers(results, row.method) for row in drawn}
        if any(one.pooled for one in answers.values()):
            section.figures.append((caption, figures.roc(answers)))
        _add_branches(section, benchmark, results, rows)
    section.galleries = _galleries(benchmark, results)
    return section


def _add_branches(section: Section, benchmark: YesNoBenchmark, results: Results, rows: list[Comparison]) -> None:
    found = analyse_branches(benchmark, results)
    branches = {name: branch for name, branch in found.items() if name in results.methods[name]["contrast"]} or found
    if not branches:
        return
    table = [["branch", *MEASURES, "revised rightly", "revised wrongly", "says yes", "says no", "says other"]]
    for name, branch in branches.items():
        means = [f"{branch.measures[measure].mean():.2f}" for measure in MEASURES]
        says = [figure("recall", branch.says[word] / branch.says.total()) for word in ("yes", "no", "other")]
        table.append([name, *means, str(branch.fixed.sum()), str(branch.broken.sum()), *says])
    section.tables.append(
        ("Each branch's first token: means, revisions of greedy's answers, and its own answers in percent.", table)
    )
    section.figures += figures.distributions(branches)
    if len(branches) > 1:
        section.figures.append(("Overlap (Jaccard) of the answers that the branches fix.", figures.overlaps(branches)))
    for branch_name, option in SWEPT.items():
        swept = {
            results.methods[row.method].get(option, ContrastConfig.model_fields[option].default): row.figures
            for row in rows
            if row.method in found and results.methods[row.method]["contrast"] == [branch_name]
        }
        if len(swept) > 1:
            series = {
                tables.title(name): [(x, swept[x][name] or 0) for x in sorted(swept)]
                for name in ("accuracy", "auroc", "yes_ratio")
            }
            section.figures.append(
                (f"The {branch_name} branch, by its strength.", figures.curves(series, tables.title(option)))
            )


def _galleries(benchmark: Benchmark, results: Results) -> dict[str, list[GalleryCard]]:
    methods = list(dict.fromkeys([*controls_of(results)[:1], results.main]))
    kinds = benchmark.examples(results, *methods) if len(methods) == 2 else {}
    chosen = {
        f"{kind}: {mask.sum():,} answers": mask.nonzero()[0].tolist() for kind, mask in kinds.items() if mask.any()
    }
    galleries = {}
    for heading, indices in (chosen or {"Sample answers": [*range(len(results.items))]}).items():
        first_of_photo: dict[str, int] = {}
        for index in indices:
            first_of_photo.setdefault(results.items[index].photo, index)
        shown = list(first_of_photo.values())[:GALLERY]
        galleries[heading] = [_card(benchmark, results, index, methods) for index in shown]
    return galleries


def _card(benchmark: Benchmark, results: Results, index: int, methods: list[str]) -> GalleryCard:
    item = results.items[index]
    path = Path(item.path)
    picture = figures.thumbnail(path) if path.is_file() and file_digest(path) == item.photo else ""
    answers = {method: results.responses[method][index].text for method in methods}
    prompt = "\n".join([*(text for _, text in item.history or []), item.prompt, *(item.follow_ups or [])])
    images = ", ".join([item.image, *(item.more_images or [])])
    return GalleryCard(images, picture, bool(item.path) and not picture, prompt, benchmark.truth(item), answers)


def fit_section(folder: Path, run: str) -> Section:
    steering = Steering.load(folder / FILE)
    card, pairs = steering.card, folder / read_record(folder)["pairs"]
    section = Section(
        f"Fit: {Path(card.target.model).name}",
        run,
        f"{card.origin['photos']} photos, and {card.origin['held-out photos']} held out; "
        f"labels: {card.origin['labels']}. ICT has K = {card.k}, α = {card.alpha:g}, β = {card.beta:g}. "
        f"The file applies {'the refined shifts' if card.method == 'refined' else 'those'}. "
        f"Run: {run}.",
    )
    if "object" not in steering.levels:
        section.notes.append("The labels had too few boxes, so there is no object level.")
    scored, caveat = card.held_out["greedy"], "The settings were chosen there, so this is no test."
    if "accuracy" in scored:
        rows = [Comparison(method, scores) for method, scores in card.held_out.items()]
        section.tables.append(
            (f"On the held-out photos. {caveat}", tables.figures_table(benchmark_named("pope"), rows))
        )
    if "open_answers" in scored:
        columns = ("exact_match", "answer_probability")
        table = [["method", *map(tables.title, columns)]]
        for method, scores in card.held_out.items():
            table += [[method, *(figure(name, scores[name]) for name in columns)]] if "open_answers" in scores else []
        section.tables.append((f"On {scored['open_answers']:,} open questions about held-out photos. {caveat}", table))
    if card.check:
        section.notes.append(card.check.summary)
        if findings := tables.check_table(card.check):
            section.tables.append(("The gate, on photos that chose nothing.", findings))
    if (pairs / "pairs.jpg").exists():
        names = ", ".join(read_json(pairs / "pairs.json")["pictured"])
        picture = figures.embedded((pairs / "pairs.jpg").read_bytes(), "jpeg")
        views = ", ".join(f"{level}-level" for level in steering.levels)
        section.figures.append((f"Views: trusted, {views}. Asked about, from the top: {names}.", picture))
    section.figures += [
        (f"Probes of the {level} level. Dots mark the heads that ICT shifts.", figures.heat_map(steering, level))
        for level in steering.levels
    ]
    measured = [name for name, value in scored.items() if value is not None]
    for name in (name for name in ("accuracy", "auroc", "answer_probability") if name in measured):
        section.figures.append(
            (
                f"Held-out {tables.title(name)} in percent, over K and the strengths.",
                figures.sweep(steering, name),
            )
        )
    if epochs := card.refinement:
        series = {
            tables.title(name): [(i, epoch[name] or 0) for i, epoch in enumerate(epochs, 1)]
            for name in ("accuracy", "auroc", "auroc_within_objects", "answer_probability")
            if name in measured
        }
        section.figures.append(("Refinement, on the held-out photos.", figures.curves(series, "epoch")))
    return section
