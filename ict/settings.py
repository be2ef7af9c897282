"""Options are defined once, as fields of these models. The command line, recipes and the Python API all fill them.

A method's own options stand in its file, and so do a benchmark's.
"""

import os
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationError,
    field_validator,
    model_validator,
)

from ict.errors import refuse

MAX_PROMPT_CHARACTERS = 8_000
YES_NO_SUFFIX = " Please answer yes or no."
OPEN_TOKENS, YES_NO_TOKENS = 512, 32
CAPTION_PROMPT = "Please describe this image in detail."


def _name(value: Any) -> Any:
    if isinstance(value, int | float | list | dict):
        raise ValueError("must be a name or a path")
    return os.path.expanduser(value) if isinstance(value, str | Path) else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | Path) else value


def host_of(url: str | None) -> str | None:
    """All that is recorded of an endpoint, since the rest of a URL may hold a key."""
    return url and urlsplit(url).netloc.rpartition("@")[2]


def _web_address(url: str) -> str:
    if urlsplit(url).scheme not in ("http", "https") or not urlsplit(url).hostname:
        raise ValueError("must be a URL such as http://localhost:8080/v1")
    return url


def _text(value: Any) -> str | None:
    return value if value is None else str(getattr(value, "name", value))


_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "auto": None}
Dtype = Annotated[
    Literal["float32", "float16", "bfloat16"] | None,
    BeforeValidator(lambda name: name and _DTYPES.get(str(name), str(name).removeprefix("torch."))),
]
Name = Annotated[str | None, BeforeValidator(_name)]
NameOrObject = Annotated[Any, BeforeValidator(_name), PlainSerializer(_text, when_used="json")]
Endpoint = Annotated[str, AfterValidator(_web_address), PlainSerializer(host_of, when_used="json")]
type Several[T] = Annotated[tuple[T, ...], BeforeValidator(_listed)]
Part = Literal["refined", "ict", "image", "object", "random-heads", "random-directions", "none"]
Threshold = Literal["cautious", "balanced"]
ServingEngine = Literal["transformers", "vllm", "sglang", "llama.cpp"]


def option(default: Any, help: str, **limits: Any) -> Any:
    return Field(default, description=help, **limits)


def python_option(default: Any, help: str) -> Any:
    """An option that the command line does not have."""
    return Field(default, description=help, json_schema_extra={"python_only": True})


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @field_validator("*")
    @classmethod
    def _expand_home(cls, value: Any) -> Any:
        """A shell does this for a command, but nothing does for a recipe or for Python."""
        if isinstance(value, tuple):
            return tuple(map(cls._expand_home, value))
        return Path(os.path.expanduser(value)) if isinstance(value, Path) else value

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
        refuse(f"Fix {where}:", problems)
        raise AssertionError("a validation error names at least one problem")

    def only[S: "Settings"](self, group: type[S], **changes: Any) -> S:
        """The options that `group` defines, as a value of that class."""
        return group.model_construct(**{name: getattr(self, name) for name in group.model_fields} | changes)


class ModelSettings(Settings):
    model: NameOrObject = option(None, "Hub id or folder of the vision-language model. In Python, also a loaded one.")
    dtype: Dtype = option(None, "float32, float16 or bfloat16. Default: the fastest that the device has.")
    device: str | None = option(None, "cpu, cuda:1 and so on; auto spreads the model over all GPUs.")
    tiles: bool | None = option(None, "--no-tiles gives one view of the photo to models that cut it into tiles.")
    allow_pickle: bool = option(False, "Read weights that come only as .bin files, such as the original Qwen-VL's.")
    compile: bool | None = option(None, "Compile the decoding step. Default: on CUDA, once a run is long enough.")


class PromptSettings(Settings):
    system: str | None = option(
        None, "A system prompt before every question. Default: the steering's.", max_length=MAX_PROMPT_CHARACTERS
    )
    seed: int = option(0, "Seeds noise, splits and sampling.", ge=0, lt=2**32)


class StrengthSettings(Settings):
    strength: float = option(1.0, "A factor on the steering's shifts and gains.")
    threshold: Threshold | None = option(
        None,
        "cautious (the default) says no more false yeses than the unsteered model; balanced says yes more often. "
        "A steering that has one threshold only is applied as it is.",
    )


class TileSampleSettings(Settings):
    tiled_photos: int = option(8, "How many photos are also tried with tiles, which costs far more.", ge=0)


class Output(Settings):
    out: Path = Field(description="The run folder.")
    replace: bool = option(False, "Move results made with other settings to OUT/earlier, instead of stopping.")


