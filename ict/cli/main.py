"""The commands."""

import ctypes
import io
import platform
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import ict
from ict import settings
from ict.benchmarks import BENCHMARKS, Benchmark
from ict.benchmarks.settings import CalibrateSettings
from ict.cli import printing
from ict.cli.options import takes
from ict.cli.score import scores
from ict.decoding.settings import AskSettings
from ict.evaluation.answer_files import REPORT
from ict.evaluation.caption_files import CaptionSettings
from ict.runs import workers

app = typer.Typer(
    help=ict.__doc__, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
evals = typer.Typer(help="Run a method and its controls on a benchmark.", no_args_is_help=True)
app.add_typer(evals, name="eval")
app.add_typer(scores, name="score")
comparisons = typer.Typer(help="Put other tools' answer files side by side, with no model.", no_args_is_help=True)
app.add_typer(comparisons, name="compare")

SteeringName = Annotated[str, typer.Argument(help="Steering file, run folder, shipped name or hub id.")]


@app.callback()
def _start(context: typer.Context) -> None:
    context.with_resource(workers.verbose())


@app.command()
def demo(
    out: Annotated[Path, typer.Option(help="The run folder.")] = Path("runs/demo"),
    replace: Annotated[bool, typer.Option("--replace", help="Move your own files of the same names aside.")] = False,
) -> None:
    """The whole pipeline on bundled photos, then a report."""
    from ict.demo import demo

    demo(out, printing.table, replace)


@app.command()
@takes(settings.FitSettings)
def fit(**options: Any) -> None:
    """From photos to OUT/steering.safetensors."""
    printing.result(ict.fit(**options))


def _stage(name: Any, summary: str) -> None:
    @app.command(name, help=f"{summary} Options given to earlier stages in OUT still hold.")
    @takes(settings.FitSettings)
    def stage(**options: Any) -> None:
        from ict import fitting

        printing.result(fitting.fit(fitting.remembered(options["out"], options), name) or options["out"])


_stage("pairs", "First stage of fit: label the photos and build the pairs.")
_stage("capture", "Second stage of fit: store every head's output on the pairs.")
_stage("probe", "Last stage of fit: probe, choose, refine and save.")


@app.command()
@takes(AskSettings)
def ask(image: Annotated[str, typer.Argument(help="A path or a URL.")], question: str, **options: Any) -> None:
    """Answer a question about a photo."""
    ict.ask(image, question, lambda text: print(text, end="", flush=True), **options)
    print()


@app.command()
@takes(CaptionSettings, arguments=["images"])
def caption(**options: Any) -> None:
    """Describe every photo in a folder."""
    printing.result(ict.caption(**options))


def _benchmark(name: str, benchmark: Benchmark) -> None:
    @evals.command(name, help=benchmark.summary)
    @takes(benchmark.settings, arguments=["files"])
    def command(**options: Any) -> None:
        printing.result(ict.evaluate(name, **options))

    if benchmark.compare_settings:

        @comparisons.command(name, help=benchmark.summary)
        @takes(benchmark.compare_settings, arguments=["files"])
        def compare(**options: Any) -> None:
            printing.result(ict.compare(name, **options))
            printing.result(options["out"] / REPORT)


for entry in BENCHMARKS.items():
    _benchmark(*entry)


@app.command()
@takes(settings.BuildQuestionsSettings)
def questions(**options: Any) -> None:
    """Build POPE's three splits from your own annotated photos."""
    printing.result(ict.questions(**options))


@app.command()
@takes(settings.DownloadSettings, arguments=["name"])
def download(**options: Any) -> None:
    """Fetch a benchmark or calibration photos from their public home."""
    printing.result(ict.download(**options))


@app.command()
@takes(settings.CheckSettings, arguments=["steering"])
def check(**options: Any) -> None:
    """Show what a steering does to other skills. Exits with 1 on clear harm."""
    found = ict.check(**options)
    printing.result(found)
    if found.harms:
        raise typer.Exit(1)


@app.command()
@takes(CalibrateSettings, arguments=["steering", "files"])
def calibrate(**options: Any) -> None:
    """Set a steering to a chosen rate of false yeses on your own questions."""
    printing.result(ict.calibrate(**options))


@app.command()
def inspect(
    steering: SteeringName,
    npz: Annotated[Path | None, typer.Option(help="Also write the arrays to this new NumPy file.")] = None,
    strength: Annotated[float, typer.Option(help="A factor on the shifts and gains.")] = 1.0,
    threshold: Annotated[settings.Threshold | None, typer.Option(help="Which of its two thresholds.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole card as JSON.")] = False,
) -> None:
    """Show a steering's heads, strengths, origin and held-out scores."""
    loaded = ict.Steering.load(steering).at(threshold).scaled(strength)
    if npz:
        loaded.save_npz(npz)
    if as_json:
        print(loaded.card.model_dump_json())
    else:
        printing.steering(loaded, heads=True)


@app.command()
@takes(settings.ExportSettings, arguments=["steering"])
def export(**options: Any) -> None:
    """Write a stock checkpoint with the steering folded into its weights."""
    printing.result(ict.export(**options))


@app.command()
@takes(settings.TransferSettings, arguments=["steering"])
def transfer(**options: Any) -> None:
    """Carry a steering to another model."""
    printing.result(ict.transfer(**options))


@app.command()
@takes(settings.ReportSettings, arguments=["folders"])
def report(**options: Any) -> None:
    """One self-contained HTML page from run folders."""
    printing.result(ict.write_report(**options))


@app.command()
def run(
    recipe: Path,
    small: Annotated[bool, typer.Option("--small", help="The recipe's variant for a CPU.")] = False,
    variables: Annotated[
        list[str] | None, typer.Option("--set", help="NAME=VALUE replaces a variable. Repeatable.")
    ] = None,
) -> None:
    """Run a TOML recipe."""
    pairs = [text.partition("=") for text in variables or []]
    if not all(equals for _, equals, _ in pairs):
        raise ict.IctError("--set takes NAME=VALUE.")
    ict.run(recipe, small, printing.result, **{name: value for name, _, value in pairs})


def _keep_freed_memory() -> None:
    """glibc hands freed memory back at once, so every pass of a model would fault its activations in again.

    The setting is for the whole process, which is why the library leaves it alone.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 << 20)
        libc.mallopt(trim_threshold, 1 << 30)


def main() -> None:
    _keep_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal that lacks a character still gets the result
    try:
        app()
    except ict.IctError as error:
        workers.console.print(f"Error: {error}", soft_wrap=True)
        sys.exit(2)
    except OSError as error:
        workers.console.print(f"Error: {error}. Finished work is kept: fix this and run again.", soft_wrap=True)
        sys.exit(1)
