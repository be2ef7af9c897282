"""Stock transformers models, and a steering written out as a formula. Nothing here uses ict."""

from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

CLOSE = {"atol": 2e-4, "rtol": 1e-4}
PHOTO = Image.effect_mandelbrot((96, 56), (-2, -1, 1, 1), 50).convert("RGB")


def load(folder, **options):
    return AutoModelForImageTextToText.from_pretrained(folder, **{"dtype": torch.float32} | options)


def inputs_for(folder, questions=("Is there a dog in the image? Is there a dog",), side="left", **options):
    processor = AutoProcessor.from_pretrained(folder)
    texts = list(questions)
    if processor.chat_template:
        chats = [[{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": q}]}] for q in questions]
        texts = [processor.apply_chat_template(chat, add_generation_prompt=True) for chat in chats]
    images = [PHOTO] * len(texts)
    return processor(images=images, text=texts, padding=True, padding_side=side, return_tensors="pt", **options)


def output_projections(model):
    return [module for name, module in model.named_modules() if name.endswith("self_attn.o_proj")]


def random_arrays(model, seed=0):
    """Shifts and gains."""
    sites, heads = output_projections(model), model.config.get_text_config().num_attention_heads
    shape, rng = (len(sites), heads, sites[0].in_features // heads), np.random.default_rng(seed)
    return 0.5 * rng.standard_normal(shape, dtype=np.float32), rng.uniform(-0.5, 0.5, shape).astype(np.float32)


@contextmanager
def by_formula(model, shifts, gains, start=0):
    """heads * (1 + gain) + shift, from position `start` of each pass."""

    def hook(layer):
        def edit(module, args):
            heads = args[0].clone()
            heads[:, start:] *= 1 + torch.tensor(gains[layer]).flatten()
            heads[:, start:] += torch.tensor(shifts[layer]).flatten()
            return heads

        return edit

    with ExitStack() as stack:
        for layer, module in enumerate(output_projections(model)):
            stack.enter_context(module.register_forward_pre_hook(hook(layer)))
        yield


@torch.no_grad()
def logits_of(model, inputs):
    return model(**inputs).logits


class Int8Linear(torch.nn.Module):
    """Like a quantiser's layer: no float weight to read."""

    def __init__(self, linear):
        super().__init__()
        self.in_features, self.scale = linear.in_features, linear.weight.detach().abs().max() / 127
        self.weight = torch.nn.Parameter((linear.weight / self.scale).round().to(torch.int8), requires_grad=False)

    def forward(self, x):
        return x @ (self.weight * self.scale).T
