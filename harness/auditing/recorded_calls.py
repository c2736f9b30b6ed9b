"""Keeps a bounded number of distinct calls that a project's tests make, and audits them."""

import fnmatch
import functools
import os
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.autograd.graph import Node

from harness._torch import devices
from harness._torch.autograd import FunctionClass, all_function_classes
from harness._torch.compiler.settings import torch_version
from harness._torch.ops.interception import Args, Kwargs, unobserved
from harness._torch.ops.library import Op, find_op, ops_in
from harness._torch.pytree import plain_tensors
from harness._torch.triton.interpreter import interpreting_triton
from harness.api.options import parse_options
from harness.auditing.auditing import Auditor
from harness.auditing.unsupported import Unsupported
from harness.capture.frozen_call import FrozenCall, would_differentiate
from harness.capture.function_op import FunctionOp, qualified_name
from harness.capture.op_calls import Detail, OpCalls, call_key, intercepting_calls
from harness.checks.contracts.formula_rules import may_have_formula
from harness.model.modes import AUDIT
from harness.results.audit_record import AuditRecord
from harness.results.journal import Journal
from harness.system.files import claim

# Calls beyond those that get a whole audit still have their contract checked, which is quick.
_MOST_CHECKED = 20
_MOST_BYTES = 256 << 20


@dataclass
class RecordedCalls:
    to_audit: list[tuple[FrozenCall, str]] = field(
        default_factory=list
    )  # With the test that made it.
    to_check: list[tuple[FrozenCall, str]] = field(default_factory=list)
    left_out: str = ""  # Why some calls could not be kept.

    @property
    def kept(self) -> list[FrozenCall]:
        return [call for call, _ in self.to_audit + self.to_check]


