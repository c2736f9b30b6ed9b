"""Makes a failing program smaller and plainer.

Hypothesis's shrinker takes hundreds of trials, and here each is a compile.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

from harness.fuzzing import vocabulary
from harness.fuzzing.evaluating import evaluate
from harness.fuzzing.signatures import Signature, parsed
from harness.fuzzing.syntax import (
    COMPUTED,
    LEAF,
    Builtin,
    Expr,
    Form,
    OpCall,
    Program,
    Statement,
    Value,
    exprs_in,
)

_T = TypeVar("_T")
_SIMPLE_SCHEMA = "(Tensor(a!) a) -> ()"
_ADD_ONE, _FILL, _COPY = vocabulary.WRITES[:3]


def shrink(program: Program, still_fails: Callable[[Program], bool]) -> Program:
    """Simplifies a program while it still fails. Each change is strictly simpler, so this ends."""
    tried = {repr(program)}

    def improved(
        changes: Callable[[Program], Iterator[Program]], skip: int
    ) -> tuple[Program, int] | None:
        for index, changed in enumerate(changes(program)):
            candidate = _tidied(changed)
            if index >= skip and repr(candidate) not in tried and evaluate(candidate):
                tried.add(repr(candidate))
                if still_fails(candidate):
                    return candidate, index
        return None

    # The last round only removes, since its trials would mostly repeat those before it.
    removals = (_fewer_statements, _fewer_results, _fewer_arguments, _fewer_steps)
    for changes in (_one_call, *removals, _plainer_inputs, _plainer_forms, *removals, _inlined):
        position = 0
        while found := improved(changes, position):
            program, position = found
    return program


def _tidied(program: Program) -> Program:
    """Drops the inputs that nothing uses. A piece of a buffer keeps its offset."""
    used = [each for each in program.arguments if program.mentions(each.name)]
    pooled = [each for each in program.arguments if each.layout in ("piece", "window")]
    alone = [each for each in used if each in pooled]
    if len(alone) == 1:
        layout = "plain" if alone[0] == pooled[0] else "offset"
        used = [replace(each, layout=layout) if each in alone else each for each in used]
    return program.but(arguments=tuple(used))


def _without(items: tuple[_T, ...], index: int, *others: _T) -> tuple[_T, ...]:
    return (*items[:index], *others, *items[index + 1 :])


def _name_of(root: str) -> str:
    return root.partition("[")[0]


def _mapped(program: Program, change: Callable[[Expr], Expr]) -> Program:
    def deep(value: Value) -> Value:
        if isinstance(value, tuple):
            return tuple(map(deep, value))
        return change(value) if isinstance(value, Expr) else value

    statements = tuple(replace(each, values=deep(each.values)) for each in program.statements)  # type: ignore[arg-type]
    return program.but(statements=statements, returned=tuple(map(change, program.returned)))


def _substituted(program: Program, name: str, expr: Expr) -> Program:
    def change(use: Expr) -> Expr:
        return Expr(expr.root, expr.steps + use.steps) if _name_of(use.root) == name else use

    return _mapped(program, change)


def _unreturned(program: Program, name: str) -> Program:
    kept = (each for each in program.returned if _name_of(each.root) != name)
    return program.but(returned=tuple(kept))


def _one_call(program: Program) -> Iterator[Program]:
    if program.later:
        yield from (program.but(later=""), program.second_call)


def _fewer_statements(program: Program) -> Iterator[Program]:
    for index, statement in reversed(list(enumerate(program.statements))):
        rest = program.but(statements=_without(program.statements, index))
        first = next(exprs_in(statement.values), None)
        if not statement.name or first is None:
            yield _unreturned(rest, statement.name)
        else:
            yield _substituted(_unreturned(rest, statement.name), statement.name, Expr(first.root))


def _fewer_results(program: Program) -> Iterator[Program]:
    for index in range(len(program.returned)):
        yield program.but(returned=_without(program.returned, index))


def _inlined(program: Program) -> Iterator[Program]:
    for index, statement in enumerate(program.statements):
        if isinstance(statement, Builtin) and statement.form == vocabulary.NAMING:
            rest = program.but(statements=_without(program.statements, index))
            yield _substituted(rest, statement.name, statement.values[0])


def _with(program: Program, index: int, statement: Statement) -> Program:
    return program.but(statements=_without(program.statements, index, statement))


def _fewer_arguments(program: Program) -> Iterator[Program]:
    for index, call in enumerate(program.statements):
        if isinstance(call, OpCall):
            for simpler in _simpler_calls(call):
                changed = _with(program, index, simpler)
                yield changed if simpler.name else _unreturned(changed, call.name)


def _simpler_calls(call: OpCall) -> Iterator[OpCall]:
    arguments, signature = parsed(call.schema).arguments, Signature.of(call.schema)
    if call.schema == _SIMPLE_SCHEMA:
        return
    for argument, value in zip(arguments, call.values, strict=True):
        if argument.mutated:
            yield from (OpCall(_SIMPLE_SCHEMA, (each,)) for each in exprs_in(value))
    if call.name:
        yield OpCall(str(replace(signature, returns="()")), call.values)
    for index, (argument, value) in enumerate(zip(arguments, call.values, strict=True)):
        yield OpCall(str(signature.replaced(index)), _without(call.values, index), call.name)
        if isinstance(value, tuple) and len(value) > 1:
            for position in range(len(value)):
                yield replace(call, values=_without(call.values, index, _without(value, position)))
        elif len(tensors := list(exprs_in(value))) == 1:
            mark = f"({'abcdefghijklmnopqrstuvwxy'[index % 25]}!)" if argument.mutated else ""
            bare = signature.replaced(index, f"Tensor{mark} {argument.name}")
            if not re.fullmatch(r"Tensor(\(\w!\)|!)? \w+", signature.arguments[index]) and not any(
                each.has_default for each in arguments[:index]
            ):
                yield OpCall(str(bare), _without(call.values, index, tensors[0]), call.name)


def _each_expr(program: Program, options: Callable[[Expr], Iterator[Expr]]) -> Iterator[Program]:
    """Tries each expression's options. Equal ones change together, to keep operands alike."""
    values = (*(each.values for each in program.statements), program.returned)
    for expr in dict.fromkeys(exprs_in(values)):
        for option in options(expr):
            yield _mapped(program, lambda each, old=expr, new=option: new if each == old else each)  # type: ignore[misc]


