"""When a decoding step is compiled. On CUDA a compiled step is one graph replay."""

from collections.abc import Callable
from typing import Any

import torch

from ict.engine.cache import KVCache
from ict.runs import workers

STEPS_BEFORE_COMPILING = 2000  # about as long as compiling takes, so a short run never pays for it


class StepCompiler:
    def __init__(self, model: Any, device: torch.device, wanted: bool | None) -> None:
        """By default a step is compiled on CUDA, once the model has generated for long enough."""
        one_device = len({weight.device for weight in model.parameters()}) == 1
        self.enabled = one_device and (device.type == "cuda" if wanted is None else wanted)
        self.plain_steps_left = 0 if wanted else STEPS_BEFORE_COMPILING
        self.options: dict[str, Any] = {"mode": "reduce-overhead"} if device.type == "cuda" else {}
        self.cache: KVCache | None = None  # the one that the graphs were recorded on
        self._compiled: Callable[..., Any] | None = None

    @property
    def active(self) -> bool:
        return self.enabled and self.plain_steps_left <= 0

    def run[T](self, step: Callable[..., T], cache: KVCache, *arguments: Any) -> T:
        """`step(cache, *arguments)`, compiled if the time has come. If compiling fails, steps stay plain."""
        self.plain_steps_left -= 1
        if not self.enabled or self.plain_steps_left >= 0:
            return step(cache, *arguments)
        try:
            if cache is not self.cache:
                self.cache = cache
                for tensor in (*cache.keys.values(), *cache.values.values()):
                    torch._dynamo.mark_static_address(tensor, guard=False)
            self._compiled = self._compiled or torch.compile(step, fullgraph=True, **self.options)
            torch.compiler.cudagraph_mark_step_begin()
            return self._compiled(cache, *arguments)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # no compiler, or a layer that cannot be traced; a step can safely run twice
            workers.say(f"The decoding step runs uncompiled: {str(error).strip().partition('\n')[0]}")
            self.enabled, self.cache = False, None
            return step(cache, *arguments)
