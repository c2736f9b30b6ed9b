"""`Program`: a list of statements with their inputs, from which a cell can be made."""

from __future__ import annotations

import itertools
import re
import textwrap
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from harness.diagnose.reproducer.literals import literal
from harness.diagnose.shrinking.inputs import DATA, TensorInput
from harness.diagnose.shrinking.statement import Statement
from harness.engine.cell import Cell, Shared
from harness.engine.generated_code import run_source
from harness.engine.scenario import Inputs

FUNCTION, FACTORY, _RESULTS = "fn", "make_inputs", "results"
Input = TensorInput | int | float | bool | str | list[Any] | dict[Any, Any] | None
Call = Mapping[str, Input]  # By name. Besides the parameters it has the bases of their views.
_NARROW_DTYPE = re.compile(r"\btorch\.(b?float(16|32)?|half)\b")
_NARROW_CAST = re.compile(r"\.(b?float(16)?|half)\(\)")


@dataclass(frozen=True, eq=False)
class Program:
    statements: Sequence[Statement]
    parameters: Sequence[str]
    returned: Sequence[str]
    calls: Sequence[Call]
    scope: Mapping[str, object] = field(repr=False)  # Its globals.
    like: Cell = field(repr=False)  # It runs in the mode and with the options of this one.
    # A pass that picks a node by its position needs the nodes before it.
    repeats: int = 1
    has_data: bool = True  # If not, it is too large to run, or needs what only its process has.

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in self.__dataclass_fields__}

    @property
    def tensors(self) -> Iterator[tuple[int, str, TensorInput]]:
        for index, call in enumerate(self.calls):
            yield from ((index, k, v) for k, v in call.items() if isinstance(v, TensorInput))

    @property
    def private_values(self) -> int:
        """How many numbers of the user's data it holds."""
        return sum(len(x.data) for _, _, x in self.tensors if x.is_private and x.data is not None)

    @property
    def reads_users_data(self) -> bool:
        """Whether what it computes may come from them, also through an object among its globals."""
        held = (self.scope.get(name) for each in self.statements for name in each.reads)
        is_code = types.ModuleType | types.FunctionType | type
        has_objects = any(not (isinstance(each, is_code) or literal(each)) for each in held)
        return has_objects or self.private_values > 0

    @property
    def is_dynamic(self) -> bool:
        return self.like.mode.dynamic or (self.like.runner.is_automatic and len(self.calls) > 1)

    @property
    def key(self) -> str:
        """Equal for programs that would be the same trial."""
        spec = self.like.spec
        names = [sorted(each) for each in spec.configs.values()]
        return f"{self.source()}{self.like.mode}{names}{spec.autocast}"

    def with_tensors(self, change: Callable[[str, TensorInput], TensorInput]) -> Program:
        calls = [
            {k: change(k, v) if isinstance(v, TensorInput) else v for k, v in call.items()}
            for call in self.calls
        ]
        return replace(self, calls=calls)

    def without_idle_inputs(self) -> Program:
        used = {*self.returned, *(name for each in self.statements for name in each.reads)}
        parameters = [each for each in self.parameters if each in used]
        calls = []
        for call in self.calls:
            kept = {*parameters, *(getattr(call[each], "base", "") for each in parameters)}
            calls.append({name: each for name, each in call.items() if name in kept})
        return replace(self, parameters=parameters, calls=calls)

    def function_source(self) -> str:
        body = []
        for contexts, same in itertools.groupby(self.statements, lambda each: each.contexts):
            text = "\n".join(each.text for each in same)
            body.append(f"with {', '.join(contexts)}:\n{_indented(text)}" if contexts else text)
        returned = ", ".join(self.returned)
        if self.repeats > 1:
            body += [f"{_RESULTS} += [{returned}]"]
            loop = f"for _ in range({self.repeats}):\n" + _indented("\n".join(body))
            body, returned = [f"{_RESULTS} = []", loop], _RESULTS
        body += [f"return {returned}"] if returned else []
        head = f"def {FUNCTION}({', '.join(self.parameters)}):\n"
        return head + _indented("\n".join(body) or "pass")

    def factory_source(self, is_wide: bool = False) -> str:
        names_device = any(each.device != "cpu" for _, _, each in self.tensors)
        lines: list[str] = []
        for index, call in enumerate(self.calls):
            for name, each in sorted(call.items(), key=lambda x: bool(getattr(x[1], "base", ""))):
                if isinstance(each, TensorInput):
                    lines += each.source(name, f"{index} {name}", names_device, is_wide)
            passed = (
                x if isinstance(call[x], TensorInput) else literal(call[x]) or repr(call[x])
                for x in self.parameters
            )
            lines.append(f"{'yield' if self.calls[1:] else 'return'} [{', '.join(passed)}]")
        seed = ["torch.manual_seed(0)"] if any("rand" in each for each in lines) else []
        return f"def {FACTORY}():\n" + _indented("\n".join([*seed, *lines]))

    def source(self, is_wide: bool = False) -> str:
        function = self.function_source()
        if is_wide:
            function = _NARROW_CAST.sub(".double()", _NARROW_DTYPE.sub("torch.float64", function))
        return f"{function}\n\n{self.factory_source(is_wide)}\n"

    def globals(self, source: str) -> dict[str, Any]:
        data = {f"{index} {name}": each.data for index, name, each in self.tensors}
        return run_source(source, "minimal", {**self.scope, "torch": torch, DATA: data})

    @cached_property
    def cell(self) -> Cell:
        return self._cell(is_wide=False)

    @property
    def in_float64(self) -> Cell:
        """The same values, computed with a wider dtype."""
        cell = self._cell(is_wide=True)
        return replace(cell, spec=replace(cell.spec, autocast=None))

    def _cell(self, is_wide: bool) -> Cell:
        scope, spec = self.globals(self.source(is_wide)), self.like.spec
        spec = replace(
            spec,
            inputs=[Inputs(scope[FACTORY], (), {}, "")],
            params={},
            modes=[self.like.mode],
            tolerance=replace(spec.tolerance, by_name={}),
            expectations=[],
            known_bugs=[],
            state=None,
            reference=None,
        )
        return replace(self.like, target=scope[FUNCTION], name=FUNCTION, spec=spec, shared=Shared())


def _indented(text: str) -> str:
    return textwrap.indent(text, "    ")
