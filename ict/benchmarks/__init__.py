"""Benchmarks, one file each: how it loads, how it is scored, and how it shows in a table."""

from ict.benchmarks import amber, chair, judge, mme, open_ended, pope, qa
from ict.benchmarks.base import Benchmark
from ict.errors import IctError

BENCHMARKS: dict[str, Benchmark] = {
    "pope": pope.Pope(),
    "mme": mme.Mme(),
    "chair": chair.Chair(),
    "amber": amber.Amber(),
    "qa": qa.Qa(),
    "open": open_ended.OpenEnded(),
    "judge": judge.Judge(),
}
COMPARABLE = {name: one.compare_settings for name, one in BENCHMARKS.items() if one.compare_settings}


def benchmark_named(name: str) -> Benchmark:
    if name not in BENCHMARKS:
        raise IctError(f"There is no benchmark {name!r}. Choose from {', '.join(BENCHMARKS)}.")
    return BENCHMARKS[name]
