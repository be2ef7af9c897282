"""VTI, from "Reducing Hallucinations in Vision-Language Models via Latent Space Steering"."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import model_validator

from ict.data.labels import read_labels
from ict.data.objects import with_article
from ict.data.polling import Poll, drawn
from ict.data.scenes import Scene
from ict.errors import IctError
from ict.methods.base import Chat, Method, MethodConfig, option
from ict.runs.files import digest
from ict.settings import CAPTION_PROMPT

if TYPE_CHECKING:
    from torch import Generator, Tensor

MASKED = 0.99  # of the patches, in each masked copy of a photo


class VtiConfig(MethodConfig):
    vti: Path | None = option(None, "Decode by VTI, with directions from the calibration photos in this folder.")
    vti_annotations: Path | None = option(None, "Those photos' objects: COCO JSON, a YOLO folder or a table.")
    vti_vision: float = option(0.9, "VTI's strength in the vision tower.")
    vti_text: float = option(0.9, "VTI's strength in the decoder.")
    vti_photos: int = option(70, "How many photos VTI's directions are made from.", ge=2)
    vti_masks: int = option(50, "How many masked copies of each.", ge=1)

    @model_validator(mode="after")
    def _has_labels(self) -> Self:
        if self.vti and not self.vti_annotations:
            raise ValueError("vti needs vti_annotations")
        return self

    def label(self) -> str:
        return "VTI" if self.vti else ""

    def is_random(self) -> bool:
        return True

    def build(self, seed: int) -> Method:
        return Vti(self, seed)


def layers_of(model: Any) -> dict[str, list[Any]]:
    decoder = list(model.get_decoder().layers)
    vision = [module for module in model.modules() if hasattr(module, "mlp") and module not in decoder]
    return {"vision": vision, "text": decoder}


def direction(differences: Tensor) -> Tensor:
    """The mean plus the first principal component, turned toward the mean, from [..., examples, features]."""
    import torch

    mean = differences.mean(-2, keepdim=True)
    centred = differences - mean
    weights = torch.linalg.eigh(centred @ centred.mT).eigenvectors[..., -1:]
    component = torch.nn.functional.normalize(weights.mT @ centred, dim=-1)
    return (mean + component * torch.where((component * mean).sum(-1, keepdim=True) < 0, -1, 1))[..., 0, :]


def masked(pixels: Tensor, patch: int, generator: Generator) -> Tensor:
    """Nearly all patches of each tile set to its channels' means."""
    import torch

    *tiles, _, height, width = pixels.shape
    rows, columns = -(-height // patch), -(-width // patch)
    ranks = torch.rand(*tiles, 1, rows * columns, generator=generator).argsort(-1)
    hidden = (ranks < int(MASKED * rows * columns)).unflatten(-1, (rows, columns)).to(pixels.device)
    hidden = hidden.repeat_interleave(patch, -2).repeat_interleave(patch, -1)[..., :height, :width]
    return torch.where(hidden, pixels.mean((-2, -1), keepdim=True), pixels)


def captions_of(scene: Scene, poll: Poll) -> list[str]:
    """A true caption from the labels, and one with the absent object that goes best with them."""
    invented = max(scene.absent, key=lambda name: poll.affinity(scene, name))
    return [
        f"The image shows {' and '.join(map(with_article, names))}."
        for names in (scene.boxes, [*scene.boxes, invented])
    ]


class Vti(Method):
    def __init__(self, config: VtiConfig, seed: int) -> None:
        self.config, self.seed = config, seed
        self.directions: dict[str, Tensor] = {}  # vision: [layers, tokens, hidden]; text: [layers, hidden]

    def prepare(self, vlm: Any, chats: Sequence[Chat]) -> list[str]:
        from ict.models.feature_cache import FeatureCache

        config = self.config
        assert config.vti and config.vti_annotations
        choose = partial(drawn, seed=self.seed, limit=config.vti_photos)
        found = read_labels([config.vti_annotations], [config.vti], choose).scenes
        scenes = [scene for scene in found if scene.boxes and scene.absent]
        if len(scenes) < 2:
            raise IctError(f"VTI needs two photos with a present and an absent object; {config.vti} has {len(scenes)}.")
        labels = [(scene.photo.digest, list(scene.boxes), scene.absent) for scene in scenes]
        key, cache = digest("vti", vlm.identity, labels, config.vti_masks, self.seed), FeatureCache(vlm.runtime)
        if not (directions := cache.get(key)):
            cache.put(key, directions := self._directions(vlm, scenes))
        self.directions = directions
        return [key]

    def _directions(self, vlm: Any, scenes: Sequence[Scene]) -> dict[str, Tensor]:
        import torch

        layers, poll, generator = layers_of(vlm.model), Poll(scenes), torch.Generator().manual_seed(self.seed)

        @torch.no_grad()
        def states(inputs: dict[str, Any], part: str) -> Tensor:
            """Each layer's output: for the vision tower the mean over tiles, for the decoder the last token's."""
            seen: list[Tensor] = []
            with ExitStack() as stack:
                for layer in layers[part]:
                    stack.enter_context(layer.register_forward_hook(lambda module, args, output: seen.append(output)))
                vlm.model(**inputs, use_cache=False)
            return torch.stack(
                [(one.float().mean(0) if part == "vision" else one[0, -1].float()).cpu() for one in seen]
            )

        visual, textual = [], []
        for scene in scenes:
            true, invented = (vlm.inputs(scene.photo, CAPTION_PROMPT, text) for text in captions_of(scene, poll))
            if true["pixel_values"].ndim < 4:
                raise IctError("VTI needs a vision tower with a fixed number of patches, and this one's varies.")
            patch, pixels = vlm.model.config.vision_config.patch_size, true["pixel_values"]
            copies = ({**true, "pixel_values": masked(pixels, patch, generator)} for _ in range(self.config.vti_masks))
            total = sum(states(copy, "vision") for copy in copies)
            visual.append((total / self.config.vti_masks - states(true, "vision")).bfloat16())
            textual.append(states(true, "text") - states(invented, "text"))
        # A direction spans all layers: one for each of the tower's tokens, and one for the decoder.
        by_token = [direction(one.flatten(1).float()).view(one.shape[1:]) for one in torch.stack(visual).unbind(2)]
        return {
            "vision": torch.stack(by_token, 1),
            "text": direction(torch.stack(textual).flatten(1)).view_as(textual[0]),
        }

    @contextmanager
    def hooks(self, model: Any) -> Iterator[None]:
        from torch.nn.functional import normalize

        def turn(toward: Tensor, mlp: Any, inputs: Any, output: Tensor) -> Tensor:
            exact = output.float()
            turned = normalize(normalize(exact, dim=-1) + toward.to(exact.device), dim=-1)
            return (exact.norm(dim=-1, keepdim=True) * turned).to(output.dtype)

        with ExitStack() as stack:
            for part, strength in {"vision": self.config.vti_vision, "text": self.config.vti_text}.items():
                steps = 0.1 * strength * normalize(self.directions[part], dim=-1).to(model.device)
                for layer, toward in zip(layers_of(model)[part], steps, strict=False) if strength else ():
                    stack.enter_context(layer.mlp.register_forward_hook(partial(turn, toward)))
            yield
