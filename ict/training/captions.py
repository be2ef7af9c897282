"""The model's own caption: stay near the unsteered model, but leave out absent objects and repetition."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ict.data.objects import Lexicon
from ict.data.polling import rng_of
from ict.data.scenes import Scene, lexicon_of
from ict.data.views import View
from ict.settings import CAPTION_PROMPT
from ict.training.examples import Draw, Example, Sample, TrainingData
from ict.training.references import ReferenceOutput, ReverseKl, reference_outputs, with_rest

RUN = 4  # tokens that, said again, are a repetition


class Mentions:
    """Which object a token would name."""

    def __init__(self, tokenizer: Any, lexicon: Lexicon) -> None:
        self.tokenizer, self.lexicon = tokenizer, lexicon
        self.words: dict[int, str] = {}  # that can end a mention and are one token; half a word cannot be taken back
        for word in sorted({phrase.split()[-1] for phrase in lexicon.names} - {"orange"}):  # mostly the colour
            for form in (word, word + "s", word + "es"):
                tokens = tokenizer.encode(f"a {form}", add_special_tokens=False)[1:]
                self.words |= {tokens[0]: form} if len(tokens) == 1 else {}

    def named(self, before: Sequence[int], token: int) -> str | None:
        """The object whose mention `token` would complete. After "teddy", "bear" names no bear."""
        if token not in self.words:
            return None
        text = self.tokenizer.decode(before)
        mentions = self.lexicon.mentions(f"{text} {self.words[token]}")
        return mentions[-1] if mentions and mentions != self.lexicon.mentions(text) else None


@dataclass(frozen=True)
class Captions:
    prompts: tuple[str, ...] = (CAPTION_PROMPT, CAPTION_PROMPT, "Describe this photo.", "What is in this picture?")
    length: int = 128
    # Added to the target's logits. Naming an object pays when it is present eight times in nine.
    absent_tilt: float = -12.0
    present_tilt: float = 1.5
    repeat_tilt: float = -2.0
    token_weight: float = 0.01
    mention_weight: float = 1.0  # more, for a position where an object's name is certain to come
    opening: int = 8  # tokens that set a caption's style. If they drift, the model writes a short one
    opening_weight: float = 0.25  # more, for each of them

    def prepare(self, data: TrainingData) -> Draw:
        mentions = Mentions(data.engine.format.tokenizer, lexicon_of(data.scenes))
        scenes, chats = {scene.photo.digest: scene for scene in data.scenes}, {}
        for photo, scene in scenes.items():
            prompt = rng_of(scene.photo, "anchor", data.seed).choice(self.prompts)
            chats[photo] = data.wording.chat(View(scene.photo), prompt)
        references = reference_outputs(data, chats, self.length, "Captioning")

        @cache
        def example(photo: str) -> Example:
            return Example(chats[photo], self.objective(scenes[photo], references.pop(photo), mentions))

        def draw(sample: Sample, rng: random.Random) -> list[Example]:
            return [example(sample.scene.photo.digest)] if sample.is_whole else []

        return draw

    def tilts(self, scene: Scene, reference: ReferenceOutput, mentions: Mentions) -> tuple[Tensor, Tensor]:
        """For each position and candidate: the tilt for the object that it names, and that for repeating.

        A present object is rewarded only until it has been mentioned; any further would teach repetition.
        """
        worth = dict.fromkeys(scene.absent, self.absent_tilt) | dict.fromkeys(scene.boxes, self.present_tilt)
        tokens, objects, repeats, runs = reference.tokens, [], [], set()
        for position, (token, candidates) in enumerate(zip(tokens, reference.candidates, strict=True)):
            before = tokens[max(0, position + 1 - RUN) : position]
            objects.append([worth.get(mentions.named(before, candidate) or "", 0.0) for candidate in candidates])
            repeats.append([self.repeat_tilt * ((*before, candidate) in runs) for candidate in candidates])
            runs.add((*before, token))
            if (name := mentions.named(before, token)) and name in scene.boxes:
                worth[name] = 0.0
        return torch.tensor(objects), torch.tensor(repeats)

    def objective(self, scene: Scene, reference: ReferenceOutput, mentions: Mentions) -> ReverseKl:
        objects, repeats = self.tilts(scene, reference, mentions)
        unsteered = torch.tensor(reference.log_p)
        target = (with_rest(unsteered) + pad(objects + repeats, (0, 1))).log_softmax(-1)
        weights = self.token_weight + self.mention_weight * (unsteered.exp() * (objects != 0)).sum(-1)
        weights[: self.opening] += self.opening_weight
        return ReverseKl(tuple(reference.tokens), torch.tensor(reference.candidates), target, weights)
