"""Contrastive decoding: VCD, M3ID, ICD, and the branches and fusions of "Delve into Visual Contrastive Decoding"."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import model_validator

from ict.data.chats import Chat
from ict.data.photos import Photo
from ict.data.views import View
from ict.methods.base import Branch, Method, MethodConfig, Step
from ict.settings import Name, Several, option

if TYPE_CHECKING:
    from torch import Tensor

Distortion = Literal["noise", "no-image", "downsample", "edit", "instruction"]
Fusion = Literal["naive", "entropy", "pdd", "confidence", "unconfidence"]
MISLEADING_ROLE = "You are a confused object detector. "  # ICD's disturbance
NEEDS = {"noise_steps": "noise", "downsample": "downsample", "m3id": "no-image", "editor": "edit", "edits": "edit"}


class ContrastConfig(MethodConfig):
    contrast: Several[Distortion] = option((), "noise, no-image, downsample, edit or instruction. Repeatable.")
    fusion: Fusion | None = option(None, "How branches are weighted. Default: naive for one, entropy for several.")
    weight: float = option(1.0, "Multiplies every branch's weight (VCD's alpha).", ge=0)
    noise_steps: int | None = option(None, "Steps of the noise branch. Default: 999 on POPE, else 500.", ge=1, le=999)
    downsample: int = option(32, "Ratio of the downsample branch.", ge=1)
    m3id: bool = option(False, "Let the no-image branch's weight grow with the position, as M3ID does.")
    steer_branches: bool = option(True, "Steer the distorted branches too; otherwise contrast doubles the shifts.")
    editor: Name = option("timbrooks/instruct-pix2pix", "The InstructPix2Pix pipeline of the edit branch.")
    edits: Path | None = option(None, "Folder of ready edits, as PHOTO/INSTRUCTION.png.")

    @model_validator(mode="after")
    def _has_its_branches(self) -> Self:
        if len(set(self.contrast)) < len(self.contrast):
            raise ValueError("a contrast branch is named twice")
        for name, branch in NEEDS.items():
            if getattr(self, name) != ContrastConfig.model_fields[name].default and branch not in self.contrast:
                raise ValueError(f"{name} needs the {branch} branch")
        return self

    @property
    def fusion_used(self) -> Fusion:
        return self.fusion or ("entropy" if len(self.contrast) > 1 else "naive")

    def label(self) -> str:
        shows_fusion = len(self.contrast) > 1 or self.fusion
        return " + ".join(self.contrast) + (f" ({self.fusion_used})" if shows_fusion else "")

    def implied(self, benchmark: str) -> dict[str, Any]:
        steps = self.noise_steps or (999 if benchmark == "pope" else 500)
        return {"fusion": self.fusion_used} | ({"noise_steps": steps} if "noise" in self.contrast else {})

    def is_random(self) -> bool:
        return "noise" in self.contrast or "edit" in self.contrast

    def build(self, seed: int) -> Method:
        return Contrast(self, seed)


def entropy(p: Tensor) -> Tensor:
    return -p.xlogy(p).sum(-1)


def hellinger(p: Tensor, q: Tensor) -> Tensor:
    return (p.sqrt() - q.sqrt()).norm(dim=-1) / math.sqrt(2)


def fusion_weights(fusion: Fusion, clean: Tensor, branches: Tensor) -> Tensor:
    """[answers, branches], from logits of [answers, vocabulary] and [answers, branches, vocabulary]."""
    if fusion == "naive":
        return branches.new_ones(branches.shape[:2])
    p = branches.softmax(-1)
    if fusion == "entropy":
        return entropy(p)
    if fusion == "pdd":
        return hellinger(clean.softmax(-1)[:, None], p)
    return p.amax(-1) if fusion == "confidence" else 1 / p.amax(-1)


class Contrast(Method):
    compilable = True

    def __init__(self, config: ContrastConfig, seed: int) -> None:
        self.config, self.seed = config, seed
        self.fusion, self.weight = config.fusion_used, config.weight
        self.growing = config.contrast.index("no-image") if config.m3id else None  # the branch that M3ID weights
        if config.weight:
            self.cutoff = 0.1 if len(config.contrast) == 1 else 0.2
        self._edits: dict[tuple[Photo, str], Photo] = {}  # by the photo and the chat's first question

    def prepare(self, vlm: Any, chats: Sequence[Chat]) -> list[str]:
        if "edit" not in self.config.contrast:
            return []
        from ict.methods import edits

        asked = dict.fromkeys((view.photo, chat.questions[0]) for chat in chats for view in chat.views)
        wanted = {(photo, question): (photo, edits.instruction_for(question)) for photo, question in asked}
        if self.config.edits:
            found = edits.ready_edits(wanted.values(), self.config.edits)
        else:
            found = edits.made_edits(wanted.values(), str(self.config.editor), vlm.device, self.seed)
        self._edits = {key: found[one] for key, one in wanted.items()}
        return [photo.digest for photo in self._edits.values()]

    def branches(self, chat: Chat) -> list[Branch]:
        return [Branch(self._distorted(chat, name), self.config.steer_branches) for name in self.config.contrast]

    def _distorted(self, chat: Chat, name: Distortion) -> Chat:
        match name:
            case "noise":
                return chat.with_views(lambda view: replace(view, noise=self.config.noise_steps, seed=self.seed))
            case "no-image":
                return chat.with_views(lambda view: None)
            case "downsample":
                return chat.with_views(lambda view: replace(view, downsample=self.config.downsample))
            case "edit":
                return chat.with_views(lambda view: View(self._edits[view.photo, chat.questions[0]]))
            case "instruction":
                return chat.with_preamble(MISLEADING_ROLE)

    def scores(self, step: Step) -> Tensor:
        """z + Σ w_i (z − z_i)."""
        clean, branches = step.logits, step.branch_logits
        weights = self.weight * fusion_weights(self.fusion, clean, branches)
        if self.growing is not None:  # (1 − g) / g with g = exp(−0.02 t), where the first token is t = 1
            weights[:, self.growing] *= (0.02 * (step.position + 1)).clamp(max=60).expm1()
        return clean + (weights[..., None] * (clean[:, None] - branches)).sum(1)
