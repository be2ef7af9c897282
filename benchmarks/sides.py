"""The other side of each comparison in speed.py, on stock transformers."""

import numpy as np
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from ict.benchmarks.base import Entry
from ict.data.objects import COCO_NAMES
from ict.data.photos import read_photo
from ict.data.polling import question_about
from ict.data.questions import SPLITS, Question
from ict.models.loading import pick_device, pick_dtype


class Stock:
    """Its inputs are chats of one photo and one question."""

    def __init__(self, model, processor, options):
        self.model, self.processor, self.options = model, processor, options

    def inputs(self, chats):
        turns = [[{"type": "image"}, {"type": "text", "text": chat.questions[0]}] for chat in chats]
        texts = self.processor.apply_chat_template(
            [[{"role": "user", "content": turn}] for turn in turns], add_generation_prompt=True
        )
        opened = {photo: photo.open() for photo in {chat.views[0].photo for chat in chats}}
        images = [[opened[chat.views[0].photo]] for chat in chats]
        options = {"padding": True, "padding_side": "left", "return_tensors": "pt", **self.options}
        return self.processor(images=images, text=texts, **options)

    def generate(self, chats, max_new_tokens, **options):
        inputs = self.inputs(chats).to(self.model.device, dtype=self.model.dtype)
        output = self.model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False, **options)
        texts = self.processor.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        return [text.strip() for text in texts]

    @torch.no_grad()
    def careful(self, chats):
        """One photo's features once, its distinct questions in one batch, and one token of each answer."""
        inputs = self.inputs(chats)
        pixels = {key: inputs.pop(key)[:1].to(self.model.device) for key in list(inputs) if key.startswith("pixel")}
        features = self.model.get_image_features(
            **pixels | {"pixel_values": pixels["pixel_values"].to(self.model.dtype)}
        )
        features.pooler_output = list(features.pooler_output) * len(chats)
        inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
        output = self.model(**inputs.to(self.model.device), mm_encoder_outputs={"image": features}, logits_to_keep=1)
        return self.processor.batch_decode(output.logits.argmax(-1))


def necessary_flops(engine, tree):
    """Of the first tokens of a tree's questions: every tile once, every distinct prefix once, and no padding."""

    def products(module):
        return 2 * sum(
            weight.numel() for name, weight in module.named_parameters() if "embed" not in name and weight.ndim > 1
        )

    vision, text = engine.model.config.vision_config, engine.decoder.config
    tower = next(module for module in engine.model.modules() if getattr(module, "config", None) is vision)
    between = products(engine.model.model) - products(tower) - products(engine.decoder)
    patches, image_tokens = (vision.image_size // vision.patch_size) ** 2, sum(len(image) for _, image in tree.images)
    attention = 4 * patches * vision.hidden_size * vision.num_hidden_layers
    tiles = len(tree.images) * patches * (products(tower) + attention + 6 * vision.patch_size**2 * vision.hidden_size)

    layers, heads, width = engine.geometry
    last = engine.decoder.layers[-1]  # for tokens that predict nothing, only its keys and values are needed
    spared = products(last) - products(last.self_attn.k_proj) - products(last.self_attn.v_proj)
    decoder = (
        len(tree) * (products(engine.decoder) - spared) + 4 * heads * width * (layers - 1) * (tree.depths + 1).sum()
    )
    return (
        tiles + image_tokens * between + decoder + len(tree.outputs) * (spared + 2 * text.hidden_size * text.vocab_size)
    )


def shaped_like_llava_7b(layers):
    words = ["<unk>", "<image>", "yes", "no", *sorted({word for name in COCO_NAMES for word in name.split()})]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<unk>", extra_special_tokens={"image_token": "<image>"}
    )
    images = hf.CLIPImageProcessor(size={"shortest_edge": 336}, crop_size=336)
    template = "USER: {% for c in messages[-1].content %}{{ c.text or '<image>\n' }}{% endfor %} ASSISTANT:"
    processor = hf.LlavaProcessor(images, tokenizer, 14, "default", template, num_additional_image_tokens=1)
    config, device = (
        hf.LlavaConfig(image_token_index=1, text_config=hf.LlamaConfig(num_hidden_layers=layers)),
        pick_device(None),
    )
    with device:
        model = hf.AutoModelForImageTextToText.from_config(config, dtype=pick_dtype(None, device))
    return model.eval(), processor


def made_up_questions(photos, folder):
    """Random photos, and POPE's pattern: three present objects, and three absent ones a split."""
    rng, items = np.random.default_rng(0), []
    for index in range(photos):
        Image.fromarray(rng.integers(0, 256, (48, 64, 3), dtype=np.uint8)).resize((640, 480)).save(
            folder / f"{index}.jpg"
        )
        photo, present = read_photo(folder / f"{index}.jpg"), rng.choice(COCO_NAMES, 3)
        for split in SPLITS:
            items += [
                Entry(split, Question(0, photo.name, question_about(name)), photo)
                for name in (*present, *rng.choice(COCO_NAMES, 3))
            ]
    return items
