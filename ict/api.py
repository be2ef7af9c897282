"""What the commands do, for Python. Options are the commands' own, with underscores for hyphens.

Each function checks its options and only then imports its machinery, so that a mistake is told at once.
"""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ict import settings
from ict.benchmarks import BENCHMARKS, COMPARABLE, benchmark_named
from ict.benchmarks.judge import JudgeSettings
from ict.benchmarks.settings import CalibrateSettings, EvalSettings
from ict.data.chats import Chat, ImageSource, photo_from
from ict.data.views import View
from ict.decoding.plan import Decoding, for_steering, given_steering
from ict.decoding.settings import AskSettings
from ict.errors import IctError
from ict.evaluation.answer_files import REPORT, compare_files
from ict.evaluation.caption_files import Captions, CaptionSettings
from ict.evaluation.comparison import Evaluation
from ict.scoring.findings import Check
from ict.signatures import with_options
from ict.steering.artifact import Steering
from ict.steering.finding import find_steering

if TYPE_CHECKING:
    from ict.vlm import VLM

Options = dict[str, Any]


def _checked[S: settings.Settings](kind: type[S], options: Options) -> S:
    """The options, once all the files that they name have been found."""
    parsed = kind.parse(options)
    for name in ("images", "annotations", "files", "vocabulary"):
        given = getattr(parsed, name, None)
        for path in given if isinstance(given, tuple) else filter(None, [given]):
            if not path.exists():
                raise IctError(f"{path} does not exist.")
    for source in (getattr(parsed, name, None) for name in ("steering", "start")):
        if isinstance(source, str):
            find_steering(source)
    return parsed


def load(
    model: Any,
    processor: Any = None,
    *,
    dtype: Any = None,
    device: str | None = None,
    tiles: bool | None = None,
    allow_pickle: bool = False,
    compile: bool | None = None,
) -> "VLM":
    """Load a model once, to generate, score, evaluate and fit with.

    Args:
        model: A hub id or a folder. With `processor`, a transformers model, also quantised or under a PEFT adapter.
        processor: The processor of a model that you loaded.
        dtype: "float32", "float16" or "bfloat16". By default, the fastest that the device has.
        device: "cpu", "cuda:1" and so on; "auto" spreads the model over all GPUs.
        tiles: False gives one view of each photo to a model that cuts photos into tiles.
        allow_pickle: Read weights that come only as .bin files.
        compile: Whether to compile the decoding step. By default on CUDA, once the model has run long enough.

    Example:
        vlm = ict.load("HuggingFaceTB/SmolVLM-256M-Instruct")
        vlm.generate([[{"role": "user", "content": "Name a colour."}]])
    """
    options = {"dtype": dtype, "device": device and str(device), "tiles": tiles, "allow_pickle": allow_pickle}
    parsed = settings.ModelSettings.parse(options | {"model": model, "compile": compile})
    from ict.vlm import VLM

    vlm = VLM(parsed, processor)
    vlm.engine  # noqa: B018  (reads the weights)
    return vlm


@with_options(settings.FitSettings)
def fit(*, options: Options) -> Steering:
    """Fit a steering on photos, and leave it in OUT/steering.safetensors.

    Example:
        ict.fit(model="HuggingFaceTB/SmolVLM-256M-Instruct", images="photos", annotations="boxes.json", out="runs/mine")
    """
    parsed = _checked(settings.FitSettings, options)
    if not parsed.model:
        raise IctError("Name the model to fit with --model.")
    from ict import fitting

    steering = fitting.fit(parsed)
    assert steering is not None
    return steering


@with_options(*(benchmark.settings for benchmark in BENCHMARKS.values()), positional=["files"])
def evaluate(benchmark: str, *, options: Options) -> Evaluation:
    """Run a method and its controls on a benchmark, or have a judge compare two files of answers.

    Args:
        benchmark: A name that `ict eval --help` lists. `ict eval NAME --help` shows which options it takes.

    Example:
        ict.evaluate("pope", "questions.jsonl", images="photos", steering="smolvlm-256m", out="runs/pope").metrics
    """
    parsed = benchmark_named(benchmark).settings.parse(options)
    if isinstance(parsed, JudgeSettings):
        from ict.evaluation.judge import judge

        return judge(parsed)
    from ict.evaluation import run

    assert isinstance(parsed, EvalSettings)
    return run.evaluate(benchmark, parsed)


@with_options(*COMPARABLE.values(), positional=["files"])
def compare(benchmark: str, *, options: Options) -> Evaluation:
    """Put other tools' answer files side by side in a run folder, with paired intervals and OUT/report.html.

    Args:
        benchmark: A name that `ict compare --help` lists. `ict compare NAME --help` shows which options it takes.

    Example:
        ict.compare("pope", ["questions.jsonl", "greedy.jsonl", "mine.jsonl"], out="runs/compared").rows
    """
    if benchmark not in COMPARABLE:
        raise IctError(f"Answer files can be compared on {', '.join(COMPARABLE)}, but not on {benchmark!r}.")
    parsed = COMPARABLE[benchmark].parse(options)
    evaluation = compare_files(benchmark, parsed)
    write_report(parsed.out, out=parsed.out / REPORT, replace=parsed.replace)
    return evaluation


