"""Yes/no questions, stopped at the last layer's heads. A change to that layer is then tried at almost no cost."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ict.data.chats import Chat
from ict.decoding.answering import batches_of
from ict.engine.runner import Engine, checked
from ict.engine.tree import Query
from ict.models.heads import Shift
from ict.models.state import replaced
from ict.runs import workers

ROWS = 1024  # finished at once


@torch.no_grad()
def _record(engine: Engine, queries: Sequence[Query]) -> tuple[Tensor, Tensor]:
    """At each last prompt token: the last layer's input, and its heads' outputs before they are steered."""
    tree, seen, inputs, heads = engine.pack(queries), list[Tensor](), [], []
    wanted, order = np.unique(np.concatenate(tree.outputs), return_inverse=True)
    with engine.running(), engine.decoder.layers[-1].register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        for batch, _ in engine.prefill(tree, record=wanted):
            inputs.append(seen.pop()[0].to(engine.device)[batch.own(wanted)])
            heads.append(batch.head_outputs[-1])
    return checked(torch.cat(inputs))[order].cpu(), torch.cat(heads)[order].cpu()


class LastLayer:
    def __init__(self, engine: Engine, chats: Sequence[Chat], shift: Shift | None) -> None:
        """Runs the chats once, with their photos divided among the processes."""
        self.engine, self.shift, batches = engine, shift, batches_of(chats, first_token=True)
        own = workers.share(batches)
        recorded = workers.gather(
            [
                engine.retry_on_oom(partial(_record, engine, [Query(prompts[chat], shift) for chat in batch]))
                for batch, prompts in zip(own, workers.progress(engine.prompts(own), len(own), "Asking"), strict=True)
            ]
        )
        places = {chat: place for place, chat in enumerate(chat for batch in batches for chat in batch)}
        order = [places[chat] for chat in chats]
        self.inputs, self.heads = (torch.cat(parts)[order].to(engine.device) for parts in zip(*recorded, strict=True))

    def leads(self, shift: Shift | None, rows: slice = slice(None)) -> Tensor:
        """By how much the likeliest spelling of yes leads that of no, which is what decides a greedy answer.

        The shift may differ from the recorded one in its last layer only.
        """
        with self.engine.running():
            blocks = zip(self.inputs[rows].split(ROWS), self.heads[rows].split(ROWS), strict=True)
            return torch.cat([self._finish(inputs, heads, shift) for inputs, heads in blocks])

    def _finish(self, inputs: Tensor, heads: Tensor, shift: Shift | None) -> Tensor:
        decoder = self.engine.decoder
        layer = decoder.layers[-1]
        attended = layer.self_attn.o_proj(shift.edit()(-1, heads[None]) if shift else heads[None])
        with replaced([(layer.self_attn, "forward", lambda *arguments, **options: (attended, None))]):
            hidden = layer(inputs[None], position_embeddings=None)[0]
        if shift and shift.residual is not None:
            hidden = hidden + shift.residual[-1].to(hidden)
        yes, no = self.engine.yes_no_logits(decoder.norm(hidden).to(self.engine.device))
        return yes.amax(-1) - no.amax(-1)
