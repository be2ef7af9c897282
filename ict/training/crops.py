"""Random crops of a labelled photo. An object that falls outside is absent from the very scene that suggests it."""

import random
from dataclasses import dataclass

from ict.data.photos import Box
from ict.data.scenes import Scene
from ict.data.views import View


def _shown(box: Box, window: Box) -> float:
    """The share of the box that lies in the window, or of the window that it fills if that is more."""
    width, height = (max(0.0, min(box[i + 2], window[i + 2]) - max(box[i], window[i])) for i in (0, 1))
    smaller = min((right - left) * (bottom - top) for left, top, right, bottom in (box, window))
    return width * height / max(smaller, 1e-9)


@dataclass(frozen=True)
class Crops:
    sides: tuple[float, float] = (0.55, 0.9)  # as shares of the photo's
    tries: int = 20

    def draw(self, scene: Scene, rng: random.Random) -> tuple[Scene, View] | None:
        """A crop that shows most of some object, mirrored half the time, with its labels.

        An object that is cut, or has no box, is neither present nor absent. None if no such crop was found.
        """
        for _ in range(self.tries):
            width, height = rng.uniform(*self.sides), rng.uniform(*self.sides)
            left, top = rng.uniform(0, 1 - width), rng.uniform(0, 1 - height)
            window = (left, top, left + width, top + height)
            shown = {name: max(_shown(box, window) for box in boxes) for name, boxes in scene.boxes.items() if boxes}
            if present := [name for name, share in shown.items() if share > 0.5]:
                absent = [
                    *scene.absent,
                    *(name for name, share in shown.items() if share == 0 and name not in scene.partly_boxed),
                ]
                view = View(scene.photo, crop=window, mirror=rng.random() < 0.5)
                return Scene(scene.photo, {name: [] for name in present}, absent), view
        return None
