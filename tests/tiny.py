"""A tiny random model of every family, saved with its real processor class and prompt format."""

import base64
import json

import torch
import transformers as hf
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

CORPUS = [
    "Is there a an dog cat cup person car in the image? Please answer yes or no. Describe this photo detail picture",
    "Yes No yes no User Assistant USER ASSISTANT user assistant model system You are helpful Does show Can you see",
    *("Yes", "No", "yes", "no"),
]
TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
SQUARE, GRID = {"height": 32, "width": 32}, [[32, 64], [64, 32], [64, 64]]
QWEN = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
SMOL = {
    "image_token": "<image>",
    "fake_image_token": "<fake_token_around_image>",
    "global_image_token": "<global-img>",
    "end_of_utterance_token": "<end_of_utterance>",
    "video_token": "<video>",
}


def template(start, turn, image, end, ready):
    """`turn` and `end` surround each message, with ROLE for its role. `ready` asks the model to answer."""
    head, tail = (repr(part) for part in turn.split("ROLE"))
    return (
        "{{ " + repr(start) + " }}{% for m in messages %}{{ " + head + " + m.role + " + tail + " }}"
        "{% for c in m.content %}{{ " + repr(image) + " if c.type == 'image' else c.text }}{% endfor %}"
        "{{ " + repr(end) + " }}{% endfor %}{{ " + repr(ready) + " if add_generation_prompt }}"
    )


def chatml(image, start="", answerer="assistant"):
    return template(start, "<|im_start|>ROLE\n", image, "<|im_end|>\n", f"<|im_start|>{answerer}\n")


def tokenizer(start=False, more=(), **named):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = ["<pad>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", *named.values(), *more]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator(
        CORPUS, trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    )
    if start:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>", extra_special_tokens=named
    )


def text(kind, tok, **more):
    return {**TEXT, "model_type": kind, "vocab_size": len(tok), **more}


def llava(kind="llama", **more):
    tok = tokenizer(start=True, image_token="<image>")
    images = hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE)
    chat = template("", "ROLE: ", "<image>\n", " ", "ASSISTANT:")
    processor = hf.LlavaProcessor(images, tok, 8, "default", chat, num_additional_image_tokens=1)
    vision = {**VISION, "model_type": "clip_vision_model"}
    return hf.LlavaConfig(
        vision_config=vision, text_config=text(kind, tok, **more), image_token_index=tok.image_token_id
    ), processor


def llava_next():
    tok = tokenizer(start=True, image_token="<image>")
    images = hf.LlavaNextImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE, image_grid_pinpoints=GRID)
    processor = hf.LlavaNextProcessor(
        images, tok, 8, "default", template("", "[ROLE] ", "<image>\n", " ", "[/INST]"), num_additional_image_tokens=1
    )
    decoder, vision = text("mistral", tok, sliding_window=20), {**VISION, "model_type": "clip_vision_model"}
    return hf.LlavaNextConfig(
        vision_config=vision, text_config=decoder, image_token_index=tok.image_token_id, image_grid_pinpoints=GRID
    ), processor


def llava_onevision():
    tok = tokenizer(image_token="<image>", video_token="<video>")
    images = hf.LlavaOnevisionImageProcessor(size=SQUARE, image_grid_pinpoints=GRID)
    processor = hf.LlavaOnevisionProcessor(
        images, tok, hf.LlavaOnevisionVideoProcessor(), 16, "full", chatml("<image>\n")
    )
    vision = {**VISION, "model_type": "siglip_vision_model", "vision_use_head": False}
    ids = {"image_token_index": tok.image_token_id, "video_token_index": tok.video_token_id}
    return hf.LlavaOnevisionConfig(
        vision_config=vision, text_config=text("qwen2", tok), image_grid_pinpoints=GRID, **ids
    ), processor


def instructblip():
    tok, words = tokenizer(start=True, more=["<image>"]), tokenizer()
    processor = hf.InstructBlipProcessor(hf.BlipImageProcessor(size=SQUARE), tok, words, num_query_tokens=4)
    qformer = {**{key: VISION[key] for key in list(VISION)[:4]}, "vocab_size": len(words), "encoder_hidden_size": 16}
    return hf.InstructBlipConfig(
        vision_config=VISION,
        qformer_config=qformer,
        text_config=text("llama", tok),
        num_query_tokens=4,
        image_token_index=tok.convert_tokens_to_ids("<image>"),
    ), processor


