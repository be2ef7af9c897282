"""A judge's scores for two files of answers, as in VCD's Table 3. `ict.evaluation.judge` asks for them."""

from pathlib import Path

import numpy as np
from pydantic import Field

from ict.benchmarks.base import Benchmark, Column, Scorer
from ict.scoring.intervals import Comparison, no_difference
from ict.scoring.results import Results
from ict.settings import Endpoint, Output, Several, option


class JudgeSettings(Output):
    files: Several[Path] = Field(min_length=2, max_length=2, description="Two answer files: baseline, then method.")
    images: Path = Field(description="Folder of the photos.")
    endpoint: Endpoint = Field(description="Base URL of an OpenAI-compatible API. The photos are sent there.")
    judge: str = Field(description="The judge model's name at that endpoint.")
    key_variable: str = option("ICT_JUDGE_KEY", "The environment variable that holds the endpoint's key.")
    parallel: int = option(4, "Requests in flight.", ge=1)
    reply_field: str | None = option(None, "The field with the replies. Default: found from the files.")


class Judge(Benchmark):
    title = "Judged answers"
    summary = "A judge model compares two files of open-ended answers."
    settings = JudgeSettings
    columns = (
        Column("judged_accuracy", compared=True, percent=False),
        Column("judged_detail", compared=True, percent=False),
        Column("length", percent=False),
        Column("unreadable"),
    )

    def scorer(self, results: Results, method: str) -> Scorer:
        responses = results.responses[method]
        values = {
            "judged_accuracy": np.array([response.judged_accuracy for response in responses]),
            "judged_detail": np.array([response.judged_detail for response in responses]),
            "length": np.array([len(response.text.split()) for response in responses]),
        }
        return lambda weights: {name: float(np.average(one, weights=weights)) for name, one in values.items()}

    def counts(self, results: Results, method: str) -> dict[str, int]:
        return results.methods[method]

    def verdict(self, row: Comparison, baseline: Comparison, photos: int) -> str:
        sentences = []
        for quality in ("accuracy", "detail"):
            gap, other = row.against[baseline.method][f"judged_{quality}"], f"{baseline.method} in {quality}"
            direction = f"is judged {'higher' if gap.sign > 0 else 'lower'} than {other}"
            sentences.append(direction if gap.sign else no_difference(other, gap, 0.5, photos))
        return ". It ".join(sentences)
