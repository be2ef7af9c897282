"""Which tokens of a stock model's pass lie at or after the last prompt token."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from threading import local
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, PreTrainedModel

from ict.errors import IctError
from ict.models.heads import decoder_of


def around_decoder(model: Any) -> list[Any]:
    """The transformers models that hold the decoder's layers, from the outermost to the decoder itself."""
    layers = decoder_of(model).layers
    return [module for module in model.modules() if isinstance(module, PreTrainedModel) and layers in module.modules()]


def _observe(owner: Any, method: str, observer: Callable[[Any], None], stack: ExitStack) -> None:
    """Show the observer what a method of this one object returns, until the stack is closed."""
    original = getattr(owner, method)

    @wraps(original)
    def observed(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        observer(result)
        return result

    if method in vars(owner):
        stack.callback(setattr, owner, method, original)
    else:
        stack.callback(delattr, owner, method)
    setattr(owner, method, observed)


def _last_token(mask: Any, length: int) -> Tensor:
    """Each row's last position that is not padding: [rows, 1], or [1, 1] where there is no padding mask."""
    if getattr(mask, "ndim", 0) != 2:
        return torch.tensor([[length - 1]])
    return mask.shape[1] - 1 - mask.long().flip(1).argmax(1, keepdim=True)


class _State(local):
    """Each thread makes calls of its own."""

    prompt_end: Tensor | None = None  # of the latest `generate`
    generating: bool = False  # the coming pass is one of its steps
    padding: Tensor | None = None
    chosen: Tensor | None = None


class AnswerPositions:
    """Follows a model's calls until the stack is closed. Called during a pass, it gives 0 or 1 by [row, token, 1].

    `generate` may cut its prompt into chunks, repeat it, or run it together with guessed tokens, so the prompt's
    end is read when it starts. A direct call of the model is taken to end with the last prompt token.
    """

    def __init__(self, model: Any, stack: ExitStack) -> None:
        if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
            raise IctError("An adapter that adds virtual tokens needs a steering of all positions.")
        self._state = _State()
        modules = around_decoder(model)
        for module in modules:  # some give their decoder a ready 4D mask, so the padding is read on the way in
            stack.enter_context(module.register_forward_pre_hook(self._note_padding, with_kwargs=True))
            if isinstance(module, GenerationMixin):
                _observe(module, "_prepare_model_inputs", self._note_prompt, stack)
                _observe(module, "prepare_inputs_for_generation", self._note_step, stack)
        stack.enter_context(modules[-1].register_forward_pre_hook(self._choose, with_kwargs=True))

    def __call__(self, heads: Tensor) -> Tensor:
        chosen = self._state.chosen
        if chosen is None or chosen.shape[:2] != heads.shape[:2]:
            raise IctError("A steering of answer positions needs the whole decoder to be called, not single layers.")
        return chosen

    def _note_prompt(self, prepared: tuple[Tensor, str, dict[str, Any]]) -> None:
        prompt, _, options = prepared
        self._state.prompt_end = _last_token(options.get("attention_mask"), prompt.shape[1])

    def _note_step(self, inputs: Any) -> None:
        self._state.generating = True

    def _note_padding(self, module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if getattr(kwargs.get("attention_mask"), "ndim", 0) == 2:
            self._state.padding = kwargs["attention_mask"]

    def _choose(self, module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        state = self._state
        generating, padding = state.generating, state.padding
        state.generating, state.padding = False, None
        if kwargs.get("cu_seq_lens_q") is not None:
            raise IctError("Packed sequences, as in continuous batching, need a steering of all positions.")
        tokens = next(x for x in (kwargs.get("inputs_embeds"), kwargs.get("input_ids"), *args) if x is not None)
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        start = 0 if cache is None else int(cache.get_seq_length())
        end = start + tokens.shape[1]
        last = state.prompt_end if generating and state.prompt_end is not None else _last_token(padding, end)
        last = last.to(tokens.device).repeat_interleave(len(tokens) // len(last), 0)  # beams share their prompt
        state.chosen = (torch.arange(start, end, device=tokens.device) >= last)[..., None]
