"""Runs one case in one mode."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from harness._torch.capture import capturing
from harness._torch.isolation import dispatch_state_restored, isolated
from harness._torch.settings import configured
from harness.compare.snapshot import Call
from harness.declare.expectations import Calls, NoCopies
from harness.declare.spec import Spec
from harness.declare.target import Target
from harness.graphs.compilation import Compilation, canonical_by_stage
from harness.graphs.parse import UnreadableGraphError
from harness.modes import EAGER, Mode
from harness.report import NO_COMPILER, Failure
from harness.run import confirm
from harness.run.copies import Delivery, custom_ops, judge_copies, watch_calls
from harness.run.counting import judge_calls
from harness.run.crashes import compiled_crash
from harness.run.differences import call_label, find_differences
from harness.run.program import Program, UnrepeatableInputsError, plan, running, running_eager
from harness.run.reference import CaseAtFaultError, run_eager
from harness.run.verdict import CellResult, apply_known_bugs, merge_findings


def run_cell(target: Target, name: str, spec: Spec, mode: Mode) -> CellResult:
    """`name` is what the canonical graphs call the function."""
    cell = _Cell(target, name, spec, mode)
    try:
        with isolated():
            cell.run()
    except CaseAtFaultError as error:
        cell.result.failures = [Failure(EAGER, "crash", str(error))]
    else:
        cell.result.failures = merge_findings(mode, cell.findings)
    cell.result.notes = list(dict.fromkeys(cell.result.notes))
    return apply_known_bugs(cell.result, spec, mode)


@dataclass
class _Cell:
    target: Target
    name: str
    spec: Spec
    mode: Mode
    result: CellResult = field(default_factory=CellResult)
    findings: list[tuple[str, str]] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    compilations: list[Compilation] = field(default_factory=list)
    deliveries: list[list[Delivery]] = field(default_factory=list)
    shapes: confirm.ShapeEvidence | None = None
    argument_order: list[str] = field(default_factory=list)
    unrepeatable: str = ""

    def run(self) -> None:
        eager = run_eager(self.target, self.spec, self.mode)
        with dispatch_state_restored():
            crash = self._run_compiled(eager)
            if crash:
                gc.collect()
        self._add("crash", crash)
        if crash == NO_COMPILER:
            return
        self.findings += find_differences(
            self.target, self.spec, self.mode, eager, self.calls, self.result.notes
        )
        # A call that left a module's state wrong is the news, not that the next could not start.
        if self.unrepeatable and not self.findings:
            raise CaseAtFaultError(
                f"The case is at fault: its inputs are not repeatable. {self.unrepeatable}."
            )
        if crash or self.unrepeatable:
            return
        try:
            self._judge_graphs()
        except UnreadableGraphError as error:
            self._add("crash", f"The harness cannot read a graph that torch logged: {error}")

    def _add(self, kind: str, finding: str | None) -> None:
        if finding:
            self.findings.append((kind, finding))

    @property
    def _expectations(self) -> list[object]:
        return [each for each, modes in self.spec.expectations if self.mode in modes]

    @property
    def _watches_kernels(self) -> bool:
        return any(isinstance(each, NoCopies) for each in self._expectations)

    @contextmanager
    def _compiled(self) -> Iterator[Program]:
        spec, mode = self.spec, self.mode

        def compile_whole(function: Target) -> Target:
            backend = spec.backend or mode.backend
            return torch.compile(function, backend=backend, dynamic=mode.dynamic, fullgraph=True)

        most_compiles = 2 * len(plan(spec, mode))
        with (
            configured(mode.v2, most_compiles, spec.inductor_config, spec.dynamo_config),
            running(self.target, spec, mode, compile_whole) as program,
        ):
            yield program

    def _run_compiled(self, eager: list[Call]) -> str | None:
        """Returns the message of a crash, if there is one."""
        planned = plan(self.spec, self.mode)
        index = 0
        with capturing() as capture:
            try:
                with self._compiled() as program:
                    for index, inputs in enumerate(planned):
                        arguments = program.arguments(inputs, index)
                        self.shapes = self.shapes or confirm.ShapeEvidence(arguments.values())
                        self.calls.append(program.observe(arguments, index, eager[index].before))
                    self.argument_order = program.argument_order
                    self.compilations = capture.compilations
                    if self._watches_kernels:
                        ops = custom_ops(self.compilations)
                        self.deliveries = watch_calls(program, planned, ops)
            except UnrepeatableInputsError as error:
                self.unrepeatable = str(error)
            except Exception as error:
                return compiled_crash(error, call_label(self.spec, self.mode, index))
            finally:
                self.result.log = capture.log
        return None

    def _judge_graphs(self) -> None:
        compilations, spec, mode = self.compilations, self.spec, self.mode
        if missing := confirm.missing_graphs(compilations, spec, mode):
            self._add("crash", missing)
            return
        assert self.shapes
        self.result.graphs = canonical_by_stage(compilations, self.name, self.argument_order)
        self.result.notes += confirm.shape_notes(compilations[0], mode)
        self._add("expectation", self.shapes.mismatch(compilations[0], mode))
        self._add("expectation", confirm.functionalization_mismatch(compilations, spec, mode))
        for expectation in self._expectations:
            if isinstance(expectation, Calls):
                self._add("expectation", judge_calls(expectation, compilations))
        if self._watches_kernels:
            with running_eager(self.target, spec, mode) as program:
                eager = watch_calls(program, plan(spec, mode), custom_ops(compilations))
            self._add("expectation", judge_copies(eager, self.deliveries, compilations))
