"""Make vision-language models hallucinate less, and find out whether it worked."""

from ict.api import (
    ask,
    calibrate,
    caption,
    check,
    compare,
    download,
    evaluate,
    export,
    fit,
    load,
    questions,
    transfer,
    write_report,
)
from ict.errors import IctError
from ict.methods.base import Attention, Branch, Chat, Method, Step
from ict.probing.activations import load_activations
from ict.recipes import run
from ict.runs.workers import verbose
from ict.scoring.amber import score_amber
from ict.scoring.files import score_chair, score_mme, score_pope
from ict.scoring.qa import score_qa
from ict.steering.artifact import Steering

__all__ = [
    "Attention",
    "Branch",
    "Chat",
    "IctError",
    "Method",
    "Steering",
    "Step",
    "ask",
    "calibrate",
    "caption",
    "check",
    "compare",
    "download",
    "evaluate",
    "export",
    "fit",
    "load",
    "load_activations",
    "questions",
    "run",
    "score_amber",
    "score_chair",
    "score_mme",
    "score_pope",
    "score_qa",
    "transfer",
    "verbose",
    "write_report",
]
