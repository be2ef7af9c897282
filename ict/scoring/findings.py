"""What a check found: each skill's figures with and without a steering, and whether they show harm."""

from typing import Literal

from pydantic import BaseModel

from ict.scoring.intervals import Interval

NEED_LABELS = ("objects", "counts", "colours", "captions")


class Finding(BaseModel):
    skill: str
    tiles: bool
    figure: str
    questions: int
    unsteered: float
    steered: float
    change: Interval
    harm: bool

    @property
    def where(self) -> str:
        return f"{self.skill} with tiles" if self.tiles else self.skill


class Check(BaseModel):
    """A steering is "declined" if it did harm at every strength that a fit tried, and so was set to zero."""

    verdict: Literal["passed", "harm", "declined", "unchecked"]
    photos: int = 0
    tiled_photos: int = 0
    findings: list[Finding] = []

    @property
    def harms(self) -> str:
        return ", ".join(f"{one.where} ({one.figure.replace('_', ' ')})" for one in self.findings if one.harm)

    @property
    def summary(self) -> str:
        photos = f"{self.photos:,} photos" + (
            f", {self.tiled_photos:,} of them also with tiles" * bool(self.tiled_photos)
        )
        unasked = [skill for skill in NEED_LABELS if all(one.skill != skill for one in self.findings)]
        gaps = f" The labels gave no questions about {' or '.join(unasked)}." if unasked else ""
        return {
            "passed": f"Passed: no clear harm on {photos}.{gaps}",
            "harm": f"Harm on {photos}: {self.harms}.",
            "declined": f"Declined, so it does nothing. Even at its weakest it did harm to {self.harms}.",
            "unchecked": "Unchecked: there were too few photos to tell whether it does harm.",
        }[self.verdict]
