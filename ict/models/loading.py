"""Choosing device and dtype, naming a checkpoint's exact weights, and loading them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import AutoModelForImageTextToText, AutoProcessor, PreTrainedConfig
from transformers.utils import cached_file

from ict.errors import IctError, missing_extra
from ict.models import cpu
from ict.runs import workers
from ict.runs.files import digest

# Checkpoints in their authors' own layout, which stock transformers cannot read, and their converted copies.
CONVERTED = {
    r"llava-v1\.5-(\d+b)": r"llava-hf/llava-1.5-\1-hf",
    r"(llava-v1\.6-[\w-]+)": r"llava-hf/\1-hf",
    r"(llava-onevision-qwen2-[\w.]+-(?:ov|si))": r"llava-hf/\1-hf",
    r"(InternVL3(?:_5)?-\d+B)": r"OpenGVLab/\1-hf",
}


def pick_device(name: str | None) -> torch.device:
    if name is None or name == "auto":
        if workers.count() > 1:
            return workers.state().device
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise IctError(f"The device {name!r} cannot be used: {str(error).splitlines()[0]}") from error


def pick_dtype(name: str | None, device: torch.device) -> torch.dtype:
    if name:
        return getattr(torch, name)
    if device.type == "cpu":
        return torch.bfloat16 if cpu.has_bfloat16() else torch.float32
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float16


def cannot_load(name: str, error: Exception) -> IctError:
    reason = str(error).strip().partition("\n")[0]
    for pattern, converted in CONVERTED.items():
        if (match := re.fullmatch(pattern, Path(name).name)) and not name.endswith("-hf"):
            return IctError(
                f"Cannot load the model {name!r}: stock transformers does not read its authors' layout. "
                f"Use the converted copy, {match.expand(converted)}. {reason}"
            )
    return IctError(f"Cannot load the model {name!r}. Check its hub id or folder, and the connection. {reason}")


def revision_of(name: str, config: str = "config.json") -> str:
    """A hub model's commit. For a folder, a hash of its files' names, sizes and times."""
    if Path(name).is_dir():
        if not Path(name, config).is_file():
            raise IctError(f"{name} is not a model folder: it has no {config}.")
        files = sorted(path for path in Path(name).glob("*" if config == "config.json" else "**/*") if path.is_file())
        return digest([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files])
    try:
        return Path(cached_file(name, config) or "").parent.name
    except (OSError, ValueError) as error:
        raise cannot_load(name, error) from error


@contextmanager
def no_progress_bars() -> Iterator[None]:
    """Hide transformers' bars for one block, without touching its global switch."""
    earlier = transformers.logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(earlier)


def load_checked(name: str, allow_pickle: bool, dtype: torch.dtype, device_map: Any) -> tuple[Any, Any]:
    """`load_pretrained`, with every failure as a clear error."""
    try:
        with no_progress_bars():
            return load_pretrained(name, allow_pickle, dtype=dtype, device_map=device_map)
    except ImportError as error:
        if "torchvision" not in str(error).lower():
            raise cannot_load(name, error) from error
        raise missing_extra("families", "This model's processor") from error
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise cannot_load(name, error) from error


def load_pretrained(name: str, allow_pickle: bool = False, **options: Any) -> tuple[Any, Any]:
    """A model and its processor, with no remote code. The options go to `from_pretrained`."""
    use_safetensors = None if allow_pickle else True
    if PreTrainedConfig.get_config_dict(name)[0].get("model_type") == "qwen":
        from ict.models.qwen_vl import load_qwen_vl

        model, processor, found = load_qwen_vl(name, use_safetensors, **options)
    else:
        processor = AutoProcessor.from_pretrained(name, trust_remote_code=False)
        model, found = AutoModelForImageTextToText.from_pretrained(
            name, trust_remote_code=False, use_safetensors=use_safetensors, output_loading_info=True, **options
        )
    if found["missing_keys"]:
        raise IctError(f"Its files lack {len(found['missing_keys'])} weights, such as {min(found['missing_keys'])}.")
    return model, processor
