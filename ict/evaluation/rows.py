"""Which methods an evaluation runs: the one asked for, its controls, and the rows of `--also`."""

from collections.abc import Collection, Iterator
from itertools import combinations
from typing import Any, get_args

from ict.benchmarks.settings import EvalSettings
from ict.decoding.plan import LEVEL_NAMES, Decoding, load_steering
from ict.decoding.settings import DecodingSettings
from ict.errors import IctError
from ict.evaluation.tuning import Tuning, candidate_names
from ict.methods.contrast import Fusion
from ict.scoring.results import YES_BIAS

NOISE_STEPS, DOWNSAMPLE_RATIOS = (200, 500, 700, 999), (4, 8, 16, 32, 64)


class MethodRows:
    """`rows` has the methods by name, controls first. `main` is the name of the one that was asked for."""

    def __init__(self, settings: EvalSettings, benchmark: str, yes_no: bool, photos: Collection[str]) -> None:
        """`photos` are the hashes of those that will be evaluated."""
        self.settings, self.benchmark = settings, benchmark
        self.rows: dict[str, Decoding] = {}
        self.steering = None if settings.steering is None else load_steering(settings.steering)
        self._asked = settings.only(DecodingSettings, steering=self.steering)
        self._check_extras()
        if settings.controls:
            self._add_controls(yes_no)
        for seed in range(settings.seeds):
            self._add_random(seed)
        for changes in self._contrast_variants():
            self._add(self._asked, **changes)
        for steps in NOISE_STEPS if "noise-steps" in settings.also else ():
            self._add(name=f"noise, {steps} steps", contrast=("noise",), noise_steps=steps)
        for ratio in DOWNSAMPLE_RATIOS if "downsample-ratios" in settings.also else ():
            self._add(name=f"downsample by {ratio}", contrast=("downsample",), downsample=ratio)
        for name, method in settings.methods.items():
            self._add(method, name=name)
        self._add_candidates(photos)
        self.main = self._add(self._asked)

    def _add(self, base: DecodingSettings | None = None, seed: int = 0, name: str | None = None, **changes: Any) -> str:
        settings = (base or DecodingSettings()).only(DecodingSettings, **changes)
        row = Decoding(settings, self.settings.seed + seed, self.benchmark)
        name = name or row.name
        if name == YES_BIAS:
            raise IctError(f"{YES_BIAS!r} is the name of a control. Rename that method.")
        if self.rows.setdefault(name, row).about != row.about:
            raise IctError(f"Two different methods are named {name!r}. Rename one.")
        return name

    def _add_part(self, part: str | None, seed: int = 0) -> None:
        asked = self._asked
        self._add(seed=seed, steering=self.steering, strength=asked.strength, threshold=asked.threshold, part=part)

    def _add_candidates(self, photos: Collection[str]) -> None:
        settings = self.settings
        if settings.tuned_on and not settings.candidates:
            raise IctError("tuned_on needs candidates.")
        tuning = Tuning(settings.tuned_on, self.benchmark, photos) if settings.tuned_on else None
        for method, candidates in settings.candidates.items():
            named = dict(zip(candidate_names(method, candidates), candidates, strict=True))
            planned = {name: Decoding(one, settings.seed, self.benchmark) for name, one in named.items()}
            for name in [tuning.best(planned)] if tuning else named:
                self._add(named[name], name=name)

    def _check_extras(self) -> None:
        for extra in self.settings.also:
            if extra.startswith("random") and not self.steering:
                raise IctError(f"--also {extra} needs a steering.")
            if extra in ("subsets", "fusions") and not self._asked.contrast:
                raise IctError(f"--also {extra} needs contrast.")

    def _add_controls(self, yes_no: bool) -> None:
        self._add()
        if self.steering and self.steering.card.method in ("ict", "refined") and yes_no:
            for part in LEVEL_NAMES if "object" in self.steering.levels else ["ict"]:
                self._add_part(part)
        if self.steering and self._asked.method_configs():
            self._add_part(self._asked.part)

    def _add_random(self, seed: int) -> None:
        asked, also = self._asked, self.settings.also
        for part in ("random-directions", "random-heads"):
            if part in also:
                self._add_part(part, seed)
        if "sampling" in also:
            if asked.sample:
                self._add(asked, seed)
            self._add(seed=seed, sample=True, temperature=asked.temperature, top_k=asked.top_k, top_p=asked.top_p)
        if "cutoff" in also:  # under greedy decoding the cut-off alone changes nothing
            self._add(seed=seed, sample=True, cutoff=Decoding(asked).cutoff or 0.1)

    def _contrast_variants(self) -> Iterator[dict[str, Any]]:
        """The subsets of the branches, each under its fusions. One branch of several needs no fusion."""
        asked, subsets, fusions = self._asked, "subsets" in self.settings.also, "fusions" in self.settings.also
        if not (subsets or fusions):
            return
        for size in range(1 if subsets else len(asked.contrast), len(asked.contrast) + 1):
            for branches in combinations(asked.contrast, size):
                for fusion in get_args(Fusion) if fusions and (size > 1 or not subsets) else [asked.fusion]:
                    yield {"contrast": branches, "fusion": fusion, "m3id": asked.m3id and "no-image" in branches}
