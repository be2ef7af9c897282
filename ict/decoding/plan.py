"""One way of answering, with its steering loaded and its method built. Nothing here needs the model."""

from functools import cached_property
from typing import Any, NamedTuple

from ict.decoding.settings import DecodingSettings
from ict.errors import IctError
from ict.methods.base import Plain
from ict.runs.files import digest
from ict.scoring.results import GREEDY
from ict.settings import GivenSteering, ModelSettings
from ict.steering.artifact import Steering

LEVEL_NAMES = {"image": "ICT, image level", "object": "ICT, object level", "ict": "ICT"}


class Length(NamedTuple):
    max_new_tokens: int
    first_token: bool  # whether a first token of yes or no ends the answer


def load_steering(source: Any) -> Steering:
    if isinstance(source, Steering):
        return source
    if not isinstance(source, str):
        raise IctError(f"A steering must be a name, a path or a Steering, not {type(source).__name__}.")
    return Steering.load(source)


def given_steering(settings: GivenSteering) -> Steering:
    return load_steering(settings.steering).at(settings.threshold).scaled(settings.strength)


def for_steering(settings: ModelSettings, steering: Steering | None) -> ModelSettings:
    """The steering's model and tiling are the defaults. A loaded model keeps its own."""
    if steering is None and not settings.model:
        raise IctError("Name a model with --model, or a steering file with --steering.")
    if steering is None or not isinstance(settings.model, str | None):
        return settings
    target = steering.card.target
    tiles = target.tiles if settings.tiles is None else settings.tiles
    return settings.only(ModelSettings, model=settings.model or target.model, tiles=tiles)


class Decoding:
    def __init__(self, settings: DecodingSettings, seed: int = 0, benchmark: str = "") -> None:
        self.given, self.seed = settings.only(DecodingSettings), seed
        implied = {key: value for one in settings.method_configs() for key, value in one.implied(benchmark).items()}
        self.settings = settings.only(DecodingSettings, **implied)
        self.source = None if settings.steering is None else load_steering(settings.steering)  # the whole file
        configs = self.settings.method_configs()
        self.method = configs[0].build(seed) if configs else settings.method or Plain()

    @cached_property
    def steering(self) -> Steering | None:
        part = self.source.at(self.settings.threshold).part(self.settings.part, self.seed) if self.source else None
        return part.scaled(self.settings.strength) if part else None

    @property
    def system(self) -> str | None:
        """The system prompt that the steering was made under, which is the default."""
        return self.source.card.system if self.source else None

    @property
    def cutoff(self) -> float:
        return self.method.cutoff if self.settings.cutoff is None else self.settings.cutoff

    @cached_property
    def about(self) -> dict[str, Any]:
        """All that decides its answers. The steering counts by its content, not by its path."""
        settings = self.settings
        about = settings.model_dump(mode="json", exclude_defaults=True, exclude={"steering", "part", "threshold"})
        if steering := self.steering:
            card = steering.card
            about["shifts"] = digest(steering.checksum, card.alpha, card.beta, card.positions)
        if settings.sample or any(config.is_random() for config in settings.method_configs()):
            about["seed"] = self.seed
        return about

    @property
    def name(self) -> str:
        settings, parts = self.given, [config.label() for config in self.given.method_configs()]
        for own in (settings.method, settings.logits_processor):
            parts += [] if own is None else [getattr(own, "__name__", type(own).__name__)]
        if settings.cutoff and not parts:
            parts.append(f"cut-off {settings.cutoff}")
        if settings.sample:
            parts.append(f"sampling, seed {self.seed}")
        if self.source and self.steering:
            parts.insert(0, self._steering_name(self.source))
        return " + ".join(parts) or GREEDY

    def _steering_name(self, source: Steering) -> str:
        kind, strength = self.settings.part or source.card.method, self.settings.strength
        if kind.startswith("random"):
            name = f"{kind.replace('-', ' ')}, seed {self.seed}"
        else:
            name = LEVEL_NAMES.get(kind, f"{source.card.name or kind} steering")
        if self.steering and self.steering.card.threshold == "balanced":
            name += ", balanced"
        return name if strength == 1 else f"{name}, strength {strength:g}"
