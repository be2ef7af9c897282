"""The loss on a caption: stay near the unsteered model, but leave out absent objects and repetition."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ict.data.coco import Scene
from ict.data.objects import Lexicon
from ict.fitting.anchors import Anchor

# Added to the target's logits. Naming an object pays when it is present eight times in nine.
ABSENT_TILT, PRESENT_TILT, REPEAT_TILT = -12.0, 1.5, -2.0
MENTION_WEIGHT = 100.0  # of a position where an object's name is certain to come, against 1 elsewhere
RUN = 4  # tokens that, said again, are a repetition


def _with_rest(log_p: Tensor) -> Tensor:
    """One more column, for all the tokens that were not kept."""
    return torch.cat([log_p, (1 - log_p.exp().sum(-1, keepdim=True)).clamp_min(1e-5).log()], -1)


def lexicon_of(scenes: Iterable[Scene]) -> Lexicon:
    return Lexicon.everyday(sorted({name for scene in scenes for name in (*scene.boxes, *scene.absent)}))


class CaptionLoss:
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

    def tilts(self, scene: Scene, anchor: Anchor) -> tuple[list[list[float]], list[list[float]]]:
        """For each position and candidate: the tilt for the object that it names, and that for repeating.

        A present object is rewarded only until it has been mentioned; any further would teach repetition.
        """
        worth = dict.fromkeys(scene.absent, ABSENT_TILT) | dict.fromkeys(scene.boxes, PRESENT_TILT)
        tokens, objects, repeats, runs = anchor["tokens"], [], [], set()
        for position, (token, candidates) in enumerate(zip(tokens, anchor["ids"], strict=True)):
            before = tokens[max(0, position + 1 - RUN) : position]
            objects.append([worth.get(self.named(before, candidate) or "", 0.0) for candidate in candidates])
            repeats.append([REPEAT_TILT * ((*before, candidate) in runs) for candidate in candidates])
            runs.add((*before, token))
            if (name := self.named(before, token)) and name in scene.boxes:
                worth[name] = 0.0
        return objects, repeats

    def __call__(self, scene: Scene, anchor: Anchor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The loss, and the mean divergence of the caption's tokens from their targets.

        The divergence is KL(steered ‖ target). Where the model cannot tell whether an object is there, that averages
        the two tilts, so it keeps quiet. The other direction averages probabilities, which makes it guess more.
        """
        objects, repeats = map(logits.new_tensor, self.tilts(scene, anchor))
        unsteered = logits.new_tensor(anchor["log_p"])
        target = (_with_rest(unsteered) + pad(objects + repeats, (0, 1))).log_softmax(-1)
        now = _with_rest(logits.log_softmax(-1).gather(1, torch.tensor(anchor["ids"], device=logits.device)))
        divergence = (now.exp() * (now - target)).sum(-1)
        weight = 1 + MENTION_WEIGHT * (unsteered.exp() * (objects != 0)).sum(-1)
        return divergence @ weight / 100, divergence.mean().detach()
