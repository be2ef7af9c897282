"""Every option, defined once. The command line, recipes and the Python API all fill these models."""

import os
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from ict.errors import refuse

MAX_PROMPT_CHARACTERS = 8_000
YES_NO_SUFFIX = " Please answer yes or no."
OPEN_TOKENS, YES_NO_TOKENS = 512, 32
CAPTION_PROMPT = "Please describe this image in detail."

_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "auto": None}
Dtype = Annotated[
    Literal["float32", "float16", "bfloat16"] | None, BeforeValidator(lambda name: _DTYPES.get(name, name))
]
Name = Annotated[str | None, BeforeValidator(lambda name: os.fspath(name) if isinstance(name, Path) else name)]
T = TypeVar("T")
Several = Annotated[tuple[T, ...], BeforeValidator(lambda value: [value] if isinstance(value, str | Path) else value)]
Branch = Literal["noise", "no-image", "downsample", "edit", "instruction"]
Fusion = Literal["naive", "entropy", "pdd", "confidence", "unconfidence"]
Part = Literal["refined", "ict", "image", "object", "random-heads", "random-directions", "none"]


def cache_folder() -> Path:
    return Path(os.environ.get("ICT_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ict"))


def option(default: Any, help: str, **limits: Any) -> Any:
    return Field(default, description=help, **limits)


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def parse(cls, values: dict[str, Any], where: str = "the options") -> Self:
        """Validate, and tell all that is wrong in one message."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = []
            for item in error.errors():
                name, message = ".".join(map(str, item["loc"])), item["msg"].removeprefix("Value error, ")
                if item["type"] == "extra_forbidden":
                    close = get_close_matches(str(item["loc"][-1]), cls.model_fields, 1)
                    message = "unknown option" + (f"; did you mean {close[0]}?" if close else "")
                problems.append(f"{name}: {message}" if name else message)
        refuse(f"Mend {where}:", problems)
        raise AssertionError("a validation error names at least one problem")

    def of(self, group: type["Settings"]) -> dict[str, Any]:
        """The JSON values of the options that `group` defines."""
        return self.model_dump(mode="json", include=set(group.model_fields))


class ModelSettings(Settings):
    model: Name = option(None, "Hub id or folder of the vision-language model.")
    dtype: Dtype = option(None, "float32, float16 or bfloat16. Default: the fastest that the device has.")
    device: str | None = option(None, "cpu, cuda:1 and so on; auto spreads the model over all GPUs.")
    tiles: bool | None = option(None, "--no-tiles gives one view of the photo to models that cut it into tiles.")
    allow_pickle: bool = option(False, "Read weights that come only as .bin files, such as the original Qwen-VL's.")
    seed: int = option(0, "Seeds noise, splits and sampling.", ge=0, lt=2**32)


class Output(Settings):
    out: Path = Field(description="The run folder.")
    replace: bool = option(False, "Move results made with other settings to OUT/earlier, instead of stopping.")


class PairSettings(Settings):
    images: Path = Field(description="Folder of calibration photos; subfolders are searched.")
    annotations: Path | None = option(None, "COCO JSON with the photos' boxes. Without it, a detector labels them.")
    limit: int | None = option(None, "Use this many photos, drawn by the seed.", ge=1)
    detector: Name = option("IDEA-Research/grounding-dino-tiny", "Any zero-shot detector of transformers.")
    vocabulary: Path | None = option(None, "Object names for the detector, one a line. Default: COCO's 80.")
    present_above: float | None = option(None, "Detector score from which an object is present.", gt=0, le=1)
    absent_below: float | None = option(None, "Detector score under which an object is absent.", gt=0, le=1)
    noise_steps: int = option(999, "Diffusion steps of the untrusted views.", ge=1, le=999)
    suffix: str = option(YES_NO_SUFFIX, "Appended to each question exactly as given.", max_length=MAX_PROMPT_CHARACTERS)


class ProbeSettings(Settings):
    k: int | None = option(None, "Heads kept per level. Default: chosen on held-out photos.", ge=1)
    alpha: float | None = option(None, "Strength of the image level; 0 switches it off. Default: chosen.")
    beta: float | None = option(None, "Strength of the object level; 0 switches it off. Default: chosen.")
    positions: Literal["answer", "all"] | None = option(
        None, "Where ICT's shifts act: from the answer on (the default), or at all positions, which export needs."
    )
    refine: bool | None = option(
        None, "Learn better shifts by gradient, unless ICT's settings are given. --no-refine gives ICT as published."
    )
    epochs: int = option(4, "Passes of refinement over the photos, at most.", ge=1)

    @property
    def refining(self) -> bool:
        """Refined shifts would take the place of those that the user just specified."""
        by_hand = (self.k, self.alpha, self.beta, self.positions) != (None,) * 4
        return not by_hand if self.refine is None else self.refine


class FitSettings(Output, ProbeSettings, PairSettings, ModelSettings):
    pass


class Method(Settings):
    """One way of answering: which steering, which contrast, which decoding."""

    steering: Name = option(None, "Steering file, shipped name or hub id. Its model and tiling become the defaults.")
    part: Part | None = option(None, "Apply this part of the steering, or a random control in its place.")
    contrast: Several[Branch] = option((), "noise, no-image, downsample, edit or instruction. Repeatable.")
    fusion: Fusion | None = option(None, "How branches are weighted. Default: naive for one, entropy for several.")
    weight: float = option(1.0, "Multiplies every branch's weight (VCD's alpha).", ge=0)
    cutoff: float | None = option(None, "Plausibility cut-off. Default: 0.1 for one branch, 0.2 for more.", ge=0, le=1)
    noise_steps: int | None = option(None, "Steps of the noise branch. Default: 999 on POPE, else 500.", ge=1, le=999)
    downsample: int = option(32, "Ratio of the downsample branch.", ge=1)
    m3id: bool = option(False, "Let the no-image branch's weight grow with the position, as M3ID does.")
    steer_branches: bool = option(True, "Steer the distorted branches too; otherwise contrast doubles the shifts.")
    editor: Name = option("timbrooks/instruct-pix2pix", "The InstructPix2Pix pipeline of the edit branch.")
    edits: Path | None = option(None, "Folder of ready edits, as PHOTO_STEM/INSTRUCTION.png.")
    sample: bool = option(False, "Sample instead of decoding greedily.")
    temperature: float = option(1.0, "Sampling temperature.", gt=0)
    top_k: int | None = option(None, "Sample among the K likeliest tokens.", ge=1)
    top_p: float | None = option(None, "Sample within this much probability.", gt=0, le=1)
    opera: bool = option(False, "Decode by OPERA's beam search.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        conflicts = {
            "a contrast branch is named twice": len(set(self.contrast)) < len(self.contrast),
            "fusion needs a contrast branch": self.fusion and not self.contrast,
            "m3id needs the no-image branch": self.m3id and "no-image" not in self.contrast,
            "part needs a steering": self.part and not self.steering,
            "temperature, top_k and top_p need sample": not self.sample
            and (self.temperature != 1 or self.top_k or self.top_p),
            "opera cannot be combined with contrast, cutoff or sample": self.opera
            and (self.contrast or self.sample or self.cutoff),
        }
        if found := [message for message, holds in conflicts.items() if holds]:
            raise ValueError("; ".join(found))
        return self

    @property
    def fusion_used(self) -> Fusion:
        return self.fusion or ("entropy" if len(self.contrast) > 1 else "naive")

    @property
    def cutoff_used(self) -> float:
        if self.cutoff is not None:
            return self.cutoff
        return (0.0, 0.1, 0.2)[min(len(self.contrast), 2)] if self.weight else 0.0


class AskSettings(Method, ModelSettings):
    suffix: str | None = option(None, "Appended to each question exactly as given.", max_length=MAX_PROMPT_CHARACTERS)
    max_new_tokens: int | None = option(None, "Default: 512 for open answers, 32 on yes/no benchmarks.", ge=1)


Extra = Literal[
    "random-heads", "random-directions", "sampling", "cutoff", "subsets", "fusions", "noise-steps", "downsample-ratios"
]


class Comparing(Settings):
    limit: int | None = option(None, "Use this many photos, drawn by the seed.", ge=1)
    controls: bool = option(True, "Also run greedy decoding, a yes-bias and ICT's levels.")
    also: Several[Extra] = option(
        (),
        "More rows: random-heads, random-directions, sampling, cutoff, subsets (of the branches), fusions, "
        "noise-steps or downsample-ratios. Repeatable.",
    )
    seeds: int = option(3, "How many seeds the random rows of --also use.", ge=1)
    allow_overlap: bool = option(False, "Evaluate even on photos that the steering was fitted on.")
    methods: dict[str, Method] = option({}, "More rows, by name. For recipes and Python.")


class QuestionFiles(Settings):
    files: Several[Path] = Field(min_length=1, description="Question files: JSON, JSON Lines, parquet, CSV or TSV.")
    images: Path | None = option(None, "Folder of the photos, unless the files embed them.")


class EvalSettings(Output, Comparing, AskSettings):
    pass


class YesNoSettings(EvalSettings):
    whole_answers: bool = option(False, "Keep generating after a first token of yes or no.")


class PopeSettings(YesNoSettings, QuestionFiles):
    pass


class OpenSettings(EvalSettings, QuestionFiles):
    pass


class MmeSettings(YesNoSettings):
    files: Several[Path] = Field(min_length=1, description="MME's folder, or its parquet files.")
    hallucination: bool = option(False, "Only existence, count, position and color.")


class ChairSettings(EvalSettings):
    images: Path = Field(description="Folder of the photos to describe.")
    objects: Several[Path] = Field(
        min_length=1, description="True objects: COCO instances and captions, or lists by image id. Repeatable."
    )
    synonyms: Path = Field(description="CHAIR's synonym list.")
    prompt: str = option(CAPTION_PROMPT, "What the model is asked.", min_length=1, max_length=MAX_PROMPT_CHARACTERS)


class JudgeSettings(Output):
    files: Several[Path] = Field(min_length=2, max_length=2, description="Two answer files: baseline, then method.")
    images: Path = Field(description="Folder of the photos.")
    endpoint: str = Field(description="Base URL of an OpenAI-compatible API. The photos are sent there.")
    judge: str = Field(description="The judge model's name at that endpoint.")
    key_variable: str = option("ICT_JUDGE_KEY", "The environment variable that holds the endpoint's key.")
    parallel: int = option(4, "Requests in flight.", ge=1)


class QuestionSettings(Output):
    images: Path = Field(description="Folder of photos.")
    annotations: Path = Field(description="COCO JSON with their objects.")
    seed: int = option(0, "Seeds the choice of objects.")


class TransferSettings(ModelSettings):
    steering: Name = Field(description="Steering file, shipped name or hub id.")
    out: Path = Field(description="The steering file to write.")
    images: Path | None = option(None, "Unlabelled photos to learn on. Needed when the geometries differ.")
    limit: int | None = option(None, "Use this many photos, drawn by the seed. Default: 250.", ge=1)
    epochs: int = option(2, "Passes of imitation over the photos.", ge=1)
    replace: bool = option(False, "Rename a file made with other settings to NAME.earlier-N, instead of stopping.")


class ReportSettings(Settings):
    folders: Several[Path] = Field(min_length=1, description="Run folders of fit and eval.")
    out: Path = option(
        Path("report.html"), "The page, by default report.html. Its table is written beside it as .csv, .md and .tex."
    )


class DownloadSettings(Settings):
    name: Literal["pope-coco", "pope-aokvqa", "pope-gqa", "repope", "mme", "chair", "calibration"] = Field(
        description="pope-coco, pope-aokvqa, pope-gqa, repope, mme, chair or calibration."
    )
    out: Path = Field(description="The folder to fill.")
    limit: int = option(500, "How many photos chair and calibration draw.", ge=1)
    mirror: str | None = option(None, "Fetch https://HOST/PATH from MIRROR/HOST/PATH.")
    replace: bool = option(False, "Move files that ict did not write, or that have changed, to OUT/earlier.")
