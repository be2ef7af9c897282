"""A model's prompt format: from a chat to the tokens that its stock processor would give."""

import copy
import re
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import jinja2
from transformers.utils.chat_template_utils import encode_marked_chat, mark_control_tokens

from ict.data.chats import Chat
from ict.errors import IctError
from ict.models.families import Family

SAMPLE = "Is there a dog in the image?"
Tokens = tuple[int, ...]
Outline = tuple[tuple[str, tuple[str | None, ...]], ...]  # each message's role and parts, with None for a photo


def outline(chat: Chat) -> Outline:
    """Chats that differ only in their photos have one outline, and so one prompt."""
    return tuple(
        (message.role, tuple(part if isinstance(part, str) else None for part in message.parts))
        for message in chat.messages
    )


class PromptFormat:
    def __init__(self, processor: Any, family: Family, stop: int | list[int] | None) -> None:
        """`stop` is the generation config's. Some checkpoints name another token there than their tokenizer does."""
        self.processor, self.family = processor, family
        self.tokenizer = copy.deepcopy(processor.tokenizer)  # loader threads use the processor's own
        stops = [*(stop if isinstance(stop, list) else [stop]), self.tokenizer.eos_token_id]
        self.stop = {token for token in stops if token is not None}
        self.yes, self.no = self.spellings("yes"), self.spellings("no")
        if not (self.yes and self.no):
            raise IctError('This model\'s tokenizer has no single token for "yes" or for "no".')
        self._template = None if getattr(processor, "chat_template", None) else family.template
        if not (self._template or getattr(processor, "chat_template", None)):
            raise IctError("This checkpoint has no chat template, so its prompt format is unknown.")
        special = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        self._control = re.compile("|".join(map(re.escape, sorted(special, key=len, reverse=True))) or "(?!)")
        self.text = lru_cache(2**14)(self._text)
        self.tokens = lru_cache(2**12)(self._tokens)

    def spellings(self, word: str) -> list[int]:
        """The single tokens that spell the word, in any usual case, with or without a space before it."""
        forms = {mark + form for mark in ("", "Ġ", "▁") for form in (word, word.capitalize(), word.upper())}
        return sorted(set(self.tokenizer.convert_tokens_to_ids(list(forms))) - {None, self.tokenizer.unk_token_id})

    def sample(self, question: str = SAMPLE, photos: int = 1) -> str:
        return self.text((("user", (*[None] * photos, question)),))

    def lacks_start(self, text: str) -> bool:
        """A template that writes its own start token must not get a second one from the tokenizer."""
        return not (self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token))

    def _text(self, chat: Outline) -> str:
        """The prompt, with a placeholder for each photo. A last message of the assistant's is continued."""
        messages = [{"role": role, "content": [self._part(part) for part in parts]} for role, parts in chat]
        ending = "continue_final_message" if chat[-1][0] == "assistant" else "add_generation_prompt"
        try:
            text = self.processor.apply_chat_template(messages, self._template, tokenize=False, **{ending: True})
        except (jinja2.TemplateError, ValueError, TypeError) as error:
            raise IctError(f"This model's chat template refuses the conversation: {error}") from error
        for role, parts in chat:
            if role == "system" and not all(self._part(part).get("text", "").strip() in text for part in parts):
                raise IctError("This model's chat template has no place for a system prompt. Put it in the question.")
        return text

    def _part(self, part: str | None) -> dict[str, str]:
        """Control tokens are marked, so that "<image>" in a question stays text."""
        if part is None:
            return {"type": "image"}
        return {"type": "text", "text": mark_control_tokens(part, self._control)}

    def _tokens(self, chat: Outline, expansions: tuple[str, ...] = ()) -> Tokens:
        """`expansions` are what the processor writes for each photo's placeholder."""
        text = self.text(chat)
        if expansions:
            try:
                (text,), _ = self.processor.get_text_with_replacements([text], list(expansions))
            except StopIteration:
                raise IctError("This model's chat template writes more photos than the conversation has.") from None
        if any(self._control.search(part) for _, parts in chat for part in parts if part):
            start = self.tokenizer.encode("", add_special_tokens=self.lacks_start(text))
            return (*start, *encode_marked_chat(self.tokenizer, text))
        return tuple(self.tokenizer.encode(text, add_special_tokens=self.lacks_start(text)))

    def answer_tokens(self, chat: Chat, answer: str) -> Tokens:
        """The answer as the model would write it: after "Assistant:", for example, it starts with a space."""
        ending = self.text(outline(chat))[-1:]
        if ending == ":" and not answer[:1].isspace():
            answer = " " + answer
        encode = partial(self.tokenizer.encode, add_special_tokens=False, split_special_tokens=True)
        # SentencePiece puts a space before a text of its own, so the answer is encoded behind the prompt's ending.
        before, together = encode(ending), encode(ending + answer)
        return tuple(together[len(before) :] if together[: len(before)] == before else encode(answer))

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True).strip()
