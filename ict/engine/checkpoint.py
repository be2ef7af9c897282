"""A model by name or as the caller loaded it, and all that decides its answers."""

import uuid
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from ict.data.chats import Chat
from ict.data.photos import Photo
from ict.data.views import View
from ict.engine.runner import GRIDS, Engine
from ict.engine.tree import Query
from ict.errors import IctError
from ict.models.families import FAMILIES
from ict.models.heads import Shift, at_heads, head_sites
from ict.models.loading import load_checked, pick_device, pick_dtype, revision_of
from ict.models.prompts import SAMPLE
from ict.models.state import has_hooks, state_digest
from ict.runs.files import digest
from ict.runs.folder import version
from ict.settings import ModelSettings


class Checkpoint:
    """A named model's weights are read when `engine` is first used, so a finished stage costs no loading."""

    def __init__(self, settings: ModelSettings, processor: Any = None) -> None:
        """With a `processor`, `settings.model` is a transformers model."""
        self.settings = settings
        self._as_named: str | None = None  # the state of the weights that its name stands for
        if processor is not None:
            self._adopt(settings.model, processor)
            return
        name = settings.model
        if not name:
            raise IctError("Name a model with --model, or a steering file with --steering.")
        if not isinstance(name, str):
            raise IctError("`model` must be a hub id, a folder, or the result of `ict.load(model, processor)`.")
        self.name = str(Path(name).resolve()) if Path(name).is_dir() else name
        self.revision, self.tiles = revision_of(self.name), settings.tiles is not False
        self.device = pick_device(settings.device)
        self.dtype = pick_dtype(settings.dtype, self.device)

    @staticmethod
    def of(settings: ModelSettings) -> "Checkpoint":
        """The loaded model that the settings hold, or the one that they name."""
        loaded = settings.model
        if not isinstance(loaded, Checkpoint):
            return Checkpoint(settings)
        loaded.check_options(settings)
        return loaded

    def _adopt(self, model: Any, processor: Any) -> None:
        if not (hasattr(model, "get_decoder") and hasattr(processor, "image_processor")):
            raise IctError("`ict.load(model, processor)` takes a vision-language model and its AutoProcessor.")
        if any(config.is_prompt_learning for config in getattr(model, "peft_config", {}).values()):
            raise IctError("Adapters that add virtual tokens (prompt or prefix tuning) are not supported.")
        model = getattr(model, "_orig_mod", model)  # of torch.compile
        model = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT's layers stay in place
        if self.settings.tiles is False and len(getattr(model.config, GRIDS, ())) > 1:
            raise IctError(
                "tiles=False would change this model and its processor for your own code too. Load it by name, "
                f"or set `{GRIDS}` to one cell in both yourself."
            )
        self.engine = self._engine(model, processor)
        self.name, self.revision = model.config.name_or_path, getattr(model.config, "_commit_hash", None) or ""
        self.tiles = self.settings.tiles is not False and getattr(processor.image_processor, "do_image_splitting", True)
        self.device, self.dtype = self.engine.device, self.engine.dtype
        self.check_options(self.settings)

    def check_options(self, settings: ModelSettings) -> None:
        """Options cannot change a model that is loaded, so they must agree with it."""
        disagree = {
            "dtype": settings.dtype and getattr(torch, settings.dtype) != self.dtype,
            "device": settings.device not in (None, "auto") and pick_device(settings.device) != self.device,
            "tiles": settings.tiles not in (None, self.tiles),
        }
        if settings.compile not in (None, self.settings.compile):
            raise IctError("A loaded model keeps its own `compile`. Pass it to `ict.load` instead.")
        for name in (name for name, differs in disagree.items() if differs):
            raise IctError(f"The loaded model has {name}={getattr(self, name)}. Leave `{name}` out, or load it again.")

    @cached_property
    def engine(self) -> Engine:
        device_map = "auto" if self.settings.device == "auto" else self.device
        engine = self._engine(*load_checked(self.name, self.settings.allow_pickle, self.dtype, device_map))
        self._as_named = self._state(engine)
        return engine

    @property
    def model(self) -> Any:
        """The stock transformers model."""
        return self.engine.model

    @property
    def processor(self) -> Any:
        return self.engine.format.processor

    def inputs(self, photo: Photo, question: str, answer: str | None = None) -> dict[str, Any]:
        """The stock model's inputs for a question about a photo, and for the start of its answer if one is given."""
        turns = (("user", (None, question)), *([("assistant", (answer,))] if answer else []))
        prompts = self.engine.format
        text, options = prompts.text(turns), self.engine.encoder.options
        start = prompts.lacks_start(text)
        inputs = self.processor(
            images=[photo.open()], text=[text], add_special_tokens=start, return_tensors="pt", **options
        )
        return dict(inputs.to(self.device, dtype=self.dtype))

    def _engine(self, model: Any, processor: Any) -> Engine:
        tiles = self.settings.tiles is not False
        engine = Engine(model, processor, tiles, self.settings.compile)
        if model.config.model_type not in FAMILIES:
            check_against_stock(engine, tiles)
        return engine

    @staticmethod
    def _state(engine: Engine) -> str:
        if has_hooks(engine.model.modules()):
            return f"hooked-{uuid.uuid4().hex}"  # what a hook does cannot be known, so nothing is resumed under one
        processor = engine.format.processor
        settings = [processor.image_processor.to_dict(), processor.chat_template, engine.model.config.to_json_string()]
        return digest(state_digest(engine.model.modules()), settings, sorted(engine.format.stop))

    @property
    def identity(self) -> dict[str, Any]:
        """A model that is not as its name says (with an adapter, say) also counts by its state."""
        dtype = str(self.dtype).removeprefix("torch.")
        named = {"model": self.name, "revision": self.revision, "dtype": dtype, "tiles": self.tiles}
        state = self._state(self.engine) if "engine" in vars(self) else None
        return named if state == self._as_named else named | {"weights or hooks": state}

    @property
    def runtime(self) -> list[str]:
        """What else can change an answer. Work in progress is not resumed across these."""
        return [self.device.type, *map(version, ("torch", "transformers"))]


