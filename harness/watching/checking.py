"""One checked call of a watched graph: the program's own is recorded, and then its twin runs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from typing import Any

import torch

from harness._torch import gradient_hooks
from harness._torch.call_context import (
    GradAndAutocastState,
    ends_recomputation,
    why_not_repeatable,
)
from harness._torch.generators import SavedGenerators
from harness._torch.ops.compiled_calls import call_under
from harness.checks.layer_by_layer import judge_replay
from harness.checks.policies import WATCHED_GRAPH
from harness.checks.stretches import Stretches
from harness.compare.comparison import OUTSIDE_VIEW, Comparison, strays
from harness.compare.leaves import address, as_tensor
from harness.compare.snapshot import Call
from harness.compare.tolerance import Tolerance
from harness.engine.crashes import not_refused
from harness.model.errors import first_line
from harness.model.findings import NOT_REFUSED, Finding
from harness.model.raising import UserCodeError
from harness.model.report import Coverage
from harness.system.signals import interruptible
from harness.watching.backward_check import BackwardCheck
from harness.watching.choosing import Choice
from harness.watching.graph import WatchedGraph, has_wrong_values
from harness.watching.graph_values import leaves, plain_tensors_in
from harness.watching.recorded_call import RecordedGraphCall, working
from harness.watching.refusals import CannotCheckError, HiddenStateError
from harness.watching.this_thread import this_thread
from harness.watching.tracing_check import TracingCheck

_LIKE_EAGER = ("eager", "aot_eager")  # Backends that draw eager's random numbers.
_OTHER_DRAWS = (
    "random",
    "The compiled code draws other random numbers than eager, so what they decide was",
    " with fallback_random",
)
_OTHER_WRITERS = (
    "threads",
    "An argument changed while other threads ran. They may have written it, so that was",
    "",
)


class CheckedCall:
    def __init__(self, graph: WatchedGraph, choice: Choice) -> None:
        self._graph, self._choice, self._site = graph, choice, choice.site
        self._named = dict(zip(choice.traced.uses, choice.args, strict=True))
        self._call_state = GradAndAutocastState.here()
        self._has_own_hooks = gradient_hooks.has_own_saved_tensor_hooks()
        self._is_judged, self._why_not = False, ""

    def make(self, compiled: Callable[..., Any], args: Sequence[object]) -> Any:
        graph, site = self._graph, self._site
        with ExitStack() as stack:
            if site.guard and site.trace not in graph.judged_traces:
                with graph.state.guarded():  # Such a call may end the process.
                    failures = graph.guard_failures(site, "the process ended in it", is_final=False)
                    graph.record.failures += failures
                    stack.callback(self._settle_guard, failures)
            stack.enter_context(graph.checking())
            return self._make(compiled, args)

    def _settle_guard(self, failures: Sequence[Any]) -> None:
        graph = self._graph
        with graph.state.guarded():
            graph.withdraw(failures)
            if self._is_judged:
                graph.judged_traces.add(self._site.trace)
            elif self._why_not:
                graph.refuse(self._site, self._why_not)
            graph.save()

    def _working(self) -> AbstractContextManager[None]:
        return working(self._graph, self._choice, self._give_up)

    def _give_up(self, code: str, why: str) -> None:
        if code == "signal":
            self._choice.take_back()
        else:
            self._why_not = why
        self._graph.leave_out(code, f"A call was not checked, since {why}.")

    def _make(self, compiled: Callable[..., Any], args: Sequence[object]) -> Any:
        call = hooks = None
        with self._working():
            given = dict(leaves(self._named))
            addresses = {path: address(each) for path, each in given.items()}
            call = self._prepare(set(addresses.values()))
        if not call:
            with interruptible():
                return compiled(*args)
        backward = BackwardCheck(call, self._choice, self._has_own_hooks)
        with self._working():
            hooks = backward.hooks_for(given)
        with ExitStack() as stack:
            stack.callback(call.recording.close)
            captures, replays = this_thread.captures, this_thread.replays
            result = self._record(call, compiled, args)
            if captures != this_thread.captures:  # Its results have not been computed.
                self._choice.take_back()
                return result
            call.shows_all &= replays == this_thread.replays
            is_grad_on, generators = torch.is_grad_enabled(), SavedGenerators.now()
            with self._working():
                found: list[Finding] = []
                try:
                    call.budget.spend(_bytes_of_new(result, set(addresses.values())))
                    try:
                        stretches = self._explore(call, found)
                    except UserCodeError as error:
                        found += self._refused_by_eager(call, error, result, addresses)
                        return result
                    if is_grad_on != call.twin.leaves_grad_on:
                        found.append(_other_grad_mode(is_grad_on))
                    outputs = call.twin.outputs_of(result)
                    actual, values = call.twin.record(given, addresses, outputs, of_twin=False)
                    actual = replace(actual, recycled=self._recycled(call, actual, values))
                    agrees = self._judge(call, stretches, actual, generators, found)
                    if self._is_judged and not found:  # Or Dynamo would be blamed for that too.
                        self._check_tracing(call, stretches, result, addresses)
                    if agrees and hooks and not self._graph.is_wrong:
                        backward.wait(hooks, values)
                        stack.pop_all()
                except HiddenStateError as error:
                    if found or call.check_with_state(str(error)):
                        self._count(call, Coverage())
                    else:
                        self._why_not = f"{error} may not run again"
                finally:  # Whatever has become of the comparison. Nothing is reported twice.
                    call.report(found)
            return result

    def _prepare(self, addresses: set[int]) -> RecordedGraphCall:
        if why := why_not_repeatable():
            raise CannotCheckError("twin", why)
        if devices := {each.device.type for each in plain_tensors_in(self._named)} - {"cpu"}:
            self._graph.record.ran_on = min(devices)
        call = RecordedGraphCall(self._graph, self._choice, self._named, self._call_state)
        call.kernels.callers = addresses
        self._graph.keep_if_first(call.twin.arguments, self._site)
        return call

    def _record(
        self, call: RecordedGraphCall, compiled: Callable[..., Any], args: Sequence[object]
    ) -> Any:
        try:
            with interruptible():
                is_on = call.recording.is_on
                result = (
                    call_under(call.recording.mode, compiled, args) if is_on else compiled(*args)
                )
        except Exception as error:
            if not (ends_recomputation(error) or isinstance(error, torch.OutOfMemoryError)):
                with self._working():
                    try:
                        call.explore(call.twin.forward)
                    except HiddenStateError as hidden:
                        why = (
                            f"it raised, and {hidden} may not run again to show whether eager does"
                        )
                        raise CannotCheckError("twin", why) from None
                    self._is_judged = True
                    call.report([_raised(error)])
            raise
        with self._graph.state.guarded():
            call.other_writers.after_call()
        return result

    def _explore(self, call: RecordedGraphCall, found: list[Finding]) -> Stretches:
        call.recording.wait_for_collectives()
        is_whole = False
        try:
            stretches = call.explore(call.twin.forward)
            is_whole = True
        finally:
            self._graph.add_copies(call.kernels.copies())
            if call.shows_all:
                found += call.kernels.lost_effects(is_whole)
        return stretches

    def _check_tracing(
        self,
        call: RecordedGraphCall,
        stretches: Stretches,
        result: Any,
        addresses: Mapping[str, int],
    ) -> None:
        if stretches.explorer.has_launched_on_draws and not stretches.judges_draws:
            # No op shows a launch from Python, so those numbers could not be followed.
            self._graph.leave_out_tracing("other random numbers go into a Triton kernel")
            return
        tracing = TracingCheck(call, self._choice, stretches.judges_draws)
        self._graph.report_tracing(tracing.findings(result, addresses) or [], self._site, call.twin)

    def _refused_by_eager(
        self,
        call: RecordedGraphCall,
        error: UserCodeError,
        result: Any,
        addresses: Mapping[str, int],
    ) -> list[Finding]:
        """Raises the error again unless it is the program's, and not only the twin's."""
        is_torchs = call.twin.has_op_raised and not isinstance(error.error, NotImplementedError)
        tracing = TracingCheck(call, self._choice, True)
        tracing.has_graph_raised = True
        found = tracing.findings(result, addresses)
        if found is None:
            found = [not_refused(error.error)] if is_torchs else []
        if not (refusals := [each for each in found if each.code == NOT_REFUSED]):
            raise error
        self._count(call, Coverage())
        return refusals

    def _count(self, call: RecordedGraphCall, coverage: Coverage) -> None:
        self._is_judged = True
        self._graph.count_checked(coverage, call.twin.loans.nbytes, self._named)

    def _judge(
        self,
        call: RecordedGraphCall,
        stretches: Stretches,
        compiled: Call,
        generators: SavedGenerators,
        found: list[Finding],
    ) -> bool:
        """Returns whether the two sides agree, so that their gradients can be compared."""
        graph, twin, (eager,) = self._graph, call.twin, stretches.replayed.calls
        if lost := call.lost_collectives(stretches):
            found += lost
            self._count(call, Coverage())
            return False
        taken = stretches.replayed.plan.calls
        twin.loans.confirm_order(call.recording.calls, [taken[each] for each in sorted(taken)])
        drawn = stretches.explorer.drawn
        is_other = not self._draws_alike(call, stretches, compiled, generators)
        stretches.judges_draws, left_out = not is_other, drawn if is_other else ()
        policy = replace(WATCHED_GRAPH, wanted=lambda path, *_: path not in left_out)
        judged = judge_replay(stretches, compiled, policy, twin.with_start)
        doubts = call.other_writers.explained(
            judged.findings, stretches.replayed.calls[0], compiled
        )
        found += [each for each in judged.findings if each not in doubts]
        graph.add_unchecked(judged.unchecked)
        graph.add_notes(judged.notes)
        is_blind = any(each.code != OUTSIDE_VIEW for each in doubts) or bool(
            is_other and drawn >= eager.outputs and not stretches.replayed.trace.meetings
        )
        if found or not is_blind:
            self._count(call, stretches.replayed.trace.coverage())
        call.report(found)
        if has_wrong_values(found):
            if twin.arguments.grads and twin.call_state.grad and not graph.is_wrong:
                graph.leave_out("gradient", "Gradients are not compared after an accepted finding.")
            return False
        reasons = [
            why for why, holds in ((_OTHER_DRAWS, is_other), (_OTHER_WRITERS, doubts)) if holds
        ]
        served = [graph.check_second_compile(twin, self._site, *each) for each in reasons]
        if not self._is_judged and all(served):
            self._count(call, Coverage())
        call.check_order(stretches)
        if twin.graph.round_trip and strays(eager, compiled):
            graph.explain_casts(twin)
        return not (is_other or is_blind or graph.is_wrong)

    def _recycled(
        self, call: RecordedGraphCall, made: Call, values: Mapping[str, object]
    ) -> set[str]:
        """Returns the results in memory that an earlier call returned, as CUDA graphs may."""
        others = {address(each) for path, each in values.items() if path not in made.outputs}
        others |= set(map(address, call.twin.graph.module.buffers()))
        results = {path: as_tensor(values[path]) for path in made.outputs}
        storages = {
            path: each.untyped_storage()
            for path, each in results.items()
            if each is not None and each.is_cpu and each.numel() and address(each) not in others
        }
        # A kernel may return the same buffer each time, in eager too.
        storages = {p: each for p, each in storages.items() if each not in call.kernels.returned}
        found = {path for path, each in storages.items() if each in self._graph.returned}
        self._graph.returned.update(storages.values())
        return found if call.shows_all else set()

    def _draws_alike(
        self,
        call: RecordedGraphCall,
        stretches: Stretches,
        compiled: Call,
        generators: SavedGenerators,
    ) -> bool:
        twin, replayed = call.twin, stretches.replayed
        if twin.generators.stand_at(twin.start) or not any(
            x.is_drawn for x in replayed.trace.steps
        ):
            return True
        if not twin.generators.stand_at(generators):
            return False
        # Inductor's own seeds may move the generator just as far.
        if twin.graph.backend in _LIKE_EAGER or twin.graph.setting("fallback_random"):
            return True
        in_doubt = any(x.is_drawn and not x.closeness.agrees for x in replayed.trace.meetings)
        return not (in_doubt or _differs_in(stretches.explorer.drawn, replayed.calls[0], compiled))


def _bytes_of_new(result: object, arguments: set[int]) -> int:
    sizes = {address(x): x.untyped_storage().nbytes() for x in plain_tensors_in({"": result})}
    return sum(size for at, size in sizes.items() if at not in arguments)


def _raised(error: Exception) -> Finding:
    said = first_line(error)
    headline = f"The compiled graph raised, though eager runs it: {said}"
    return Finding("crash", "raised", headline, subject=type(error).__name__, observed=said)


def _other_grad_mode(is_on: bool) -> Finding:
    headline = f"The compiled graph leaves grad mode {'on' if is_on else 'off'}, and eager does not"
    return Finding("metadata", "grad_mode", headline)


def _differs_in(paths: Collection[str], eager: Call, compiled: Call) -> bool:
    """Returns whether any of these values differs by more than a few steps of its dtype."""
    return any(
        each.subject in paths for each in Comparison(eager, compiled, Tolerance()).run().found
    )
