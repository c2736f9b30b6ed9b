"""Says when a wrong call has reused the graph of an earlier one, and what has changed since."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace

from harness.capture.python_state import PythonState, TooMuchStateError, what_has_changed
from harness.engine.arguments import Arguments
from harness.engine.cell import Cell
from harness.engine.play import PlayError
from harness.graphs.compilation import Compilation
from harness.model.findings import Finding, paragraph
from harness.system.origins import Origin, origin_of_file


def after_reuse(finding: Finding, changes: Sequence[str]) -> Finding:
    start = "This call reused the graph of an earlier one"
    text = f"{start}. Only its tensors were seen to have changed since."
    if changes:
        text = paragraph(f"{start}, which may be stale. Since then:", changes)
    return replace(finding, details=[*finding.details, text], changed=changes)


def with_reuse(cell: Cell, found: list[Finding], compiled: Sequence[Compilation]) -> list[Finding]:
    """Adds to the first finding what has changed in Python, if its call has compiled nothing."""
    wrong = min((each for each in found if each.is_miscompile), key=lambda x: x.call, default=None)
    earlier = [each.call for each in compiled if wrong and each.call <= wrong.call]
    if not (wrong and earlier) or max(earlier) == wrong.call or cell.consensus.is_shared:
        return found
    states: dict[int, dict[str, str]] = {}

    def observer(arguments: Arguments) -> nullcontext[None]:
        roots = {**arguments.named, cell.name: cell.target}
        with suppress(TooMuchStateError):
            state = PythonState(roots, lambda x: origin_of_file(x.co_filename) is Origin.USER)
            states[arguments.index] = state.in_words()
        return nullcontext()

    with suppress(PlayError):
        cell.play_eager(cell.scenario.up_to(wrong.call), observer=observer)
    pair = states.get(max(earlier)), states.get(wrong.call)
    if not (pair[0] and pair[1] and (changes := what_has_changed(pair[0], pair[1]))):
        return found
    return [after_reuse(each, changes) if each is wrong else each for each in found]
