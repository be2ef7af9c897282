"""One self-contained HTML page from run folders."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
import matplotlib

from ict.errors import IctError
from ict.report import figures, tables
from ict.report.tables import Table, figure
from ict.runs.files import digest, file_digest, read_json, read_text, write_text
from ict.runs.folder import read_record
from ict.scoring.analysis import MEASURES, analyse_branches, revisions
from ict.scoring.comparison import Row, compare
from ict.scoring.results import GREEDY, YES_BIAS, Results
from ict.settings import Method
from ict.steering.artifact import LEVELS, Steering
from ict.steering.finding import FILE

TITLES = {"pope": "POPE", "mme": "MME", "chair": "CHAIR", "open": "Open questions", "judge": "Judged answers"}
MARK = '<meta name="generator" content="ict">'
GALLERY, DRAWN = 4, 8  # examples of each kind; methods in one figure
SWEPT = {"noise": "noise_steps", "downsample": "downsample"}


@dataclass
class Section:
    title: str
    run: str  # the name of its first folder
    about: str
    verdict: str = ""
    notes: list[str] = field(default_factory=list)
    tables: list[tuple[str, Table]] = field(default_factory=list)
    figures: list[tuple[str, str]] = field(default_factory=list)  # caption, image
    galleries: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    verdicts: list[str] = field(default_factory=list)


def _merged(folders: Sequence[Path]) -> list[tuple[Results, list[Path]]]:
    """Runs of one model on the same questions share a table."""
    groups: dict[str, tuple[Results, list[Path]]] = {}
    for folder in folders:
        results, inputs = Results.load(folder), read_record(folder)["inputs"]
        key = digest({name: value for name, value in inputs.items() if name not in ("methods", "edits", "controls")})
        first, members = groups.setdefault(key, (results, []))
        members.append(folder)
        for method, about in results.methods.items() if first is not results else ():
            name = (
                method
                if first.methods.get(method, about) == about or method == YES_BIAS
                else f"{method} ({folder.name})"
            )
            if name not in first.methods or about.get("tuned on") == "the calibration photos":
                first.methods[name], first.answers[name] = about, results.answers[method]
            first.main = name if method == results.main != GREEDY else first.main
    return list(groups.values())


def _evaluation(results: Results, folders: list[Path]) -> Section:
    rows, benchmark = compare(results), results.benchmark
    section = Section(
        f"{TITLES[benchmark]}: {Path(results.model).name}",
        folders[0].resolve().name,
        f"{len(results.questions):,} questions about {len(set(results.column('photo'))):,} photos, from "
        f"{', '.join(results.sets)}. Runs: {', '.join(folder.resolve().name for folder in folders)}.",
        next(row.verdict for row in rows if row.method == results.main),
        verdicts=[row.verdict for row in rows if row.verdict and row.method != results.main],
    )
    if overlap := max(read_record(folder).get("overlap", 0) for folder in folders):
        section.notes.append(f"The steering was fitted on {overlap} of these photos, so these figures flatter it.")
    if bias := results.methods.get(YES_BIAS):
        section.notes.append(
            f"The yes-bias adds {bias['bias']:+.2f} to the log-odds of yes. It was tuned on {bias['tuned on']}."
        )
    section.tables.append(("Rates are percentages.", tables.figures_table(benchmark, rows)))
    if differences := tables.differences_table(benchmark, rows):
        section.tables.append(("Differences, with paired 95% intervals that resample photos.", differences))
    drawn = [row for index, row in enumerate(rows) if index < DRAWN or row.method == results.main]
    if benchmark in ("pope", "mme"):
        caption = "ROC curves; each dot is where a method answers. A yes-bias only moves the dot along greedy's curve."
        section.figures.append((caption, figures.roc({row.method: results.yes_no(row.method) for row in drawn})))
        _add_branches(section, results, rows)
    if benchmark == "mme":
        section.figures.insert(0, ("Scores by subtask, out of 200.", figures.radar(list(results.sets), drawn)))
    section.galleries = _galleries(results)
    return section


def _add_branches(section: Section, results: Results, rows: list[Row]) -> None:
    found = analyse_branches(results)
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
            results.methods[row.method].get(option, Method.model_fields[option].default): row.figures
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


def _galleries(results: Results) -> dict[str, list[dict[str, Any]]]:
    baseline = GREEDY if GREEDY in results.methods else next(iter(results.methods))
    methods = list(dict.fromkeys([baseline, results.main]))
    kinds: dict[str, Any] = {}
    if len(methods) == 2 and results.benchmark in ("pope", "mme") and baseline == GREEDY:
        kinds = dict(zip(("Fixed", "Broken"), revisions(results, results.main), strict=True))
    elif len(methods) == 2 and results.benchmark == "chair":
        before, after = (results.chair(method).counts[:, 3] for method in methods)
        kinds = {"Fewer invented objects": after < before, "More invented objects": after > before}
    chosen = {
        f"{kind}: {mask.sum():,} answers": mask.nonzero()[0].tolist() for kind, mask in kinds.items() if mask.any()
    }
    galleries = {}
    for heading, indices in (chosen or {"Sample answers": range(len(results.questions))}).items():
        cards = []
        for index in list({results.questions[i]["photo"]: i for i in reversed(indices)}.values())[-GALLERY:]:
            question = results.questions[index]
            path = Path(question["path"])
            unchanged = path.is_file() and file_digest(path) == question["photo"]
            truth = {True: "yes", False: "no", None: ", ".join(question.get("objects") or [])}[question.get("label")]
            answers = {method: results.answers[method][index]["text"] for method in methods}
            cards.append(
                question | {"picture": unchanged and figures.thumbnail(path), "truth": truth, "answers": answers}
            )
        galleries[heading] = cards
    return galleries


def _fit(folder: Path) -> Section:
    steering = Steering.load(folder / FILE)
    card, pairs = steering.card, folder / read_record(folder)["pairs"]
    section = Section(
        f"Fit: {Path(card.target.model).name}",
        folder.resolve().name,
        f"{card.origin['photos']} photos, and {card.origin['held-out photos']} held out; "
        f"labels: {card.origin['labels']}. ICT has K = {card.k}, α = {card.alpha:g}, β = {card.beta:g}. "
        f"The file applies {'the refined shifts' if card.method == 'refined' else 'those'}. "
        f"Run: {folder.resolve().name}.",
    )
    rows = [Row(method, scores) for method, scores in card.held_out.items()]
    section.tables.append(
        (
            "On the held-out photos. The settings were chosen there, so this is no test.",
            tables.figures_table("pope", rows),
        )
    )
    if (pairs / "pairs.jpg").exists():
        names = ", ".join(read_json(pairs / "pairs.json")["pictured"])
        picture = figures.embedded((pairs / "pairs.jpg").read_bytes(), "jpeg")
        section.figures.append(
            (f"Trusted, image-level and object-level views. Objects, from the top: {names}.", picture)
        )
    section.figures += [
        (f"Probes of the {level} level. Dots mark the heads that ICT shifts.", figures.heat_map(steering, level))
        for level in LEVELS
    ]
    for name in ("accuracy", "auroc"):
        section.figures.append(
            (
                f"Held-out {tables.title(name)} in percent, over K and the strengths.",
                figures.sweep(steering, name),
            )
        )
    if epochs := card.refinement:
        series = {
            tables.title(name): [(i, epoch[name] or 0) for i, epoch in enumerate(epochs, 1)]
            for name in ("accuracy", "auroc", "auroc_within_objects")
        }
        section.figures.append(("Refinement, on the held-out photos.", figures.curves(series, "epoch")))
    return section


def write_page(folders: Sequence[Path], out: Path) -> Path:
    """The page, and its tables as CSV, Markdown and LaTeX beside it."""
    beside = {".csv": tables.as_csv, ".md": tables.as_markdown, ".tex": tables.as_latex}
    if out.suffix != ".html":
        raise IctError(f"--out must name an .html file, not {out}.")
    ours = out.is_file() and MARK.encode() in out.read_bytes()[:500]
    if not ours and (taken := [path for path in (out, *map(out.with_suffix, beside)) if path.exists()]):
        raise IctError(f"{taken[0]} exists and is not part of a report of ict's. Choose another --out.")
    fits = [folder for folder in folders if read_record(folder)["kind"] == "fit"]
    with matplotlib.rc_context(figures.STYLE):
        sections = [_evaluation(*group) for group in _merged([folder for folder in folders if folder not in fits])]
        sections += [_fit(folder) for folder in fits]
    titles = Counter(section.title for section in sections)
    for section in sections:
        section.title += f" ({section.run})" if titles[section.title] > 1 else ""
    template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(
        read_text(Path(__file__).with_name("page.html"))
    )
    write_text(out, template.render(sections=sections))
    listed = [
        (f"{number}. {s.title}", table)
        for number, s in enumerate(sections, 1)
        for _, table in s.tables
        if table[0][0] == "method"
    ]
    for suffix, render in beside.items():
        write_text(out.with_suffix(suffix), render(listed))
    return out
