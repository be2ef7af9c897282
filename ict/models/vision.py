"""The stock vision tower on several photos at once, and what it hands to the decoder for each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ict.errors import IctError
from ict.models.heads import decoder_of

Features = dict[str, Tensor]  # one photo's, as they are cached: see `EncodedImage.of`


@dataclass(frozen=True, eq=False)
class ImageSegment:
    """An unbroken run of image tokens. A photo that is cut into tiles has several, with text between them."""

    embeds: Tensor  # [tokens, hidden]
    positions: NDArray[np.int64]  # [axes, tokens], counted from its start
    span: int  # how far after its start the next token's position lies
    deepstack: Tensor | None = None  # [tokens, layers, hidden], which Qwen3-VL adds to its first layers

    def __len__(self) -> int:
        return len(self.embeds)


@dataclass(frozen=True, eq=False)
class EncodedImage:
    expansion: str  # the text that the processor writes for its placeholder
    segments: list[ImageSegment]

    @classmethod
    def of(cls, features: Features, device: torch.device) -> "EncodedImage":
        embeds, positions = features["embeds"].to(device), features["positions"].numpy()
        deepstack = features["deepstack"].to(device) if "deepstack" in features else None
        segments, start = [], 0
        for length, span in features["segments"].tolist():
            own = slice(start, start := start + length)
            segments.append(
                ImageSegment(embeds[own], positions[:, own], span, None if deepstack is None else deepstack[own])
            )
        return cls(bytes(features["expansion"].tolist()).decode(), segments)


class _ReachedDecoder(Exception):
    """Stops the stock forward pass before the decoder, carrying the decoder's arguments."""


def collate(tensors: Sequence[Tensor]) -> Tensor:
    """One after another along the first axis, with zeros filling the others, as every processor pads."""
    if len({tensor.shape[1:] for tensor in tensors}) == 1:
        return torch.cat(list(tensors))
    shape = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
    batch, start = tensors[0].new_zeros(sum(map(len, tensors)), *shape), 0
    for tensor in tensors:
        batch[start : start + len(tensor), *map(slice, tensor.shape[1:])] = tensor
        start += len(tensor)
    return batch


@torch.no_grad()
def run_vision(model: Any, photos: Sequence[Mapping[str, Any]], device: torch.device) -> list[Features]:
    """From the processor's inputs for each photo. The stock model merges image and text in its own way."""
    inputs = {
        name: collate([photo[name] for photo in photos]).to(device)
        for name, value in photos[0].items()
        if isinstance(value, Tensor)
    }
    inputs["pixel_values"] = inputs["pixel_values"].to(model.get_input_embeddings().weight.dtype)

    def stop(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        raise _ReachedDecoder(kwargs)

    try:
        with decoder_of(model).register_forward_pre_hook(stop, with_kwargs=True, prepend=True):
            type(model).forward(model, **inputs, use_cache=False)  # a compiled `forward` would not see the hook
    except _ReachedDecoder as reached:
        given = reached.args[0]
    else:
        raise IctError("This model is not supported: it does not call its own decoder.")

    rows, length = inputs["input_ids"].shape
    positions = given.get("position_ids")
    if positions is None or positions.ndim < 3:
        positions = torch.arange(length).expand(1, rows, length)
    is_image = inputs["input_ids"].cpu() == model.config.image_token_id
    deepstack = given.get("deepstack_visual_embeds")
    deepstacks = torch.stack(deepstack, 1).split(is_image.sum(1).tolist()) if deepstack else None
    found = []
    for row, photo in enumerate(photos):
        (copies,) = photo["text_replacement_offsets"]
        tokens = is_image[row].nonzero()[:, 0].chunk(len(copies))[0]
        features = _segments(tokens, positions[-3:, row].cpu())
        features["embeds"] = given["inputs_embeds"][row, tokens]
        features["expansion"] = torch.tensor(list(copies[0]["replacement"].encode()), dtype=torch.uint8)
        found.append(features | ({"deepstack": deepstacks[row]} if deepstacks else {}))
    return found


def _segments(tokens: Tensor, positions: Tensor) -> Features:
    """The length and span of each unbroken run among these tokens, and their positions within it."""
    segments, within = [], []
    for run in tokens.tensor_split((tokens.diff() > 1).nonzero()[:, 0] + 1):
        start = positions[:, run].min()
        within.append(positions[:, run] - start)
        segments.append([len(run), int(positions[0, run[-1] + 1] - start)])
    return {"segments": torch.tensor(segments), "positions": torch.cat(within, 1)}


@torch.no_grad()
def run_vit(model: Any, photos: Sequence[Mapping[str, Any]], device: torch.device) -> list[Features]:
    """InstructBLIP's ViT. Its patches become image tokens only once `read_question` knows the question."""
    pixels = collate([photo["pixel_values"] for photo in photos]).to(
        device, next(model.vision_model.parameters()).dtype
    )
    return [
        {
            "embeds": patches.clone(),
            "segments": torch.tensor([[len(patches), 0]]),
            "positions": torch.zeros(1, 0, dtype=torch.long),
            "expansion": torch.zeros(0, dtype=torch.uint8),
        }
        for patches in model.vision_model(pixel_values=pixels).last_hidden_state
    ]


@torch.no_grad()
def read_question(model: Any, tokenizer: Any, patches: Sequence[Tensor], prompts: Sequence[str]) -> list[ImageSegment]:
    """InstructBLIP's image tokens: its Q-Former reads each photo's patches together with the prompt."""
    words = tokenizer(list(prompts), truncation=True, padding=True, padding_side="right", return_tensors="pt")
    words, count = words.to(patches[0].device), model.query_tokens.shape[1]
    read = model.qformer(
        input_ids=words["input_ids"],
        attention_mask=torch.nn.functional.pad(words["attention_mask"], (count, 0), value=1),
        query_embeds=model.query_tokens.expand(len(prompts), -1, -1),
        encoder_hidden_states=torch.stack(list(patches)),
    )[0]
    embeds = model.language_projection(read[:, :count].to(model.language_projection.weight.dtype))
    return [ImageSegment(one.to(patches[0].device), np.arange(count)[None], count) for one in embeds]
