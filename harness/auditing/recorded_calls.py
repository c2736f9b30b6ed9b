"""Keeps a bounded number of the calls that a project's tests make: those that can show the most."""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.graph import Node

from harness._torch.autograd import FunctionClass, all_function_classes
from harness._torch.ops.interception import Args, Kwargs, unobserved
from harness._torch.ops.library import ops_in
from harness._torch.pytree import plain_tensors
from harness._torch.triton.interpreter import interpreting_triton
from harness.auditing.telling import merit
from harness.capture.frozen_call import FrozenCall, would_differentiate
from harness.capture.function_op import qualified_name
from harness.capture.op_calls import AnyOp, Detail, OpCalls, call_key, intercepting_calls
from harness.checks.contracts.formula_rules import may_have_formula

# Calls beyond those that get a whole audit still have their contract checked, which is quick.
MOST_CHECKED = 20
_SPARE_KINDS = 3  # For calls that turn out not to run here, as bfloat16 under Triton's interpreter.
_MOST_BYTES = 256 << 20


@dataclass(frozen=True)
class Sighting:
    """What is known of a call without its tensors."""

    op: str
    kind: str
    exact: str
    merit: tuple[int, ...]
    test: str
    lacks_formula: bool = False  # It is checked whatever the bounds, if a test went backward.


@dataclass
class RecordedCalls:
    best: dict[str, Sighting] = field(default_factory=dict)  # By kind.
    others: dict[str, Sighting] = field(default_factory=dict)  # By all that tells calls apart.
    without_formula: Sighting | None = None
    frozen: dict[Sighting, FrozenCall] = field(default_factory=dict)
    left_out: str = ""  # Why some calls could not be kept.

    def is_better(self, new: Sighting, most_kinds: int) -> bool:
        if old := self.best.get(new.kind):
            return new.merit > old.merit
        return len(self.best) < most_kinds or any(new.merit > x.merit for x in self.best.values())

    def is_other(self, new: Sighting) -> bool:
        return len(self.others) < MOST_CHECKED and new.exact not in self.others

    def keep(self, new: Sighting, call: FrozenCall, most_kinds: int) -> None:
        self.frozen[new] = call
        if self.is_other(new):
            self.others[new.exact] = new
        if self.is_better(new, most_kinds):
            self.best[new.kind] = new
        if len(self.best) > most_kinds:
            del self.best[min(reversed(self.best.values()), key=lambda each: each.merit).kind]
        kept = {*self.best.values(), *self.others.values(), self.without_formula}
        self.frozen = {each: call for each, call in self.frozen.items() if each in kept}


@dataclass
class Recorder:
    namespaces: Collection[str]  # Or packages, for their Functions.
    most_audited: int
    test: str = ""
    calls: dict[str, RecordedCalls] = field(default_factory=dict)
    differentiated: set[str] = field(default_factory=set)
    _freezer: OpCalls = field(default_factory=lambda: OpCalls(most_bytes=_MOST_BYTES))
    _process: int = field(default_factory=os.getpid)

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(
                intercepting_calls(
                    lambda op: op.namespace in self.namespaces, self._is_wanted, self._around
                )
            )
            if not torch.accelerator.is_available():  # Then the tests' launches would only raise.
                stack.enter_context(interpreting_triton("cpu"))
            yield

    def ops(self) -> list[str]:
        functions = map(qualified_name, filter(self._is_wanted, all_function_classes()))
        ops = (name for each in self.namespaces for name in ops_in(each))
        return sorted({*self.calls, *functions, *ops})

    def _is_wanted(self, function: FunctionClass) -> bool:
        return any(f"{function.__module__}.".startswith(f"{each}.") for each in self.namespaces)

    def _around(
        self,
        op: AnyOp,
        args: Args,
        kwargs: Kwargs,
        proceed: Callable[[], Any],
        own_node: Node | None,
    ) -> Any:
        with unobserved():
            kept = self._freeze(op, args, kwargs) if os.getpid() == self._process else None
        result = proceed()  # A call that raises is no valid call.
        if kept:
            calls = self.calls[op.name()]
            calls.without_formula = kept[0] if kept[0].lacks_formula else calls.without_formula
            calls.keep(*kept, self.most_audited + _SPARE_KINDS)
        if (name := op.name()) not in self.differentiated and would_differentiate(args, kwargs):
            nodes = [own_node] if own_node else [each.grad_fn for each in plain_tensors(result)]
            for node in filter(None, nodes):
                node.register_prehook(lambda _: self.differentiated.add(name))
        return result

    def _freeze(self, op: AnyOp, args: Args, kwargs: Kwargs) -> tuple[Sighting, FrozenCall] | None:
        calls = self.calls.setdefault(name := op.name(), RecordedCalls())
        kind, exact = (call_key(op, args, kwargs, each) for each in (Detail.KIND, Detail.EXACT))
        lacks_formula = (
            not calls.without_formula
            and would_differentiate(args, kwargs)
            and not may_have_formula(op)
        )
        new = Sighting(
            name, kind, exact, merit(plain_tensors([args, kwargs])), self.test, lacks_formula
        )
        if not (
            lacks_formula
            or calls.is_other(new)
            or calls.is_better(new, self.most_audited + _SPARE_KINDS)
        ):
            return None
        if call := self._freezer.freeze(op, args, kwargs):
            return new, call
        calls.left_out = self._freezer.left_out[name]
        return None
