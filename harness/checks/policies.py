"""The table of what `judge` compares, and what it excuses, for each way in."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from harness.capture.state import State
from harness.compare.comparison import NOT_MADE
from harness.compare.elements import UNREPEATABLE
from harness.compare.snapshot import GRADIENT, Call
from harness.model.findings import Finding
from harness.model.unchecked import Unchecked
from harness.runners.runner import Runner

# Gets a difference, eager's call, the other call and the state. It returns the entry that takes
# the finding's place, or None to let it stand.
Excuse = Callable[[Finding, Call, Call, State], Unchecked | None]


@dataclass(frozen=True)
class Policy:
    # If so, layouts, sharing and effects may differ, and either side's rounding noise counts.
    values_only: bool = False
    excuses: Sequence[Excuse] = ()
    wanted: Callable[[str, Call, Call], bool] = lambda path, expected, actual: True
    # These are for values only.
    autocast: torch.dtype | None = None  # With it, the sides may choose other dtypes.
    skipped: Mapping[str, torch.Tensor] = field(default_factory=dict)  # Elements, by path.
    wider: Callable[[], Sequence[Call]] = tuple  # As in `ValueComparison`.


def _memo(finding: Finding, eager: Call, compiled: Call, state: State) -> Unchecked | None:
    if finding.code != NOT_MADE or finding.subject in state.written - state.scratch:
        return None
    text = f"`{finding.subject}` is made by a kernel only in eager. It is taken for a memo."
    return Unchecked("state", text)


def _scratch(finding: Finding, eager: Call, compiled: Call, state: State) -> Unchecked | None:
    if not (finding.subject in state.scratch and finding.subject in eager.hidden):
        return None
    text = f"`{finding.subject}` differs. It is taken for scratch memory, which kernels fill"
    return Unchecked("state", f"{text} before they read it. state= has it compared.")


def _unrepeatable(finding: Finding, eager: Call, compiled: Call, state: State) -> Unchecked | None:
    if finding.code != UNREPEATABLE:
        return None
    return Unchecked(
        "state",
        f"`{finding.subject}` has other values in each run of eager, so it was not compared.",
    )


def _is_gradient(path: str, expected: Call, actual: Call) -> bool:
    return path.endswith(GRADIENT) and path in actual.outputs


# A case can be mended to be repeatable, so it fails if it is not. A watched program is as it is.
CASE = Policy(excuses=(_memo, _scratch))
WATCHED_GRAPH = Policy(excuses=(_unrepeatable,))
SAME_VALUES = Policy(values_only=True)
SAME_GRADIENTS = Policy(values_only=True, wanted=_is_gradient)


def policy_of(runner: Runner) -> Policy:
    """Returns a case's policy, with the runner's own exemptions."""

    def exemption(finding: Finding, eager: Call, compiled: Call, _: State) -> Unchecked | None:
        return runner.exemption(finding, eager, compiled)

    return replace(CASE, excuses=(exemption, *CASE.excuses))
