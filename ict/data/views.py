"""A view says how a photo is shown to the model."""

from dataclasses import dataclass

from ict.data.photos import Box, Photo


@dataclass(frozen=True)
class View:
    photo: Photo
    noise: int | None = None  # the step of forward diffusion, 0 to 999
    boxes: tuple[Box, ...] | None = None  # noise only these
    downsample: int | None = None  # shrink by this ratio, and enlarge again
    seed: int = 0
    crop: Box | None = None  # show only this part
    mirror: bool = False

    @property
    def recipe(self) -> list[object]:
        """What is done to the photo. Clean views are the same under every seed."""
        framing = [self.crop, self.mirror] if self.crop or self.mirror else []  # other views keep their noise's seed
        return [self.noise, self.boxes, self.downsample, None if self.noise is None else self.seed, *framing]

    @property
    def content(self) -> list[object]:
        """All that decides its pixels."""
        return [self.photo.digest, self.recipe]
