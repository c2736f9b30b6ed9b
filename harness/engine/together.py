"""Ends a run alike on all ranks, so that none goes on to another run alone."""

from dataclasses import dataclass

from harness._torch.distributed import collectives, peers
from harness.model.errors import NotApplicableError, first_line


class PeerError(Exception):
    """Another rank has raised, and says so itself."""


@dataclass(frozen=True)
class Ending:
    said: str
    phase: str
    call: int
    is_cause: bool  # If not, it has only missed a rank that had stopped.
    is_not_applicable: bool


def shared_error(
    error: BaseException | None, phase: str, call: int
) -> tuple[Exception, Ending] | None:
    """What this rank must raise for another's sake, if anything."""
    if not peers.current() or isinstance(error, peers.RanksLostError):
        return None
    collectives.wait_for_all()
    own = None
    if error is not None:
        is_skip = isinstance(error, NotApplicableError)
        is_cause = not isinstance(error, collectives.OutOfStepError)
        own = Ending(str(error) if is_skip else first_line(error), phase, call, is_cause, is_skip)
    endings = {rank: each for rank, each in peers.gather(own).items() if each}
    if not endings:
        return None
    rank, cause = min(
        endings.items(), key=lambda x: (not x[1].is_not_applicable, not x[1].is_cause)
    )
    if own and (own.is_cause, own.is_not_applicable) == (cause.is_cause, cause.is_not_applicable):
        return None
    if cause.is_not_applicable:
        return NotApplicableError(cause.said), cause
    return PeerError(f"rank {rank} raised {cause.said}"), cause
