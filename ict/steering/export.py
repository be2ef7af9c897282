"""Writing a steered checkpoint that stock transformers and serving engines can read."""

import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from ict.errors import IctError, missing_extra
from ict.models.families import FAMILIES
from ict.models.heads import Shift
from ict.models.loading import cannot_load, revision_of
from ict.models.signature import describe, short_name
from ict.runs.files import read_json, write_json, write_text
from ict.settings import ServingEngine
from ict.steering.artifact import Steering
from ict.steering.fold import Plan, fold, plan_fold
from ict.steering.hooks import as_shift, check_finite
from ict.steering.staging import check_destination, staged

CONFIG, INDEX, NOTE = "config.json", "model.safetensors.index.json", "STEERING.md"
ATTENTION = re.compile(r"layers\.(\d+)\.self_attn\.([qkvo]_proj\.(?:weight|bias))")
WEIGHTS = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|gguf|onnx|onnx_data)(\.index\.json)?")
DOWNLOADED = ["*.json", "*.jinja", "*.txt", "*.model", "model*.safetensors", "LICENSE*", "NOTICE*", "README.md"]


class Source:
    """A checkpoint's files. Tensors are read when they are asked for."""

    def __init__(self, name: str) -> None:
        if not name:
            raise IctError("This steering does not say where its model is. Name it with --model.")
        revision_of(name)
        folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=DOWNLOADED))
        self.folder = folder.resolve()
        if read_json(folder / CONFIG).get("model_type") == "qwen":
            raise IctError("The original Qwen-VL has no architecture in stock transformers, so it cannot be exported.")
        self.config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if getattr(self.config, "quantization_config", None):
            raise IctError("Quantised weights cannot take a steering. Export the full model, then quantise that.")
        self.index = read_json(folder / INDEX) if (folder / INDEX).exists() else None
        self.shards = sorted(set(self.index["weight_map"].values())) if self.index else ["model.safetensors"]
        if not all(Path(shard).name == shard and (folder / shard).is_file() for shard in self.shards):
            raise IctError(f"{folder} does not hold its weights as safetensors files.")
        self.files = {shard: safe_open(folder / shard, "pt") for shard in self.shards}
        self.shard_of = {key: shard for shard, file in self.files.items() for key in file.keys()}  # noqa: SIM118
        self.attention: dict[int, dict[str, str]] = {}  # layer -> a name such as "o_proj.weight" -> its key
        for key in self.shard_of:
            if match := ATTENTION.fullmatch(short_name(key)):
                self.attention.setdefault(int(match[1]), {})[match[2]] = key

    def read(self, key: str) -> Tensor:
        return self.files[self.shard_of[key]].get_tensor(key)

    def other_files(self, folder: Path) -> Iterator[Path]:
        """All but weights, which in another format would be unsteered; folders of weights; and hidden folders."""
        for path in sorted(folder.iterdir()):
            if path.is_file() and not WEIGHTS.fullmatch(path.name):
                yield path.relative_to(self.folder)
            elif path.is_dir() and not path.is_symlink() and not path.name.startswith("."):
                holds_weights = any(WEIGHTS.fullmatch(below.name) for below in path.rglob("*"))
                if not holds_weights:
                    yield from self.other_files(path)


def export(
    steering: Steering,
    out: Path,
    model: str | None = None,
    engines: Sequence[ServingEngine] = (),
    tiles: bool = True,
    replace: bool = False,
) -> Path:
    """Write a copy of the steering's model with the steering folded into its attention weights."""
    if steering.card.positions != "all":
        raise IctError(
            "This steering acts at answer positions only, while a bias acts at every position, so it cannot be "
            "folded exactly. Export a refined steering, or fit with --positions all."
        )
    if steering.residual() is not None:
        raise IctError(
            "This steering acts on the residual stream, which has no weight to fold it into, so it cannot be exported. "
            "Use `steering.apply`, or steer the attention heads instead."
        )
    destination, name = Path(out).resolve(), str(model or steering.card.target.model)
    check_destination(destination, replace)
    try:
        source = Source(name)
        with torch.device("meta"):
            skeleton = AutoModelForImageTextToText.from_config(source.config, trust_remote_code=False)
    except IctError:
        raise
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise cannot_load(name, error) from error
    if source.folder.is_relative_to(destination):
        raise IctError(f"{out} holds the source model. Choose another --out.")
    found = describe(skeleton, ((key, source.read(key)) for key in source.shard_of))
    steering.card.target.check(found)
    if not all("o_proj.weight" in source.attention.get(layer, ()) for layer in range(found.geometry[0])):
        raise IctError(f"{source.folder} does not name its attention weights layers.N.self_attn.o_proj and so on.")
    shift = as_shift(steering)
    plan = plan_fold(source.config.get_text_config(), shift, engines)
    edited = _edited_files(source, steering, plan, {} if tiles else _no_tiles(source, engines))
    copied = list(source.other_files(source.folder))

    try:
        with staged(destination, replace, last=CONFIG) as folder:
            index = _write_weights(source, shift, plan, getattr(torch, found.dtype), folder)
            for file in copied:
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source.folder / file, folder / file)
            for file_name, content in (edited | index).items():
                write_json(folder / file_name, content)
            write_text(folder / NOTE, _note(steering, tiles))
            for kept in (*copied, *source.shards, *index):
                shutil.copymode(source.folder / kept, folder / kept)
    except (OSError, SafetensorError) as error:
        raise IctError(f"Cannot write {out}: {error}") from error
    return Path(out)


