"""The text of a script that shows one finding."""

import ast
import inspect
import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from harness._torch.isolation import isolated
from harness._torch.ops.definitions import Definition, watch_call
from harness._torch.ops.interception import Args, Kwargs, intercepting
from harness._torch.ops.library import Op, is_custom
from harness.capture.backward import cotangent_seed
from harness.capture.captured import captured_variables, owner_of
from harness.checks.side_effects import EFFECT, GENERATOR
from harness.checks.stretch_findings import STRETCH
from harness.compare.comparison import FLAG, ORDER, OUTSIDE_VIEW
from harness.compare.elements import BIAS
from harness.compare.snapshot import GRADIENT, Call, Snapshot
from harness.compare.values import has_arithmetic
from harness.diagnose.reproducer.python_syntax import UnportableError
from harness.diagnose.reproducer.script_calls import ScriptCalls, starting_ranks, write_calls
from harness.diagnose.reproducer.source import Source
from harness.engine.cell import Cell
from harness.engine.play import Observation, PlayError
from harness.engine.scenario import Scenario
from harness.model.findings import NOT_REFUSED, Finding
from harness.runners.eager import EAGER_RUNNER

# The script prints the first once eager has run, twice, with one result.
EAGER_IS_FINE, COMPILED_HAS_RUN = "eager:", "compiled:"

_OWN_NAMES = (
    *("run", "wrap", "function", "module", "args", "kwargs", "output", "earlier", "found"),
    *("expected", "actual", "same", "compiled", "memory", "start", "STARTS", "one", "other"),
    *("roots", "cotangents", "cotangent", "sequence", "exported", "gradients"),
    *("RANK", "ranks", "store", "CONTENTS", "held", "outcome"),
)
# Less folders, logs and the number of compile workers, which change no result.
_OF_TORCH = re.compile(
    r"(TORCH|PYTORCH|TRITON|ATEN|MKL|ONEDNN|DNNL)(?!\w*(DIR|PATH|HOME|LOGS|TRACE|COMPILE_THREADS|KEY|TOKEN))"
    r"(?!_OP_HARNESS)\w+|OMP_NUM_THREADS"
)
_NEXT_DRAWS = {
    "torch": "torch.rand(()).item()",
    "CUDA": "torch.rand((), device='cuda').item()",
    "NumPy": "__import__('numpy').random.rand()",
    "Python": "__import__('random').random()",
}
_BIASES = {
    "scale": "((one - other) * other.sign()).sum().abs() / other.abs().sum()",
    "offset": "(one - other).sum().abs() / other.abs().sum()",
    "distance": "(one - other).norm() / other.norm()",
}
_COTANGENT = """\
def cotangent(root, seed):
    generator = torch.Generator().manual_seed(seed)
    dtype = torch.cfloat if root.is_complex() else torch.float32
    noise = torch.rand(root.shape, generator=generator, dtype=dtype, device='cpu')
    return torch.empty_like(root).copy_(noise + 0.5)"""
_REFILL = (
    "for held, start in CONTENTS:",
    "    held.clear()",
    "    (held.extend if isinstance(held, list) else held.update)(start)",
)
_REFUSAL = """\
def outcome(wrap):
    try:
        return run(wrap)
    except Exception as error:
        return repr(error)

expected = outcome({as_it_is})
assert expected != 'no error'
print({eager!r}, expected, flush=True)
actual = outcome({compile_it})
print({compiled!r}, actual)
assert actual != 'no error'"""
_OF_ANY_TENSOR = "def cotangent(root, seed):\n    return root.detach().sin() + 2"  # A DTensor too.