def qwen(name, kind, vision, **more):
    tok = tokenizer(**QWEN)
    images = hf.Qwen2VLImageProcessor(patch_size=8, size={"shortest_edge": 256, "longest_edge": 4096})
    videos = hf.Qwen3VLVideoProcessor() if name == "Qwen3VL" else hf.Qwen2VLVideoProcessor()
    processor = getattr(hf, f"{name}Processor")(
        images, tok, videos, chat_template=chatml("<|vision_start|><|image_pad|><|vision_end|>")
    )
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2] if more else [2, 1, 1]}
    ids = {f"{key}_id": tok.convert_tokens_to_ids(token) for key, token in QWEN.items()}
    vision = {"depth": 2, "num_heads": 2, "patch_size": 8, **vision}
    return getattr(hf, f"{name}Config")(
        vision_config=vision, text_config=text(kind, tok, rope_parameters=rope, **more), **ids
    ), processor


def smol(name, **more):
    tok = tokenizer(more=[f"<row_{r}_col_{c}>" for r in range(1, 7) for c in range(1, 7)], **SMOL)
    images = getattr(hf, f"{name}ImageProcessor")(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    videos = [hf.SmolVLMVideoProcessor()] if name == "SmolVLM" else []
    chat = template("<|im_start|>", "ROLE:", "<image>", "<end_of_utterance>\n", "Assistant:")
    processor = getattr(hf, f"{name}Processor")(images, tok, *videos, image_seq_len=4, chat_template=chat)
    decoder = text("llama", tok, **more)
    return getattr(hf, f"{name}Config")(
        vision_config=VISION, text_config=decoder, image_token_id=tok.image_token_id, scale_factor=2, pad_token_id=0
    ), processor


def gemma3():
    tok = tokenizer(True, boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>")
    chat = chatml("<start_of_image>", "<s>", "model")
    processor = hf.Gemma3Processor(hf.Gemma3ImageProcessor(size=SQUARE), tok, chat, image_seq_length=16)
    kinds = ["sliding_attention", "full_attention", "sliding_attention"]
    decoder = text("gemma3_text", tok, head_dim=16, query_pre_attn_scalar=16, sliding_window=6, layer_types=kinds)
    ids = {f"{key}_token_index": getattr(tok, f"{key}_token_id") for key in ("boi", "eoi", "image")}
    return hf.Gemma3Config(
        text_config=decoder, vision_config=VISION, mm_tokens_per_image=16, tie_word_embeddings=False, **ids
    ), processor


def internvl():
    tok = tokenizer(
        start_image_token="<img>", end_image_token="</img>", context_image_token="<IMG_CONTEXT>", video_token="<video>"
    )
    images = hf.GotOcr2ImageProcessor(size=SQUARE, max_patches=4)
    processor = hf.InternVLProcessor(images, tok, hf.InternVLVideoProcessor(), 4, chatml("<IMG_CONTEXT>\n"))
    return hf.InternVLConfig(
        vision_config=VISION,
        text_config=text("qwen2", tok),
        image_token_id=tok.context_image_token_id,
        image_seq_length=4,
    ), processor


def vipllava():
    """A family that ict does not list."""
    config, processor = llava()
    return hf.VipLlavaConfig(
        vision_config=config.vision_config,
        text_config=config.text_config,
        image_token_index=config.image_token_id,
        vision_feature_layers=[-1, -2],
    ), processor


BUILDERS = {
    "llava": llava,
    "llava_next": llava_next,
    "llava_onevision": llava_onevision,
    "instructblip": instructblip,
    "qwen2_vl": lambda: qwen("Qwen2VL", "qwen2_vl_text", {"embed_dim": 16, "hidden_size": 32}),
    "qwen2_5_vl": lambda: qwen(
        "Qwen2_5_VL",
        "qwen2_5_vl_text",
        {
            "hidden_size": 16,
            "intermediate_size": 24,
            "out_hidden_size": 32,
            "window_size": 32,
            "fullatt_block_indexes": [1],
        },
    ),
    "qwen3_vl": lambda: qwen(
        "Qwen3VL",
        "qwen3_vl_text",
        {
            "hidden_size": 16,
            "intermediate_size": 24,
            "out_hidden_size": 32,
            "deepstack_visual_indexes": [0, 1],
            "num_position_embeddings": 16,
        },
        head_dim=16,
    ),
    "idefics3": lambda: smol("Idefics3"),
    "smolvlm": lambda: smol("SmolVLM"),
    "gemma3": gemma3,
    "internvl": internvl,
    "vipllava": vipllava,
}
FAMILIES = [*BUILDERS, "qwen_vl", "qwen_vl_chat"]


def save(folder, config, processor, seed=0):
    """Large weights, so that images, positions and shifts all matter."""
    torch.manual_seed(seed)
    model = hf.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim > 1:
                weight.normal_(0, 0.5 if "embed_tokens" in name else 1.5 / weight[0].numel() ** 0.5)
            elif name.endswith("bias"):
                weight.normal_(0, 0.1)
        model.get_output_embeddings().weight[3 : processor.tokenizer.convert_tokens_to_ids("!")] = (
            0  # no image tokens in answers
        )
    model.generation_config = hf.GenerationConfig(eos_token_id=2, pad_token_id=0, bos_token_id=1)
    model.save_pretrained(folder, max_shard_size="100KB")
    processor.save_pretrained(folder)
    return folder


def save_qwen_vl(folder, chat):
    """The published layout: its config, weight names and tiktoken vocabulary."""
    folder.mkdir()
    words = [b"ye", b"yes", b"no", b"No", b"Ye", b"Yes", b"th", b"the", b" the"]
    tokens = [bytes([byte]) for byte in range(256)] + words
    (folder / "qwen.tiktoken").write_bytes(b"".join(base64.b64encode(t) + b" %d\n" % i for i, t in enumerate(tokens)))
    size, wide, vocabulary = 128, 16, len(tokens) + 217
    visual = {
        "heads": 2,
        "image_size": 64,
        "layers": 2,
        "mlp_ratio": 1.5,
        "output_dim": size,
        "patch_size": 8,
        "width": wide,
    }
    config = {
        "model_type": "qwen",
        "vocab_size": vocabulary,
        "hidden_size": size,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    config |= {
        "intermediate_size": 96,
        "layer_norm_epsilon": 1e-6,
        "rotary_emb_base": 10000,
        "seq_length": 2048,
        "visual": visual,
    }
    (folder / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoConfig": "missing.Config"}}))
    (folder / "generation_config.json").write_text(json.dumps({"chat_format": "chatml" if chat else "raw"}))
    shapes = {"wte.weight": (vocabulary, size), "ln_f.weight": (size,)}
    for i in range(2):
        layer = {
            "ln_1.weight": (size,),
            "ln_2.weight": (size,),
            "attn.c_attn.weight": (3 * size, size),
            "attn.c_attn.bias": (3 * size,),
        }
        layer |= {
            "attn.c_proj.weight": (size, size),
            "mlp.w1.weight": (48, size),
            "mlp.w2.weight": (48, size),
            "mlp.c_proj.weight": (size, 48),
        }
        shapes |= {f"h.{i}.{name}": shape for name, shape in layer.items()}
    block = {
        "ln_1": (wide,),
        "ln_2": (wide,),
        "attn.in_proj": (3 * wide, wide),
        "attn.out_proj": (wide, wide),
        "mlp.c_fc": (24, wide),
        "mlp.c_proj": (wide, 24),
    }
    biased = {f"transformer.resblocks.{i}.{name}": shape for i in range(2) for name, shape in block.items()}
    biased |= {
        "ln_pre": (wide,),
        "ln_post": (size,),
        "attn_pool.ln_q": (size,),
        "attn_pool.ln_kv": (size,),
        "attn_pool.attn.out_proj": (size, size),
    }
    tower = {
        f"{name}.{part}": shape[:end] for name, shape in biased.items() for part, end in (("weight", 2), ("bias", 1))
    }
    tower |= {
        "conv1.weight": (wide, 3, 8, 8),
        "positional_embedding": (256, wide),
        "proj": (size, size),
        "attn_pool.query": (256, size),
    }
    tower |= {"attn_pool.pos_embed": (256, size), "attn_pool.kv_proj.weight": (size, wide)}
    tower |= {"attn_pool.attn.in_proj_weight": (3 * size, size), "attn_pool.attn.in_proj_bias": (3 * size,)}
    shapes |= {f"visual.{name}": shape for name, shape in tower.items()}
    torch.manual_seed(chat)
    weights = {}
    for name, shape in (
        {f"transformer.{name}": shape for name, shape in shapes.items()} | {"lm_head.weight": (vocabulary, size)}
    ).items():
        weights[name] = torch.randn(shape) * (1.5 / shape[-1] ** 0.5 if shape[1:] else 0.1) + (
            name.endswith("weight") and not shape[1:]
        )
    weights["lm_head.weight"][len(tokens) :] = 0
    save_file(weights, folder / "model.safetensors")
    return folder


def build(family, folder):
    if family not in BUILDERS:
        return save_qwen_vl(folder, chat=family.endswith("chat"))
    return save(folder, *BUILDERS[family]())
