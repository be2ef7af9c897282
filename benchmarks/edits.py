"""What to learn: gains, shifts and gains, those with gains in the vision tower, or a LoRA. See docs/results.md.

python benchmarks/edits.py runs/artifacts/smolvlm-256m/fit

The folder is that of a finished fit of a SmolVLM without tiles. Each kind of edit starts from zero and sees the same
examples: one pass over 96 of the fit's training photos, without crops. It is measured on the fit's held-out photos.
"""

import argparse
import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from itertools import batched
from pathlib import Path

import numpy as np
import torch

import ict
from ict import fitting
from ict.calibration.split import split_photos
from ict.checking.battery import about_photo
from ict.engine.checkpoint import Checkpoint
from ict.engine.tree import Query
from ict.models.distort import render
from ict.models.heads import Shift, at_heads
from ict.models.vision import ImageSegment
from ict.scoring.intervals import Bootstrap
from ict.scoring.yes_no import Answers
from ict.settings import ModelSettings
from ict.training.refine import Refinement

PHOTOS, VIEWS_PER_STEP, VISION_LAYERS, RANK, LORA_RATE = 96, 2, 3, 8, 1e-3


class Heads:
    def __init__(self, shifts=True):
        self.shifts, self.values = shifts, torch.zeros(1 + shifts, *trainer.spread.shape, requires_grad=True)
        self.parameters, self.rate = [self.values], trainer.config.rate

    def shift(self):
        return Shift(self.values[-1] * trainer.spread * self.shifts, self.values[0])

    def prompts(self, chats):
        return next(engine.prompts([chats]))

    def hooks(self):
        return ExitStack()


class HeadsAndVision(Heads):
    """Also a gain on each coordinate of the heads in the vision tower's last layers."""

    def __init__(self):
        super().__init__()
        self.tower = engine.model.model.vision_model
        self.layers = self.tower.encoder.layers[-VISION_LAYERS:]
        self.gains = torch.zeros(VISION_LAYERS, self.tower.config.hidden_size, requires_grad=True)
        self.parameters.append(self.gains)
        self.unedited = cache(self._before_the_edits)

    @torch.no_grad()
    def _before_the_edits(self, view):
        pixels = render(view, engine.encoder.process)["pixel_values"][0].to(engine.dtype)
        side = pixels.shape[-1] // self.tower.patch_size
        hidden = self.tower.embeddings(pixels, torch.ones(1, side, side, dtype=torch.bool))
        for layer in self.tower.encoder.layers[:-VISION_LAYERS]:
            hidden = layer(hidden, None)
        return hidden

    def _embeds(self, view):
        hidden, sites = self.unedited(view), [layer.self_attn.out_proj for layer in self.layers]
        with at_heads(sites, lambda layer, heads: heads * (1 + self.gains[layer].to(heads))):
            for layer in self.layers:
                hidden = layer(hidden, None)
        return engine.model.model.connector(self.tower.post_layernorm(hidden))[0]

    def prompts(self, chats):
        segments, edited = {}, {}
        for chat, prompt in super().prompts(chats).items():
            places = [place for place, part in enumerate(prompt) if isinstance(part, ImageSegment)]
            parts = list(prompt)
            for place, view in zip(places, chat.views, strict=True):
                if view not in segments:
                    segments[view] = replace(prompt[place], embeds=self._embeds(view))
                    assert self.gains.any() or torch.allclose(segments[view].embeds, prompt[place].embeds, 0.02, 0.1)
                parts[place] = segments[view]
            edited[chat] = tuple(parts)
        return edited


