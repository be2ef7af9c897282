"""The engine: one stock model, driven on packed trees for scoring, capture, gradients and prefill."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ict.data.chats import Chat
from ict.engine.attention import IMPLEMENTATION, Layout, ShiftTable
from ict.engine.batch import Batch
from ict.engine.compiling import StepCompiler
from ict.engine.tree import Query, Tree
from ict.errors import IctError
from ict.models import cpu
from ict.models.encoder import Encoder, Prompt
from ict.models.families import FAMILIES, Family
from ict.models.heads import after_layers, decoder_of, geometry, is_steered
from ict.models.prompts import PromptFormat
from ict.models.state import evaluating, has_hooks, replaced, using_attention

GRIDS = "image_grid_pinpoints"  # which some families change to switch tiles off
CERTAIN = 1e4  # as a margin
NOT_FINITE = (
    "The model's activations are not finite. Use --dtype bfloat16 or float32, lower the steering's strength, "
    "or check the weights."
)


class Engine:
    """A stock model with its processor. Between the engine's calls the model is as its owner left it."""

    def __init__(self, model: Any, processor: Any, tiles: bool = True, compile: bool | None = None) -> None:
        self.model, self.decoder, self.geometry = model, decoder_of(model), geometry(model)
        self.family = FAMILIES.get(model.config.model_type, Family())
        holders = [one for one in (model.config, getattr(processor, "image_processor", None)) if hasattr(one, GRIDS)]
        self._own_grids = [(one, GRIDS, getattr(one, GRIDS)) for one in holders]
        options = self._processor_options(processor, tiles)
        self.format = PromptFormat(processor, self.family, model.generation_config.eos_token_id)
        self.encoder = Encoder(model, self.format, options)
        self.device, self.dtype = self.encoder.device, model.get_input_embeddings().weight.dtype
        self.context = getattr(self.decoder.config, "max_position_embeddings", None) or 2**31
        self.compiler = StepCompiler(model, self.device, compile)
        on_cpu = self.device.type == "cpu"
        self.max_tokens = 1024 if on_cpu else 8192  # in one pass over prompts
        self.block_tokens = 128 if on_cpu else 1024  # in one call of attention
        self.max_rows = 64  # answers and branches generated side by side
        self.hooked = False  # whether the caller has hooks on the decoder or the output head
        self.accepted: set[Any] = set()  # the steerings that were checked against these weights
        self._running = False

    def _processor_options(self, processor: Any, tiles: bool) -> dict[str, Any]:
        return self.family.no_tiles(self.model.config, processor) if self.family.no_tiles and not tiles else {}

    @contextmanager
    def tiling(self, tiles: bool) -> Iterator[None]:
        """A block in which photos are cut as the processor itself would cut them, or else not at all."""
        with replaced(self._own_grids):
            options = self._processor_options(self.format.processor, tiles)
            with replaced([(self.encoder, "options", options)]):
                yield

    @contextmanager
    def running(self) -> Iterator[None]:
        """The block in which the decoder is the engine's. A backward pass belongs in the block of its forward pass."""
        with self.encoder.lock:
            if self._running:
                yield
                return
            self._check_hooks()
            changes = [using_attention(self.decoder.config, IMPLEMENTATION), (self, "_running", True)]
            tuning = nullcontext() if self.compiler.enabled else cpu.fast_decoder(self.decoder)
            with replaced(changes + evaluating(self.model)), tuning:
                yield

    def packed_weights(self) -> AbstractContextManager[None]:
        """A block, inside `running`, in which steps of several rows are faster on a CPU."""
        return cpu.packed_weights(self.decoder, self.model.get_output_embeddings())

    def _check_hooks(self) -> None:
        if is_steered(self.model):
            raise IctError("This model is inside a `steering.apply` block. Leave it, and pass steering= instead.")
        self.hooked = has_hooks([*self.decoder.modules(), *self.model.get_output_embeddings().modules()])
        for name, module in self.model.named_modules():
            if module is self.decoder:
                break
            if (module._forward_hooks or module._forward_pre_hooks) and self.decoder in module.modules():
                raise IctError(
                    f"ict calls the vision tower and the decoder separately, so the hook on {name or 'the model'} "
                    "would not run. Put it on one of them, on a layer, or on the output head."
                )

    def prompts(self, batches: Iterable[Sequence[Chat]]) -> Iterator[dict[Chat, Prompt]]:
        """Each batch's prompts, with the next photos loading meanwhile."""
        return self.encoder.prompts(batches)

    def retry_on_oom[T](self, work: Callable[[], T]) -> T:
        """Run `work`, halving the batch sizes for as long as memory runs out."""
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                if self.max_tokens == self.max_rows == 1:
                    raise IctError("Out of memory on a single question. Try --no-tiles or --device auto.") from None
            self.max_tokens, self.max_rows = max(1, self.max_tokens // 2), max(1, self.max_rows // 2)
            self.compiler.cache = None
            torch.cuda.empty_cache()

    def decode(self, layout: Layout, **inputs: Any) -> Tensor:
        """The stock decoder's last hidden states, with its attention laid out by the engine."""
        shifts = layout.shifts
        hooks: AbstractContextManager[None] = nullcontext()
        if shifts and shifts.residuals is not None:
            hooks = after_layers(self.decoder, partial(shifts.add_residual, numbers=layout.shift_numbers))
        with hooks:
            return self.decoder(**inputs, use_cache=False, ict_layout=layout).last_hidden_state.to(self.device)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.model.get_output_embeddings()(hidden).float().to(self.device)

    def margin(self, logits: Tensor) -> Tensor:
        """The log-odds of yes against no, summed over their spellings. It stays finite if a method forbids one."""
        return _log_odds(logits[..., self.format.yes], logits[..., self.format.no]).nan_to_num(0, CERTAIN, -CERTAIN)

    def yes_no_logits(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Of the spellings of yes, and of no. Only those are computed where the head allows."""
        head, tokens = self.model.get_output_embeddings(), self.format.yes + self.format.no
        if not cpu.is_plain(head) or head.bias is not None or has_hooks([head]):
            logits = self.logits(hidden)[..., tokens]
        else:
            logits = hidden.float() @ head.weight.detach()[tokens].to(hidden.device).float().T
        return logits[..., : len(self.format.yes)], logits[..., len(self.format.yes) :]

    def margin_of(self, hidden: Tensor) -> Tensor:
        """The margin from hidden states."""
        return _log_odds(*self.yes_no_logits(hidden))

    def input_ids(self, query: Query) -> list[int]:
        """The prompt's tokens, as the stock processor gives them."""
        tokens: list[int] = []
        for segment in query.prompt:
            tokens += [segment] if isinstance(segment, int) else [self.model.config.image_token_id] * len(segment)
        return tokens

    def room(self, query: Query, max_new_tokens: int) -> int:
        """How many tokens may be generated after this prompt, within the model's context."""
        return max(1, min(max_new_tokens, self.context + 1 - query.span))

    def pack(self, queries: Sequence[Query]) -> Tree:
        tree = Tree(queries, self.family.two_way)
        if (needed := int(tree.positions.max()) + 1) > self.context:
            raise IctError(f"A prompt takes {needed:,} positions; this model has {self.context:,}. Shorten it.")
        return tree

    def prefill(self, tree: Tree, keep: bool = False, record: Any = None) -> Iterator[tuple[Batch, Tensor]]:
        """Each batch of the tree with its hidden states. Call it inside `running`.

        `keep` asks for the keys and values, and `record` for the heads' outputs at those tokens.
        """
        # Under autograd one batch holds all, since recomputed layers cannot hand their keys and values on.
        limit = len(tree) if torch.is_grad_enabled() else self.max_tokens
        groups: list[list[range]] = []
        for block in tree.blocks(min(self.block_tokens, limit)):
            if not groups or block.stop - groups[-1][0].start > limit:
                groups.append([])
            groups[-1].append(block)
        shifts, previous = ShiftTable.of(list(tree.shifts), self.device, self.dtype), None
        for blocks in groups:
            batch = Batch(tree, blocks, shifts, self.device)
            batch.past = previous.keys_values(batch.ancestors) if previous and len(batch.ancestors) else {}
            batch.kept = {} if keep or blocks is not groups[-1] else None
            batch.recorded = None if record is None else batch.own(record)
            previous = batch
            yield batch, self.decode(batch, **batch.decoder_inputs(self.model.get_input_embeddings()))[0]

    def predict(self, queries: Sequence[Query]) -> tuple[Tensor, Tensor]:
        """The distinct hidden states that predict the queries' answers, and the row of them for each answer token."""
        tree = self.pack(queries)
        wanted, rows = np.unique(np.concatenate(tree.outputs), return_inverse=True)

        def work() -> Tensor:
            with self.running():
                return torch.cat([hidden[batch.own(wanted)] for batch, hidden in self.prefill(tree)])

        return work() if torch.is_grad_enabled() else self.retry_on_oom(work), torch.from_numpy(rows)

    def teacher_force(self, queries: Sequence[Query]) -> Sequence[Tensor]:
        """For each query, the hidden states that predict its answer's tokens; with no answer, its first token."""
        hidden, rows = self.predict(queries)
        return hidden[rows].split([max(1, len(query.answer)) for query in queries])

    @torch.no_grad()
    def last_hidden(self, queries: Sequence[Query]) -> Tensor:
        """[queries, hidden] at the last prompt token."""
        hidden, rows = self.predict(queries)
        return checked(hidden)[rows]

    @torch.no_grad()
    def head_outputs(self, queries: Sequence[Query]) -> Tensor:
        """[queries, layers, heads, width] at the last prompt token, before `o_proj`."""
        tree = self.pack(queries)
        wanted, order = np.unique(np.concatenate(tree.outputs), return_inverse=True)

        def work() -> Tensor:
            with self.running():
                return torch.cat([torch.stack(batch.head_outputs, 1) for batch, _ in self.prefill(tree, record=wanted)])

        return self.retry_on_oom(work)[order].view(-1, *self.geometry)


def _log_odds(yes: Tensor, no: Tensor) -> Tensor:
    return yes.logsumexp(-1) - no.logsumexp(-1)


def checked(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise IctError(NOT_FINITE)
    return values
