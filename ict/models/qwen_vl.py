"""The original Qwen-VL and Qwen-VL-Chat, read from their published layout into stock Qwen2 and a small vision tower."""

import base64
import math
import re
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional
from transformers import (
    CLIPImageProcessorPil,
    LlavaProcessor,
    PreTrainedTokenizerFast,
    Qwen2Config,
    Qwen2ForCausalLM,
)
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from ict.errors import IctError
from ict.runs.files import read_json

QUERIES = 256
SPECIAL = [
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>"),
    *(f"<|extra_{number}|>" for number in range(205)),
    *("<ref>", "</ref>", "<box>", "</box>", "<quad>", "</quad>", "<img>", "</img>", "<imgpad>"),
]
_PARTS = (
    "{% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}"
)
_PICTURE = "{% set seen.count = seen.count + 1 %}Picture {{ seen.count }}: <img><imgpad></img>{{ '\n' }}"
TEMPLATES = {
    "raw": "{% for message in messages %}{{ {'assistant': ' Answer: '}.get(message.role, '') }}"
    + _PARTS.replace("IMAGE", "<img><imgpad></img>")
    + "{{ '' if message.role == 'user' else '\n' }}{% endfor %}{{ ' Answer:' if add_generation_prompt }}",
    "chatml": "{% set seen = namespace(count=0) %}{% if messages[0].role != 'system' %}"
    "{{ '<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n' }}{% endif %}"
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\n' }}"
    + _PARTS.replace("IMAGE", _PICTURE)
    + "{{ '<|im_end|>\n' }}{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}",
}
_RENAMED = {
    r"^transformer\.visual\.(transformer\.)?": "visual.",
    r"^transformer\.wte": "model.embed_tokens",
    r"^transformer\.ln_f": "model.norm",
    r"^transformer\.h\.(\d+)\.ln_1": r"model.layers.\1.input_layernorm",
    r"^transformer\.h\.(\d+)\.ln_2": r"model.layers.\1.post_attention_layernorm",
    r"^transformer\.h\.(\d+)\.attn\.c_attn": r"model.layers.\1.self_attn.QKV",
    r"^transformer\.h\.(\d+)\.attn\.c_proj": r"model.layers.\1.self_attn.o_proj",
    r"^transformer\.h\.(\d+)\.mlp\.w1": r"model.layers.\1.mlp.up_proj",
    r"^transformer\.h\.(\d+)\.mlp\.w2": r"model.layers.\1.mlp.gate_proj",
    r"^transformer\.h\.(\d+)\.mlp\.c_proj": r"model.layers.\1.mlp.down_proj",
}


