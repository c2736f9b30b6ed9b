"""One checked call of a watched graph: its twin runs first, and then the program's own call."""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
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
from harness._torch.ops.dispatching import Dispatched
from harness._torch.ops.interception import Args, Kwargs, unobserved
from harness._torch.ops.kernels import Run, around_kernels, can_be_watched
from harness._torch.ops.library import Op, by_name, is_custom, schema_of
from harness._torch.pytree import plain_tensors
from harness.checks.judge import judge
from harness.checks.policies import WATCHED_GRAPH
from harness.checks.side_effects import lost_effects
from harness.compare.comparison import Comparison
from harness.compare.leaves import address, as_tensor
from harness.compare.snapshot import Call
from harness.compare.tolerance import Tolerance
from harness.engine.effect_log import words_of
from harness.graphs.canonical import display_op_name
from harness.model.errors import Location, first_line
from harness.model.findings import Finding
from harness.model.limits import MIB
from harness.model.raising import InternalError, UserCodeError
from harness.model.watch_options import COPIES_PER_CHECK
from harness.subjects.subject import Recorded
from harness.watching.bounds import CannotCheckError
from harness.watching.graph import WatchedGraph
from harness.watching.graph_values import leaves, plain_tensors_in
from harness.watching.twin import Twin, gradients_call

_LIKE_EAGER = ("eager", "aot_eager")  # Backends that draw eager's random numbers.
_SECOND_PASS = "Only the first backward pass through a call is checked."
_OWN_HOOKS = "Gradients differ, but the program's hooks on saved tensors may have changed them."


