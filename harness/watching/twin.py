"""The eager twin of one compiled call."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace

import torch

from harness._torch.autograd import tangents_of, with_tangent
from harness._torch.call_context import GradAndAutocastState
from harness._torch.compiler.traced_graph import TracedGraph
from harness._torch.generators import PrivateGenerators, SavedGenerators
from harness._torch.gradient_hooks import SeenGradients
from harness._torch.ops.dispatching import EveryOp
from harness._torch.tensors import fill_with_zeros, storages_kept, with_parts
from harness.capture.backward import dense_gradient, run_backward
from harness.capture.frozen_args import CannotFreezeError, FrozenArgs, freeze
from harness.capture.state import State
from harness.checkpoints.replaying import Replayer, run_as_it_is
from harness.compare.leaves import address
from harness.compare.snapshot import GRADIENT, TANGENT, Call, Snapshot
from harness.engine.call_recorder import flags_of
from harness.model.raising import users_code
from harness.subjects.eager_graph import EagerGraph
from harness.watching.graph_values import leaves, plain_tensors_in
from harness.watching.kernel_calls import KernelCalls
from harness.watching.lending import Loans
from harness.watching.process_state import ProcessState
from harness.watching.refusals import CannotCheckError
from harness.watching.twin_calls import TwinCalls

# Gets the mode of a rerun, or the replay of a run that explores.
_Run = Callable[[EveryOp | Replayer], Call]


class Twin:
    """Runs a graph in eager, on memory and generators of its own.

    Make it before the program's own call, and run it after that.
    """

    def __init__(
        self,
        graph: TracedGraph,
        named: Mapping[str, object],
        call_state: GradAndAutocastState,
        loans: Loans,
        kernel_calls: KernelCalls,
        process: ProcessState,
    ) -> None:
        self.graph, self.call_state, self.loans = graph, call_state, loans
        self.arguments = _frozen(named, loans)
        self.tangents = {name: each.clone() for name, each in tangents_of(named).items()}
        self.leaves_grad_on = call_state.grad
        self._calls: TwinCalls | None = None
        self._kernel_calls, self._process, self._state = kernel_calls, process, State()
        self.start = SavedGenerators.now()
        self.generators = PrivateGenerators(self.start)  # As the last run has left them.

    @property
    def has_op_raised(self) -> bool:
        """Whether one of torch's own ops has raised in the last run."""
        return bool(self._calls and self._calls.raised and not self._calls.raised.is_kernel)

    @property
    def has_kernel_raised(self) -> bool:
        return bool(self._calls and self._calls.raised and self._calls.raised.is_kernel)

    def new_arguments(self) -> dict[str, object]:
        named, _ = self.arguments.twins()
        return named | {name: with_tangent(named[name], x) for name, x in self.tangents.items()}

    def subject(self, run: _Run, is_python: bool = False) -> EagerGraph:
        def again(mode: EveryOp | Replayer) -> Call:
            self.generators = PrivateGenerators(self.start)
            with self.loans.taking_back_writes(), self.generators.in_use(), storages_kept():
                return run(mode)

        return EagerGraph(None if is_python else self.graph.for_twin, again, again, self._state)

    def under(
        self, mode: EveryOp | Replayer, own: Mapping[str, object], writes_only_own: bool = False
    ) -> AbstractContextManager[object]:
        inner = mode if isinstance(mode, Replayer) else mode.around or run_as_it_is
        process, kernel_calls = self._process, self._kernel_calls
        calls = self._calls = TwinCalls(
            inner, self.loans, self.generators, process.kernels, kernel_calls, process.tick
        )
        if isinstance(inner, Replayer):
            inner.generators = self.generators
        if not isinstance(mode, Replayer):
            return EveryOp(calls, mode.fill).pushed()
        tensors, kernel_calls.eager = plain_tensors_in(own), []
        addresses = set(map(address, tensors))
        calls.see_kernel = lambda call: kernel_calls.see_eager(call, addresses)
        if writes_only_own or self.graph.runs_users_code:
            calls.write_only_to(tensors)
        exploring = EveryOp(calls, self._fill)
        exploring.see_launch = mode.see_launch
        return exploring.pushed()

    def _fill(self, tensor: torch.Tensor) -> None:
        self._state.allocates = True
        fill_with_zeros(tensor)

    def forward(self, mode: EveryOp | Replayer) -> Call:
        named = self.new_arguments()
        given = dict(leaves(named))
        addresses = {path: address(each) for path, each in given.items()}
        with self.call_state.entered(), self.under(mode, named), users_code():
            result = self.graph.for_twin(*named.values())
            self.leaves_grad_on = torch.is_grad_enabled()
        outputs = self.outputs_of(result)
        if not isinstance(mode, Replayer):
            return self.record(given, addresses, outputs, of_twin=True)[0]
        self.loans.note_writes()
        call, values = self.record(given, addresses, outputs, of_twin=True)
        return replace(call, **mode.notes(values))

    def with_start(self, call: Call) -> Call:
        """Adds to eager's call what the written elements of large arguments were before it."""
        start, memory = Snapshot.of(self.loans.written(of_twin=True).items()), self.arguments.memory
        views = {
            p: replace(x, storage=x.storage + len(memory.storages)) for p, x in start.views.items()
        }
        return replace(
            call, before=Snapshot(memory.leaves | views, memory.storages + start.storages)
        )

    def outputs_of(self, result: object) -> dict[str, object]:
        outputs = dict(leaves(self.graph.named_results(result)))
        return outputs | {path + TANGENT: each for path, each in tangents_of(outputs).items()}

    def record(
        self,
        given: Mapping[str, object],
        addresses: Mapping[str, int],
        outputs: Mapping[str, object],
        of_twin: bool,
    ) -> tuple[Call, dict[str, object]]:
        """Returns what either side has left. `addresses` are the arguments' before the call."""
        values = {**given, **self.loans.written(of_twin), **outputs}
        in_place = {path for path, at in addresses.items() if at and address(given[path]) == at}
        after = Snapshot.of(values.items(), self.loans.addresses)
        call = Call(self.arguments.memory, after, set(outputs), in_place)
        return replace(call, flags=flags_of(outputs)), values

    def backward(
        self, seen: SeenGradients, call_state: GradAndAutocastState, mode: EveryOp | Replayer
    ) -> Call:
        """Returns the gradients for the cotangents that the program's backward pass has sent."""
        named, tracked = self.arguments.twins()
        given = dict(leaves(named))
        cotangents = {path: each.clone() for path, each in seen.cotangents.items()}
        with self.under(mode, {**named, **{f" {p}": each for p, each in cotangents.items()}}):
            with self.call_state.entered(), users_code():
                result = self.graph.for_twin(*named.values())
            values = {**given, **dict(leaves(self.graph.named_results(result)))}
            roots = {p: x for p in cotangents if isinstance(x := values[p], torch.Tensor)}
            roots = {path: each for path, each in roots.items() if each.requires_grad}
            pairs = [(root, cotangents[path]) for path, root in roots.items()]
            wanted = {path: tracked[path] for path in seen.gradients}
            found = run_backward(pairs, wanted, call_state.entered, only_these=True)
        call, raw = gradients_call(found, tracked), {p + GRADIENT: x for p, x in found.items()}
        return replace(call, **mode.notes(raw)) if isinstance(mode, Replayer) else call


def _frozen(named: Mapping[str, object], loans: Loans) -> FrozenArgs:
    for path, value in leaves(named):
        if isinstance(value, torch.ScriptObject | torch.Generator):
            raise CannotCheckError("unsafe", f"`{path}` is an object with state of its own")
    try:
        return freeze(named, takes_any_tensor=True, lent=loans.storages)
    except CannotFreezeError as error:
        raise CannotCheckError("twin", str(error)) from None


def gradients_call(
    gradients: Mapping[str, torch.Tensor | None], like: Mapping[str, torch.Tensor]
) -> Call:
    dense = {
        path + GRADIENT: with_parts(dense_gradient(like[path], each), torch.Tensor.detach)
        for path, each in gradients.items()
    }
    values = dict(leaves(dense))
    return Call(Snapshot(), Snapshot.of(values.items()), set(values), is_backward=True)
