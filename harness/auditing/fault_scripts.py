"""Writes a script in plain torch for a fault of the op itself."""

import functools
import keyword
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from harness._torch.isolation import isolated
from harness._torch.ops.definitions import Definition
from harness._torch.ops.library import Op
from harness._torch.triton.interpreter import interpreting_triton
from harness.auditing.fault_checks import GRADIENT_RULES, checks_for
from harness.capture.frozen_call import FrozenCall, Verbatim
from harness.capture.function_op import FunctionOp
from harness.checks.contracts import rules
from harness.compare.values import is_inexact
from harness.diagnose.minimal import Minimal, holds_data, shown_script
from harness.diagnose.reproducer.confirming import run_python
from harness.diagnose.reproducer.python_syntax import UnportableError
from harness.diagnose.reproducer.script import seeing_definitions
from harness.diagnose.reproducer.source import Source
from harness.diagnose.shrinking import simplifying
from harness.diagnose.shrinking.inputs import DATA, LEAF, inputs_of
from harness.diagnose.shrinking.program import FACTORY, FUNCTION, Program
from harness.engine.cell import Cell
from harness.engine.crashes import cell_death
from harness.engine.generated_code import run_source
from harness.execute.trials import Trial, run_trial
from harness.goldens.paths import file_stems
from harness.model.findings import Finding
from harness.model.outcome import Outcome, Status
from harness.model.raising import UserCodeError, users_code
from harness.system.files import write_atomically

_OF_REFERENCE = "fn_of_reference"
_NAMES = (FUNCTION, FACTORY, _OF_REFERENCE, "tensors", "gradients", "args", "described")
_READY = "The op is defined, and its arguments can be made."
_MOST_TRIALS = 60
_FATAL = (rules.DEATH, rules.STRAY_READ)


