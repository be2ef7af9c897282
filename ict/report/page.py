"""One self-contained HTML page from run folders."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import jinja2
import matplotlib

from ict.errors import IctError
from ict.report import figures, tables
from ict.report.sections import evaluation_section, fit_section
from ict.runs.files import digest, read_text
from ict.runs.folder import read_record
from ict.runs.outputs import Destination
from ict.scoring.results import GREEDY, YES_BIAS, Results

MARK = b'<meta name="generator" content="ict">'
BESIDE = {".csv": tables.as_csv, ".md": tables.as_markdown, ".tex": tables.as_latex}
PER_METHOD = ("methods", "edits", "controls", "main method")  # inputs in which the runs of one table may differ


def run_names(folders: Sequence[Path]) -> dict[Path, str]:
    """For each folder, as much of the end of its path as tells it from the others."""
    paths = list(dict.fromkeys(folder.resolve() for folder in folders))
    names = {}
    for path in paths:
        endings = (path.parts[-size:] for size in range(1, len(path.parts) + 1))
        others = [other.parts for other in paths if other != path]
        names[path] = Path(*next(end for end in endings if all(one[-len(end) :] != end for one in others))).as_posix()
    return names


def merged(runs: dict[Path, str]) -> list[tuple[Results, dict[Path, str]]]:
    """Runs of one model on the same questions share a table. Different methods of one name get their run's too."""
    groups: dict[str, tuple[Results, dict[Path, str]]] = {}
    for folder, run in runs.items():
        results, inputs = Results.load(folder), read_record(folder)["inputs"]
        shared = {name: value for name, value in inputs.items() if name not in PER_METHOD and value is not None}
        table, members = groups.setdefault(digest(results.benchmark, shared), (results, {}))
        members[folder] = run
        if table is results:
            continue
        for method, about in results.methods.items():
            is_same = table.methods.get(method, about) == about or method == YES_BIAS
            name = method if is_same else f"{method} ({run})"
            if name not in table.methods or about.get("tuned on") == "the calibration photos":
                table.methods[name], table.responses[name] = about, results.responses[method]
                table.costs |= {name: results.costs[method]} if method in results.costs else {}
            if method == results.main and method != GREEDY:
                table.main = name
    return list(groups.values())


def write_page(folders: Sequence[Path], out: Path, replace: bool = False) -> Path:
    """The page, and its tables as CSV, Markdown and LaTeX beside it."""
    if out.suffix != ".html":
        raise IctError(f"--out must name an .html file, not {out}.")
    destination, names = Destination(out.parent), [out.with_suffix(suffix).name for suffix in (".html", *BESIDE)]
    is_unrecorded_report = out.is_file() and MARK in out.read_bytes()[:500] and not destination.knows(out.name)
    destination.reserve(names, replace, unrecorded=names if is_unrecorded_report else [])

    runs = run_names(folders)
    fits = {folder: run for folder, run in runs.items() if read_record(folder)["kind"] == "fit"}
    evaluations = {folder: run for folder, run in runs.items() if folder not in fits}
    with matplotlib.rc_context(figures.STYLE):
        sections = [evaluation_section(*group) for group in merged(evaluations)]
        sections += [fit_section(folder, run) for folder, run in fits.items()]
    titles = Counter(section.title for section in sections)
    for section in sections:
        if titles[section.title] > 1:
            section.title += f" ({section.run})"

    environment = jinja2.Environment(autoescape=True, trim_blocks=True)
    template = environment.from_string(read_text(Path(__file__).with_name("page.html")))
    destination.write(out.name, template.render(sections=sections))
    listed = [
        (f"{number}. {section.title}", table)
        for number, section in enumerate(sections, 1)
        for _, table in section.tables
        if table[0][0] == "method"
    ]
    for suffix, render in BESIDE.items():
        destination.write(out.with_suffix(suffix).name, render(listed))
    return out
