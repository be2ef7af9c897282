"""The model class that lmms-eval drives."""

from collections.abc import Sequence
from itertools import batched
from typing import Any

from lmms_eval.api.model import lmms

from ict.decoding.settings import AskSettings
from ict.errors import IctError
from ict.lmms.answers import Harness, Request
from ict.runs import workers

CHUNK = 256  # requests whose photos are in memory at once


class Ict(lmms):
    """Its arguments are the options of `ict ask`. Several branches are joined by +, as in contrast=noise+no-image."""

    def __init__(self, batch_size: Any = None, max_batch_size: Any = None, **options: Any) -> None:
        super().__init__()  # the engine picks its own batch size
        if workers.count() > 1:
            raise IctError("The lmms-eval plugin runs in one process. `ict eval` runs in several.")
        if "pretrained" in options:
            options["model"] = options.pop("pretrained")
        if "contrast" in options:
            options["contrast"] = options["contrast"].split("+")
        self.harness = Harness(AskSettings.parse(options, "--model_args"))

    def generate_until(self, requests: list[Any]) -> list[str]:
        chunks = list(batched(requests, CHUNK))
        with workers.verbose():
            return [
                text for chunk in workers.progress(chunks, len(chunks), "Answering") for text in self._answer(chunk)
            ]

    def _answer(self, requests: Sequence[Any]) -> list[str]:
        asked = []
        for request in requests:
            prompt, generation, to_visual, doc, task, split = request.args
            asked.append(Request(prompt, to_visual(self.task_dict[task][split][doc]) or [], generation))
        return self.harness.answer(asked)

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        raise IctError("ict runs lmms-eval's generate_until tasks only.")

    def generate_until_multi_round(self, requests: list[Any]) -> list[str]:
        raise IctError("ict runs lmms-eval's generate_until tasks only.")
