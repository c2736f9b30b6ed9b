"""What one replay has seen: the ops that eager called, and where it met the recording."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from torch import Tensor

from harness._torch.ops.library import Op
from harness.checkpoints.recording import RecordedCall
from harness.compare.closeness import Closeness
from harness.graphs.notes import Place
from harness.model.report import Coverage

# A step, and the name of its operand or the index of its result.
Spot = tuple[int, str | int]


@dataclass(frozen=True, slots=True)
class Step:
    """One call of an op that is no view."""

    op: str
    place: Place
    parents: tuple[int, ...]  # The steps that made its operands. A recorded result has none.
    computes: bool  # It does more than move numbers.
    is_drawn: bool  # Random numbers have gone into it.
    is_backward: bool
    is_kernel: bool


@dataclass(eq=False)
class Meeting:
    """One value that both sides have. A stretch ends there."""

    spots: list[Spot]  # Several products may take the same value.
    maker: int | None  # The step. None for a value that the call was given.
    call: RecordedCall
    recorded: Tensor
    closeness: Closeness
    is_drawn: bool
    eager: Tensor | None = None  # A copy, if it is in doubt.
    is_fused: bool = False  # It is the result of a call that only compiled code makes.

    @property
    def is_result(self) -> bool:
        return isinstance(self.spots[0][1], int)

    @property
    def name(self) -> str:
        step, which = self.spots[0]
        return f"result_{step}" + "'" * which if isinstance(which, int) else f"{which}_{step}"


@dataclass
class Trace:
    steps: list[Step] = field(default_factory=list)
    meetings: list[Meeting] = field(default_factory=list)
    # These three hold steps.
    checkpoints: list[int] = field(default_factory=list)
    taken: list[int] = field(default_factory=list)  # Their results are the recording's.
    fused: list[int] = field(default_factory=list)  # Eager went on from a fused op's result.
    kernels: list[tuple[Op, RecordedCall | None]] = field(default_factory=list)

    replaced: set[int] = field(default_factory=set)  # The steps whose results those have replaced.
    allocates: bool = False  # Uninitialised memory.
    ends: set[int] = field(default_factory=set)  # The steps that made what the calls have left.

    def coverage(self, only_backward: bool = False) -> Coverage:
        """Leaves out the products that nothing uses, since the compiler drops them."""
        used = self.ancestors([*self.ends, *(each.maker for each in self.meetings)])
        used.update(self.taken, self.fused)
        return Coverage(
            *(
                sum(x in used and (self.steps[x].is_backward or not only_backward) for x in steps)
                for steps in (self.checkpoints, self.taken, self.fused)
            )
        )

    def ancestors(self, steps: Iterable[int | None], known: Collection[int] = ()) -> set[int]:
        """Returns the steps, and those that went into them, short of the `known` ones."""
        found: set[int] = set()
        starts = {each for each in steps if each is not None}
        pending = list(starts)
        while pending:
            if (step := pending.pop()) not in found and step not in known:
                found.add(step)
                if step in starts or step not in self.replaced:
                    pending += self.steps[step].parents
        return found

    def stretches(self) -> Iterator[tuple[Meeting, list[int]]]:
        """Yields each meeting, with the steps that have gone into no earlier one."""
        covered: set[int] = set()
        for meeting in self.meetings:
            own = self.ancestors([meeting.maker], covered)
            covered |= own
            yield meeting, sorted(own)

    def last_stretch(self, step: int) -> list[int]:
        covered = self.ancestors(each.maker for each in self.meetings)
        return sorted(self.ancestors([step], covered)) or [step]
