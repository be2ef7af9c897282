"""What the unsteered model says about each photo. Training holds the steered one near it."""

import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ict.data.coco import Scene
from ict.data.objects import with_article
from ict.data.polling import rng_for
from ict.data.views import View
from ict.decoding.answering import GENERATED_TOGETHER
from ict.decoding.loop import Request, generate
from ict.models.encoder import Prefix
from ict.models.engine import Engine
from ict.models.rows import Row
from ict.runs import journal
from ict.settings import CAPTION_PROMPT, Method

CAPTION_PROMPTS = (CAPTION_PROMPT, CAPTION_PROMPT, "Describe this photo.", "What is in this picture?")
CAPTION_TOKENS, KEPT_TOKENS = 128, 32
COLOURS = ("red", "blue", "green", "yellow", "white", "black", "brown")
PLACES = ("to the left of", "to the right of", "above", "below", "behind")

# A caption's `prompt` and `tokens`, the likeliest `ids` at each with their `log_p`, and `margins` by question.
Anchor = dict[str, Any]
Text = tuple[str, Sequence[int]]  # a prompt, and the tokens of its answer


def read_along(engine: Engine, prefix: Prefix, texts: Sequence[Text]) -> list[Tensor]:
    """For each text, the hidden states that predict its answer's tokens; with no answer, its first token."""
    hidden, prompts = dict[int, Tensor](), [prompt for prompt, _ in texts]
    for done in engine.passes(prefix, prompts, reshape=lambda i, tail: (*tail, *texts[i][1][:-1])):
        hidden |= {i: done.hidden[path[-max(1, len(texts[i][1])) :]] for i, path in done.tree.paths.items()}
    return [hidden[index] for index in range(len(texts))]


def other_questions(scene: Scene, rng: random.Random) -> list[str]:
    """Yes/no questions on count, colour and place, whose answers a gain on presence should not push toward yes."""
    names = list(scene.boxes) or ["object"]
    name, other = rng.sample(names, 2) if len(names) > 1 else (*names, "center")
    return [
        rng.choice([f"Is there just one {name} in the image?", f"Are there {rng.choice(['two', 'three'])} {name}s?"]),
        f"Is there {with_article(rng.choice(COLOURS))} {name} in the image?",
        f"Is the {name} {rng.choice(PLACES)} the {other}?",
    ]


@torch.no_grad()
def anchors(engine: Engine, scenes: Sequence[Scene], suffix: str, seed: int) -> Iterator[Anchor]:
    rngs = [rng_for(scene.photo.name, "anchor", seed) for scene in scenes]
    prefixes = engine.encoder.encode(View(scene.photo) for scene in scenes)
    rows = [Row(prefix, rng.choice(CAPTION_PROMPTS)) for prefix, rng in zip(prefixes, rngs, strict=True)]
    captions = generate(engine, [Request([row]) for row in rows], Method(), None, CAPTION_TOKENS)
    for scene, rng, row, caption in zip(scenes, rngs, rows, captions, strict=True):
        questions = [question + suffix for question in other_questions(scene, rng)]
        texts: list[Text] = [(row.question, caption.tokens), *((question, ()) for question in questions)]
        told, *answers = read_along(engine, row.prefix, texts)
        log_p, ids = engine.logits(told).log_softmax(-1).topk(KEPT_TOKENS)
        yield {
            "prompt": row.question,
            "tokens": caption.tokens,
            "ids": ids.tolist(),
            "log_p": log_p.double().round(decimals=6).tolist(),
            "margins": dict(zip(questions, engine.margin_of(torch.cat(answers)).tolist(), strict=True)),
        }


def in_batches(scenes: Sequence[Scene]) -> dict[str, Sequence[Scene]]:
    """A journal's units of captioning. They are fixed, so a resumed or divided run rounds as an unbroken one does."""
    starts = range(0, len(scenes), GENERATED_TOGETHER)
    return {str(start): scenes[start : start + GENERATED_TOGETHER] for start in starts}


def anchors_by_photo(
    engine: Engine, scenes: Sequence[Scene], suffix: str, seed: int, folder: Path
) -> dict[str, Anchor]:
    def work(todo: list[Sequence[Scene]]) -> Iterator[dict[str, Anchor]]:
        for batch in todo:
            yield dict(zip((scene.photo.digest for scene in batch), anchors(engine, batch, suffix, seed), strict=True))

    done = journal.complete(folder, in_batches(scenes), work, "Captioning")
    return {photo: anchor for batch in done.values() for photo, anchor in batch.items()}
