"""What the benchmarks of yes/no questions share."""

from collections.abc import Mapping, Sequence

import numpy as np

from ict.benchmarks.base import Benchmark, Scorer, fixed_and_broken
from ict.scoring.files import yes_no_answers
from ict.scoring.intervals import Comparison, Interval, no_difference
from ict.scoring.parsing import parse
from ict.scoring.results import YES_BIAS, Results
from ict.scoring.yes_no import NEITHER, Answers, Array
from ict.settings import Settings, option

UNKNOWN = Interval(0, -1, 1)


def harms(gaps: Mapping[str, Interval]) -> str:
    """The start of a verdict, if either kind of error has clearly risen."""
    recall = gaps.get("recall", UNKNOWN)
    false_no = gaps.get("false_no", Interval(-recall.value, -recall.high, -recall.low))
    errors = {"false yeses": gaps.get("false_yes", UNKNOWN), "false noes": false_no}
    risen = [f"{100 * gap.value:.1f} points more {name}" for name, gap in errors.items() if gap.sign > 0]
    return f"does harm, with {' and '.join(risen)}. It " if risen else ""


class YesNoSettings(Settings):
    whole_answers: bool = option(False, "Keep generating after a first token of yes or no.")


class YesNoBenchmark(Benchmark):
    """Its figures are over the questions that have a label."""

    parser = staticmethod(parse)

    def answers(self, results: Results, method: str, members: Sequence[int] | None = None) -> Answers:
        members = members or results.labelled
        items, responses = [results.items[i] for i in members], [results.responses[method][i] for i in members]
        return yes_no_answers([item.label for item in items], [item.prompt for item in items], responses, self.parser)

    def scorer(self, results: Results, method: str) -> Scorer:
        return self.answers(results, method).rates

    def counts(self, results: Results, method: str) -> dict[str, int]:
        said = self.answers(results, method).said
        counts = {"unparsed": int((said == NEITHER).sum())}
        if results.baseline:  # among answer files, such as a local run's and a server's
            counts["changed"] = int((said != self.answers(results, results.baseline).said).sum())
        return counts

    def examples(self, results: Results, baseline: str, method: str) -> dict[str, Array]:
        right = np.zeros((2, len(results.items)), bool)
        right[:, results.labelled] = [self.answers(results, name).right for name in (baseline, method)]
        return fixed_and_broken(*right)

    def verdict(self, row: Comparison, baseline: Comparison, photos: int) -> str:
        return harms(row.against[baseline.method]) + self._effect(row, baseline, photos)

    @staticmethod
    def _effect(row: Comparison, baseline: Comparison, photos: int) -> str:
        gaps = row.against[baseline.method]
        ranking, accuracy = gaps.get("auroc", UNKNOWN), gaps["accuracy"]
        over_bias = row.against.get(YES_BIAS, {}).get("accuracy", UNKNOWN)
        if YES_BIAS not in row.against and accuracy.sign:  # as among other tools' files
            return f"is {'more' if accuracy.sign > 0 else 'less'} accurate than {baseline.method}"
        if YES_BIAS not in row.against and ranking.sign > 0:
            return f"tells true from false better than {baseline.method}, but is not clearly more accurate"
        if ranking.sign > 0 and over_bias.sign > 0 and accuracy.sign >= 0:
            return "is better than a yes-bias: it tells true from false better, and answers more questions rightly"
        if ranking.sign > 0:
            standing = "below" if over_bias.sign < 0 else "not clearly above"
            return f"tells true from false better than {baseline.method}, but its accuracy is {standing} a yes-bias's"
        if ranking.sign < 0:
            return f"is worse than a yes-bias: it tells true from false less well than {baseline.method}"
        if accuracy.sign > 0:
            kind = ", like a weak yes-bias" if over_bias.sign < 0 else ""
            return f"is more accurate than {baseline.method}{kind}, but does not clearly tell true from false better"
        if accuracy.sign < 0:
            return f"is less accurate than {baseline.method}"
        return no_difference(f"{baseline.method} in accuracy", accuracy, 0.03, photos)