def _fewer_steps(program: Program) -> Iterator[Program]:
    def options(expr: Expr) -> Iterator[Expr]:
        for index in range(len(expr.steps)):
            yield replace(expr, steps=_without(expr.steps, index))

    yield from _each_expr(program, options)
    values = (*(each.values for each in program.statements), program.returned)
    for step in dict.fromkeys(step for expr in exprs_in(values) for step in expr.steps):
        yield _mapped(
            program,
            lambda each, step=step: replace(each, steps=tuple(s for s in each.steps if s != step)),  # type: ignore[misc]
        )


def _plainer_inputs(program: Program) -> Iterator[Program]:
    inputs = program.arguments
    yield program.but(arguments=tuple(replace(each, layout="plain") for each in inputs))
    for shape in ((4,), (3, 4)):
        if any(each.shape not in ((4,), shape) for each in inputs):
            yield program.but(arguments=tuple(replace(each, shape=shape) for each in inputs))
    for index, item in enumerate(inputs):
        for layout in {"window": ["plain", "piece"], "plain": []}.get(item.layout, ["plain"]):
            yield program.but(arguments=_without(inputs, index, replace(item, layout=layout)))
        for grad in {COMPUTED: ["", LEAF], LEAF: [""]}.get(item.grad, []):
            yield program.but(arguments=_without(inputs, index, replace(item, grad=grad)))
        if 0 in item.shape:
            yield program.but(arguments=_without(inputs, index, replace(item, shape=(4,))))


def _plainer_forms(program: Program) -> Iterator[Program]:
    """Tries plainer forms, so that failures with one cause end up alike."""

    def plainer(step: Form) -> list[Form]:
        if step in vocabulary.VIEWS:
            common = vocabulary.VIEWS[:3]
        else:
            common = [vocabulary.COPIES[0], vocabulary.COMPUTED[0]]
        return [
            each for each in common if vocabulary.STEPS.index(each) < vocabulary.STEPS.index(step)
        ]

    def options(expr: Expr) -> Iterator[Expr]:
        for index, step in enumerate(expr.steps):
            for other in plainer(step):
                yield replace(expr, steps=_without(expr.steps, index, other))

    for index, statement in enumerate(program.statements):
        first = next(exprs_in(statement.values), None)
        if first is None or (
            isinstance(statement, Builtin) and statement.form == vocabulary.NAMING
        ):
            continue
        if isinstance(statement, OpCall):
            if statement.schema == _SIMPLE_SCHEMA:
                yield _with(program, index, Builtin(_ADD_ONE, (first,)))
        elif statement.name:
            for step in (vocabulary.COPIES[0], vocabulary.COMPUTED[0]):
                named = (replace(first, steps=(*first.steps, step)),)
                yield _with(program, index, Builtin(vocabulary.NAMING, named, statement.name))
        else:
            for form in (_ADD_ONE, _FILL, _COPY)[: vocabulary.WRITES.index(statement.form)]:
                if vocabulary.arity(form) <= len(statement.values):
                    yield _with(
                        program, index, Builtin(form, statement.values[: vocabulary.arity(form)])
                    )
    yield from _each_expr(program, options)
