"""The gradient of some examples' loss, with the model frozen, in as few passes as memory allows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ict.data.chats import Chat
from ict.engine.runner import Engine
from ict.engine.tree import Query
from ict.errors import IctError
from ict.models.encoder import Prompt
from ict.models.heads import Shift
from ict.models.state import replaced
from ict.training.examples import Example

OUT_OF_MEMORY = "Learning by gradient is out of memory on one photo. Try --no-tiles, or in a fit --no-refine."


class Gradients:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.max_tokens = 2048 if engine.device.type == "cpu" else 4096  # in one pass, unless one view has more
        self.recompute = False  # whether layers run again in the backward pass, to save memory

    def __call__(
        self, views: Sequence[Sequence[Example]], prompts: Mapping[Chat, Prompt], shift: Callable[[], Shift], of: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The gradient of the summed loss with respect to `of`, and the summed drift. `shift` is made from `of`."""
        while True:
            gradient, drift = torch.zeros_like(of), of.new_zeros(())
            passes = list(self._passes(views, prompts))
            try:
                for examples in passes:
                    with torch.enable_grad(), self.engine.running(), self._frozen():
                        made = shift()
                        queries = [Query(prompts[one.chat], made, one.objective.answer) for one in examples]
                        hidden = zip(examples, self.engine.teacher_force(queries), strict=True)
                        losses = [example.objective.loss(self.engine, own) for example, own in hidden]
                        gradient += torch.autograd.grad(torch.stack([loss.value for loss in losses]).sum(), of)[0]
                        drift += sum(loss.drift for loss in losses)
                return gradient, drift
            except torch.OutOfMemoryError:
                if len(passes) < sum(map(bool, views)):
                    self.max_tokens //= 2
                elif self.recompute:
                    raise IctError(OUT_OF_MEMORY) from None
                else:
                    self.recompute = True

    def _passes(self, views: Sequence[Sequence[Example]], prompts: Mapping[Chat, Prompt]) -> Iterator[list[Example]]:
        """Whole views, since a view's examples share its image."""
        together: list[Example] = []
        tokens = 0
        for examples in filter(None, views):
            size = len(self.engine.pack([Query(prompts[one.chat], None, one.objective.answer) for one in examples]))
            if together and tokens + size > self.max_tokens:
                yield together
                together, tokens = [], 0
            together, tokens = [*together, *examples], tokens + size
        if together:
            yield together

    @contextmanager
    def _frozen(self) -> Iterator[None]:
        layers = self.engine.decoder.layers if self.recompute else []
        trainable = [weight.requires_grad_(False) for weight in self.engine.model.parameters() if weight.requires_grad]
        try:
            with replaced((one, "forward", partial(checkpoint, one.forward, use_reentrant=False)) for one in layers):
                yield
        finally:
            for weight in trainable:
                weight.requires_grad_(True)
