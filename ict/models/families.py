"""How each model family differs from the generic path. A family that is not listed is checked when it loads."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# Chat templates for checkpoints that bring none.
_TEXT = "{% for part in message.content %}{{ part.text }}{% endfor %}"
_VICUNA = (
    "{% for message in messages %}{% if message.role != 'system' %}{{ message.role | upper }}: {% endif %}"
    "{% for part in message.content if part.type == 'image' %}{{ '<image>\n' }}{% endfor %}" + _TEXT + " {% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
_LINES = "{% for message in messages %}" + _TEXT + "{{ '' if loop.last else '\n' }}{% endfor %}"


def _switch_off(option: str) -> Callable[[Any, Any], dict[str, Any]]:
    return lambda config, processor: {option: False}


def _one_cell_grid(config: Any, processor: Any) -> dict[str, Any]:
    """These models always add a grid to the overview. The least they take is a grid of one cell."""
    side = config.vision_config.image_size
    config.image_grid_pinpoints = processor.image_processor.image_grid_pinpoints = [[side, side]]
    return {}


@dataclass(frozen=True)
class Family:
    no_tiles: Callable[[Any, Any], dict[str, Any]] | None = None  # (config, processor) -> its options for one view
    template: str | None = None  # the chat template of a checkpoint that has none
    two_way: bool = False  # image tokens see later image tokens
    reads_question: bool = False  # the image tokens depend on the question, and come first; one photo at most
    counts_photos: bool = False  # a photo is processed differently when its chat has others


FAMILIES = {
    "idefics3": Family(no_tiles=_switch_off("do_image_splitting")),
    "smolvlm": Family(no_tiles=_switch_off("do_image_splitting")),
    "llava": Family(template=_VICUNA),
    "llava_next": Family(no_tiles=_one_cell_grid),
    "llava_onevision": Family(no_tiles=_one_cell_grid, counts_photos=True),
    "instructblip": Family(template=_LINES, reads_question=True),
    "qwen_vl": Family(),
    "qwen2_vl": Family(),
    "qwen2_5_vl": Family(),
    "qwen3_vl": Family(),
    "gemma3": Family(no_tiles=_switch_off("do_pan_and_scan"), two_way=True),
    "internvl": Family(no_tiles=_switch_off("crop_to_patches")),
}
