"""Benchmarks, one file each: how it loads, how it is scored, and how it shows in a table."""

from ict.benchmarks import chair, judge, mme, open_ended, pope
from ict.benchmarks.base import Benchmark
from ict.errors import IctError

BENCHMARKS: dict[str, Benchmark] = {
    "pope": pope.Pope(),
    "mme": mme.Mme(),
    "chair": chair.Chair(),
    "open": open_ended.OpenEnded(),
    "judge": judge.Judge(),
}


def benchmark_named(name: str) -> Benchmark:
    if name not in BENCHMARKS:
        raise IctError(f"There is no benchmark {name!r}. Choose from {', '.join(BENCHMARKS)}.")
    return BENCHMARKS[name]
