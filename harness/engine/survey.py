"""The eager runs that find a case's state, before any that is compared."""

from harness.compare.snapshot import unstable_bytes
from harness.engine.cell import Cell
from harness.engine.finding_state import StateFinder
from harness.engine.play import Observation, PlayError


def survey(cell: Cell) -> PlayError | None:
    """Fills in the state of the cell's scenario, once for a case. Returns what cut that short."""
    inference = cell.mode.inference
    return cell.once((survey, inference), lambda: _survey(cell.longest(inference)))


def _survey(cell: Cell) -> PlayError | None:
    state = cell.scenario.state
    finder, first = _find(cell)
    finders = [finder]
    if cell.consensus.any(finder.has_late_state or finder.changing_ops):
        finder, second = _find(cell)
        finders.append(finder)
        if finders[0].changing_ops and _differ(first, second):
            for each in reversed(finders):
                each.undo_python_values(also_set_up=False)
            state.restored_whole |= set(state.of_kernels)
    for op, is_log in finder.changing_ops.items():
        is_idle = bool(finder.side_effects and op in finder.side_effects.idle_ops)
        if is_idle or is_log:  # A count of the calls whose results are used is no effect.
            state.effects[op] = is_idle or state.effects.get(op, False)
    if isinstance(first, PlayError):
        # Its traceback would hold the run's tensors for as long as the case is known.
        return PlayError(Exception(str(first)), first.phase, first.call, Observation())
    return None


def _find(cell: Cell) -> tuple[StateFinder, Observation | PlayError]:
    finder = StateFinder(cell.scenario.state)
    seen: Observation | PlayError
    try:
        seen = cell.play_eager(observer=finder, under=finder.watching, notes_made=True)
    except PlayError as stop:
        seen = stop
    finder.finish()
    return finder, seen


def _differ(one: Observation | PlayError, other: Observation | PlayError) -> bool:
    if isinstance(one, PlayError) or isinstance(other, PlayError):
        return not isinstance(one, PlayError)
    pairs = zip(one.calls, other.calls, strict=True)
    return any(unstable_bytes([first.after, second.after]) for first, second in pairs)
