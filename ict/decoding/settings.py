"""The options that say how to answer."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, PlainSerializer, model_validator

from ict.decoding.own_code import code_digest, imported
from ict.methods import MethodConfigs
from ict.methods.base import Method, MethodConfig, Search
from ict.settings import (
    MAX_PROMPT_CHARACTERS,
    ModelSettings,
    NameOrObject,
    Part,
    PromptSettings,
    StrengthSettings,
    option,
)

AS_CODE = PlainSerializer(lambda code: None if code is None else code_digest(code), when_used="json")


def _own_method(value: Any) -> Method | None:
    method = imported(value)
    method = method() if isinstance(method, type) and issubclass(method, Method) else method
    if not isinstance(method, Method | None):
        raise ValueError("must be an ict.Method; pass a function as logits_processor")
    return method


def _processor(value: Any) -> Any:
    processor = imported(value)
    if not (processor is None or callable(processor)):
        raise ValueError("must be a function of (input_ids, scores)")
    return processor


class SteeringSettings(StrengthSettings):
    steering: NameOrObject = option(
        None,
        "Steering file, shipped name or hub id; in Python, also a Steering. Its model and tiling are the defaults.",
    )
    part: Part | None = option(None, "Apply this part of the steering, or a random control in its place.")

    @model_validator(mode="after")
    def _has_a_steering(self) -> Self:
        given = {"part": self.part, "strength": self.strength != 1, "threshold": self.threshold}
        for name in (name for name, value in given.items() if value and self.steering is None):
            raise ValueError(f"{name} needs a steering")
        return self


class DecodingSettings(MethodConfigs, SteeringSettings):
    """One way of answering: which steering, which method, and how tokens are chosen."""

    method: Annotated[Any, BeforeValidator(_own_method), AS_CODE] = option(
        None, "Your own method: an `ict.Method`, or its name as module:object."
    )
    logits_processor: Annotated[Any, BeforeValidator(_processor), AS_CODE] = option(
        None, "A function f(input_ids, scores), as transformers takes it, or its name as module:object."
    )
    cutoff: float | None = option(None, "Plausibility cut-off. Default: 0.1 for one branch, 0.2 for more.", ge=0, le=1)
    sample: bool = option(False, "Sample instead of decoding greedily.")
    temperature: float = option(1.0, "Sampling temperature.", gt=0)
    top_k: int | None = option(None, "Sample among the K likeliest tokens.", ge=1)
    top_p: float | None = option(None, "Sample within this much probability.", gt=0, le=1)

    @model_validator(mode="before")
    @classmethod
    def _from_method(cls, values: Any) -> Any:
        """Where a row's options are expected, a method or its name stands for {"method": ...}."""
        return {"method": values} if isinstance(values, Method | str | type) else values

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.sample and (self.temperature != 1 or self.top_k or self.top_p):
            raise ValueError("temperature, top_k and top_p need sample")
        chosen = self.method_configs()
        if len(chosen) > 1:
            raise ValueError(f"{chosen[0].label()} cannot be combined with {chosen[1].label()}")
        if chosen and self.method is not None:
            raise ValueError(f"{chosen[0].label()} cannot be combined with a method of your own")
        chooses_tokens = self.sample or self.cutoff or self.logits_processor is not None
        if chooses_tokens and isinstance(chosen[0].build(0) if chosen else self.method, Search):
            raise ValueError("a search such as OPERA cannot be combined with cutoff, sample or a logits processor")
        return self

    def method_configs(self) -> list[MethodConfig]:
        """Those of the built-in methods that are asked for."""
        configs: list[MethodConfig] = [self.only(config) for config in MethodConfigs.__bases__]
        return [config for config in configs if config.label()]


class ScoreSettings(SteeringSettings, PromptSettings):
    pass


class GenerateSettings(DecodingSettings, PromptSettings):
    max_new_tokens: int | None = option(None, "Default: 512 for open answers, 32 on yes/no benchmarks.", ge=1)


class AskSettings(GenerateSettings, ModelSettings):
    suffix: str | None = option(None, "Appended to each question exactly as given.", max_length=MAX_PROMPT_CHARACTERS)
