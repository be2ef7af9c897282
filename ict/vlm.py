"""A loaded model that answers and scores conversations."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ict.data.chats import Chat, Messages, read_chats
from ict.decoding.answering import LOGITS_AT_ONCE, Answerer, batches_of, shifts_for
from ict.decoding.plan import Decoding
from ict.decoding.settings import DecodingSettings, GenerateSettings, ScoreSettings, SteeringSettings
from ict.engine.checkpoint import Checkpoint
from ict.engine.runner import checked
from ict.engine.tree import Query
from ict.errors import IctError
from ict.runs import workers
from ict.settings import OPEN_TOKENS
from ict.signatures import with_options


class VLM(Checkpoint):
    """What `ict.load` returns. Every function with a `model` option takes it."""

    @property
    def geometry(self) -> tuple[int, int, int]:
        """The decoder's layers, its heads, and a head's width."""
        return self.engine.geometry

    @property
    def has_adapter(self) -> bool:
        return bool(getattr(self.model, "peft_config", None))

    def __repr__(self) -> str:
        return f"<VLM {self.name}, {self.dtype} on {self.device}, {'with' if self.tiles else 'no'} tiles>"

    @with_options(GenerateSettings)
    def generate(self, chats: Sequence[Messages], *, options: dict[str, Any]) -> list[str]:
        """Answer each conversation, greedily unless told otherwise.

        Args:
            chats: Conversations in transformers' message format, with any number of photos and turns.

        Example:
            chat = [{"role": "user", "content": [{"type": "image", "path": "a.jpg"}, {"type": "text", "text": "Why?"}]}]
            vlm.generate([chat], steering="smolvlm-256m", strength=0.5, max_new_tokens=12)
        """
        settings = GenerateSettings.parse(options)
        return answer(self, read_chats(chats), Decoding(settings, settings.seed), settings)

    @with_options(ScoreSettings)
    def score(self, chats: Sequence[Messages], answers: Sequence[str], *, options: dict[str, Any]) -> Tensor:
        """The log-probability of each answer as the start of the reply, as a [chats, answers] tensor on the CPU.

        An answer counts with all its tokens, and gets the leading space that the prompt format calls for.

        Args:
            chats: Conversations in transformers' message format.
            answers: The texts to score after every one of them.

        Example:
            yes, no = vlm.score([chat], ["Yes", "No"])[0]
        """
        settings, engine = ScoreSettings.parse(options), self.engine
        if isinstance(answers, str) or not answers or not all(isinstance(one, str) and one for one in answers):
            raise IctError('`answers` must be a list of texts that are not empty, such as ["Yes", "No"].')
        decoding = Decoding(DecodingSettings(**vars(settings.only(SteeringSettings))), settings.seed)
        asked = [chat.with_system(settings.system or decoding.system) for chat in read_chats(chats)]
        (shift,) = shifts_for(engine, [decoding])
        scores: dict[Chat, Tensor] = {}
        with torch.no_grad():
            for prompts in engine.prompts(batches_of(asked, first_token=True)):
                queries = [
                    Query(prompt, shift, engine.format.answer_tokens(chat, one))
                    for chat, prompt in prompts.items()
                    for one in answers
                ]
                scores |= zip(prompts, self._log_probabilities(queries).view(len(prompts), -1), strict=True)
        return torch.stack([scores[chat] for chat in asked]) if asked else torch.zeros(0, len(answers))

    def _log_probabilities(self, queries: Sequence[Query]) -> Tensor:
        """Of each query's answer. Answers that begin alike share their hidden states, and so their logits."""
        hidden, rows = self.engine.predict(queries)
        tokens = torch.tensor([token for query in queries for token in query.answer])
        found = torch.empty(len(tokens))
        for start in range(0, len(hidden), LOGITS_AT_ONCE):
            log_p = checked(self.engine.logits(hidden[start : start + LOGITS_AT_ONCE])).log_softmax(-1)
            here = (start <= rows) & (rows < start + LOGITS_AT_ONCE)
            found[here] = log_p[rows[here] - start, tokens[here]].cpu()
        return torch.stack([one.sum() for one in found.split([len(query.answer) for query in queries])])


def answer(
    checkpoint: Checkpoint,
    chats: Sequence[Chat],
    decoding: Decoding,
    settings: GenerateSettings,
    stream: Callable[[str], None] | None = None,
) -> list[str]:
    """The text of each chat's answer. `stream` gets a single chat's piece by piece as it comes."""
    chats = [chat.with_system(settings.system or decoding.system) for chat in chats]
    decoding.method.prepare(checkpoint, chats)
    engine, batches, sent = checkpoint.engine, batches_of(chats, first_token=False), 0

    def send(text: str) -> None:
        nonlocal sent
        if stream and len(text) > sent:
            stream(text[sent:])
            sent = len(text)

    def on_token(tokens: list[int]) -> None:
        send(engine.format.decode(tokens).rstrip("\ufffd"))  # a character may take several tokens

    found = Answerer(engine, [decoding], settings.max_new_tokens or OPEN_TOKENS)(batches, on_token if stream else None)
    if len(batches) > 1:
        found = workers.progress(found, len(batches), "Answering")
    texts: dict[Chat, str] = {}
    for batch, (responses,) in zip(batches, found, strict=True):
        texts |= {chat: response.text for chat, response in zip(batch, responses, strict=True)}
    if stream:
        send(texts[chats[0]])
    return [texts[chat] for chat in chats]