@with_options(CaptionSettings, positional=["images", "out"])
def caption(*, options: Options) -> Captions:
    """Describe every photo in a folder. A second call describes only the photos that are new or have changed.

    Example:
        ict.caption("photos", "captions.jsonl", steering="smolvlm-256m").skipped
    """
    parsed = _checked(CaptionSettings, options)
    from ict.evaluation.captioning import caption

    return caption(parsed)


@with_options(AskSettings)
def ask(image: ImageSource, question: str, stream: Callable[[str], None] | None = None, *, options: Options) -> str:
    """Answer one question about one photo. A named model is loaded for this call; pass `ict.load`'s to ask several.

    Args:
        image: A path, a URL or a PIL image.
        question: The text of the question.
        stream: Called with each piece of the answer as it comes.

    Example:
        ict.ask("cat.jpg", "Is there a dog?", steering="smolvlm-256m")
    """
    parsed = AskSettings.parse(options)
    if not (isinstance(question, str) and question.strip()):
        raise IctError("The question must be a text that is not empty.")
    chat = Chat.about(View(photo_from(image)), question + (parsed.suffix or ""))
    decoding = Decoding(parsed, parsed.seed)
    chosen = for_steering(parsed.only(settings.ModelSettings), decoding.source)
    from ict.engine.checkpoint import Checkpoint
    from ict.vlm import answer

    return answer(Checkpoint.of(chosen), [chat], decoding, parsed, stream)[0]


@with_options(settings.CheckSettings, positional=["steering"])
def check(*, options: Options) -> Check:
    """Find out what a steering does to other skills. The result's `verdict` is "harm" if it clearly harms one.

    Example:
        ict.check("smolvlm-256m", images="photos").verdict
    """
    parsed = _checked(settings.CheckSettings, options)
    from ict.checking.run import check

    return check(parsed)


@with_options(CalibrateSettings, positional=["steering", "files"])
def calibrate(*, options: Options) -> Steering:
    """Set a steering to a chosen rate of false yeses on your own yes/no questions, without fitting it again.

    Example:
        ict.calibrate("smolvlm-256m", "questions.jsonl", images="photos", false_yes=0.02, out="strict.safetensors")
    """
    parsed = _checked(CalibrateSettings, options)
    from ict.calibrating import calibrate

    return calibrate(parsed)


@with_options(settings.TransferSettings, positional=["steering"])
def transfer(*, options: Options) -> Steering:
    """Carry a steering to another model.

    Example:
        ict.transfer("smolvlm-500m", model="HuggingFaceTB/SmolVLM-256M-Instruct", images="photos", out="to.safetensors")
    """
    parsed = _checked(settings.TransferSettings, options)
    from ict.transferring.pipeline import Transfer

    return Transfer(parsed).run()


@with_options(settings.ExportSettings, positional=["steering", "out", "model"])
def export(*, options: Options) -> Path:
    """Write a stock checkpoint with the steering folded into its weights.

    Example:
        ict.export("smolvlm-256m", "steered", strength=0.5)
    """
    parsed = settings.ExportSettings.parse(options)
    steering = given_steering(parsed)
    from ict.steering.export import export
    from ict.vlm import VLM

    model = parsed.model
    if isinstance(model, VLM):
        if model.has_adapter:
            raise IctError(
                "An export is made from a checkpoint's files, which lack the adapter. Merge and save it first."
            )
        model = model.name
    return export(steering, parsed.out, model, parsed.engine, parsed.tiles, parsed.replace)


@with_options(settings.ReportSettings, positional=["folders"])
def write_report(*, options: Options) -> Path:
    """Write one self-contained HTML page from run folders.

    Example:
        ict.write_report(["runs/pope", "runs/mine"], out="report.html")
    """
    parsed = settings.ReportSettings.parse(options)
    from ict.report.page import write_page

    return write_page(parsed.folders, parsed.out, parsed.replace)


@with_options(settings.DownloadSettings, positional=["name"])
def download(*, options: Options) -> Path:
    """Fetch a benchmark or calibration photos from their public home.

    Example:
        ict.download("pope-coco", out="data/pope-coco")
    """
    from ict.data.download import download

    return download(settings.DownloadSettings.parse(options))


@with_options(settings.BuildQuestionsSettings)
def questions(*, options: Options) -> list[Path]:
    """Build POPE's three splits from your own annotated photos.

    Example:
        ict.questions(images="photos", annotations="boxes.json", out="questions")
    """
    from ict.data.polling import write_questions

    return write_questions(settings.BuildQuestionsSettings.parse(options))