@dataclass
class Script:
    cell: Cell
    finding: Finding
    # For a factory that cannot be written as source, or that leaves memory uninitialised.
    inputs_as_values: bool = False
    stands_alone: bool = False  # It imports none of the user's files, and names no path.
    holds_data: bool = True  # Whether a small tensor that the code keeps has its own values.
    has_tensors: bool = False  # Whether the code keeps any. `text` finds out.
    _draws: bool = False
    _seen: dict[Op, Definition] = field(default_factory=dict)
    _calls: ScriptCalls = field(default_factory=ScriptCalls)

    @cached_property
    def _scenario(self) -> Scenario:
        return self.cell.scenario.up_to(self.finding.call)

    @property
    def _is_refused(self) -> bool:
        return self.finding.code == NOT_REFUSED

    def text(self) -> str:
        observation = self._watch_eager()
        eager = Call(Snapshot(), Snapshot(), set()) if self._is_refused else observation.calls[-1]
        source = Source(_OWN_NAMES, self._seen, self.stands_alone, self.holds_data)
        self._draws = any(each.has_drawn for each in observation.calls)
        with isolated():
            self._calls = write_calls(
                self.cell,
                self._scenario,
                source,
                self.inputs_as_values,
                keeps_earlier=self.finding.kind == "aliasing",
            )
            run = [*self._calls.lines, *self._backward(source, eager)]
            run.append(f"return {self._observation(source, eager)}")
        for op in self._seen:
            source.op(op)
        settings = self.cell.settings(observation.inputs)
        *assignments, compile_it = self.cell.runner.source(settings, source.expression)
        *_, as_it_is = EAGER_RUNNER.source(settings, source.expression)
        self.has_tensors = source.has_data
        if source.tensors:
            starts = f"[(memory, memory.clone()) for memory in [{', '.join(source.tensors)}]]"
            source.body.append(f"STARTS = {starts}")
            run = ["for memory, start in STARTS:", "    memory.data.copy_(start)", *run]
        if source.containers:
            held = ", ".join(source.containers)
            source.body.append(f"CONTENTS = [(held, held.copy()) for held in [{held}]]")
            run = [*_REFILL, *run]
        imports = [each for each in assignments if each.startswith("import ")]
        assignments = [each for each in assignments if each not in imports]
        decorator = "@torch.inference_mode()\n" if self._scenario.inference else ""
        parts = [
            "\n".join(
                [
                    self._heading(),
                    *_environment(self.stands_alone),
                    *dict.fromkeys(source.imports + imports),
                ]
            ),
            *starting_ranks(self._scenario),
            *source.body,
            "\n".join(self._needed(assignments)),
            f"{decorator}def run(wrap):\n" + "\n".join(f"    {line}" for line in self._needed(run)),
            self._verdict(eager, as_it_is, compile_it),
        ]
        return "\n\n".join(parts) + "\n"

    def _heading(self) -> str:
        return (
            f"# Under torch.compile this does not do what it does in eager ({self.finding.kind}).\n"
            f"# Seen on torch {torch.__version__}. It exits with an error while that is so."
        )

    def _needed(self, lines: list[str]) -> list[str]:
        return lines

    def _watch_eager(self) -> Observation:
        try:
            with isolated():
                return self.cell.play_eager(
                    self._scenario, observer=lambda _: seeing_definitions(self._seen)
                )
        except PlayError as stop:
            if not self._is_refused:
                raise
            return stop.done

    @property
    def _is_sequences_backward(self) -> bool:
        return self._calls.ends_in_sequence and bool(self._scenario.state.differentiates)

    def _backward(self, source: Source, eager: Call) -> Iterator[str]:
        if not eager.backward or self.finding.kind not in ("gradient", "crash"):
            return
        if self._is_sequences_backward:
            yield "gradients = []"
            if self.finding.subject in eager.backward.outputs:
                leaf = self._path(source, self.finding.subject.rpartition(GRADIENT)[0])
                yield f"gradients.append(torch.zeros_like({leaf}))"
                yield f"{leaf}.register_hook(lambda grad: gradients.append(grad.clone()))"
            yield from ["try:", "    sequence.send(output)", "except StopIteration:", "    pass"]
            return
        source.body.append(_OF_ANY_TENSOR if self.cell.consensus.is_shared else _COTANGENT)
        if (subject := self.finding.subject) in eager.backward.outputs:
            leaf = self._path(source, subject.rpartition(GRADIENT)[0])
            yield f"{leaf}.grad = torch.zeros_like({leaf})"
        pairs = (f"({self._path(source, each)}, {cotangent_seed(each)})" for each in eager.roots)
        yield f"roots = [(root, seed) for root, seed in [{', '.join(pairs)}] if root.requires_grad]"
        yield "cotangents = [cotangent(root, seed) for root, seed in roots]"
        yield "torch.autograd.backward([root for root, _ in roots], cotangents)"

    def _observation(self, source: Source, eager: Call) -> str:
        """An expression for just what differs."""
        kind, path = self.finding.kind, self.finding.subject
        if kind == "crash" or self._is_refused:
            return "'no error'"
        if self.finding.code == GENERATOR:
            return _NEXT_DRAWS[path]
        if self.finding.code == STRETCH:
            raise UnportableError("in the results, this fault is lost in the rounding noise")
        if self.finding.code == EFFECT:
            raise UnportableError("no assertion of plain torch shows an op's effect")
        value, view = self._path(source, path), self._left_by(eager).view(path)
        if (
            kind == "gradient"
            and path in (eager.backward or eager).outputs
            and self._is_sequences_backward
        ):
            value = "sum(gradients)"
        if kind == "aliasing":
            partner = self.finding.partner
            other = self._path(source, partner) if partner else f"earlier{path[6:]}"
            address = "{}.untyped_storage().data_ptr()".format
            distance = f"{value}.data_ptr() - {other}.data_ptr()"
            return f"f'shared, {{{distance}}} bytes apart' if {address(value)} == {address(other)} else 'not shared'"  # noqa: E501
        if self.finding.code == FLAG:
            return f"{value}.{self.finding.observed}"
        if self.finding.code == ORDER:
            return f"list({value})"
        if view and any("numpy" in each for each in source.imports):
            value = f"torch.as_tensor({value})"
        if view is None:
            return f"repr({value})"
        if kind == "metadata":
            return f"str(({value}.shape, {value}.stride(), {value}.dtype))"
        if self.finding.code == OUTSIDE_VIEW:
            value = f"{value}.new_empty(0).set_({value}.untyped_storage())"
        if self.finding.element:
            value += str(list(self.finding.element))
        if not has_arithmetic(view.dtype):
            return f"{value}.view(torch.uint8).clone()"
        # assert_close takes no tolerance for fp8.
        is_fp8 = view.dtype.is_floating_point and view.dtype.itemsize == 1
        return f"{value}.float()" if is_fp8 else f"{value}.detach().clone()"

    def _left_by(self, eager: Call) -> Snapshot:
        is_later = self.finding.kind == "gradient"
        return eager.backward.after if eager.backward and is_later else eager.after

    def _path(self, source: Source, path: str) -> str:
        """A path, as messages write it, as an expression in the script."""
        state = self._scenario.state
        owner = "module" if inspect.isclass(self.cell.target) else ""
        roots: dict[str, Callable[[], str]] = {
            variable.name: lambda variable=variable: source.name(variable.get(), variable.name)  # type: ignore[misc]
            for variable in (
                *state.of_kernels.values(),
                *state.variables.values(),
                *captured_variables(self.cell.target),
            )
        }
        known = dict(self._calls.arguments)
        known |= {"output (the argument)": known.get("output", ""), "output": "output"}
        roots["self"] = lambda: owner or source.expression(owner_of(self.cell.target))
        for root in sorted([*known, *roots], key=len, reverse=True):
            rest = re.sub(r"\.(\d+)\b", r"[\1]", path.removeprefix(root))
            if path.startswith(root) and _only_looks_up(f"_{rest}"):
                return (known.get(root) or roots[root]()) + rest
        raise UnportableError(f"`{path}` cannot be written as an expression")

    def _verdict(self, eager: Call, as_it_is: str, compile_it: str) -> str:
        if self._is_refused:
            marks = {"eager": EAGER_IS_FINE, "compiled": COMPILED_HAS_RUN}
            return _REFUSAL.format(as_it_is=as_it_is, compile_it=compile_it, **marks)
        same = "\n    ".join(self._assertion(eager))
        return "\n".join(
            [
                f"def same(one, other):\n    {same}\n",
                f"expected = run({as_it_is})",
                f"same(run({as_it_is}), expected)",
                f"print({EAGER_IS_FINE!r}, expected, flush=True)",
                f"actual = run({compile_it})",
                f"print({COMPILED_HAS_RUN!r}, actual)",
                "same(actual, expected)",
            ]
        )

    def _assertion(self, eager: Call) -> list[str]:
        """The statements that raise unless `one` is the same as `other`."""
        finding = self.finding
        if finding.code == BIAS:
            bias, limit = _BIASES[finding.observed], finding.bounds[0]
            return ["one, other = one.double(), other.double()", f"assert {bias} <= {limit:.2g}"]
        has_numbers = finding.code != FLAG and finding.kind in ("output", "mutation", "gradient")
        if not (has_numbers and self._left_by(eager).view(finding.subject)):
            return ["assert one == other"]
        bounds = bounds_source(finding)
        return [f"torch.testing.assert_close(one, other, {bounds}, equal_nan=True)"]


