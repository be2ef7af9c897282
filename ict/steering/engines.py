"""Which bias of each decoder can carry a shift, and which engines read it. Gains need no bias, so they run in all."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from ict.errors import IctError
from ict.settings import ServingEngine

Carrier = Literal["o_proj", "v_proj"]
ENGINES: tuple[ServingEngine, ...] = get_args(ServingEngine)
GAINS_ALONE = "Fit with --learn gains, which every engine serves."


@dataclass(frozen=True)
class Bias:
    carrier: Carrier
    engines: tuple[ServingEngine, ...] = ENGINES


# To have any bias, Qwen3 and Gemma 3 must have one in o_proj, and llama.cpp refuses their files with it.
# vLLM drops Qwen3's without a word, so that one stays zero.
WITHOUT_LLAMA_CPP: tuple[ServingEngine, ...] = ("transformers", "vllm", "sglang")
BIASES = {
    "llama": Bias("o_proj"),
    "gemma3_text": Bias("o_proj", WITHOUT_LLAMA_CPP),
    "qwen2": Bias("v_proj"),
    "qwen2_vl_text": Bias("v_proj"),
    "qwen2_5_vl_text": Bias("v_proj"),
    "qwen3": Bias("v_proj", WITHOUT_LLAMA_CPP),
    "qwen3_vl_text": Bias("v_proj", WITHOUT_LLAMA_CPP),
}


def takes_shifts_freely(decoder: str) -> bool:
    """In every engine, and at no cost. Shifts in v_proj give each head values of its own, which enlarges the cache."""
    return BIASES.get(decoder) == Bias("o_proj")


def carrier_for(decoder: str, engines: Sequence[ServingEngine]) -> Carrier:
    """Raises unless all those engines would apply the shifts. Naming no engine stands for all of them."""
    if decoder not in BIASES:
        raise IctError(
            f"A {decoder} decoder has no bias in its attention that serving engines are known to read, "
            f"so it cannot take the shifts. {GAINS_ALONE}"
        )
    bias = BIASES[decoder]
    if failing := [engine for engine in engines or ENGINES if engine not in bias.engines]:
        raise IctError(
            f"Shifts need a bias that {' and '.join(failing)} cannot load in a {decoder} decoder. {GAINS_ALONE} "
            f"Or export for one that can, with --engine: {', '.join(bias.engines)}."
        )
    return bias.carrier
