"""`ict score`."""

from pathlib import Path
from typing import Annotated

import typer

import ict
from ict.cli import printing

scores = typer.Typer(help="Score any tool's answers, with no model.", no_args_is_help=True)
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, with rates as fractions.")]


@scores.command()
def pope(
    questions: Path,
    answers: Path,
    official: Annotated[bool, typer.Option("--official", help="Read answers by POPE's own rule.")] = False,
    subset: Annotated[bool, typer.Option("--subset", help="Skip answers to other questions, as for RePOPE.")] = False,
    split: Annotated[str | None, typer.Option(help="random, popular or adversarial, if QUESTIONS has several.")] = None,
    as_json: AsJson = False,
) -> None:
    """Answers to a POPE file, joined by id."""
    printing.scores(ict.score_pope(questions, answers, official, subset, split), as_json)


@scores.command()
def mme(
    folder: Path,
    official: Annotated[bool, typer.Option(help="Read answers by the kit's rule, or by ict's parser.")] = True,
    as_json: AsJson = False,
) -> None:
    """A folder of results in the layout of MME's kit."""
    printing.scores(ict.score_mme(folder, official), as_json)


@scores.command()
def chair(
    captions: Path,
    objects: Annotated[list[Path], typer.Option(help="COCO instances and captions, or lists by image id. Repeatable.")],
    synonyms: Annotated[Path, typer.Option(help="CHAIR's synonym list.")],
    official: Annotated[bool, typer.Option(help='Miss the word "bus", as CHAIR\'s own script does.')] = True,
    as_json: AsJson = False,
) -> None:
    """Captions, each with its image_id or image."""
    printing.scores(ict.score_chair(captions, objects, synonyms, official), as_json)
