"""Choosing among a method's candidate settings, by an evaluation on other photos."""

from collections.abc import Collection, Sequence
from pathlib import Path

from ict.benchmarks import benchmark_named
from ict.decoding.plan import Decoding
from ict.decoding.settings import DecodingSettings
from ict.errors import IctError
from ict.runs.files import digest
from ict.scoring.results import Results


def candidate_names(method: str, candidates: Sequence[DecodingSettings]) -> list[str]:
    """The method's name, with the options in which its candidates differ."""
    options = [candidate.model_dump(mode="json") for candidate in candidates]
    differing = [key for key in options[0] if any(one[key] != options[0][key] for one in options)]
    return [
        method + (f" ({', '.join(f'{key} {one[key]}' for key in differing)})" if differing else "") for one in options
    ]


class Tuning:
    """A finished evaluation of all the candidates."""

    def __init__(self, folder: Path, benchmark: str, photos: Collection[str]) -> None:
        """`photos` are the hashes of those that the chosen settings will be tested on."""
        self.folder, self.results = folder, Results.load(folder)
        if self.results.benchmark != benchmark:
            raise IctError(f"{folder} is a run of {self.results.benchmark}, so it cannot tune for {benchmark}.")
        if shared := {item.photo for item in self.results.items} & set(photos):
            raise IctError(f"{folder} used {len(shared):,} of these photos, so settings chosen there would flatter.")

    def best(self, candidates: dict[str, Decoding]) -> str:
        """The first of equals wins."""
        benchmark, results = benchmark_named(self.results.benchmark), self.results
        for name, candidate in candidates.items():
            if digest(results.methods.get(name)) != digest(candidate.about):
                raise IctError(
                    f"{self.folder} has no row {name!r} with these options. Run it with the same candidates."
                )
        return max(candidates, key=lambda name: benchmark.merit(benchmark.scorer(results, name)(None)))