def _write_weights(source: Source, shift: Shift, plan: Plan, dtype: torch.dtype, folder: Path) -> dict[str, Any]:
    """Write the shards one at a time. Returns the content of their index by its name, if there is one."""
    placed: dict[str, str] = {}
    size = 0
    for shard in source.shards:
        tensors = load_file(source.folder / shard)
        changed = {}
        for layer, keys in source.attention.items():
            if layer >= len(shift.add) or not any(key in tensors for key in keys.values()):
                continue
            weights = {name: source.read(key) for name, key in keys.items()}
            gain = None if shift.gain is None else shift.gain[layer]
            for name, tensor in fold(weights, shift.add[layer], gain, plan).items():
                key = keys["o_proj.weight"].removesuffix("o_proj.weight") + name
                home = keys.get(name) or keys[name.replace("bias", "weight")]  # a new bias goes beside its weight
                if home in tensors:
                    check_finite(tensor, dtype)
                    changed[key] = tensor.contiguous()
        tensors |= changed
        if changed:
            save_file(tensors, folder / shard, source.files[shard].metadata())
        else:
            shutil.copyfile(source.folder / shard, folder / shard)
        placed |= dict.fromkeys(tensors, shard)
        size += sum(tensor.nbytes for tensor in tensors.values())
    if not source.index:
        return {}
    metadata = source.index.get("metadata", {}) | {"total_size": size}
    return {INDEX: source.index | {"metadata": metadata, "weight_map": placed}}


def _edited_files(source: Source, steering: Steering, plan: Plan, one_view: dict[str, Any]) -> dict[str, Any]:
    """The JSON files that differ from the source's, each in the keys that must.

    `one_view` are the image processor's settings that turn tiles off, if that is wanted.
    """
    config = read_json(source.folder / CONFIG)
    edited = {}
    if plan.carrier:
        config.get("text_config", config).update(plan.switches)
        config.update({key: value for key, value in plan.switches.items() if key in config})  # some hold both
        config["ict_steering"] = steering.effect_digest  # so that it is not steered twice
        edited[CONFIG] = config
    if one_view:
        if "image_grid_pinpoints" in one_view:  # the model lays the tiles out by its own copy
            edited[CONFIG] = config | {"image_grid_pinpoints": one_view["image_grid_pinpoints"]}
        for name in ("preprocessor_config.json", "processor_config.json"):
            content = read_json(source.folder / name) if (source.folder / name).is_file() else {}
            if settings := content if name == "preprocessor_config.json" else content.get("image_processor"):
                settings.update(one_view)
                edited[name] = content
    return edited


def _no_tiles(source: Source, engines: Sequence[ServingEngine]) -> dict[str, Any]:
    """The image processor's settings for one view of a photo."""
    family = FAMILIES.get(source.config.model_type)
    if family is None:
        raise IctError(f"ict does not know how a {source.config.model_type} cuts photos. Leave out --no-tiles.")
    if family.no_tiles is None:
        return {}
    try:
        processor = AutoProcessor.from_pretrained(source.folder, trust_remote_code=False)
    except ImportError as error:
        raise missing_extra("families", "This model's processor") from error
    except (OSError, ValueError) as error:
        raise cannot_load(str(source.folder), error) from error
    options = dict(family.no_tiles(source.config, processor))
    if grid := getattr(processor.image_processor, "image_grid_pinpoints", None):
        options["image_grid_pinpoints"] = grid
    if "do_image_splitting" in options and "llama.cpp" in engines:
        # It ignores that switch, and cuts photos by this size. In transformers, the size changes the pixels slightly.
        options["size"] = dict(processor.image_processor.max_image_size)
    if "crop_to_patches" in options:  # InternVL's processor overrides the stored switch, but not the count
        options |= {"min_patches": 1, "max_patches": 1}
    return options


def _note(steering: Steering, tiles: bool) -> str:
    card = steering.card
    name = Path(card.target.model).name if Path(card.target.model).is_absolute() else card.target.model
    lines = [
        f"# `{name}` with the steering `{card.name or card.method}` folded in by ict",
        "",
        f"The steering's digest is `{steering.effect_digest}`, at strength {card.origin.get('strength', 1):g}"
        + (f" and the {card.threshold} threshold." if card.threshold else "."),
        f"It was made for use {'with' if card.target.tiles else 'without'} image tiles.",
        "The decoder's attention projections differ from the source's, whose licence applies.",
        "The processor is set not to cut photos into tiles." if tiles is False else "The processor is the source's.",
        "Load it with `AutoModelForImageTextToText` and `AutoProcessor`; ict is not needed.",
    ]
    return "\n".join(lines) + "\n"
