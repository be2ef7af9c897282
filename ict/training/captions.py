"""The model's own caption: stay near the unsteered model, but leave out absent objects and repetition."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ict.data.chats import Chat
from ict.data.objects import Lexicon
from ict.data.polling import rng_of
from ict.data.scenes import Scene
from ict.data.views import View
from ict.decoding.sampling import GREEDY_SAMPLER
from ict.engine.runner import Engine
from ict.engine.scheduler import Request, generate
from ict.engine.tree import Query
from ict.runs import journal
from ict.settings import CAPTION_PROMPT
from ict.training.examples import Draw, Example, Loss, Sample, TrainingData

RUN = 4  # tokens that, said again, are a repetition
CAPTIONED_PHOTOS = 64  # in a batch


@dataclass(frozen=True)
class ReferenceOutput:
    """The unsteered model's caption, with the likeliest tokens at each position."""

    tokens: list[int]
    candidates: list[list[int]]
    log_p: list[list[float]]


def lexicon_of(scenes: Iterable[Scene]) -> Lexicon:
    return Lexicon.everyday(sorted({name for scene in scenes for name in (*scene.boxes, *scene.absent)}))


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


def _with_rest(log_p: Tensor) -> Tensor:
    """One more column, for all the tokens that were not kept."""
    return torch.cat([log_p, (1 - log_p.exp().sum(-1, keepdim=True)).clamp_min(1e-5).log()], -1)


@dataclass(frozen=True)
class ReverseKl:
    """KL(steered ‖ target) at each token of a caption.

    Where the model cannot tell whether an object is there, this direction averages the two tilts, so it keeps quiet.
    The other direction averages probabilities, which makes it guess more.
    """

    answer: tuple[int, ...]
    candidates: Tensor  # [tokens, kept]
    target: Tensor  # [tokens, kept + 1], as log-probabilities
    weights: Tensor  # [tokens]

    def loss(self, engine: Engine, hidden: Tensor) -> Loss:
        logits = engine.logits(hidden)
        now = _with_rest(logits.log_softmax(-1).gather(1, self.candidates.to(logits.device)))
        divergence = (now.exp() * (now - self.target.to(now))).sum(-1)
        return Loss(divergence @ self.weights.to(now), divergence.mean().detach())


@dataclass(frozen=True)
class Captions:
    prompts: tuple[str, ...] = (CAPTION_PROMPT, CAPTION_PROMPT, "Describe this photo.", "What is in this picture?")
    length: int = 128
    kept: int = 32  # candidates at each position
    # Added to the target's logits. Naming an object pays when it is present eight times in nine.
    absent_tilt: float = -12.0
    present_tilt: float = 1.5
    repeat_tilt: float = -2.0
    token_weight: float = 0.01
    mention_weight: float = 1.0  # more, for a position where an object's name is certain to come

    def prepare(self, data: TrainingData) -> Draw:
        mentions = Mentions(data.engine.format.tokenizer, lexicon_of(data.scenes))
        scenes, chats = {scene.photo.digest: scene for scene in data.scenes}, {}
        for photo, scene in scenes.items():
            prompt = rng_of(scene.photo, "anchor", data.seed).choice(self.prompts)
            chats[photo] = data.wording.chat(View(scene.photo), prompt)
        folder = data.stage("reference-captions", self.prompts, self.length, self.kept)
        references = journal.complete_batches(
            folder, chats, CAPTIONED_PHOTOS, lambda batches: self.references(data.engine, batches), "Captioning"
        )

        @cache
        def example(photo: str) -> Example:
            return Example(
                chats[photo], self.objective(scenes[photo], ReferenceOutput(**references.pop(photo)), mentions)
            )

        def draw(sample: Sample, rng: random.Random) -> list[Example]:
            return [example(sample.scene.photo.digest)] if sample.is_whole else []

        return draw

    @torch.no_grad()
    def references(self, engine: Engine, batches: Sequence[Sequence[Chat]]) -> Iterator[list[dict[str, Any]]]:
        for batch, prompts in zip(batches, engine.prompts(batches), strict=True):
            requests = [Request([Query(prompts[chat])]) for chat in batch]
            captions = [one.tokens for one in generate(engine, requests, GREEDY_SAMPLER, self.length)]
            queries = [Query(prompts[chat], answer=tuple(tokens)) for chat, tokens in zip(batch, captions, strict=True)]
            found = []
            for tokens, hidden in zip(captions, engine.teacher_force(queries), strict=True):
                log_p, candidates = engine.logits(hidden).log_softmax(-1).topk(self.kept)
                rounded = log_p.cpu().double().round(decimals=6)  # some devices have no float64
                found.append(vars(ReferenceOutput(tokens, candidates.tolist(), rounded.tolist())))
            yield found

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
        target = (_with_rest(unsteered) + pad(objects + repeats, (0, 1))).log_softmax(-1)
        weights = self.token_weight + self.mention_weight * (unsteered.exp() * (objects != 0)).sum(-1)
        return ReverseKl(tuple(reference.tokens), torch.tensor(reference.candidates), target, weights)