class PairSettings(Settings):
    images: Several[Path] = option((), "Folder of calibration photos; subfolders are searched. Repeatable.")
    annotations: Several[Path] = option(
        (),
        "Labels: COCO JSON, a YOLO folder or its data.yaml, a table of photos and their objects, or rows of image, "
        "question and answer. Repeatable. Without any, a detector labels the photos.",
    )
    limit: int | None = option(None, "Use this many photos, drawn by the seed.", ge=1)
    held_out: float = option(0.25, "The share of the photos that is kept for choosing and for the gate.", gt=0, lt=1)
    detector: Name = option(
        None,
        "Any zero-shot detector of transformers. Beside --annotations, it finds the boxes and names that they lack. "
        "Default without them: IDEA-Research/grounding-dino-tiny.",
    )
    vocabulary: Path | None = option(None, "Object names for the detector, one a line. Default: 158 everyday ones.")
    present_above: float | None = option(None, "Detector score from which an object is present.", gt=0, le=1)
    absent_below: float | None = option(None, "Detector score under which an object is absent.", gt=0, le=1)
    noise_steps: int = option(999, "Diffusion steps of the untrusted views.", ge=1, le=999)
    suffix: str = option(YES_NO_SUFFIX, "Appended to each question exactly as given.", max_length=MAX_PROMPT_CHARACTERS)

    def model_post_init(self, context: Any) -> None:
        if not (self.images or self.annotations):
            raise ValueError("images: name a folder of photos with --images")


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
    epochs: int = option(4, "Passes of refinement over the photos, at most. With --start, it may be 0.", ge=0)

    @property
    def refining(self) -> bool:
        """Refined shifts would take the place of those that the user just specified."""
        by_hand = (self.k, self.alpha, self.beta, self.positions) != (None,) * 4
        return not by_hand if self.refine is None else self.refine


class RefineSettings(TileSampleSettings):
    learn: Literal["gains", "both"] | None = option(
        None, "Learn gains alone, or both shifts and gains. Default: both where every serving engine reads shifts."
    )
    start: NameOrObject = option(None, "A steering to refine further. Photos that it has seen are not held out.")
    start_strength: float = option(1.0, "A factor on the steering of --start.")


class FitSettings(Output, RefineSettings, ProbeSettings, PairSettings, PromptSettings, ModelSettings):
    @model_validator(mode="after")
    def _start_fits(self) -> Self:
        if self.start is None and (self.epochs == 0 or self.start_strength != 1):
            raise ValueError(f"{'start_strength' if self.epochs else 'epochs of 0'} needs a steering as start")
        if self.start is not None and not self.refining:
            raise ValueError("start needs refine")
        return self


class BuildQuestionsSettings(Output):
    images: Several[Path] = option((), "Folder of photos. Repeatable. A YOLO dataset brings its own.")
    annotations: Several[Path] = Field(
        min_length=1, description="Their labels, in any form that fit takes. Repeatable."
    )
    seed: int = option(0, "Seeds the choice of objects.")


class GivenSteering(StrengthSettings):
    steering: NameOrObject = Field(description="Steering file, run folder, shipped name or hub id; or a Steering.")


class CheckSettings(TileSampleSettings, GivenSteering, PromptSettings, ModelSettings):
    images: Several[Path] = Field(min_length=1, description="Folder of photos. Repeatable.")
    annotations: Several[Path] = option(
        (), "Their labels, in any form that fit takes. They add objects, counts, colours and captions. Repeatable."
    )
    limit: int = option(48, "Use this many photos, drawn by the seed.", ge=1)
    out: Path | None = option(None, "A folder for check.json, in which an interrupted check resumes.")
    replace: bool = option(False, "Move results made with other settings to OUT/earlier, instead of stopping.")


class TransferSettings(TileSampleSettings, GivenSteering, PromptSettings, ModelSettings):
    out: Path = Field(description="The steering file to write.")
    images: Path | None = option(None, "Unlabelled photos to learn on. Needed when the geometries differ.")
    limit: int | None = option(None, "Use this many photos, drawn by the seed. Default: 250.", ge=1)
    epochs: int = option(2, "Passes of imitation over the photos.", ge=1)
    replace: bool = option(False, "Rename a file made with other settings to NAME.earlier-N, instead of stopping.")


class ExportSettings(GivenSteering):
    out: Path = Field(description="A new or empty folder for the checkpoint.")
    model: NameOrObject = option(None, "Where the steering's model is, if it has moved.")
    engine: Several[ServingEngine] = option(
        (), "Where it must run: transformers, vllm, sglang or llama.cpp. Repeatable. Default: in all four."
    )
    tiles: bool = option(True, "--no-tiles sets the exported processor to one view of each photo.")
    replace: bool = option(False, "Rename a folder that is in the way to NAME.earlier-N, instead of stopping.")


class ReportSettings(Settings):
    folders: Several[Path] = Field(min_length=1, description="Run folders of fit and eval.")
    out: Path = option(
        Path("report.html"), "The page, by default report.html. Its table is written beside it as .csv, .md and .tex."
    )
    replace: bool = option(False, "Move files of those names that ict did not write to earlier/, instead of stopping.")


class DownloadSettings(Settings):
    name: Literal["pope-coco", "pope-aokvqa", "pope-gqa", "repope", "mme", "chair", "calibration"] = Field(
        description="pope-coco, pope-aokvqa, pope-gqa, repope, mme, chair or calibration."
    )
    out: Path = Field(description="The folder to fill.")
    limit: int = option(500, "How many photos chair and calibration draw.", ge=1)
    mirror: str | None = option(None, "Fetch https://HOST/PATH from MIRROR/HOST/PATH.")
    replace: bool = option(False, "Move files that ict did not write, or that have changed, to OUT/earlier.")
