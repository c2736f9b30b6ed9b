"""Tells when another thread of the program may have written to a checked call's arguments."""

from collections.abc import Sequence

from harness._torch.compiler.input_uses import Use
from harness.compare.comparison import OUTSIDE_VIEW
from harness.compare.memory import equal, unequal
from harness.compare.snapshot import Call
from harness.model.findings import Finding
from harness.system.threads import OtherThreads
from harness.watching.lending import Loans


class OtherWriters:
    """Make it before the arguments are copied."""

    def __init__(self, threads: OtherThreads, loans: Loans) -> None:
        self._threads, self._loans = threads, loans
        self._versions = self._read([Use.READ])

    def _read(self, uses: Sequence[Use]) -> dict[int, object]:
        return self._loans.versions(uses) if self._threads.exist else {}

    def have_run(self) -> bool:
        return self._threads.have_run()

    def after_call(self) -> None:
        self._versions |= self._read([Use.KERNEL_WRITES])

    def have_changed_weights(self) -> bool:
        """Returns whether the twin has read other values there than the call."""
        return self._versions != self._read(list(Use)) and self._threads.have_run()

    def explained(self, found: Sequence[Finding], eager: Call, compiled: Call) -> list[Finding]:
        """Returns the findings that such a write would explain."""
        if not (found and self._threads.have_run()):
            return []
        is_inside = _differs_inside_views(eager, compiled) or self._loans.differ_from_copies()
        if is_inside or self.have_changed_weights():
            return [each for each in found if each.kind in ("output", "mutation")]
        return [each for each in found if each.code == OUTSIDE_VIEW]


def _differs_inside_views(eager: Call, compiled: Call) -> bool:
    """Returns whether an argument holds bytes that are neither its earlier ones nor eager's."""
    for path, view in eager.before.views.items():
        one, other = eager.after.view(path), compiled.after.view(path)
        if not (one and other and (one.shape, other.shape) == (view.shape, view.shape)):
            continue
        sides = (eager.before, view), (eager.after, one), (compiled.after, other)
        if all(own.fits(snapshot.storage(own)) for snapshot, own in sides):  # Else it is lent.
            before, right, actual = (snapshot.bytes(own) for snapshot, own in sides)
            if (
                not equal(actual, right)
                and (unequal(actual, before) & unequal(actual, right)).any()
            ):
                return True
    return False