def _stretched(table: Tensor, count: int) -> Tensor:
    """A square grid of position vectors, resampled to `count` of them."""
    grid = table.float().T.unflatten(1, (math.isqrt(len(table)), -1))[None]
    return functional.interpolate(grid, math.isqrt(count), mode="bicubic")[0].flatten(1).T.to(table)


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, inner: int) -> None:
        super().__init__()
        self.heads, self.ln_1, self.ln_2 = heads, nn.LayerNorm(width, 1e-6), nn.LayerNorm(width, 1e-6)
        self.attn = nn.ModuleDict({"in_proj": nn.Linear(width, 3 * width), "out_proj": nn.Linear(width, width)})
        self.mlp = nn.ModuleDict({"c_fc": nn.Linear(width, inner), "c_proj": nn.Linear(inner, width)})

    def forward(self, x: Tensor) -> Tensor:
        # The checkpoint keeps each head's query, key and value together, not all queries first.
        q, k, v = self.attn["in_proj"](self.ln_1(x)).unflatten(-1, (self.heads, 3, -1)).permute(3, 0, 2, 1, 4)
        x = x + self.attn["out_proj"](functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp["c_proj"](functional.gelu(self.mlp["c_fc"](self.ln_2(x))))


class _Resampler(nn.Module):
    """256 learned queries read the patches."""

    def __init__(self, width: int, output: int) -> None:
        super().__init__()
        self.query, self.pos_embed = (nn.Parameter(torch.empty(QUERIES, output)) for _ in range(2))
        self.kv_proj = nn.Identity() if width == output else nn.Linear(width, output, bias=False)
        self.ln_q, self.ln_kv = nn.LayerNorm(output, 1e-6), nn.LayerNorm(output, 1e-6)
        self.attn = nn.MultiheadAttention(output, output // 128, batch_first=True)

    def forward(self, patches: Tensor) -> Tensor:
        values = self.ln_kv(self.kv_proj(patches))
        queries = (self.ln_q(self.query) + self.pos_embed).expand(len(patches), -1, -1)
        return self.attn(queries, values + _stretched(self.pos_embed, values.shape[1]), values, need_weights=False)[0]


class QwenVLVision(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        width, output, patch = config["width"], config["output_dim"], config["patch_size"]
        self.conv1 = nn.Conv2d(3, width, patch, patch, bias=False)
        self.positional_embedding = nn.Parameter(torch.empty(QUERIES, width))
        self.ln_pre, self.ln_post = nn.LayerNorm(width, 1e-6), nn.LayerNorm(output, 1e-6)
        inner = int(width * config["mlp_ratio"])
        self.resblocks = nn.Sequential(*(_Block(width, config["heads"], inner) for _ in range(config["layers"])))
        self.attn_pool = _Resampler(width, output)
        self.proj = nn.Parameter(torch.empty(output, output))

    def forward(self, pixels: Tensor) -> Tensor:
        patches = self.conv1(pixels.to(self.proj)).flatten(2).mT
        patches = self.ln_pre(patches + _stretched(self.positional_embedding, patches.shape[1]))
        return self.ln_post(self.attn_pool(self.resblocks(patches))) @ self.proj


class QwenVLConfig(Qwen2Config):
    model_type = "qwen_vl"


class QwenVL(Qwen2ForCausalLM):
    config_class = QwenVLConfig
    _no_split_modules = ["Qwen2DecoderLayer", "QwenVLVision"]

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.visual = QwenVLVision(config.visual)

    def forward(
        self,
        input_ids: Tensor,
        pixel_values: Tensor | None = None,
        attention_mask: Any = None,
        position_ids: Tensor | None = None,
        logits_to_keep: int = 0,
        **options: Any,
    ) -> Any:
        options["inputs_embeds"] = embeds = self.get_input_embeddings()(input_ids)
        if pixel_values is not None and input_ids.shape[1] > 1:
            where = (input_ids == self.config.image_token_id)[..., None].to(embeds.device)
            options["inputs_embeds"] = embeds.masked_scatter(where, self.visual(pixel_values).to(embeds))
        return super().forward(
            attention_mask=attention_mask, position_ids=position_ids, logits_to_keep=logits_to_keep, **options
        )


class _Vocabulary(TikTokenConverter):
    @staticmethod
    def load_tiktoken_bpe(path: Path) -> dict[bytes, int]:
        return {base64.b64decode(token): int(rank) for token, rank in map(bytes.split, path.read_bytes().splitlines())}


def _weights(folder: Path, use_safetensors: bool | None) -> dict[str, Tensor]:
    safe, weights = sorted(folder.glob("*.safetensors")), dict[str, Tensor]()
    if not safe and use_safetensors:
        raise IctError("Qwen-VL is published as pickles. Pass --allow-pickle to read their tensors alone.")
    for path in safe or sorted(folder.glob("pytorch_model*.bin")):
        for name, tensor in (
            load_file(path) if safe else torch.load(path, "cpu", weights_only=True, mmap=True)
        ).items():
            for pattern, replacement in _RENAMED.items():
                name = re.sub(pattern, replacement, name)
            if "QKV" in name:
                weights |= {
                    name.replace("QKV", f"{p}_proj"): part for p, part in zip("qkv", tensor.chunk(3), strict=True)
                }
            else:
                weights[name] = tensor
    return weights


def load_qwen_vl(name: str, use_safetensors: bool | None = True, **options: Any) -> tuple[Any, Any, Any]:
    """The model, its processor, and transformers' account of the loading."""
    wanted = ["*.json", "*.tiktoken", "*.safetensors", *([] if use_safetensors else ["*.bin"])]
    folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=wanted))
    old = read_json(folder / "config.json")
    if "visual" not in old:
        raise IctError("It is a Qwen model without a vision tower.")
    converter = _Vocabulary(folder / "qwen.tiktoken", PRETOKENIZE_REGEX, extra_special_tokens=SPECIAL)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=converter.converted(), eos_token=SPECIAL[0], pad_token=SPECIAL[0]
    )
    config = QwenVLConfig(
        **{
            key: old[key] for key in ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "visual")
        },
        num_key_value_heads=old["num_attention_heads"],
        intermediate_size=old["intermediate_size"] // 2,
        rms_norm_eps=old["layer_norm_epsilon"],
        rope_parameters={"rope_type": "default", "rope_theta": old["rotary_emb_base"]},
        max_position_embeddings=old["seq_length"],  # beyond it the original rescales positions and attention
        image_token_id=tokenizer.convert_tokens_to_ids("<imgpad>"),
        eos_token_id=tokenizer.convert_tokens_to_ids(SPECIAL[:3]),
        pad_token_id=tokenizer.pad_token_id,
    )
    weights = _weights(folder, use_safetensors)
    model, loading = QwenVL.from_pretrained(
        None, config=config, state_dict=weights, output_loading_info=True, **options
    )
    model.config.name_or_path = name
    side = old["visual"]["image_size"]
    processor = LlavaProcessor(
        CLIPImageProcessorPil(size={"height": side, "width": side}, do_center_crop=False),
        tokenizer,
        patch_size=side // math.isqrt(QUERIES),  # LLaVA's processor then writes one <imgpad> per query
        image_token="<imgpad>",
        chat_template=TEMPLATES[read_json(folder / "generation_config.json").get("chat_format", "raw")],
    )
    return model, processor, loading
