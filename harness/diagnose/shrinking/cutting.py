"""Takes statements out of a program. What they computed becomes an input, with its values."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from harness._torch.compiler.plain_source import is_without_data, transforms_ended, without_data
from harness._torch.isolation import isolated, seed
from harness._torch.ops.dispatching import Dispatched, EveryOp
from harness._torch.pytree import tree_leaves
from harness._torch.tensors import fill_with_zeros, is_plain, version
from harness._torch.triton.interpreter import interpreting_triton
from harness.compare.values import has_arithmetic
from harness.diagnose.reproducer.literals import literal
from harness.diagnose.shrinking.inputs import LEAF, TensorInput
from harness.diagnose.shrinking.program import FACTORY, Input, Program
from harness.diagnose.shrinking.statement import Statement
from harness.model.raising import UserCodeError, users_code

Candidate = Callable[[], Program]
_Values = dict[str, Any]


@dataclass
class Facts:
    """What an eager run shows of a program's names and statements."""

    # Of each tensor, what another must share with it to take its place.
    forms: dict[str, object] = field(default_factory=dict)
    cuttable: set[str] = field(default_factory=set)  # Names whose values an input can have.
    written: dict[int, set[str]] = field(default_factory=dict)  # By statement, among its reads.
    views: dict[str, set[str]] = field(default_factory=dict)  # The reads that a result aliases.
    raised: set[int] = field(default_factory=set)


@dataclass
class Cutter:
    program: Program

    @cached_property
    def facts(self) -> Facts:
        facts = Facts()
        with self._call(len(self.program.calls) - 1) as values:
            facts.forms = {k: _form(v) for k, v in values.items() if _is_tensor(v)}
            for index, statement in enumerate(self.program.statements):
                self._observe(index, statement, values, facts)
        return facts

    def _observe(self, index: int, statement: Statement, values: _Values, facts: Facts) -> None:
        read = [(name, x) for name in statement.reads for x in _tensors(values.get(name))]
        counted = [(x, version(x)) for _, x in read if not x.is_inference()]
        written: list[torch.Tensor] = []

        def see(call: Dispatched) -> Any:
            written.extend([*call.written, *call.statistics])
            return call.run(call.args, call.kwargs)

        with EveryOp(see, fill_with_zeros, enters_kernels=False):
            if not _run(statement, values):
                facts.raised.add(index)
        written += [each for each, old in counted if version(each) != old]
        facts.written[index] = {name for name, each in read if _shares(each, written)}
        for name in filter(values.__contains__, statement.sets):
            value = values[name]
            facts.views[name] = {x for x, each in read if _shares(each, _tensors(value))}
            if _is_tensor(value):
                facts.forms[name] = _form(value)
            if literal(value) is not None or (_is_tensor(value) and has_arithmetic(value.dtype)):
                facts.cuttable.add(name)

    @contextmanager
    def _call(self, index: int) -> Iterator[_Values]:
        """Gives the globals and the arguments of one call, in the context in which it is made."""
        program, spec = self.program, self.program.like.spec
        one = replace(program, calls=program.calls[index : index + 1])
        scope = one.globals(one.factory_source())
        with isolated(), interpreting_triton(spec.device), ExitStack() as stack:
            stack.enter_context(transforms_ended())
            if not program.has_data:
                stack.enter_context(without_data())
            args = scope[FACTORY]()
            is_tracked = not (program.like.mode.inference or program.like.runner.no_backward)
            stack.enter_context(torch.set_grad_enabled(is_tracked))
            if spec.autocast:
                stack.enter_context(torch.autocast(spec.device, spec.autocast))
            seed(0)
            yield scope | dict(zip(program.parameters, args, strict=True))

    @cached_property
    def _makers(self) -> dict[str, int]:
        statements = reversed(list(enumerate(self.program.statements)))
        return {name: index for index, each in statements for name in each.sets}

    def _closed(self, kept: Collection[int]) -> list[int]:
        """Adds what no input can stand for.

        That includes whatever is written. A write to an input has bugs of its own.
        """
        facts, statements = self.facts, self.program.statements
        closed = set(kept) if self.program.like.is_refused else set(kept) - facts.raised
        needed: set[str] = set()
        for index in reversed(range(len(statements))):
            each = statements[index]
            if wanted := needed & set(each.sets):
                closed.add(index)
                needed.update(*(facts.views.get(name, ()) for name in wanted))
            if index in closed:
                needed |= facts.written[index] | (set(each.reads) - facts.cuttable)
        return sorted(closed)

    def keeping(self, indices: Collection[int]) -> Program:
        """Returns those statements, which now also return what the others read of them."""
        program, kept = self.program, self._closed(indices)
        statements = [program.statements[each] for each in kept]
        cut: dict[str, int] = {}  # By name, the statement that first reads it.
        known = set(program.parameters)
        for index, each in zip(kept, statements, strict=True):
            for name in each.reads:
                if name not in known and self._makers.get(name, index) < index:
                    cut.setdefault(name, index)
            known.update(each.sets)
        dropped = (x for at, x in enumerate(program.statements) if at not in kept)
        read_there = {name for each in dropped for name in each.reads} & self.facts.forms.keys()
        made = [name for each in statements for name in each.sets]
        returned = [x for x in program.returned if x in known]
        returned += [x for x in dict.fromkeys(made) if x in read_there and x not in returned]
        new = replace(program, statements=statements, returned=returned, has_data=True)
        return self._with_inputs(new.without_idle_inputs(), cut)

    def _with_inputs(self, new: Program, cut: dict[str, int]) -> Program:
        runs = [self._values_of(cut, index) if cut else {} for index in range(len(new.calls))]
        tensors = [x for x in cut if all(isinstance(run.get(x), TensorInput) for run in runs)]
        calls = [
            {**call, **{name: run[name] for name in tensors}}
            for call, run in zip(new.calls, runs, strict=True)
        ]
        new = replace(new, parameters=[*new.parameters, *tensors], calls=calls)
        plain = [name for name in cut if name not in tensors and all(name in x for x in runs)]
        return with_numbers(new, {name: [run[name] for run in runs] for name in plain})

    def _values_of(self, cut: dict[str, int], call: int) -> dict[str, Input]:
        program, found = self.program, dict[str, Input]()
        with self._call(call) as values:
            # To its end, since a later statement may undo what an earlier one has switched on.
            for index, statement in enumerate(program.statements):
                for name in (x for x, at in cut.items() if at == index and x in values):
                    found[name] = value = values[name]
                    if _is_tensor(value):
                        made = TensorInput.of(value, program.has_data, program.reads_users_data)
                        found[name] = replace(made, grad=made.grad and LEAF)
                with EveryOp(fill=fill_with_zeros, enters_kernels=False):
                    _run(statement, values)
        return found

    def without_dead_code(self, returned: Collection[str]) -> Program:
        """Returns only those names, and computes only what they and the writes need."""
        program, needed, kept = self.program, set(returned), list[Statement]()
        for index, each in reversed(list(enumerate(program.statements))):
            if needed & set(each.sets) or self.facts.written[index] or not each.value:
                needed.update(each.reads)
                kept.insert(0, each)
        returned = [each for each in program.returned if each in returned]
        return replace(program, statements=kept, returned=returned).without_idle_inputs()


