"""The script and the case of a shrunk program. Neither needs another file."""

import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from harness.capture.captured import captured_variables
from harness.compare.snapshot import Call
from harness.diagnose.reproducer.script import COMPILED_HAS_RUN, EAGER_IS_FINE, Script
from harness.diagnose.reproducer.source import Source
from harness.engine.cell import Cell
from harness.runners.own import Own
from harness.runners.torch_compile import TorchCompile

_SEED = "torch.manual_seed("


@dataclass
class MinimalScript(Script):
    stands_alone: bool = True
    remarks: tuple[str, ...] = ()

    def _heading(self) -> str:
        what = "raises" if self.finding.kind == "crash" else "does not do what it does in eager"
        lines = [
            f"Compiled by torch {torch.__version__}, `{self.cell.name}` {what}.",
            *self.remarks,
        ]
        return "\n".join(f"# {line}" for line in lines)

    def _needed(self, lines: list[str]) -> list[str]:
        """Leaves out the seeds and settings that cannot bear on this program."""
        idle = [] if self._draws else [_SEED, ".fallback_random ="]
        idle += [".shape_padding ="] if self.cell.spec.device == "cpu" else []
        is_v2_idle = self.cell.mode.v2 and not self._seen
        idle += [".enable_auto_functionalized_v2 ="] if is_v2_idle else []
        own = [f".{name} =" for each in self.cell.spec.configs.values() for name in each]
        return [x for x in lines if not any(word in x for word in idle if word not in own)]

    def _verdict(self, eager: Call, as_it_is: str, compile_it: str) -> str:
        # With state, a second run may differ by itself. The longer form rules that out.
        if self._is_refused or self._has_state:
            return super()._verdict(eager, as_it_is, compile_it)
        lines = [
            f"expected = run({as_it_is})",
            f"print({EAGER_IS_FINE!r}, expected, flush=True)",
            f"actual = run({compile_it})",
            f"print({COMPILED_HAS_RUN!r}, actual)",
        ]
        assertion = [] if self.finding.kind == "crash" else self._assertion(eager)
        names = {"one": "actual", "other": "expected"}
        return "\n".join(
            [*lines, *(re.sub(r"\b(one|other)\b", lambda x: names[x[0]], x) for x in assertion)]
        )

    @property
    def _has_state(self) -> bool:
        state = self._scenario.state
        held = (each.get() for each in captured_variables(self.cell.target))
        has_values = any(not (inspect.ismodule(x) or inspect.isroutine(x)) for x in held)
        return bool(has_values or state.variables or state.of_kernels)

    def case_text(self, story: str) -> str:
        """Call it after `text`, which has seen the ops."""
        cell, source = self.cell, Source(["case"], self._seen, True, self.holds_data)
        factory = source.name(cell.spec.inputs[0].factory, "make_inputs")
        options = "".join(f"    {k}={source.expression(v)},\n" for k, v in _options(cell))
        name = source.name(cell.target, cell.name)
        for op in self._seen:
            source.op(op)
        function = next(each for each in source.body if each.startswith(f"def {name}("))
        source.body.remove(function)
        heading = "\n".join(f"# {line}" for line in story.splitlines())
        imports = "\n".join([*dict.fromkeys(source.imports), "from harness import case"])
        declared = f"@case(\n    inputs={factory},\n{options}    golden=False,\n)\n{function}"
        return "\n\n\n".join([f"{heading}\n{imports}", *source.body, declared]) + "\n"


def _options(cell: Cell) -> Iterator[tuple[str, object]]:
    spec, runner = cell.spec, cell.runner
    yield "modes", str(cell.mode)
    if isinstance(runner, Own):
        yield "compile", runner.compile
    elif isinstance(runner, TorchCompile) and runner.may_rewrite:
        yield "backend", runner.backend
    yield from ((f"{name}_config", dict(each)) for name, each in spec.configs.items() if each)
    chosen = {
        "autocast": spec.autocast,
        "graph_breaks": "any" if spec.allows_graph_breaks else None,
        "device": None if spec.device == "cpu" else spec.device,
        "cuda_graphs": spec.cuda_graphs,
    }
    yield from ((name, each) for name, each in chosen.items() if each)
