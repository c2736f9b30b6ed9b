"""One checked call of a watched graph: the program's own is recorded, and then its twin runs."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from harness._torch import gradient_hooks
from harness._torch.call_context import (
    GradAndAutocastState,
    disable_user_modes,
    ends_recomputation,
    why_not_repeatable,
)
from harness._torch.gradient_hooks import GradientHooks
from harness._torch.isolation import generator_states
from harness._torch.ops.compiled_calls import call_under
from harness._torch.ops.dispatching import Dispatched, EveryOp
from harness._torch.tensors import fill_with_zeros
from harness.checkpoints.recording import Recording
from harness.checkpoints.replaying import Replayer
from harness.checks.layer_by_layer import judge_replay
from harness.checks.policies import WATCHED_GRAPH
from harness.checks.stretches import Stretches
from harness.compare.comparison import Comparison
from harness.compare.leaves import address, as_tensor
from harness.compare.snapshot import Call
from harness.compare.tolerance import Tolerance
from harness.graphs.canonical import display_op_name
from harness.model.errors import Location, first_line
from harness.model.findings import Finding
from harness.model.limits import MIB
from harness.model.raising import InternalError, UserCodeError
from harness.model.report import Coverage
from harness.model.watch_options import COPIES_PER_CHECK
from harness.watching.bounds import CannotCheckError, TwinBounds
from harness.watching.graph import WatchedGraph
from harness.watching.graph_values import leaves, plain_tensors_in
from harness.watching.kernel_calls import KernelCalls
from harness.watching.lending import Loans
from harness.watching.twin import Twin, gradients_call

_LIKE_EAGER = ("eager", "aot_eager")  # Backends that draw eager's random numbers.
_SECOND_PASS = "Only the first backward pass through a call is checked."
_OTHER_DRAWS = (
    "random",
    "The compiled code draws other random numbers than eager, so what they decide was",
    " with fallback_random",
)
_OWN_HOOKS = "Gradients differ, but the program's hooks on saved tensors may have changed them."


class CheckedCall:
    def __init__(self, graph: WatchedGraph, index: int, caller: str) -> None:
        self._graph, self._index, self._caller = graph, index, caller
        self._call_state = GradAndAutocastState.here()
        self._has_own_hooks = gradient_hooks.has_own_saved_tensor_hooks()
        self._twin: Twin | None = None
        self.nbytes = 0  # That the check needs.
        self._recording, self._kernels = Recording(), KernelCalls()
        self._refusal: CannotCheckError | None = None  # Why the recording has stopped.

    def make(self, compiled: Callable[..., Any], args: Sequence[object]) -> Any:
        named, hooks = dict(zip(self._graph.names, args, strict=True)), None
        with self._working():
            given = dict(leaves(named))
            addresses = {path: address(each) for path, each in given.items()}
            self._kernels.callers = set(addresses.values())
            self._prepare(named)
        if not (twin := self._twin):
            return compiled(*args)
        with self._working():
            hooks = self._watch_backward(twin, given)
        try:
            result = self._record(compiled, args)
        except Exception as error:
            with self._working():
                if not (ends_recomputation(error) or isinstance(error, torch.OutOfMemoryError)):
                    self._explore(twin, twin.forward)
                    self._report(twin, [_raised(error)])
            self._recording.close()
            raise
        is_grad_on, waits = torch.is_grad_enabled(), False
        with self._working():
            found: list[Finding] = []
            try:
                generators = generator_states()
                try:
                    stretches = self._explore(twin, twin.forward)
                except CannotCheckError:
                    found += self._lost_effects(twin, is_whole=False)
                    raise
                finally:
                    self._graph.add_copies(self._kernels.copies())
                found += self._lost_effects(twin, is_whole=True)
                if is_grad_on != twin.leaves_grad_on:
                    found.append(_other_grad_mode(is_grad_on))
                actual, values = twin.record(given, addresses, result, of_twin=False)
                actual = replace(actual, recycled=self._recycled(twin, actual, values))
                if not self._judge(twin, stretches, actual, generators, found) and hooks:
                    self._wait_for_backward(twin, hooks, values)
                    waits = True
            finally:  # Whatever has become of the comparison. Nothing is reported twice.
                self._report(twin, found)
        if not waits:
            self._recording.close()
        return result

    def _record(self, compiled: Callable[..., Any], args: Sequence[object]) -> Any:
        if not self._recording.is_on:
            return compiled(*args)
        return call_under(self._recording.mode, compiled, args)

    def _wait_for_backward(
        self, twin: Twin, hooks: GradientHooks, values: Mapping[str, object]
    ) -> None:
        results = {path: each for path, each in values.items() if isinstance(each, torch.Tensor)}
        later = functools.partial(self._graph.leave_out, "gradient", _SECOND_PASS)
        twin.loans.remember()
        hooks.attach(results, self._check_backward, later, self._graph.state.guarded)
        self._graph.state.waiting[self] = self.nbytes

    @contextmanager
    def _working(self) -> Iterator[None]:
        """Marks the harness's own work, of which nothing may reach the program."""
        graph = self._graph
        with graph.state.guarded():
            try:
                with graph.state.busy(), disable_user_modes():
                    yield
            except CannotCheckError as error:
                graph.leave_out(error.code, f"A call was not checked, since {error}.")
            except UserCodeError as error:
                graph.leave_out("twin", f"A call was not checked, since eager raises {error}.")
            except (Exception, InternalError) as error:
                # Not its context, which may be an error that the program is handling.
                cause = error.__cause__ if isinstance(error, InternalError) else error
                if not isinstance(cause, MemoryError | torch.OutOfMemoryError):
                    raise
                graph.leave_out("memory", "A call was not checked, since memory ran out.")
            finally:
                graph.save()

    def _spend(self, copied: int, once: int = 0) -> None:
        """Counts bytes that are `copied` for each side and each moment, and those kept `once`."""
        state = self._graph.state
        held = sum(each for call, each in state.waiting.items() if call is not self)
        self.nbytes += COPIES_PER_CHECK * copied + once
        if self.nbytes + held > state.options.memory * MIB:
            need = -(-(self.nbytes + held) // MIB)
            why = f"it needs {need:,} MiB or more, and the budget is {state.options.memory:,}"
            raise CannotCheckError("memory", why)

    def _can_record(self, nbytes: int) -> bool:
        try:
            self._spend(0, nbytes)
        except CannotCheckError as error:
            self._refusal = error.with_traceback(None)
        return not self._refusal

    def _prepare(self, named: Mapping[str, object]) -> None:
        if why := why_not_repeatable():
            raise CannotCheckError("twin", why)
        graph, traced = self._graph, self._graph.traced
        if devices := {each.device.type for each in plain_tensors_in(named)} - {"cpu"}:
            graph.record.ran_on = min(devices)
        loans = Loans(named, graph.uses, self._spend)
        weights = {address(each) for each in traced.module.parameters()}
        self._recording = Recording(loans.shared | weights, self._can_record, graph.state.guarded)
        # A CUDA graph would capture the copies, and its replay shows no call.
        self._recording.is_on = not traced.setting("triton.cudagraphs")
        self._recording.see_kernel = self._kernels.see_compiled
        bounds = TwinBounds(traced.runs_users_code, self._spend, self._see_kernel)
        self._twin = Twin(traced, named, self._call_state, loans, bounds)
        graph.keep_if_first(self._twin.arguments, self._index)

    def _explore(self, twin: Twin, run: Any) -> Stretches:
        if self._refusal:
            raise CannotCheckError(self._refusal.code, str(self._refusal))
        contracts = self._graph.state.contracts
        stretches = Stretches(twin.subject(run), [], self._recording, runs_kernels=False)
        stretches.may_run = lambda call: (
            not (call.checkpoint.shared_writes or contracts.has_state(call.op))
        )
        try:
            stretches.explore()
        except BaseException:
            contracts.forget()
            raise
        checked = contracts.check()
        self._graph.add_unchecked(checked.unchecked)
        self._graph.report(checked.findings, self._index, self._caller)
        return stretches

    def _see_kernel(self, call: Dispatched) -> None:
        assert self._twin
        self._graph.state.contracts.see(call)
        self._kernels.see_eager(call, self._twin)

    def _lost_effects(self, twin: Twin, is_whole: bool) -> Iterator[Finding]:
        if self._recording.is_on:
            yield from self._kernels.lost_effects(twin, is_whole)

    def _judge(
        self,
        twin: Twin,
        stretches: Stretches,
        compiled: Call,
        generators: Mapping[str, int],
        found: list[Finding],
    ) -> bool:
        """Returns whether the sides have parted, so that gradients would say nothing new."""
        graph, (eager,) = self._graph, stretches.replayed.calls
        if self._is_out_of_step(twin, stretches):
            return True
        taken = stretches.replayed.plan.calls
        twin.loans.confirm_order(self._recording.calls, [taken[each] for each in sorted(taken)])
        drawn = [p for p in eager.after.leaves if stretches.explorer.is_drawn(eager.makers.get(p))]
        is_other = twin.bounds.draws and not self._draws_alike(
            twin, stretches, drawn, compiled, generators
        )
        stretches.judges_draws, left_out = not is_other, drawn if is_other else ()
        if eager.hidden - compiled.hidden:
            plan = stretches.replayed.plan
            twin.find_writes_to_made_tensors(lambda: EveryOp(Replayer(plan), fill_with_zeros))
        policy = replace(WATCHED_GRAPH, wanted=lambda path, *_: path not in left_out)
        judged = judge_replay(stretches, compiled, policy, twin.with_start)
        graph.count_checked(stretches.replayed.trace.coverage(), twin.loans.nbytes)
        graph.add_unchecked(judged.unchecked)
        self._report(twin, [*found, *judged.findings])
        if is_other and not graph.is_wrong:
            graph.check_second_compile(twin, self._index, self._caller, *_OTHER_DRAWS)
        return is_other or graph.is_wrong

    def _is_out_of_step(self, twin: Twin, stretches: Stretches) -> bool:
        has_state = self._graph.state.contracts.has_state
        if ops := self._kernels.out_of_step(stretches.replayed.trace, self._recording, has_state):
            names = ", ".join(display_op_name(op.name()) for op in ops)
            why = f"The compiled code does not call {names} as eager does. That has hidden state,"
            if self._graph.check_second_compile(
                twin, self._index, self._caller, "state", f"{why} so the graph was", ""
            ):
                self._graph.count_checked(Coverage(), 0)
        return bool(ops)

    def _recycled(self, twin: Twin, call: Call, values: Mapping[str, object]) -> set[str]:
        """The results in memory that an earlier call returned. CUDA graphs do that by design."""
        state = {path: each for path, each in values.items() if path not in call.outputs}
        others = set(map(address, [*state.values(), *twin.bounds.tensors().values()]))
        others |= set(map(address, self._graph.traced.constants))
        results = {path: as_tensor(values[path]) for path in call.outputs}
        storages = {
            path: each.untyped_storage()
            for path, each in results.items()
            if each is not None and each.is_cpu and each.numel() and address(each) not in others
        }
        # A kernel may return the same buffer each time, in eager too.
        storages = {p: each for p, each in storages.items() if each not in self._kernels.returned}
        found = {path for path, each in storages.items() if each in self._graph.returned}
        self._graph.returned.update(storages.values())
        return found

    def _draws_alike(
        self,
        twin: Twin,
        stretches: Stretches,
        drawn: Collection[str],
        compiled: Call,
        generators: Mapping[str, int],
    ) -> bool:
        if generators != twin.bounds.generators:
            return False
        # Inductor's own seeds may move the generator just as far.
        traced, replayed = self._graph.traced, stretches.replayed
        if traced.backend in _LIKE_EAGER or traced.setting("fallback_random"):
            return True
        in_doubt = any(x.is_drawn and not x.closeness.agrees for x in replayed.trace.meetings)
        return not (in_doubt or _differs_in(drawn, replayed.calls[0], compiled))

    def _watch_backward(
        self, twin: Twin, given: Mapping[str, Any]
    ) -> gradient_hooks.GradientHooks | None:
        traits = twin.arguments.traits
        tracked = [path for path in twin.arguments.grads if traits[path].first_path == path]
        if not tracked or self._call_state.inference:
            return None
        if not gradient_hooks.can_be_watched():
            self._graph.leave_out("gradient", "Gradients are not checked under compiled autograd.")
            return None
        return gradient_hooks.GradientHooks.of({path: given[path] for path in tracked})

    def _check_backward(self, seen: gradient_hooks.SeenGradients) -> None:
        twin, call_state = self._twin, replace(GradAndAutocastState.here(), grad=False)
        assert twin
        with self._working():
            self._graph.state.waiting.pop(self, None)
            if seen.creates_graph:
                self._graph.leave_out("gradient", "Gradients of gradients are not checked.")
            for path in seen.left_out:
                text = f"The gradient of `{path}` was not compared: it went to that view's base."
                self._graph.leave_out("gradient", text)
            if twin.loans.have_changed():
                seen.doubt = "the program has changed or freed a weight since the call"
            if seen.doubt:
                self._graph.leave_out("gradient", f"Gradients were not compared: {seen.doubt}.")
            elif seen.gradients and not self._graph.is_wrong:
                self._judge_backward(twin, seen, call_state)
        self._recording.close()

    def _judge_backward(
        self, twin: Twin, seen: gradient_hooks.SeenGradients, call_state: GradAndAutocastState
    ) -> None:
        stretches = self._explore(twin, functools.partial(twin.backward, seen, call_state))
        if self._is_out_of_step(twin, stretches):
            return
        compiled = gradients_call(seen.gradients, twin.arguments.twins()[1])
        judged = judge_replay(stretches, compiled, WATCHED_GRAPH)
        if judged.findings and self._has_own_hooks:
            self._graph.leave_out("gradient", _OWN_HOOKS)
            return
        self._graph.count_backward(stretches.replayed.trace.coverage(only_backward=True))
        self._graph.add_unchecked(judged.unchecked)
        self._report(twin, [replace(each, kind="gradient") for each in judged.findings])

    def _report(self, twin: Twin, found: Sequence[Finding]) -> None:
        placed = [self._with_place(each) for each in found]
        self._graph.report(placed, self._index, self._caller, twin)

    def _with_place(self, finding: Finding) -> Finding:
        """Adds the line that makes the result, since a graph's results are not the function's."""
        number = re.match(r"output\[(\d+)\]", finding.subject)
        if not (number and (place := self._graph.traced.output_places[int(number[1])])):
            return finding
        line = f"`{number[0]}` of the graph comes from {Location(place.file, place.line)}"
        return replace(finding, details=[*finding.details, f"{line}: {place.code}"])


def _raised(error: Exception) -> Finding:
    said = first_line(error)
    headline = f"The compiled graph raised, though eager runs it: {said}"
    return Finding("crash", "raised", headline, subject=type(error).__name__, observed=said)


def _other_grad_mode(is_on: bool) -> Finding:
    headline = f"The compiled graph leaves grad mode {'on' if is_on else 'off'}, and eager does not"
    return Finding("metadata", "grad_mode", headline)


def _differs_in(paths: Collection[str], eager: Call, compiled: Call) -> bool:
    """Whether any of these values differs by more than a few steps of its dtype."""
    return any(
        each.subject in paths for each in Comparison(eager, compiled, Tolerance()).run().found
    )