def bounds_source(finding: Finding) -> str:
    """Where eager's value is infinite, so is a share of it, and no tolerance is needed."""
    finite = (each if math.isfinite(each) else 0 for each in finding.bounds)
    return "rtol={:.2g}, atol={:.2g}".format(*finite)


def seeing_definitions(seen: dict[Op, Definition]) -> AbstractContextManager[object]:
    """Notes the Python functions behind each custom op that is called."""
    busy = False

    def around(op: Op, args: Args, kwargs: Kwargs, proceed: Callable[[], Any]) -> Any:
        nonlocal busy
        if op in seen or busy:
            return proceed()
        busy = True
        try:
            return watch_call(op, args, kwargs, proceed, seen.setdefault(op, Definition()))
        finally:
            busy = False

    return intercepting(is_custom, around)


def _environment(hides_paths: bool) -> list[str]:
    """The lines that set the variables with which torch has been configured here."""
    names = sorted(name for name in os.environ if _OF_TORCH.fullmatch(name))
    names = [name for name in names if not (hides_paths and os.sep in os.environ[name])]
    lines = [f"os.environ[{name!r}] = {os.environ[name]!r}" for name in names]
    return ["import os", *lines] if lines else []


def _only_looks_up(text: str) -> bool:
    """Whether the text only looks things up. Keys are the user's, and must not become code."""
    allowed = ast.Attribute | ast.Subscript | ast.Constant | ast.Tuple | ast.Load | ast.UnaryOp
    try:
        nodes = list(ast.walk(ast.parse(text, mode="eval").body))
    except SyntaxError:
        return False
    return all(isinstance(x, allowed | ast.USub) or getattr(x, "id", "") == "_" for x in nodes)