@torch.no_grad()
def check_against_stock(engine: Engine, tiles: bool) -> None:
    """A family that is not listed is used only if the engine reproduces the stock model's steered logits."""
    model = engine.model
    refusal = f"The model type {model.config.model_type!r} is not supported"
    if not tiles:
        raise IctError(f"{refusal} with --no-tiles: ict does not know how its processor cuts photos.")
    image = Image.effect_mandelbrot((320, 240), (-2, -1, 1, 1), 50).convert("RGB")
    gain = torch.linspace(-0.5, 0.5, engine.geometry[1] * engine.geometry[2]).expand(engine.geometry[0], -1)
    shift = Shift(0.1 * gain, gain)
    chats = [Chat.about(View(Photo.from_image(image)), question) for question in ("Describe it.", SAMPLE)]
    try:
        inputs = engine.encoder.process(image)
        inputs.pop("text_replacement_offsets")
        with at_heads(head_sites(model), shift.edit()):
            stock = model(**inputs.to(engine.device, dtype=engine.dtype)).logits[0, -1].float()
        (prompts,) = engine.prompts([chats])
        ours = engine.logits(engine.last_hidden([Query(prompts[chat], shift) for chat in chats]))[1]
    except (RuntimeError, TypeError, AttributeError, KeyError, IndexError) as error:
        raise IctError(f"{refusal}: its decoder cannot be driven on its own ({error}).") from error
    tolerance = 1e-3 if engine.dtype == torch.float32 else 5e-2
    if not (ours - stock).norm() <= tolerance * stock.norm():
        raise IctError(f"{refusal}: behind a shared image prefix, its logits differ from the stock model's.")
