"""One call of a watched graph with its recording, against which its twin is run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from harness._torch.call_context import GradAndAutocastState, disable_user_modes
from harness._torch.distributed.functional import is_only_rank
from harness._torch.ops.library import Op, coordinates
from harness.checkpoints.recording import Recording
from harness.checks.stretches import Stretches
from harness.compare.leaves import address
from harness.graphs.canonical import display_op_name
from harness.model.errors import Location
from harness.model.findings import Finding
from harness.model.raising import InternalError, UserCodeError
from harness.system.signals import Interrupted
from harness.system.threads import OtherThreads
from harness.watching.budget import Budget
from harness.watching.choosing import Choice
from harness.watching.graph import WatchedGraph
from harness.watching.kernel_calls import KernelCalls
from harness.watching.lending import Loans
from harness.watching.other_writers import OtherWriters
from harness.watching.real_contracts import RealContracts
from harness.watching.refusals import CannotCheckError
from harness.watching.twin import Twin


@contextmanager
def working(
    graph: WatchedGraph, choice: Choice, give_up: Callable[[str, str], None]
) -> Iterator[None]:
    """Marks the harness's own work, of which nothing may reach the program.

    If that has to stop, `give_up` gets a code, and words that follow "since".
    """
    doing = f"checking call {choice.site.index + 1} of {graph.record.case}"
    with graph.state.guarded():
        try:
            with graph.state.busy(doing), disable_user_modes():
                yield
        except CannotCheckError as error:
            give_up(error.code, str(error))
        except UserCodeError as error:
            give_up("twin", f"eager raises {error}")
        except (Interrupted, KeyboardInterrupt):
            give_up("signal", "a signal ended its check")
            raise
        except (Exception, InternalError) as error:
            # Not its context, which may be an error that the program is handling.
            cause = error.__cause__ if isinstance(error, InternalError) else error
            if not isinstance(cause, MemoryError | torch.OutOfMemoryError):
                raise
            give_up("memory", "memory ran out")


class RecordedGraphCall:
    """Make it before the program's own call, and make that under `recording.mode`."""

    def __init__(
        self,
        graph: WatchedGraph,
        choice: Choice,
        named: Mapping[str, object],
        call_state: GradAndAutocastState,
    ) -> None:
        state, traced, threads = graph.state, choice.traced, OtherThreads()
        self.graph, self.site, self.budget = graph, choice.site, Budget(state)
        self.kernels = KernelCalls(RealContracts(state.kernels, threads))
        loans = Loans(named, traced.uses, self.budget)
        self.other_writers = OtherWriters(threads, loans)
        weights = {address(each) for each in traced.module.parameters()}
        self.recording = Recording(
            loans.shared | weights, self.budget.can_record, state.guarded, takes_collectives=True
        )
        # A CUDA graph would capture the copies, and its replay shows no call.
        self.recording.is_on = not traced.setting("triton.cudagraphs")
        self.recording.see_kernel = self.kernels.see_compiled
        self.shows_all = self.recording.is_on  # Whether each kernel that ran has been seen.
        self.twin = Twin(traced, named, call_state, loans, self.kernels, state)

    def explore(self, run: Any, is_python: bool = False) -> Stretches:
        if self.budget.refusal:
            raise CannotCheckError("memory", self.budget.refusal)
        kernels = self.graph.state.kernels
        stretches = Stretches(
            self.twin.subject(run, is_python), [], self.recording, runs_kernels=False
        )
        stretches.may_run = lambda call: (
            not (call.checkpoint.shared_writes or call.checkpoint.is_collective)
            and kernels.may_run_elsewhere(call.op)
        )
        stretches.takes_any_layout = self._takes_any_layout
        try:
            stretches.explore()
        except (CannotCheckError, UserCodeError):
            self._check_contracts()
            raise
        self._check_contracts()
        return stretches

    def _takes_any_layout(self, op: Op) -> bool:
        if self.graph.state.kernels.may_run_elsewhere(op):
            return False
        text = f"{display_op_name(op.name())} gets another layout or precision than in eager."
        self.graph.leave_out("contract", f"{text} It cannot run again, so it is taken not to mind.")
        return True

    def _check_contracts(self) -> None:
        checked = self.kernels.contracts.take({op for op, _ in self.kernels.eager})
        self.graph.add_unchecked(checked.unchecked)
        self.graph.report(checked.findings, self.site)

    def lost_collectives(self, stretches: Stretches) -> list[Finding]:
        """Finds the collectives that eager uses, and that compiled code has not issued."""
        trace, taken = stretches.replayed.trace, stretches.replayed.plan.calls
        used = trace.ancestors([*trace.ends, *(each.maker for each in trace.meetings)])
        kernels = (x for x in trace.checkpoints if trace.steps[x].is_kernel)
        lost = [
            trace.steps[step].op
            for step, (op, recorded) in zip(kernels, trace.kernels, strict=True)
            if coordinates(op) and not recorded and step in used
        ]
        if not lost or is_only_rank():
            return []
        matched = set(taken.values())
        has_others = any(x.checkpoint.is_kernel and x not in matched for x in self.recording.calls)
        if has_others or self.recording.has_other_collectives or not self.shows_all:
            why = f"the compiled code was not seen to issue {lost[0]} as eager does"
            raise CannotCheckError("unsafe", f"{why}, and no rank may issue one more")
        headline = f"The compiled code does not issue {lost[0]}, whose result eager uses"
        return [Finding("output", "lost_collective", headline, subject=lost[0])]

    def check_order(self, stretches: Stretches) -> None:
        has_state = self.graph.state.kernels.has_state
        if ops := self.kernels.out_of_step(stretches.replayed.trace, self.recording, has_state):
            self.check_with_state(", ".join(display_op_name(op.name()) for op in ops))

    def check_with_state(self, ops: str) -> bool:
        why = f"The compiled code does not call {ops} as eager does. That may have hidden state,"
        return self.graph.check_second_compile(
            self.twin, self.site, "state", f"{why} so the graph was", ""
        )

    def report(self, found: Sequence[Finding]) -> None:
        self.graph.report(list(map(self._with_place, found)), self.site, self.twin)

    def _with_place(self, finding: Finding) -> Finding:
        """Adds the line that makes the result, since a graph's results are not the function's."""
        if not (place := self.twin.graph.results.get(finding.subject)):
            return finding
        line = f"`{finding.subject}` of the graph comes from {Location(place.file, place.line)}"
        return replace(finding, details=[*finding.details, f"{line}: {place.code}"])
