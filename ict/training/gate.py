"""The gate: a fit's steering is weakened until it harms nothing, or else declined."""

from collections.abc import Callable

from ict.calibration.split import GATE_PHOTOS
from ict.checking.checker import Checker
from ict.runs import workers
from ict.scoring.findings import Check
from ict.steering.artifact import Steering

STRENGTHS = (1.0, 0.75, 0.5, 0.25)


def gate(at_strength: Callable[[float], Steering], checker: Checker) -> Steering:
    """The strongest of the steerings that passes, with the check on its card. A declined one does nothing."""
    if len(checker.scenes) < GATE_PHOTOS[0]:
        workers.say(
            f"Too few photos to tell whether the steering does harm: that takes {2 * GATE_PHOTOS[0]} held-out ones. "
            "Its card says that it is unchecked. Run `ict check` on other photos before you rely on it."
        )
        return at_strength(1).with_card(check=Check(verdict="unchecked"))
    for strength in STRENGTHS:
        steering = at_strength(strength)
        check = checker(steering)
        if not check.harms:
            return steering.with_card(check=check)
        workers.say(f"At strength {strength:g} the steering does harm to {check.harms}.")
    workers.say("The steering is declined: its strength is set to zero. Try more photos, or check their labels.")
    return steering.scaled(0).with_card(check=check.model_copy(update={"verdict": "declined"}))