class Lora(Heads):
    """On the four projections of every attention layer of the decoder."""

    def __init__(self):
        torch.manual_seed(0)
        self.sites = [getattr(layer.self_attn, f"{kind}_proj") for layer in engine.decoder.layers for kind in "qkvo"]
        self.down = [torch.nn.Linear(site.in_features, RANK, bias=False).weight for site in self.sites]
        self.up = [torch.zeros(site.out_features, RANK, requires_grad=True) for site in self.sites]
        self.parameters, self.rate = self.down + self.up, LORA_RATE

    def shift(self):
        return None

    @contextmanager
    def hooks(self):
        def add(down, up, site, inputs, output):
            return output + (inputs[0].float() @ down.T @ up.T).to(output)

        with ExitStack() as stack:
            for site, down, up in zip(self.sites, self.down, self.up, strict=True):
                stack.enter_context(site.register_forward_hook(partial(add, down, up)))
            yield


def train(edit):
    config, samples = trainer.config, [sample for sample in trainer.samples(0) if sample.is_whole][:PHOTOS]
    steps, adam = list(batched(samples, VIEWS_PER_STEP)), torch.optim.Adam(edit.parameters, betas=config.betas)
    for number, step in enumerate(steps):
        examples = [example for sample in step for example in trainer.examples(sample)]
        prompts, shift = edit.prompts([example.chat for example in examples]), edit.shift()
        with edit.hooks(), engine.running():
            hidden = engine.teacher_force([Query(prompts[one.chat], shift, one.objective.answer) for one in examples])
            loss = sum(one.objective.loss(engine, own).value for one, own in zip(examples, hidden, strict=True))
            (loss / len(step)).backward()
        torch.nn.utils.clip_grad_norm_(edit.parameters, config.max_norm)
        adam.param_groups[0]["lr"] = edit.rate * min(1, (number + 1) / config.warm_up) * (1 - number / len(steps))
        adam.step()
        adam.zero_grad()


@torch.no_grad()
def answers(edit):
    """The margins of the questions about objects, and the first token of each answer to an unrelated one."""
    margins, tokens = [], []
    for scene in validation.scenes:
        asked = [question.chat for question in validation.asked[scene.photo.digest]]
        chats = asked + [one.chat for one in about_photo(scene.photo, 0) if one.skill == "unrelated answers"]
        prompts, shift = edit.prompts(chats), edit.shift()
        with edit.hooks():
            logits = engine.logits(engine.last_hidden([Query(prompts[chat], shift) for chat in chats]))
        margins += engine.margin(logits[: len(asked)]).tolist()
        tokens += logits[len(asked) :].argmax(-1).tolist()
    return np.array(margins), np.array(tokens)


def scores(margins):
    photos = [index for index, asked in enumerate(validation.asked.values()) for _ in asked]
    return Bootstrap(Answers(validation.labels, (margins > 0).astype(int), margins).rates, np.array(photos))


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("fit", type=Path)
folder = parser.parse_args().fit
settings = fitting.remembered(folder, {})
seen = ict.Steering.load(settings.start).card.fingerprints if settings.start else ()
checkpoint = Checkpoint.of(settings.only(ModelSettings))
refinement = Refinement(ict.Steering.load(folder), split_photos(settings, seen), checkpoint, None)
engine, trainer, validation = refinement.engine, refinement.trainer, refinement.validation
engine.model.requires_grad_(False)

plain_margins, plain_tokens = answers(Heads())
print("unsteered", scores(plain_margins).figures, flush=True)
kinds = {"shifts and gains": Heads, "LoRA": Lora, "with vision gains": HeadsAndVision, "gains": partial(Heads, False)}
first = None
for name, kind in kinds.items():
    edit, start = kind(), time.process_time()
    train(edit)
    minutes, (margins, tokens) = (time.process_time() - start) / 60, answers(edit)
    found = scores(margins)
    first = first or found
    size, unchanged = sum(one.numel() for one in edit.parameters), (tokens == plain_tokens).mean()
    print(f"{name}: {size:,} values, {minutes:.1f} min, {unchanged:.1%} of unrelated answers unchanged")
    print("  ", found.figures, "\n   AUROC beside shifts and gains:", found.minus(first)["auroc"], flush=True)
