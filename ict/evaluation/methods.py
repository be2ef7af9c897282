"""Which rows an evaluation has, and making each ready to run."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any, get_args

from ict.data.photos import Photo
from ict.decoding.branches import Edits, Way
from ict.decoding.edits import edited_photos
from ict.errors import IctError
from ict.models.heads import Shift
from ict.models.loading import Checkpoint
from ict.runs.files import digest
from ict.scoring.results import GREEDY
from ict.settings import AskSettings, EvalSettings, Fusion, Method, ModelSettings
from ict.steering.artifact import Steering
from ict.steering.hooks import as_shift, check_model

LEVEL_NAMES = {"image": "ICT, image level", "object": "ICT, object level", "ict": "ICT"}
NOISE_STEPS, DOWNSAMPLE_RATIOS = (200, 500, 700, 999), (4, 8, 16, 32, 64)


@dataclass(frozen=True)
class Planned:
    method: Method
    seed: int
    source: Steering | None  # the whole file

    @cached_property
    def steering(self) -> Steering | None:
        return self.source.part(self.method.part, self.seed) if self.source else None

    @cached_property
    def about(self) -> dict[str, Any]:
        """All that decides its answers. The steering counts by its content, not by its path."""
        about = self.method.model_dump(mode="json", exclude_defaults=True, exclude={"steering", "part"})
        if steering := self.steering:
            about["shifts"] = digest(
                steering.checksum, steering.card.alpha, steering.card.beta, steering.card.positions
            )
        if self.method.contrast:
            about["fusion"] = self.method.fusion_used
        return about | (
            {"seed": self.seed} if self.method.sample or {"noise", "edit"} & {*self.method.contrast} else {}
        )

    @property
    def name(self) -> str:
        method, parts = self.method, []
        if self.source and method.part != "none":
            kind = method.part or self.source.card.method
            parts.append(
                f"{kind.replace('-', ' ')}, seed {self.seed}"
                if "random" in kind
                else LEVEL_NAMES.get(kind, f"{kind} steering")
            )
        if method.contrast:
            parts.append(
                " + ".join(method.contrast)
                + (f" ({method.fusion_used})" if method.contrast[1:] or method.fusion else "")
            )
        elif method.cutoff:
            parts.append(f"cut-off {method.cutoff}")
        parts += ["OPERA"] * method.opera + [f"sampling, seed {self.seed}"] * method.sample
        return " + ".join(parts) or GREEDY


class Planner:
    """Loads each steering once. The first one named gives the model's defaults."""

    def __init__(self, settings: AskSettings, more: Iterable[Method] = ()) -> None:
        self.settings = settings
        names = dict.fromkeys(method.steering for method in (settings, *more))
        self.steerings = {name: Steering.load(name) for name in names if name}
        self.main = Method.model_validate(settings.of(Method))

    @cached_property
    def checkpoint(self) -> Checkpoint:
        options = self.settings.of(ModelSettings)
        if steering := next(iter(self.steerings.values()), None):
            target = steering.card.target
            options["model"] = options["model"] or target.model
            options["tiles"] = target.tiles if options["tiles"] is None else options["tiles"]
        return Checkpoint(ModelSettings.parse(options))

    def plan(self, method: Method, seed: int = 0, noise_steps: int = 500, **changes: Any) -> Planned:
        method = method.model_copy(update=changes)
        if "noise" in method.contrast and not method.noise_steps:
            method = method.model_copy(update={"noise_steps": noise_steps})
        return Planned(method, self.settings.seed + seed, self.steerings.get(method.steering or ""))

    def ways(self, planned: Iterable[Planned], edits: Sequence[Edits]) -> list[Way]:
        """Equal shifts become one object, so that their passes are shared."""
        shifts: dict[str | None, Shift | None] = {None: None}
        ways = []
        for row, edited in zip(planned, edits, strict=True):
            if row.steering and row.about["shifts"] not in shifts:
                check_model(row.steering, self.checkpoint.engine.model)
                moves = row.steering.shifts().any() or row.steering.gains() is not None
                shifts[row.about["shifts"]] = as_shift(row.steering) if moves else None
            ways.append(Way(row.method, shifts[row.about.get("shifts")], row.seed, edited))
        return ways

    def edits(self, planned: Iterable[Planned], asked: Sequence[tuple[Photo, str]]) -> list[Edits]:
        """Each row's edited photos. Rows with the same editor share them."""
        made: dict[object, Edits] = {None: {}}
        keys = []
        for row in planned:
            keys.append((row.method.edits, row.method.editor, row.seed) if "edit" in row.method.contrast else None)
            if keys[-1] not in made:
                made[keys[-1]] = edited_photos(asked, row.method, self.checkpoint.device, row.seed)
        return [made[key] for key in keys]


def table_rows(planner: Planner, settings: EvalSettings, benchmark: str) -> tuple[dict[str, Planned], str]:
    """The rows by name, controls first, and the name of the one that was asked for."""
    main, also, seeds = planner.main, set(settings.also), range(settings.seeds)
    rows: dict[str, Planned] = {}

    def add(method: Method, seed: int = 0, name: str | None = None, **changes: Any) -> str:
        row = planner.plan(method, seed, 999 if benchmark == "pope" else 500, **changes)
        if rows.setdefault(name := name or row.name, row).about != row.about:
            raise IctError(f"Two different methods are named {name!r}. Rename one.")
        return name

    steering = planner.steerings.get(main.steering or "")
    needs = {
        "a steering": (steering, {"random-heads", "random-directions"}),
        "contrast": (main.contrast, {"subsets", "fusions"}),
    }
    for what, (present, extras) in needs.items():
        if also & extras and not present:
            raise IctError(f"--also {min(also & extras)} needs {what}.")
    if settings.controls:
        add(Method())
        if steering and steering.card.method in ("ict", "refined") and benchmark in ("pope", "mme"):
            for part in LEVEL_NAMES:
                add(Method(steering=main.steering), part=part)
        if steering and (main.contrast or main.opera):
            add(Method(steering=main.steering, part=main.part))
    for seed in seeds:
        for part in sorted(also & {"random-heads", "random-directions"}):
            add(Method(steering=main.steering), seed, part=part)
        if "sampling" in also:
            add(main if main.sample else Method(sample=True), seed)
            if main.sample:
                add(Method(sample=True, temperature=main.temperature, top_k=main.top_k, top_p=main.top_p), seed)
        if "cutoff" in also:  # under greedy decoding the cut-off alone changes nothing
            add(Method(sample=True, cutoff=main.cutoff_used or 0.1), seed)
    for size in range(1, len(main.contrast) + 1) if "subsets" in also else [len(main.contrast)] * ("fusions" in also):
        for subset in combinations(main.contrast, size):
            fusions = get_args(Fusion) if "fusions" in also and (size > 1 or "subsets" not in also) else [main.fusion]
            for fusion in fusions:
                add(main, contrast=subset, fusion=fusion, m3id=main.m3id and "no-image" in subset)
    for steps in NOISE_STEPS if "noise-steps" in also else ():
        add(Method(contrast=("noise",), noise_steps=steps), name=f"noise, {steps} steps")
    for ratio in DOWNSAMPLE_RATIOS if "downsample-ratios" in also else ():
        add(Method(contrast=("downsample",), downsample=ratio), name=f"downsample by {ratio}")
    for name, method in settings.methods.items():
        add(method, name=name)
    return rows, add(main)
