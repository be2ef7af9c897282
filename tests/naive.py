"""References that share no code with the engine: stock forward passes, and formulas written out."""

from contextlib import ExitStack, contextmanager
from functools import cache

import numpy as np
import torch
from PIL import Image

from ict.data.chats import Chat
from ict.data.photos import read_photo
from ict.data.views import View
from ict.engine.checkpoint import Checkpoint
from ict.engine.tree import Query
from ict.models.distort import render
from ict.models.loading import load_pretrained
from ict.settings import ModelSettings
from ict.steering.artifact import Steering
from ict.steering.card import Card, Target


@cache
def checkpoint_of(folder, tiles=True):
    return Checkpoint(ModelSettings(model=folder, dtype="float32", tiles=tiles))


def chat_about(path, question, **view):
    """A question about a photo, or with no photo if the path is None."""
    return Chat.about(View(path and read_photo(path), **view), question).with_views(lambda one: path and one)


def queries_for(engine, chats, shift=None):
    (prompts,) = engine.prompts([chats])
    return [Query(prompts[chat], shift) for chat in chats]


def random_steering(folder, positions="all", gain=False, size=0.5, tiles=True):
    target, rng = Target.of(checkpoint_of(folder, tiles).engine.model, folder, tiles=tiles), np.random.default_rng(0)
    arrays = {"final.shift": size * rng.standard_normal(target.geometry, dtype=np.float32)}
    if gain:
        arrays["final.gain"] = rng.uniform(-0.5, 0.5, target.geometry).astype(np.float32)
    settings = {"k": 0, "alpha": 0, "beta": 0, "suffix": "", "noise_steps": 999, "seed": 0}
    return Steering(
        Card(target=target, method="transferred", positions=positions, ict_positions=positions, **settings), arrays
    )


class Stock:
    """A second copy of the model, used only as transformers' own documentation says."""

    def __init__(self, folder):
        self.model, self.processor = load_pretrained(
            folder, dtype=torch.float32, device_map=checkpoint_of(folder).device
        )
        self.layers = [module for name, module in self.model.named_modules() if name.endswith("self_attn.o_proj")]

    def prompt(self, question, image=True):
        if not self.processor.chat_template:
            return question
        content = [{"type": "image"}] * image + [{"type": "text", "text": question}]
        return self.processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)

    def inputs(self, path, question, **view):
        text = self.prompt(question, path is not None)
        options = {"add_special_tokens": not text.startswith("<s>"), "return_tensors": "pt"}
        if path is None:
            return self.processor.tokenizer(text, **options).to(self.model.device)

        def process(image):
            return self.processor(images=[image], text=[text], **options)

        inputs = render(View(read_photo(path), **view), process) if view else process(Image.open(path).convert("RGB"))
        return inputs.to(self.model.device)

    def chat_inputs(self, chat):
        """InstructBLIP has no chat template, so its turns are lines of text."""
        parts = [part for message in chat for part in message["content"]]
        images = [Image.open(part["path"]).convert("RGB") for part in parts if "path" in part]
        if self.processor.chat_template:
            ending = "continue_final_message" if chat[-1]["role"] == "assistant" else "add_generation_prompt"
            text = self.processor.apply_chat_template(chat, **{ending: True})
        else:
            text = "\n".join(part["text"] for part in parts if "text" in part)
        options = {"add_special_tokens": not text.startswith("<s>"), "return_tensors": "pt"}
        if not images:
            return self.processor.tokenizer(text, **options).to(self.model.device)
        return self.processor(images=[images], text=[text], **options).to(self.model.device)

    @contextmanager
    def eq8(self, steering, start):
        """H + Σ_n (Attn_n (1 + g_n) + S_n) W_o, one head at a time, from position `start` on."""

        def hook(layer):
            def replace(module, args, output):
                total, (heads, width) = torch.zeros_like(output), shifts.shape[1:]
                for n in range(heads):
                    head = args[0][..., n * width : (n + 1) * width].clone()
                    head[:, start:] = head[:, start:] * (1 + gains[layer, n]) + shifts[layer, n]
                    total += head @ module.weight[:, n * width : (n + 1) * width].T
                return total if module.bias is None else total + module.bias

            return replace

        with ExitStack() as stack:
            if steering:
                shifts = torch.tensor(steering.shifts(), device=self.model.device)
                gains = shifts * 0 if steering.gains() is None else shifts.new_tensor(steering.gains())
                for layer, module in enumerate(self.layers):
                    stack.enter_context(module.register_forward_hook(hook(layer)))
            yield

    @torch.no_grad()
    def logits(self, inputs, generated=(), steering=None):
        """The next token's logits from one whole, uncached pass."""
        inputs, length = dict(inputs), inputs["input_ids"].shape[1]
        more = inputs["input_ids"].new_tensor([list(generated)])
        for name, added in {
            "input_ids": more,
            "attention_mask": more * 0 + 1,
            "token_type_ids": more * 0,
            "mm_token_type_ids": more * 0,
        }.items():
            if name in inputs:
                inputs[name] = torch.cat([inputs[name], added], 1)
        text_only = "pixel_values" not in inputs and self.model.config.model_type == "instructblip"
        with self.eq8(steering, length - 1 if steering and steering.card.positions == "answer" else 0):
            return (self.model.language_model if text_only else self.model)(**inputs, use_cache=False).logits[0, -1]

    def contrast(self, branches, steps, steering=None, fusion="naive", cutoff=0.1, steer_branches=True, growing=None):
        """Greedy contrastive decoding from the inputs of the clean pass and of each branch."""
        tokens = []
        for t in range(1, steps + 1):
            z, *others = (
                self.logits(x, tokens, steering if steer_branches or not i else None) for i, x in enumerate(branches)
            )
            p, scores = z.softmax(0), z.clone()
            for i, z_i in enumerate(others):
                q = z_i.softmax(0)
                weight = {
                    "naive": 1,
                    "entropy": -(q * q.log()).sum(),
                    "pdd": ((p.sqrt() - q.sqrt()) ** 2).sum().sqrt() / 2**0.5,
                    "confidence": q.max(),
                    "unconfidence": 1 / q.max(),
                }[fusion]
                g = np.exp(-0.02 * t)
                scores += weight * ((1 - g) / g if i == growing else 1) * (z - z_i)
            scores[p < cutoff * p.max()] = -torch.inf
            tokens.append(int(scores.argmax()))
            if tokens[-1] == self.processor.tokenizer.eos_token_id:
                break
        return self.text(tokens)

    def text(self, tokens):
        return self.processor.tokenizer.decode(tokens, skip_special_tokens=True).strip()

    def generate(self, inputs, steps, **options):
        text_only = "pixel_values" not in inputs and self.model.config.model_type == "instructblip"
        output = (self.model.language_model if text_only else self.model).generate(
            **inputs, max_new_tokens=steps, do_sample=False, **options
        )
        return [self.text(row[inputs["input_ids"].shape[1] :]) for row in output]


stock_of = cache(Stock)
