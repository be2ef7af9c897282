"""`ict score`."""

import json
from pathlib import Path
from typing import Annotated

import typer

import ict
from ict.benchmarks import BENCHMARKS
from ict.cli import printing
from ict.scoring.qa import parts_of

scores = typer.Typer(help="Score any tool's answers, with no model.", no_args_is_help=True)
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, with rates as fractions.")]
ReplyField = Annotated[str | None, typer.Option(help="The field with the model's replies.")]
LabelField = Annotated[str | None, typer.Option(help="The field with the true answers.")]
IdField = Annotated[str | None, typer.Option(help="The field with the ids, in each file that has it.")]
QuestionField = Annotated[str | None, typer.Option(help="The field with the questions.")]


@scores.command()
def pope(
    questions: Path,
    answers: Annotated[Path | None, typer.Argument(help="Not needed if QUESTIONS holds the replies too.")] = None,
    official: Annotated[bool, typer.Option("--official", help="Read answers by POPE's own rule.")] = False,
    subset: Annotated[bool, typer.Option("--subset", help="Skip answers to other questions, as for RePOPE.")] = False,
    split: Annotated[str | None, typer.Option(help="random, popular or adversarial, if QUESTIONS has several.")] = None,
    reply_field: ReplyField = None,
    label_field: LabelField = None,
    question_field: QuestionField = None,
    id_field: IdField = None,
    as_json: AsJson = False,
) -> None:
    """Answers to a POPE file, joined by id or by the question's text."""
    fields = {"reply_field": reply_field, "label_field": label_field, "question_field": question_field}
    printing.scores(ict.score_pope(questions, answers, official, subset, split, id_field=id_field, **fields), as_json)


@scores.command()
def mme(
    folder: Path,
    official: Annotated[bool, typer.Option(help="Read answers by the kit's rule, or by ict's parser.")] = True,
    reply_field: ReplyField = None,
    label_field: LabelField = None,
    question_field: QuestionField = None,
    as_json: AsJson = False,
) -> None:
    """A folder of results in the layout of MME's kit, or one log of lmms-eval or VLMEvalKit."""
    fields = {"reply_field": reply_field, "label_field": label_field, "question_field": question_field}
    printing.scores(ict.score_mme(folder, official, **fields), as_json)


@scores.command()
def chair(
    captions: Path,
    objects: Annotated[list[Path], typer.Option(help="COCO instances and captions, or lists by image id. Repeatable.")],
    synonyms: Annotated[Path, typer.Option(help="CHAIR's synonym list.")],
    official: Annotated[bool, typer.Option(help='Miss the word "bus", as CHAIR\'s own script does.')] = True,
    rule: Annotated[str, typer.Option(help="original, or wordnet as in OPERA, PAI, DeCo and VISTA.")] = "original",
    ids: Annotated[Path | None, typer.Option(help="Only the photos in this list of image ids or file names.")] = None,
    reply_field: ReplyField = None,
    image_field: Annotated[str | None, typer.Option(help="The field with the photos' ids or paths.")] = None,
    as_json: AsJson = False,
) -> None:
    """Captions, each with its image_id or image."""
    fields = {"reply_field": reply_field, "image_field": image_field}
    printing.scores(ict.score_chair(captions, objects, synonyms, official, rule=rule, ids=ids, **fields), as_json)


@scores.command()
def amber(
    data: Annotated[Path, typer.Argument(help="AMBER's data folder.")],
    answers: Path,
    official: Annotated[bool, typer.Option("--official", help="Accept only Yes and No, as AMBER's script.")] = False,
    partial: Annotated[bool, typer.Option("--partial", help="Score a dimension although answers are missing.")] = False,
    reply_field: ReplyField = None,
    id_field: IdField = None,
    as_json: AsJson = False,
) -> None:
    """Answers to AMBER's discriminative questions, joined by id."""
    found = ict.score_amber(data, answers, official, partial, reply_field=reply_field, id_field=id_field)
    if as_json:
        print(json.dumps(found))
    else:
        printing.entries("dimension", found, "n accuracy precision recall f1 unparsed official_accuracy official_f1")
        print(BENCHMARKS["amber"].note)


@scores.command()
def qa(
    questions: Path,
    answers: Annotated[Path | None, typer.Argument(help="Not needed if QUESTIONS holds the replies too.")] = None,
    subset: Annotated[bool, typer.Option("--subset", help="Skip answers to other questions.")] = False,
    category_field: Annotated[str | None, typer.Option(help="The field to score by. Default: category.")] = None,
    reply_field: ReplyField = None,
    label_field: LabelField = None,
    question_field: QuestionField = None,
    id_field: IdField = None,
    as_json: AsJson = False,
) -> None:
    """Answers to your own questions: text, numbers, multiple choice and yes/no."""
    fields = {"reply_field": reply_field, "label_field": label_field, "question_field": question_field}
    found = ict.score_qa(questions, answers, subset, category_field=category_field, id_field=id_field, **fields)
    if as_json:
        print(json.dumps(found))
    else:
        printing.entries("questions", parts_of(questions.stem, found), printing.PART_FIGURES)
