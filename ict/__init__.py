"""Make vision-language models hallucinate less, and find out whether it worked."""

from ict.api import ask, download, evaluate, export, fit, load, questions, transfer, write_report
from ict.errors import IctError
from ict.probing.activations import load_activations
from ict.recipes import run
from ict.runs.workers import verbose
from ict.scoring.files import score_chair, score_mme, score_pope
from ict.steering.artifact import Steering

__all__ = [
    "IctError",
    "Steering",
    "ask",
    "download",
    "evaluate",
    "export",
    "fit",
    "load",
    "load_activations",
    "questions",
    "run",
    "score_chair",
    "score_mme",
    "score_pope",
    "transfer",
    "verbose",
    "write_report",
]