@dataclass
class Recorder:
    namespaces: Collection[str]  # Or packages, for their Functions.
    most_audited: int
    journal: Journal  # Processes that share it share the bounds, and keep no call twice.
    test: str = ""
    calls: dict[str, RecordedCalls] = field(default_factory=dict)
    _seen: set[tuple[str, str]] = field(default_factory=set)
    _full: set[tuple[str, str]] = field(default_factory=set)
    _differentiated: set[str] = field(default_factory=set)
    _without_formula: dict[str, tuple[FrozenCall, str]] = field(default_factory=dict)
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

    def _is_wanted(self, function: FunctionClass) -> bool:
        return any(f"{function.__module__}.".startswith(f"{each}.") for each in self.namespaces)

    def _around(
        self,
        op: Op | FunctionOp,
        args: Args,
        kwargs: Kwargs,
        proceed: Callable[[], Any],
        own_node: Node | None,
    ) -> Any:
        with unobserved():
            kept = self._freeze(op, args, kwargs) if os.getpid() == self._process else None
            self._note_lack_of_formula(op, args, kwargs)
        result = proceed()  # A call that raises is no valid call.
        if kept:
            self._keep(*kept)
        if (name := op.name()) not in self._differentiated and would_differentiate(args, kwargs):
            nodes = [own_node] if own_node else [each.grad_fn for each in plain_tensors(result)]
            for node in filter(None, nodes):
                node.register_prehook(lambda _: self._differentiated.add(name))
        return result

    def _note_lack_of_formula(self, op: Op | FunctionOp, args: Args, kwargs: Kwargs) -> None:
        """Keeps a call that shows it, whatever the bounds and whichever worker has the others."""
        is_news = op.name() not in self._without_formula and would_differentiate(args, kwargs)
        if is_news and not may_have_formula(op) and (call := OpCalls().freeze(op, args, kwargs)):
            self._without_formula[op.name()] = call, self.test

    def _freeze(
        self, op: Op | FunctionOp, args: Args, kwargs: Kwargs
    ) -> tuple[FrozenCall, str, str] | None:
        name = op.name()
        sort, exact = (call_key(op, args, kwargs, each) for each in (Detail.KIND, Detail.EXACT))
        wanted = {(name, "audit"), (name, "check")} - self._full
        is_news = (name, "check") in wanted or (name, sort) not in self._seen
        if not wanted or not is_news or (name, exact) in self._seen:
            return None
        if call := self._freezer.freeze(op, args, kwargs):
            return call, sort, exact
        self.calls.setdefault(name, RecordedCalls()).left_out = self._freezer.left_out[name]
        return None

    def _keep(self, call: FrozenCall, sort: str, exact: str) -> None:
        name = call.op.name()
        self._seen |= {(name, sort), (name, exact)}
        calls = self.calls.setdefault(name, RecordedCalls())
        if not claim(self.journal.folder, f"{name} exact {exact}"):
            return
        is_new_sort = claim(self.journal.folder, f"{name} sort {sort}")
        if is_new_sort and self._take_place(name, "audit", self.most_audited):
            calls.to_audit.append((call, self.test))
        elif self._take_place(name, "check", _MOST_CHECKED):
            calls.to_check.append((call, self.test))

    def _take_place(self, name: str, pool: str, places: int) -> bool:
        if any(claim(self.journal.folder, f"{name} {pool} {index}") for index in range(places)):
            return True
        self._full.add((name, pool))
        return False

    def ops(self) -> list[str]:
        functions = map(qualified_name, filter(self._is_wanted, all_function_classes()))
        ops = (name for each in self.namespaces for name in ops_in(each))
        return sorted({*self.calls, *functions, *ops})

    def audits(
        self,
        unsupported: Sequence[str],
        strict: bool,
        blame: bool,
        unchecked: str,
        on_saved: Callable[[], None],
    ) -> Iterator[str]:
        """Audits each op, saves its record whenever that has news, and then yields its name."""
        for name in self._differentiated & self._without_formula.keys():
            self.calls.setdefault(name, RecordedCalls()).to_check.append(
                self._without_formula[name]
            )
        own, records = uuid.uuid4().hex, {}
        for name in self.ops():
            calls = self.calls.get(name, RecordedCalls())
            if calls.kept and not _is_callable(calls.kept[0].op):
                calls = self.calls[name] = RecordedCalls(
                    left_out="it was unregistered before the audit"
                )
            record = records[name] = AuditRecord(
                name, AUDIT, reason=calls.left_out, key=f"{own} {name}"
            )
            self.journal.add(
                replace(record, reason="the run ended first") if calls.kept else record
            )
        for name, calls in sorted(self.calls.items()):
            if calls.kept:
                declared = declared_unsupported(calls.kept, unsupported)
                auditor = Auditor(declared, strict, declaration=functools.partial(_ini_line, name))
                self._audit(auditor, records[name], blame, unchecked, on_saved)
                yield name

    def _audit(
        self,
        auditor: Auditor,
        record: AuditRecord,
        blame: bool,
        unchecked: str,
        on_saved: Callable[[], None],
    ) -> None:
        saved, calls = 0, self.calls[record.case]

        def save() -> None:
            self.journal.add(record.with_report(auditor.finish(unchecked)))
            on_saved()

        def save_news() -> None:
            nonlocal saved
            report = auditor.finish(None)
            if (found := len(report.failures) + len(report.torch_faults)) > saved:
                saved = found
                save()

        auditor.on_finding = save_news
        record.audited, record.checked = len(calls.to_audit), len(calls.to_check)
        record.torch, record.ran_on = str(torch_version()), devices.name_of(calls.kept[0].device)
        for index, (call, test) in enumerate(calls.to_audit + calls.to_check):
            options: dict[str, object] = {"blame": blame, "device": call.device}
            options |= {"graph_breaks": "any"} if isinstance(call.op, FunctionOp) else {}
            (spec,) = parse_options(lambda: (), options, extra=())
            auditor.audit(
                self._as_used(call), spec, f"the call from {test}", index < record.audited
            )
        save()

    def _as_used(self, call: FrozenCall) -> FrozenCall:
        """Weights require grad by default. That asks for a formula only if a test went backward."""
        return call if call.op.name() in self._differentiated else replace(call, grads=())


def _is_callable(op: Op | FunctionOp) -> bool:
    if isinstance(op, FunctionOp):
        return True
    return op.name() in ops_in(op.namespace) and find_op(op.name().replace("::", ".")) is op


def _ini_line(name: str, words: Sequence[str]) -> str:
    return f"`{name} {' '.join(words)}` in harness_audit_unsupported, in pytest's ini file"


def declared_unsupported(calls: Sequence[FrozenCall], lines: Sequence[str]) -> Unsupported:
    """Reads the ini lines: a pattern of op names, then words such as `out:strided`."""
    arguments = [argument.name for call in calls for argument in call.schema.arguments]
    by_argument: dict[str, list[str]] = {}
    for pattern, *words in map(str.split, lines):
        if fnmatch.fnmatchcase(calls[0].op.name(), pattern):
            for argument, _, word in (each.rpartition(":") for each in words):
                # A pattern may also cover ops that have no such argument.
                if not argument or argument in arguments:
                    by_argument.setdefault(argument, []).append(word)
    return Unsupported.parse(by_argument, arguments)