def with_numbers(program: Program, values: dict[str, list[Any]]) -> Program:
    """Gives names their values in each call: as a tensor's size, a literal, or an argument."""
    expressions, passed = {}, {}
    stored = {name for each in program.statements for name in each.stores}
    for name, each in values.items():
        if name in stored:
            passed[name] = each
        elif text := _as_size(program, each) if program.is_dynamic else "":
            expressions[name] = text
        elif all(one == each[0] for one in each):
            expressions[name] = str(literal(each[0]))
        else:
            passed[name] = each
    calls = [
        {**call, **{name: each[index] for name, each in passed.items()}}
        for index, call in enumerate(program.calls)
    ]
    statements = [each.substituted(expressions) for each in program.statements]
    parameters = [*(x for x in program.parameters if x not in values), *passed]
    new = replace(program, statements=statements, parameters=parameters, calls=calls)
    return new.without_idle_inputs()


def _as_size(program: Program, values: list[Any]) -> str:
    for name in program.parameters if all(type(x) is int and x > 1 for x in values) else ():
        inputs = [call[name] for call in program.calls]
        shapes = [x.sizes for x in inputs if isinstance(x, TensorInput) and not x.is_parameter]
        for dimension, sizes in enumerate(zip(*shapes, strict=False)):
            if list(sizes) == values:
                return f"{name}.size({dimension})"
    return ""


def _run(statement: Statement, values: _Values) -> bool:
    """Returns whether it has run. What needs its results then fails in its turn."""
    text = statement.text
    if statement.contexts:
        text = f"with {', '.join(statement.contexts)}: {text}"
    with suppress(UserCodeError), users_code():
        exec(text, values)
        return True
    return False


def _is_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor) and (is_plain(value) or is_without_data(value))


def _tensors(value: object) -> list[torch.Tensor]:
    return list(filter(_is_tensor, tree_leaves(value)))


def _shares(tensor: torch.Tensor, others: list[torch.Tensor]) -> bool:
    own = tensor.untyped_storage()
    return any(each.untyped_storage() is own for each in others if _is_tensor(each))


def _form(tensor: torch.Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.device
