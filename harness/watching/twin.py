"""The eager twin of one compiled call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch

from harness._torch.call_context import GradAndAutocastState
from harness._torch.compiler.frames import TracedGraph
from harness._torch.gradient_hooks import SeenGradients
from harness._torch.isolation import saved_generators
from harness._torch.ops.dispatching import Dispatched, EveryOp
from harness._torch.ops.interception import Args, Kwargs
from harness._torch.tensors import fill_with_zeros, with_parts
from harness.capture.backward import dense_gradient, run_backward
from harness.capture.frozen_args import CannotFreezeError, FrozenArgs, freeze
from harness.checkpoints.replaying import Around, Replayer, run_as_it_is
from harness.compare.leaves import address
from harness.compare.snapshot import GRADIENT, Call, Snapshot, unstable_bytes
from harness.engine.call_recorder import flags_of
from harness.model.raising import UserCodeError, users_code
from harness.subjects.eager_graph import EagerGraph
from harness.watching.bounds import CannotCheckError, TwinBounds, refuse_effects
from harness.watching.graph_values import leaves, plain_tensors_in
from harness.watching.lending import Loans

# Gets the mode of a rerun, or a replay that may take new ways, and so runs within the bounds.
_Run = Callable[[EveryOp | Replayer], Call]


class Twin:
    """Runs a graph in eager, and leaves the program as it found it each time.

    Make it before the program's own call, and run it after that.
    """

    def __init__(
        self,
        graph: TracedGraph,
        named: Mapping[str, object],
        call_state: GradAndAutocastState,
        loans: Loans,
        bounds: TwinBounds,
    ) -> None:
        self.graph, self.call_state, self.loans, self.bounds = graph, call_state, loans, bounds
        self.arguments = _frozen(named, loans)
        self.leaves_grad_on = call_state.grad
        self._addresses: set[int] = set()
        self._rewind_generators = saved_generators()
        self._restore_generators: Callable[[], None] | None = None
        for each in graph.constants:
            bounds.add_constant(each)

    def subject(self, run: _Run) -> EagerGraph:
        def again(mode: EveryOp) -> Call:
            with self._rewound():
                return run(mode)

        def explore(replayer: Replayer) -> Call:
            try:
                with self._rewound():
                    call = run(replayer)
            except BaseException:
                self.bounds.undo_python_values(None)
                raise

            def once_more() -> None:
                with self._as_first():
                    run(EveryOp(Replayer(replayer.plan), fill_with_zeros))

            self.bounds.undo_python_values(once_more)
            return call

        return EagerGraph(self.graph.module, again, explore, self.bounds.state)

    @contextmanager
    def _rewound(self) -> Iterator[None]:
        with self.bounds.rewound(), self._as_first():
            yield

    @contextmanager
    def _as_first(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._undo_draws)
            stack.enter_context(self.loans.taking_back_writes())
            if self.graph.runs_users_code:  # A kernel may call torch.compile itself.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield

    def _prepare_draws(self) -> None:
        """Other threads may draw meanwhile, so a twin that draws nothing touches nothing."""
        if not self._restore_generators:
            self._restore_generators = saved_generators()
            self._rewind_generators()

    def _undo_draws(self) -> None:
        restore, self._restore_generators = self._restore_generators, None
        if restore:
            restore()

    def _guarded(self, around: Around) -> Around:
        def guarded(call: Dispatched) -> Any:
            if not (call.facts.is_kernel or call.facts.is_random or call.facts.name == "_print"):
                return around(self.loans.guard(call))

            def run(args: Args, kwargs: Kwargs) -> Any:  # It is not called for a recorded call.
                refuse_effects(call)
                self._prepare_draws()
                return call.run(args, kwargs)

            return around(self.loans.guard(replace(call, run=run)))

        return guarded

    def _under(
        self, mode: EveryOp | Replayer, own: Mapping[str, object]
    ) -> AbstractContextManager[object]:
        replayer = mode if isinstance(mode, Replayer) else mode.around
        if isinstance(replayer, Replayer):
            replayer.prepare_draws = self._prepare_draws
        if isinstance(mode, Replayer):
            return self.bounds.finding(plain_tensors_in(own), self._guarded(mode))
        return EveryOp(self._guarded(mode.around or run_as_it_is), mode.fill)

    def forward(self, mode: EveryOp | Replayer) -> Call:
        named, _ = self.arguments.twins()
        given = dict(leaves(named))
        addresses = {path: address(each) for path, each in given.items()}
        self._addresses = set(addresses.values())
        with self.call_state.entered(), self._under(mode, named), users_code():
            result = self.graph.module(*named.values())
            self.leaves_grad_on = torch.is_grad_enabled()
        if not isinstance(mode, Replayer):
            return self.record(given, addresses, result, of_twin=True)[0]
        self.loans.note_writes()
        call, values = self.record(given, addresses, result, of_twin=True)
        self.bounds.conclude(values)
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

    def find_writes_to_made_tensors(self, mode: Callable[[], EveryOp]) -> None:
        """Tells a kernel's state from its memos: a second call changes it, or is refused."""
        with self._rewound():
            self.forward(mode())
            first = Snapshot.of((made := self.bounds.made_tensors()).items())
            try:
                self.forward(mode())
                changed = set(unstable_bytes([first, Snapshot.of(made.items())]))
            except UserCodeError:
                changed = set(made)
        self.bounds.state.written |= changed

    def is_argument(self, tensor: torch.Tensor) -> bool:
        """Whether it lies in the memory of an argument of the forward pass that is running."""
        return address(tensor) in self._addresses

    def record(
        self,
        given: Mapping[str, object],
        addresses: Mapping[str, int],
        result: object,
        of_twin: bool,
    ) -> tuple[Call, dict[str, object]]:
        """What either side has left. `addresses` are the arguments' from before the call."""
        outputs = dict(leaves({"output": result}))
        own = set(map(address, [*given.values(), *outputs.values()])) | self.loans.addresses
        hidden = {p: each for p, each in self.bounds.tensors().items() if p not in given}
        # One that nothing else leads to is a result of something that the dispatcher did not show.
        hidden = {path: each for path, each in hidden.items() if address(each) not in own}
        # Of what a kernel keeps for later calls, it counts only that both sides make it.
        made = (path for path in self.bounds.made_tensors() if path not in given)
        hidden |= dict.fromkeys(made, torch.empty(0, device="cpu"))
        values = {**given, **self.loans.written(of_twin), **hidden, **outputs}
        in_place = {path for path, at in addresses.items() if at and address(given[path]) == at}
        after = Snapshot.of(values.items(), self.loans.addresses)
        call = Call(self.arguments.memory, after, set(outputs), in_place)
        return replace(call, hidden=set(hidden), flags=flags_of(outputs)), values

    def backward(
        self, seen: SeenGradients, call_state: GradAndAutocastState, mode: EveryOp | Replayer
    ) -> Call:
        """The gradients for the cotangents that the program's own backward pass has sent."""
        named, tracked = self.arguments.twins()
        given = dict(leaves(named))
        cotangents = {path: each.clone() for path, each in seen.cotangents.items()}
        with self._under(mode, {**named, **{f" {p}": each for p, each in cotangents.items()}}):
            with self.call_state.entered(), users_code():
                result = self.graph.module(*named.values())
            values = {**given, **dict(leaves({"output": result}))}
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
