"""The options that benchmarks share."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from ict.data.fields import Fields
from ict.decoding.settings import AskSettings, DecodingSettings
from ict.settings import Output, Settings, Several, option, python_option

Extra = Literal[
    "random-heads", "random-directions", "sampling", "cutoff", "subsets", "fusions", "noise-steps", "downsample-ratios"
]


class EvalSettings(Output, AskSettings):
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


class FieldSettings(Settings):
    id_field: str | None = option(None, "The field with each question's id. Default: found from the file.")
    image_field: str | None = option(None, "The field with the photo. Default: found from the file.")
    question_field: str | None = option(None, "The field with the question. Default: found from the file.")
    label_field: str | None = option(None, "The field with the true answer. Default: found from the file.")

    @property
    def fields(self) -> Fields:
        return Fields(self.id_field, self.image_field, self.question_field, self.label_field)


class QuestionFileSettings(FieldSettings, EvalSettings):
    files: Several[Path] = Field(min_length=1, description="Question files: JSON, JSON Lines, parquet or a table.")
    images: Path | None = option(None, "Folder of the photos, unless the files embed them.")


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
