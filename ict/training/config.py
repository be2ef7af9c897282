"""All that decides what training learns. Stored work is keyed by these values."""

from dataclasses import dataclass

from ict.training.answered import AnsweredQuestions
from ict.training.attributes import Attributes
from ict.training.captions import Captions
from ict.training.crops import Crops
from ict.training.examples import Source
from ict.training.hold import Hold
from ict.training.presence import Presence

SOURCES: tuple[Source, ...] = (Presence(), Attributes(), Hold(), Captions(), AnsweredQuestions())


@dataclass(frozen=True)
class TrainingConfig:
    epochs: int
    shifts: bool = True  # False learns gains alone
    sources: tuple[Source, ...] = SOURCES
    crops: Crops = Crops()
    views_per_step: int = 4
    rate: float = 0.03
    warm_up: int = 10  # steps
    betas: tuple[float, float] = (0.9, 0.99)
    max_norm: float = 1.0  # of the gradient
    tolerance: float = 0.005  # a held-out score this far under the best is noise; any further, and training stops
    max_drift: float = 0.25  # nats a token, between the captions' distributions and their targets
