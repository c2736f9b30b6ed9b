"""What becomes of a difference between operands, at a value that is computed from them."""

from enum import Enum, auto

from torch import Tensor

from harness.compare.closeness import distance
from harness.compare.constants import HARMLESS, few_steps, nearer


class Effect(Enum):
    MADE_UP = auto()  # Compiled code undoes it.
    HARMLESS = auto()  # The program itself does, as a norm undoes a scale.
    KEPT = auto()
    UNCLEAR = auto()


def effect_of(
    compiled: Tensor | None, own: Tensor | None, recorded: Tensor | None, mixed: Tensor | None
) -> Effect | None:
    """Takes what eager computes from its own operands, the recorded ones, and a mixture."""
    if compiled is None or own is None or recorded is None or mixed is None:
        return None
    if not (effect := distance(own, recorded)):
        return None
    compiled = compiled.reshape(own.shape) if compiled.numel() == own.numel() else compiled
    from_own, from_recorded = distance(compiled, own), distance(compiled, recorded)
    if from_own < nearer(own.numel()) * from_recorded:
        return Effect.MADE_UP
    if effect <= few_steps(own.dtype)[0]:
        return Effect.HARMLESS if HARMLESS * effect <= distance(own, mixed) else Effect.UNCLEAR
    return Effect.KEPT if from_recorded < nearer(own.numel()) * from_own else Effect.UNCLEAR
