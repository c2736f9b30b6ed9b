"""The eager twin of one compiled call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace

import torch

from harness._torch.call_context import GradAndAutocastState
from harness._torch.compiler.frames import TracedGraph
from harness._torch.gradient_hooks import SeenGradients
from harness._torch.isolation import generator_states, saved_generators
from harness._torch.ops.dispatching import Dispatched, EveryOp
from harness._torch.tensors import fill_with_zeros, with_parts
from harness.capture.backward import dense_gradient, run_backward
from harness.capture.frozen_args import CannotFreezeError, FrozenArgs, freeze
from harness.compare.leaves import address
from harness.compare.snapshot import GRADIENT, Call, Snapshot, unstable_bytes
from harness.engine.call_recorder import flags_of
from harness.model.raising import UserCodeError, users_code
from harness.subjects.eager_graph import EagerGraph
from harness.subjects.subject import Subject
from harness.watching.bounds import CannotCheckError, TwinBounds
from harness.watching.graph_values import leaves, plain_tensors_in

_Run = Callable[[EveryOp | None], Call]  # With no mode, it is the first run.


class Twin:
    """Runs a graph in eager on copies, and leaves the program as it found it each time."""

    def __init__(
        self,
        graph: TracedGraph,
        named: Mapping[str, object],
        call_state: GradAndAutocastState,
        spend: Callable[[int], None],
        see_kernel: Callable[[Dispatched], None],
    ) -> None:
        self.graph, self.call_state, self.arguments = graph, call_state, _frozen(named)
        self.bounds = TwinBounds(graph.runs_users_code, spend, see_kernel)
        self.random: set[str] = set()  # The paths of the values that draws decide.
        self.generators: Mapping[str, int] = {}  # As the forward pass leaves them.
        self.leaves_grad_on = call_state.grad
        self._addresses: set[int] = set()
        self._rewind_generators = saved_generators()

    def first(self, run: _Run) -> Call:
        """Makes a run, and finds what it reaches."""
        try:
            with self._rewound():
                call = run(None)
        except BaseException:
            self.bounds.undo_python_values(None)
            raise

        def again() -> None:
            with self._drawing_alike():
                run(EveryOp(fill=fill_with_zeros))

        self.bounds.undo_python_values(again)
        return call

    def subject(self, first: Call, run: _Run) -> Subject:
        """Returns the run, which has given `first`, as something to judge by."""

        def again(mode: EveryOp) -> Call:
            with self._rewound():
                return run(mode)

        return EagerGraph(first, again, self.bounds.state)

    @contextmanager
    def _rewound(self) -> Iterator[None]:
        with self.bounds.rewound(), self._drawing_alike():
            yield

    @contextmanager
    def _drawing_alike(self) -> Iterator[None]:
        restore = saved_generators()
        with ExitStack() as stack:
            # Other threads may draw meanwhile, so a graph that draws nothing touches nothing.
            stack.callback(lambda: (self.bounds.draws or self.graph.runs_users_code) and restore())
            if self.bounds.draws:
                self._rewind_generators()
            if self.graph.runs_users_code:  # A kernel may call torch.compile itself.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield

    def forward(self, mode: EveryOp | None) -> Call:
        named, _ = self.arguments.twins()
        given = dict(leaves(named))
        addresses = {path: address(each) for path, each in given.items()}
        self._addresses = set(addresses.values())
        with self.call_state.entered(), self._under(mode, named), users_code():
            result = self.graph.module(*named.values())
            self.leaves_grad_on = torch.is_grad_enabled()
        call, values = self.record(given, addresses, result)
        if mode is None:
            self.bounds.conclude(values)
            self.generators = generator_states()
            self.random = {path for path, each in values.items() if self.bounds.is_random(each)}
        return call

    def find_writes_to_made_tensors(self) -> None:
        """Tells a kernel's state from its memos: a second call changes it, or is refused."""
        with self._rewound():
            self.forward(EveryOp(fill=fill_with_zeros))
            first = Snapshot.of((made := self.bounds.made_tensors()).items())
            try:
                self.forward(EveryOp(fill=fill_with_zeros))
                changed = set(unstable_bytes([first, Snapshot.of(made.items())]))
            except UserCodeError:
                changed = set(made)
        self.bounds.state.written |= changed

    def is_argument(self, tensor: torch.Tensor) -> bool:
        """Whether it lies in the memory of an argument of the forward pass that is running."""
        return address(tensor) in self._addresses

    def record(
        self, given: Mapping[str, object], addresses: Mapping[str, int], result: object
    ) -> tuple[Call, dict[str, object]]:
        """What either side has left. `addresses` are the arguments' from before the call."""
        outputs = dict(leaves({"output": result}))
        own = set(map(address, [*given.values(), *outputs.values()]))
        hidden = {p: each for p, each in self.bounds.tensors().items() if p not in given}
        # One that nothing else leads to is a result of something that the dispatcher did not show.
        hidden = {path: each for path, each in hidden.items() if address(each) not in own}
        # Of what a kernel keeps for later calls, it counts only that both sides make it.
        made = (path for path in self.bounds.made_tensors() if path not in given)
        hidden |= dict.fromkeys(made, torch.empty(0, device="cpu"))
        values = {**given, **hidden, **outputs}
        in_place = {path for path, at in addresses.items() if at and address(given[path]) == at}
        call = Call(self.arguments.memory, Snapshot.of(values.items()), set(outputs), in_place)
        return replace(call, hidden=set(hidden), flags=flags_of(outputs)), values

    def backward(
        self, seen: SeenGradients, call_state: GradAndAutocastState, mode: EveryOp | None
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
        return gradients_call(found, tracked)

    def _under(
        self, mode: EveryOp | None, own: Mapping[str, object]
    ) -> AbstractContextManager[object]:
        return mode or self.bounds.finding(plain_tensors_in(own))


def _frozen(named: Mapping[str, object]) -> FrozenArgs:
    for path, value in leaves(named):
        if isinstance(value, torch.ScriptObject | torch.Generator):
            raise CannotCheckError("unsafe", f"`{path}` is an object with state of its own")
    try:
        return freeze(named, takes_any_tensor=True)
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
    return Call(Snapshot(), Snapshot.of(values.items()), set(values))