class CheckedCall:
    def __init__(self, graph: WatchedGraph, index: int, caller: str) -> None:
        self._graph, self._index, self._caller = graph, index, caller
        self._call_state = GradAndAutocastState.here()
        self._has_own_hooks = gradient_hooks.has_own_saved_tensor_hooks()
        self._twin: Twin | None = None
        self.nbytes = 0  # Of what it has copied.
        self._kernels: list[tuple[Op, str]] = []  # The compiled code's.
        # The arguments of kernels that, in eager, are written where the caller has them.
        self._in_place: set[tuple[Op, str]] = set()

    def make(self, compiled: Callable[..., Any], args: Sequence[object]) -> Any:
        named, eager, hooks = dict(zip(self._graph.names, args, strict=True)), None, None
        with self._working():
            given = dict(leaves(named))
            addresses = {path: address(each) for path, each in given.items()}
            eager = self._run_twin(named)
        twin = self._twin
        if not twin:
            return compiled(*args)
        with self._working():
            hooks = self._watch_backward(twin, given) if eager else None
        try:
            with self._listening(twin, set(addresses.values())):
                result = compiled(*args)
        except Exception as error:
            is_fault = not (ends_recomputation(error) or isinstance(error, torch.OutOfMemoryError))
            with self._working():
                self._report(twin, [_raised(error)] if eager and is_fault else [])
            raise
        is_grad_on = torch.is_grad_enabled()
        with self._working():
            found = list(self._lost_effects(twin, is_whole=bool(eager)))
            try:
                if eager:
                    if is_grad_on != twin.leaves_grad_on:
                        found.append(_other_grad_mode(is_grad_on))
                    actual, values = twin.record(given, addresses, result)
                    actual = replace(actual, recycled=self._recycled(twin, actual, values))
                    if not self._judge(twin, eager, actual, found) and hooks:
                        self._wait_for_backward(hooks, values)
            finally:  # Whatever has become of the comparison. Nothing is reported twice.
                self._report(twin, found)
        return result

    def _wait_for_backward(self, hooks: GradientHooks, values: Mapping[str, object]) -> None:
        results = {path: each for path, each in values.items() if isinstance(each, torch.Tensor)}
        later = functools.partial(self._graph.leave_out, "gradient", _SECOND_PASS)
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

    def _spend(self, nbytes: int) -> None:
        state = self._graph.state
        held = sum(each for call, each in state.waiting.items() if call is not self)
        self.nbytes += nbytes
        if COPIES_PER_CHECK * self.nbytes + held > state.options.memory * MIB:
            need = -(-(COPIES_PER_CHECK * self.nbytes + held) // MIB)
            why = f"it needs {need:,} MiB or more, and the budget is {state.options.memory:,}"
            raise CannotCheckError("memory", why)

    def _run_twin(self, named: Mapping[str, object]) -> Call | None:
        if why := why_not_repeatable():
            raise CannotCheckError("twin", why)
        tensors = plain_tensors_in(named)
        self._spend(sum({address(x): x.untyped_storage().nbytes() for x in tensors}.values()))
        if devices := {each.device.type for each in tensors} - {"cpu"}:
            self._graph.record.ran_on = min(devices)
        self._twin = Twin(
            self._graph.traced, named, self._call_state, self._spend, self._see_kernel
        )
        self._graph.keep_if_first(self._twin.arguments, self._index)
        return self._first_run(self._twin, self._twin.forward)

    def _first_run(self, twin: Twin, run: Any) -> Call:
        contracts = self._graph.state.contracts
        try:
            call = twin.first(run)
        except BaseException:
            contracts.forget()
            raise
        checked = contracts.check()
        self._graph.add_unchecked(checked.unchecked)
        self._graph.report(checked.findings, self._index, self._caller)
        return call

    def _see_kernel(self, call: Dispatched) -> None:
        self._graph.state.contracts.see(call)
        assert self._twin
        for name, tensor in _written(call.op, call.args, call.kwargs):
            if self._twin.is_argument(tensor):
                self._in_place.add((call.op, name))

    @contextmanager
    def _listening(self, twin: Twin, callers: set[int]) -> Iterator[None]:
        """Notes the compiled code's calls of ops that have effects, or write."""
        thread, copies = threading.get_ident(), self._graph.record.copies

        def around(op: Op, run: Run, args: Args, kwargs: Kwargs) -> Any:
            if threading.get_ident() == thread:
                with self._graph.state.guarded(), unobserved():
                    self._kernels.append((op, words_of(args, kwargs)))
                    for name, tensor in _written(op, args, kwargs):
                        if (op, name) in self._in_place and address(tensor) not in callers:
                            key = f"`{name}` of {display_op_name(op.name())}"
                            copies[key] = max(copies.get(key, 0), tensor.untyped_storage().nbytes())
            return run(args, kwargs)

        ops = {*_effects(twin), *(op for op, _ in self._in_place)}
        with ExitStack() as stack:
            with self._working():
                stack.enter_context(around_kernels(filter(is_custom, ops), around))
            yield

    def _lost_effects(self, twin: Twin, is_whole: bool) -> Iterator[Finding]:
        if self._graph.traced.setting("triton.cudagraphs"):  # A replay shows no calls.
            return
        state = replace(twin.bounds.state, effects=_effects(twin))
        eager = [each for each in twin.bounds.kernels if each[0] in state.effects]
        if is_whole:
            yield from lost_effects(eager, self._kernels, state)
        else:  # Eager had to stop, so its calls are only the first.
            called = {op for op, _ in self._kernels}
            yield from lost_effects([each for each in eager if each[0] not in called], [], state)

    def _judge(self, twin: Twin, eager: Call, compiled: Call, found: list[Finding]) -> bool:
        """Returns whether the sides have parted, so that gradients would say nothing new."""
        is_other = twin.bounds.draws and not self._draws_alike(twin, eager, compiled)
        left_out = twin.random if is_other else ()
        if eager.hidden - compiled.hidden:
            twin.find_writes_to_made_tensors()
        policy = replace(WATCHED_GRAPH, wanted=lambda path, *_: path not in left_out)
        judged = judge(twin.subject(eager, twin.forward), Recorded([compiled]), policy)
        self._graph.record.checked += 1
        self._graph.add_unchecked(judged.unchecked)
        self._report(twin, [*found, *judged.findings])
        if is_other and not self._graph.is_wrong:
            self._graph.check_with_eagers_draws(twin, self._index, self._caller)
        return is_other or self._graph.is_wrong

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
        found = {path for path, each in storages.items() if each in self._graph.returned}
        self._graph.returned.update(storages.values())
        return found

    def _draws_alike(self, twin: Twin, eager: Call, compiled: Call) -> bool:
        if generator_states() != twin.generators:
            return False
        # Inductor's own seeds may move the generator just as far.
        traced = self._graph.traced
        is_known = traced.backend in _LIKE_EAGER or traced.setting("fallback_random")
        return bool(is_known) or not _differs_in(twin.random, eager, compiled)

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
            if seen.doubt:
                self._graph.leave_out("gradient", f"Gradients were not compared: {seen.doubt}.")
            elif seen.gradients and not self._graph.is_wrong:
                run = functools.partial(twin.backward, seen, call_state)
                eager = self._first_run(twin, run)
                compiled = gradients_call(seen.gradients, twin.arguments.twins()[1])
                judged = judge(twin.subject(eager, run), Recorded([compiled]), WATCHED_GRAPH)
                if judged.findings and self._has_own_hooks:
                    self._graph.leave_out("gradient", _OWN_HOOKS)
                    return
                self._graph.record.backward_passes += 1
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


def _effects(twin: Twin) -> dict[Op, bool]:
    """Returns the ops with side effects that eager has reached, even if it had to stop there."""
    schemas = {op: schema_of(op) for op, _ in twin.bounds.kernels if is_custom(op)}
    idle = {op: True for op, each in schemas.items() if each.returns_nothing and not each.mutated}
    return {op: x for op, x in (idle | twin.bounds.state.effects).items() if can_be_watched(op)}


def _written(op: Op, args: Args, kwargs: Kwargs) -> Iterator[tuple[str, torch.Tensor]]:
    named = by_name(op, args, kwargs)
    for name in schema_of(op).mutated:
        yield from ((name, each) for each in plain_tensors(named.get(name)) if each.numel())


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