@dataclass(frozen=True)
class FaultScript:
    finding: Finding
    call: FrozenCall  # That shows it.
    given: FrozenCall
    reference: Callable[..., Any] | None
    like: Cell
    is_interpreted: bool

    def write(self, folder: Callable[[], Path]) -> Minimal:
        try:
            if self.is_interpreted:
                raise UnportableError("plain torch needs a GPU for Triton")
            return self._write(folder)
        except (UnportableError, OSError) as error:
            return Minimal("", f"No minimal script was written: {error}.")

    def _write(self, folder: Callable[[], Path]) -> Minimal:
        program = self._program()
        is_own = self.finding.op == self.call.name
        checks = list(checks_for(self.finding, self.call, self.given)) if is_own else []
        found = next((each for each in checks if self._fails(program, *each)), None)
        if not found:
            raise UnportableError("none of the stock checks in plain torch shows this fault")
        program = self._with_least_data(program, *found)
        if DATA in program.factory_source():
            raise UnportableError("it needs more of your data than a script should hold")
        outcome = run_trial(Trial(functools.partial(self._definitions, program)))
        if not outcome.value:
            raise UnportableError(outcome.reason)
        remarks = holds_data(program)
        heading = [f"{self.finding.headline.splitlines()[0]}.", *remarks]
        text = "".join(f"# {line}\n" for line in heading) + outcome.value
        ready = f"{FACTORY}()\nprint({_READY!r}, flush=True)"
        text = "\n\n".join([text, program.factory_source(), ready, found[0]]) + "\n"
        stem = file_stems([f"{self.call.name}-{self.finding.code}-{self.finding.subject}"])[0]
        path = folder() / f"{stem}-minimal" / "minimal.py"
        write_atomically(path, text.encode())
        done = run_python(path)
        if not (done and _READY in done.stdout and self._is_alike(done, found[1])):
            shutil.rmtree(path.parent)
            raise UnportableError("in a clean process it does not fail in the same way")
        return Minimal(str(path), shown_script(path, program.factory_source(), remarks))

    def _is_alike(self, done: Any, may_raise: bool) -> bool:
        if done.returncode <= 0 or self.finding.code in _FATAL:
            return bool(done.returncode < 0)
        return may_raise or "AssertionError" in done.stderr

    @property
    def _names(self) -> dict[str, str]:
        """A variable for the path of each tensor."""
        names = {path: re.sub(r"\W+", "_", path).strip("_") for path in self.call.views}
        taken = (*_NAMES, "torch", *keyword.kwlist)
        return {path: f"{each}_" if each in taken else each for path, each in names.items()}

    def _program(self) -> Program:
        call, names = self.call, self._names
        tensors = {names[path]: each.detach() for path, each in call.tensors().items()}
        made, tracked = inputs_of(tensors), call.grads
        if self.finding.code in GRADIENT_RULES:
            tracked = tracked or tuple(p for p, x in call.views.items() if is_inexact(x.dtype))
        if self.finding.code in (*GRADIENT_RULES, rules.REFERENCE):
            for name in (names[path] for path in tracked if path not in call.mutated):
                made[name] = replace(made[name], grad=LEAF)
        return Program([], list(tensors), [], [made], {}, self.like)

    def _functions(self, expression: Callable[[object], str], op: str) -> Iterator[str]:
        names = self._names
        args, kwargs = self.call.bind({path: Verbatim(each) for path, each in names.items()})
        passed = [*map(expression, args), *(f"{k}={expression(v)}" for k, v in kwargs.items())]
        callees = {FUNCTION: op}
        if self.finding.code == rules.REFERENCE:
            callees[_OF_REFERENCE] = expression(self.reference)
        dtype = self.call.autocast_dtype
        for name, callee in callees.items():
            decorator = f"@torch.autocast({self.call.device!r}, {dtype})\n" if dtype else ""
            head = f"{decorator}def {name}({', '.join(names.values())}):"
            yield f"{head}\n    return {callee}({', '.join(passed)})"

    def _definitions(self, program: Program) -> Outcome[str]:
        seen: dict[Op, Definition] = {}
        op = self.call.op
        with isolated(), interpreting_triton(self.call.device):
            if not (self.call is self.given and self.finding.code in rules.OUT_OF_BOUNDS):
                args, kwargs = self.given.bind(self.given.tensors())
                with suppress(UserCodeError), seeing_definitions(seen), users_code():
                    op(*args, **kwargs)
            source = Source([*_NAMES, *program.calls[0]], seen, True, False)
            try:
                callee = (
                    source.expression(op.target) if isinstance(op, FunctionOp) else source.op(op)
                )
                functions = list(self._functions(source.expression, callee))
                for each in seen:
                    source.op(each)
            except UnportableError as error:
                return Outcome.refused(error)
        imports = "\n".join(dict.fromkeys(source.imports))
        return Outcome(value="\n\n".join([imports, *source.body, *functions]))

    def _with_least_data(self, program: Program, check: str, may_raise: bool) -> Program:
        tried = {program.factory_source()}
        for simplifier in (simplifying.made_up_data, simplifying.less_data):
            candidates = simplifier(program)
            while len(tried) < _MOST_TRIALS and (candidate := next(candidates, None)):
                new = candidate()
                if (key := new.factory_source()) not in tried:
                    tried.add(key)
                    if self._fails(new, check, may_raise):
                        program, candidates = new, simplifier(new)
        return program

    def _fails(self, program: Program, check: str, may_raise: bool) -> bool:
        trial = Trial(functools.partial(self._run, program, check, may_raise), cell_death)
        outcome = run_trial(trial)
        is_death = self.finding.code in _FATAL
        return outcome.status is Status.DIED if is_death else bool(outcome.value)

    def _run(self, program: Program, check: str, may_raise: bool) -> Outcome[bool]:
        values: dict[str, object] = {}

        def expression(value: object) -> str:
            if isinstance(value, Verbatim):
                return value
            if isinstance(value, list | tuple):
                items = "".join(f"{expression(each)}, " for each in value)
                return f"[{items}]" if isinstance(value, list) else f"({items})"
            values[name := f"value_{len(values)}"] = value
            return name

        functions = "\n".join(self._functions(expression, expression(self.call.op)))
        with isolated(), interpreting_triton(self.call.device):
            scope = program.globals(program.factory_source())
            scope = run_source(functions, "fault", {**scope, **values, "torch": torch})
            try:
                with users_code():
                    scope[FUNCTION](*(each.detach() for each in scope[FACTORY]()))
            except UserCodeError:  # Made-up values may be no valid call.
                return Outcome(value=False)
            try:
                with users_code():
                    exec(check, scope)
            except UserCodeError as stop:
                return Outcome(value=may_raise or type(stop.error) is AssertionError)
        return Outcome(value=False)
