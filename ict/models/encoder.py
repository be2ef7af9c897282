"""From chats to prompts of text tokens and image segments. Photos are loaded ahead, and encoded in batches."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Any

import torch
from PIL import Image

from ict.data.chats import Chat
from ict.data.views import View
from ict.errors import IctError
from ict.models import cpu
from ict.models.distort import render
from ict.models.feature_cache import FeatureCache
from ict.models.heads import decoder_of
from ict.models.prompts import PromptFormat, outline
from ict.models.state import evaluating, has_hooks, replaced, state_digest
from ict.models.vision import EncodedImage, Features, ImageSegment, read_question, run_vision, run_vit
from ict.runs.folder import version

Prompt = tuple[int | ImageSegment, ...]
QFORMER_BATCH = 32


@dataclass(frozen=True)
class _Wanted:
    view: View
    copies: int  # 2 where the processor must treat the photo as one of several

    @property
    def key(self) -> list[Any]:
        return [self.view.content, self.copies]


@dataclass
class _Loaded:
    wanted: _Wanted
    features: Features | None = None  # from the cache, or once the vision tower has run
    inputs: Any = None  # the processor's


def prefetch[T, R](work: Callable[[T], R], items: Iterable[T], threads: int, ahead: int) -> Iterator[R]:
    """`map`, with threads working this far ahead of the caller."""
    with ThreadPoolExecutor(threads, initializer=cpu.use_one_thread) as pool:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


class Encoder:
    def __init__(self, model: Any, prompts: PromptFormat, options: dict[str, Any]) -> None:
        """`options` go to the processor."""
        self.model, self.format, self.options = model, prompts, options
        self.lock = threading.RLock()  # held while the model runs
        self.family, self.device = prompts.family, model.get_input_embeddings().weight.device
        self.max_pixels = 2**22 if self.device.type == "cpu" else 2**25  # values in one pass of the vision tower
        self.threads = 1 if self.device.type == "cpu" else min(8, os.cpu_count() or 1)
        self._samples = {copies: prompts.sample(photos=copies) for copies in (1, 2)[: 1 + self.family.counts_photos]}

    def process(self, image: Image.Image, copies: int = 1) -> Any:
        """The stock processor's inputs for the image and a sample question."""
        text = self._samples[copies]
        return self.format.processor(
            images=[[image] * copies] if copies > 1 else [image],
            text=[text],
            add_special_tokens=self.format.lacks_start(text),
            return_tensors="pt",
            **self.options,
            **({} if self.family.reads_question else {"return_text_replacement_offsets": True}),
        )

    def prompts(self, batches: Iterable[Sequence[Chat]]) -> Iterator[dict[Chat, Prompt]]:
        """Each batch's prompts. Chats of a batch that show the same view share its segments."""
        plans = [{chat: self._wanted(chat) for chat in batch} for batch in batches]
        distinct = [list(dict.fromkeys(one for wanted in plan.values() for one in wanted)) for plan in plans]
        encoded = self._encode(one for wanted in distinct for one in wanted)
        for plan, wanted in zip(plans, distinct, strict=True):
            images = {one: next(encoded) for one in wanted}
            shown = {chat: [images[one] for one in plan[chat]] for chat in plan}
            if self.family.reads_question:
                yield self._read_questions(shown)
            else:
                yield {chat: self._prompt(chat, shown[chat]) for chat in shown}

    def _wanted(self, chat: Chat) -> list[_Wanted]:
        views = chat.views
        if self.family.reads_question and len(views) > 1:
            raise IctError(f"This model takes one photo in a conversation, and was given {len(views)}.")
        return [_Wanted(view, 2 if self.family.counts_photos and len(views) > 1 else 1) for view in views]

    def _prompt(self, chat: Chat, images: list[EncodedImage]) -> Prompt:
        """The chat's tokens, with each run of image tokens replaced by its segment."""
        tokens = self.format.tokens(outline(chat), tuple(image.expansion for image in images))
        segments = deque(segment for image in images for segment in image.segments)
        prompt: list[int | ImageSegment] = []
        index, image_token = 0, self.model.config.image_token_id
        while index < len(tokens):
            if tokens[index] == image_token and segments:
                index += len(segments[0])
                prompt.append(segments.popleft())
            else:
                prompt.append(tokens[index])
                index += 1
        if segments:
            raise IctError("This model's chat template leaves out a photo. Put photos in the user's messages.")
        return tuple(prompt)

    def _read_questions(self, shown: dict[Chat, list[EncodedImage]]) -> dict[Chat, Prompt]:
        prompts: dict[Chat, Prompt] = {chat: self.format.tokens(outline(chat)) for chat in shown}
        for chats in batched((chat for chat in shown if shown[chat]), QFORMER_BATCH):
            patches = [shown[chat][0].segments[0].embeds for chat in chats]
            texts = [self.format.text(outline(chat)) for chat in chats]
            with self.lock, replaced(evaluating(self.model)):
                segments = read_question(self.model, self.format.processor.qformer_tokenizer, patches, texts)
            prompts |= {chat: (segment, *prompts[chat]) for chat, segment in zip(chats, segments, strict=True)}
        return prompts

    def _cache(self) -> FeatureCache:
        """Keyed by the weights as they are now. Cached features would skip a hook, so a hook turns the cache off."""
        language = {*decoder_of(self.model).modules(), *self.model.get_output_embeddings().modules(), self.model}
        vision = [module for module in self.model.modules() if module not in language]
        if has_hooks(vision) or any(weight.is_meta for module in vision for weight in module.parameters(False)):
            return FeatureCache(None)
        processor, config = self.format.processor, self.model.config
        settings = [self.options, self._samples, processor.image_processor.to_dict(), type(processor.image_processor)]
        libraries = [self.device.type, *map(version, ("ict", "torch", "transformers"))]
        return FeatureCache([state_digest(vision), config.to_json_string(False), settings, libraries])

    def _encode(self, wanted: Iterable[_Wanted]) -> Iterator[EncodedImage]:
        cache = self._cache()

        def load(one: _Wanted) -> _Loaded:
            if features := cache.get(one.key):
                return _Loaded(one, features)
            return _Loaded(one, inputs=render(one.view, partial(self.process, copies=one.copies)))

        batch: list[_Loaded] = []
        pixels = 0
        for loaded in prefetch(load, wanted, self.threads, 2 * self.threads):
            batch.append(loaded)
            pixels += 0 if loaded.features else loaded.inputs["pixel_values"].numel()
            if not pixels or pixels >= self.max_pixels or len(batch) == 64:
                yield from self._finish(batch, cache)
                batch, pixels = [], 0
        yield from self._finish(batch, cache)

    def _finish(self, batch: list[_Loaded], cache: FeatureCache) -> list[EncodedImage]:
        todo = [loaded for loaded in batch if not loaded.features]
        for loaded, features in zip(todo, self._run([loaded.inputs for loaded in todo]), strict=True):
            cache.put(loaded.wanted.key, features)
            loaded.features = features
        return [EncodedImage.of(loaded.features, self.device) for loaded in batch if loaded.features]

    def _run(self, inputs: list[Any]) -> list[Features]:
        """In one pass, or in halves if memory runs out."""
        if not inputs:
            return []
        try:
            with self.lock, replaced(evaluating(self.model)), cpu.fast_vision(self.model):
                return (run_vit if self.family.reads_question else run_vision)(self.model, inputs, self.device)
        except torch.OutOfMemoryError:
            if len(inputs) == 1:
                raise IctError("Out of memory on a single photo. Try --no-tiles or --device auto.") from None
        self.max_pixels //= 2
        half = len(inputs) // 2
        return self._run(inputs[:half]) + self._run(inputs[half:])
