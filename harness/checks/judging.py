"""Runs one case in one mode."""

from __future__ import annotations

import gc
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch

from harness._torch.compiler.capture import Capture, capturing
from harness._torch.compiler.settings import configured
from harness._torch.isolation import dispatch_state_restored, isolated
from harness._torch.moved import raise_if_moved
from harness._torch.triton.interpreter import interpreting_triton
from harness.api.options import Spec
from harness.checks.compiling import judge_breaks
from harness.checks.differences import call_label, find_differences
from harness.checks.expectations import NoCopies
from harness.checks.expecting import judge
from harness.checks.no_copies import Delivery, custom_ops, judge_copies, watch_calls
from harness.checks.verdict import CellResult, Evidence, Finding
from harness.compare.snapshot import Call
from harness.engine.crashes import compiled_crash
from harness.engine.play import (
    Program,
    UnrepeatableInputsError,
    compile_options,
    plan,
    running,
    running_eager,
)
from harness.engine.reference import CaseAtFaultError, run_eager
from harness.engine.target import Target
from harness.graphs.compilation import Compilation, canonical_by_stage
from harness.graphs.parse import UnreadableGraphError
from harness.model.modes import EAGER, Mode
from harness.model.report import INTERPRETED, NO_COMPILER, REPLAYED, Failure
from harness.runners import confirm
from harness.system.heap import collecting_only_new_objects

_OVERRUN = (
    "The Triton kernel {} stores outside the memory of its arguments\n"
    "  remedy: Mask the store. Compiled code may give it a copy that holds only the view."
)


def run_cell(
    target: Target, name: str, spec: Spec, mode: Mode, broken: Sequence[Finding] = ()
) -> CellResult:
    """`name` is what the canonical graphs call the function. `broken` are the ops' contracts."""
    cell = _Cell(target, name, spec, mode)
    with collecting_only_new_objects(), interpreting_triton(spec.device) as triton:
        try:
            with isolated():
                cell.run()
        except CaseAtFaultError as error:
            cell.result.judge(mode, broken, [])
            cell.result.failures.append(Failure(EAGER, "crash", str(error)))
        else:
            strays = [
                Finding("contract", _OVERRUN.format(name)) for name in sorted(triton.overruns)
            ]
            cell.result.judge(mode, [*broken, *strays, *cell.findings], spec.bugs_in(mode))
    if triton.unsound:
        reason = f"Triton's interpreter gets {triton.unsound} wrong, so this needs a GPU."
        result = CellResult(skipped=reason)
        result.judge(mode, broken, [])
        return result
    if triton.launches:
        cell.result.how = cell.result.how or INTERPRETED
        cell.result.notes.append(cell.result.how)
    if spec.cuda_graphs and spec.device == "cpu":
        cell.result.notes.append("On the CPU there are no CUDA graphs.")
    cell.result.notes = list(dict.fromkeys(cell.result.notes))
    return cell.result


@dataclass
class _Cell:
    target: Target
    name: str
    spec: Spec
    mode: Mode
    result: CellResult = field(default_factory=CellResult)
    findings: list[Finding] = field(default_factory=list)
    # What the compiled run leaves:
    calls: list[Call] = field(default_factory=list)
    compilations: list[Compilation] = field(default_factory=list)
    deliveries: list[list[Delivery]] = field(default_factory=list)
    program: Program | None = None
    breaks: dict[str, str] = field(default_factory=dict)
    shapes: confirm.ShapeEvidence | None = None
    unrepeatable: str = ""

    def run(self) -> None:
        eager = run_eager(self.target, self.spec, self.mode)
        self.result.notes += [call.remark for call in eager if call.remark]
        with dispatch_state_restored():
            crash = self._run_compiled(eager)
            if crash:
                gc.collect()
                self.findings.append(crash)
        if crash and not crash.is_verdict:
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
            text = f"The harness cannot read a graph that torch logged: {error}"
            self._add("crash", text, is_verdict=False)

    def _add(self, kind: str, text: str | None, is_verdict: bool = True) -> None:
        if text:
            self.findings.append(Finding(kind, text, is_verdict))

    @property
    def _watches_kernels(self) -> bool:
        return any(isinstance(each, NoCopies) for each in self.spec.expected_in(self.mode))

    def _compiled(self, eager: list[Call]) -> AbstractContextManager[Program]:
        options = compile_options(self.spec, self.mode, eager[0])

        def compile_it(function: Target) -> Target:
            compiled: Target = torch.compile(function, **options)
            return compiled

        return running(self.target, self.spec, self.mode, compile_it)

    def _run_compiled(self, eager: list[Call]) -> Finding | None:
        """Returns the crash, if there is one."""
        spec, mode = self.spec, self.mode
        with capturing(bool(spec.graph_breaks), has_own_backend=bool(spec.backend)) as capture:
            try:
                with configured(
                    mode.v2, 2 * len(eager), spec.inductor_settings(mode), spec.dynamo_config
                ):
                    self._make_calls(eager, capture)
            except UnrepeatableInputsError as error:
                self.unrepeatable = str(error)
            except Exception as error:
                raise_if_moved(error)
                index = len(self.calls) % len(eager)
                where = " in its backward pass" if self.program and self.program.in_backward else ""
                text = compiled_crash(error, where + call_label(spec, mode, index))
                return Finding(
                    "crash", text, text != NO_COMPILER, Evidence(index, type(error).__name__)
                )
            finally:
                self.result.log = capture.log
                self.result.how = REPLAYED if capture.is_replay else ""
                self.result.compilations = self.compilations or capture.compilations
        return None

    def _make_calls(self, eager: list[Call], capture: Capture) -> None:
        planned = plan(self.spec, self.mode)
        with self._compiled(eager) as program:
            self.program = program
            for index, inputs in enumerate(planned):
                capture.call = index
                arguments = program.arguments(inputs, index)
                self.result.argument_order = program.argument_order
                self.shapes = self.shapes or confirm.ShapeEvidence(arguments.values())
                self.calls.append(program.observe(arguments, index, eager[index]))
                del arguments  # Before the next are made.
        self.compilations, self.breaks = capture.compilations, capture.breaks
        if self._watches_kernels:
            # From the start again, since a module may have room for no more calls than eager made.
            with self._compiled(eager) as program:
                self.deliveries = watch_calls(program, planned, custom_ops(self.compilations))

    def _judge_graphs(self) -> None:
        compilations, spec, mode = self.compilations, self.spec, self.mode
        if missing := confirm.missing_graphs(compilations, spec, mode):
            self._add("crash", missing, is_verdict=False)
            return
        assert self.shapes
        order = self.result.argument_order
        self.result.graphs = canonical_by_stage(compilations, self.name, order, spec.device)
        self.result.notes += self.shapes.notes(compilations, mode)
        for mismatch in (
            self.shapes.mismatch(compilations[0], mode, order),
            confirm.functionalization_mismatch(compilations, spec, mode),
            confirm.skipped_cuda_graphs(compilations, spec, mode),
        ):
            self._add("expectation", mismatch, is_verdict=False)
        if spec.graph_breaks:
            self._add("expectation", judge_breaks(spec.graph_breaks, self.breaks))
        for expectation in spec.expected_in(mode):
            self._add("expectation", judge(expectation, compilations, spec, mode))
        if self._watches_kernels:
            with running_eager(self.target, spec, mode) as program:
                eager = watch_calls(program, plan(spec, mode), custom_ops(compilations))
            self._add("expectation", judge_copies(eager, self.deliveries, compilations))
