"""The options that benchmarks share."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ict.data.fields import Fields
from ict.decoding.settings import AskSettings, DecodingSettings
from ict.settings import (
    MAX_PROMPT_CHARACTERS,
    Endpoint,
    GivenSteering,
    ModelSettings,
    Output,
    PromptSettings,
    Settings,
    Several,
    option,
    python_option,
)

Extra = Literal[
    "random-heads", "random-directions", "sampling", "cutoff", "subsets", "fusions", "noise-steps", "downsample-ratios"
]


class EndpointSettings(Settings):
    endpoint: Endpoint | None = option(
        None, "Evaluate the --model behind this OpenAI-compatible server. It ends in /v1. The photos are sent there."
    )
    key_variable: str = option("ICT_API_KEY", "The environment variable that holds the endpoint's key.")
    parallel: int = option(4, "Requests in flight to the endpoint.", ge=1)


class EvalSettings(Output, EndpointSettings, AskSettings):
    limit: int | None = option(None, "Use this many photos, drawn by the seed.", ge=1)
    controls: bool = option(True, "Also run greedy decoding, a yes-bias and ICT's levels.")
    also: Several[Extra] = option(
        (),
        "More rows: random-heads, random-directions, sampling, cutoff, subsets (of the branches), fusions, "
        "noise-steps or downsample-ratios. Repeatable.",
    )
    seeds: int = option(3, "How many seeds the random rows of --also use.", ge=1)
    allow_overlap: bool = option(False, "Evaluate even on photos that the steering was fitted on.")
    methods: dict[str, DecodingSettings] = python_option({}, "More rows by name, each with its own decoding options.")
    candidates: dict[str, Annotated[list[DecodingSettings], Field(min_length=1)]] = python_option(
        {}, "Methods by name, each with a list of decoding options to choose from. Every one becomes a row."
    )
    tuned_on: Path | None = python_option(
        None, "A run of the candidates on other photos. Only each method's best is run."
    )

    @model_validator(mode="after")
    def _fits_the_endpoint(self) -> Self:
        fields = type(self).model_fields
        local = {*DecodingSettings.model_fields, *ModelSettings.model_fields, "also", "methods", "candidates"}
        unusable = local - {"model"} if self.endpoint else set(EndpointSettings.model_fields)
        if given := [name for name in fields if name in unusable and getattr(self, name) != fields[name].default]:
            why = "cannot reach a model behind an endpoint; serve an export" if self.endpoint else "needs an endpoint"
            raise ValueError(f"{given[0]} {why}")
        if self.endpoint and not (self.model and isinstance(self.model, str)):
            raise ValueError("an endpoint needs the name that its server gives the model, as model")
        return self


class FieldSettings(Settings):
    id_field: str | None = option(None, "The field with each question's id. Default: found from the file.")
    image_field: str | None = option(None, "The field with the photo. Default: found from the file.")
    question_field: str | None = option(None, "The field with the question. Default: found from the file.")
    label_field: str | None = option(None, "The field with the true answer. Default: found from the file.")

    @property
    def fields(self) -> Fields:
        return Fields(self.id_field, self.image_field, self.question_field, self.label_field)


class QuestionFiles(FieldSettings):
    files: Several[Path] = Field(min_length=1, description="Question files: JSON, JSON Lines, parquet or a table.")
    images: Path | None = option(None, "Folder of the photos, unless the files embed them.")


class EvalQuestionsSettings(QuestionFiles, EvalSettings):
    pass


class CalibrateSettings(QuestionFiles, GivenSteering, PromptSettings, ModelSettings):
    false_yes: float = Field(description="The share of false questions that may get a yes, such as 0.02.", ge=0, lt=1)
    out: Path = Field(description="The steering file to write.")
    limit: int | None = option(None, "Use this many photos, drawn by the seed.", ge=1)
    suffix: str | None = option(None, "Appended to each question exactly as given.", max_length=MAX_PROMPT_CHARACTERS)
    replace: bool = option(False, "Rename a file that is in the way to NAME.earlier-N, instead of stopping.")


class CompareSettings(Output):
    files: Several[Path] = Field(
        min_length=3, description="The questions, then two or more answer files. The first of those is the baseline."
    )
    reply_field: str | None = option(None, "The field with the replies. Default: found from each file.")


class CompareQuestionsSettings(CompareSettings):
    subset: bool = option(False, "Skip answers to other questions.")
    id_field: str | None = option(None, "The field with the ids, in each file that has it.")
    question_field: str | None = option(None, "The question file's field with the questions.")
    label_field: str | None = option(None, "The question file's field with the true answers.")

    @property
    def fields(self) -> Fields:
        return Fields(self.id_field, None, self.question_field, self.label_field, self.reply_field)
