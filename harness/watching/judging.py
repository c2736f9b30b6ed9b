"""Holds a compiled call, or its backward pass, against its eager twin."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from harness._torch.ops.dispatching import EveryOp
from harness._torch.ops.library import Op
from harness.capture.filling import with_garbage
from harness.capture.state import State
from harness.checks.differences import Differences
from harness.checks.side_effects import effect_differences, with_remedy
from harness.compare.comparison import NOT_MADE, Comparison
from harness.compare.elements import UNREPEATABLE
from harness.compare.reruns import Reruns
from harness.compare.snapshot import Call, Snapshot
from harness.compare.tolerance import Tolerance
from harness.compare.writes import map_writes
from harness.engine.play import Observation
from harness.graphs.canonical import display_op_name
from harness.model.findings import Finding
from harness.model.unchecked import Unchecked
from harness.subjects.eager_cell import GARBAGE, marked_undefined, undefined_parts


def has_wrong_values(found: Sequence[Finding]) -> bool:
    """With only a layout or a contract at fault, further checks still say something new."""
    return any(each.kind in ("crash", "output", "mutation", "gradient") for each in found)


def differs_in(paths: Collection[str], eager: Call, compiled: Call) -> bool:
    """Whether any of these values differs by more than a few steps of its dtype."""
    return any(
        each.subject in paths for each in Comparison(eager, compiled, Tolerance()).run().found
    )


def judge(
    eager: Call,
    compiled: Call,
    rerun: Callable[[EveryOp], Call],
    state: State,
    left_out: Collection[str] = (),
) -> Differences:
    def compare(eager: Call, reruns: Reruns | None) -> Differences:
        settled = [(path, False) for path in left_out]
        done = Comparison(eager, compiled, Tolerance(), reruns, settled=settled).run()
        # State that has died with the twin was none.
        return Differences([each for each in done.found if each.code != NOT_MADE], done.unchecked)

    if not (first := compare(eager, None)).found:
        return first
    result = Differences()
    if state.allocates:
        eager = marked_undefined(eager, *(rerun(with_garbage(byte)) for byte in GARBAGE))
        result.unchecked += undefined_parts(Observation((eager,)))
    second = compare(eager, Reruns([eager], lambda mode: [rerun(mode)]))
    result.unchecked += second.unchecked
    for each in second.found:
        if each.code == UNREPEATABLE:
            text = f"`{each.subject}` has other values in each run of eager. If a kernel has state"
            text += " that cannot be restored, the checks have changed it."
            result.unchecked.append(Unchecked("state", text))
        elif each.subject in state.scratch:
            text = f"`{each.subject}` differs. It is taken for scratch memory, which kernels fill."
            result.unchecked.append(Unchecked("state", text))
        else:
            writes = map_writes(each.subject, eager, compiled) if each.kind == "mutation" else None
            result.found.append(replace(with_remedy(each, state), writes=writes))
    return result


def lost_effects(
    eager: Sequence[tuple[Op, str]], compiled: Sequence[tuple[Op, str]], state: State
) -> Iterator[Finding]:
    """Compares the calls of the ops that are made for their effect alone."""

    def as_call(kernels: Sequence[tuple[Op, str]]) -> Call:
        named = [
            (display_op_name(op.name()), words) for op, words in kernels if op in state.effects
        ]
        return Call(Snapshot(), Snapshot(), set(), effects=named)

    return effect_differences(as_call(eager), as_call(compiled), state)
