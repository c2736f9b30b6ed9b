"""Runs a program in eager, a statement at a time, and refuses what eager does not define."""

import itertools
import math
import warnings
from collections.abc import Iterable
from typing import Any

import torch

from harness._torch.pytree import leaves_by_path
from harness.compare.overlap import overlap, overlaps_itself, span
from harness.fuzzing import syntax
from harness.fuzzing.generated_kernels import op_for
from harness.fuzzing.signatures import parsed
from harness.fuzzing.syntax import Builtin, Expr, Input, OpCall, Program, Statement

OVERLAPPING = "overlapping arguments"
# Kernels give each argument a thousand numbers.
_MOST_ELEMENTS = 500


class InvalidError(Exception):
    pass


class Evaluation:
    def __init__(self, inputs: tuple[Input, ...]) -> None:
        self.has_overlap, self.has_gradients, self._inputs = False, False, inputs
        self._scope: dict[str, Any] = {"torch": torch}
        self._run("\n".join(syntax.input_lines(inputs)))
        self.roots = [each.name for each in inputs]  # What holds a tensor.

    def _run(self, source: str) -> None:
        try:
            with warnings.catch_warnings(), torch.inference_mode(False):
                warnings.simplefilter("error", UserWarning)  # Such as for deprecated writes.
                exec(source, self._scope)
        except Exception as error:
            raise InvalidError(str(error)) from None

    def value(self, expr: Expr) -> torch.Tensor:
        self._run(f"_ = {expr.root}")
        for step in expr.steps:
            before = self._scope["_"]
            self._run(f"_ = {step.template.format('_')}")
            # Beyond its operand's own elements, what as_strided reads is an accident of layout.
            if step.kind == "as_strided" and not (
                before.is_contiguous() and span(self._scope["_"]) <= before.numel()
            ):
                raise InvalidError("as_strided leaves its operand")
        value = self._scope["_"]
        if not isinstance(value, torch.Tensor) or math.prod(value.shape) > _MOST_ELEMENTS:
            raise InvalidError("no small tensor")
        return value

    def add(self, statement: Statement, may_overlap: bool = True) -> None:
        if isinstance(statement, Builtin):
            self._check_builtin(statement)
        else:
            has_overlap = self._check_call(statement)
            if has_overlap and not may_overlap:
                raise InvalidError(OVERLAPPING)
            self.has_overlap |= has_overlap
            self._scope["op0"] = op_for(statement.schema)
        self._run(Program((), (statement,), ()).line(statement))
        if statement.name:
            found = leaves_by_path(self._scope[statement.name], statement.name).items()
            self.roots += [path for path, each in found if isinstance(each, torch.Tensor)]

    def differentiate(self, returned: Iterable[Expr]) -> None:
        """Refuses a program that has gradients to give, and for which autograd gives none."""
        inputs = [self._scope[each.name] for each in self._inputs]
        if any(each.grad for each in self._inputs):
            self._scope["_"] = [*map(self.value, returned), *inputs]
            self._run("_ = [each for each in _ if each.grad_fn and each.numel()]")
            self._run("torch.autograd.backward([each.sum() for each in _], retain_graph=True)")
            self.has_gradients = bool(self._scope["_"])

    def _check_builtin(self, statement: Builtin) -> None:
        first, *others = map(self.value, statement.values)
        if any((each.shape, each.dtype) != (first.shape, first.dtype) for each in others):
            raise InvalidError("the operands are not alike")
        if statement.name:
            return
        if "out=" in statement.form.template and not first.is_contiguous():
            raise InvalidError("Dynamo refuses this on purpose")
        is_fill = ".fill_(" in statement.form.template and not first.requires_grad
        if (overlaps_itself(first) and not is_fill) or any(overlap(first, each) for each in others):
            raise InvalidError("the result depends on the order of the writes")

    def _check_call(self, call: OpCall) -> bool:
        """Whether an argument that is written overlaps another."""
        pairs = zip(parsed(call.schema).arguments, call.values, strict=True)
        tensors = [
            (self.value(each), item.mutated)
            for item, value in pairs
            for each in syntax.exprs_in(value)
        ]
        if any(is_written and overlaps_itself(tensor) for tensor, is_written in tensors):
            raise InvalidError("the result depends on the order of the writes")
        if any(tensor.requires_grad for tensor, _ in tensors):
            raise InvalidError("generated ops have no backward formula")
        return any(
            (one[1] or other[1]) and overlap(one[0], other[0])
            for one, other in itertools.combinations(tensors, 2)
        )


def evaluate(program: Program) -> Evaluation | None:
    """Runs the whole program. Returns None if it is not valid."""
    try:
        evaluation = Evaluation(program.arguments)
        for statement in program.statements:
            evaluation.add(statement)
        for expr in program.returned:
            evaluation.value(expr)
        evaluation.differentiate(program.returned)
    except InvalidError:
        return None
    if program.later:
        if not (second := evaluate(program.second_call)):
            return None
        evaluation.has_overlap |= second.has_overlap
    return evaluation


def traits(program: Program) -> frozenset[str]:
    """What the program has, in words. Shrinking leaves those that its failure needs."""
    found = {
        f"{each.layout} input"
        for each in program.arguments
        if each.layout != "plain" and (each.layout != "transposed" or len(each.shape) > 1)
    }
    found |= {f"later call: {program.later}"} if program.later else set()
    found |= {"requires grad" for each in program.arguments if each.grad}
    found |= {"empty input" for each in program.arguments if 0 in each.shape}
    values = [*program.returned, *(value for each in program.statements for value in each.values)]
    found |= {step.kind for expr in syntax.exprs_in(tuple(values)) for step in expr.steps}
    for statement in program.statements:
        if isinstance(statement, Builtin):
            found.add(statement.form.kind)
        else:
            lists = (each for each in statement.values if isinstance(each, tuple))
            found |= {"op", *("tensor list" for each in lists if any(syntax.exprs_in(each)))}
    evaluation = evaluate(program)
    found |= {OVERLAPPING} if evaluation and evaluation.has_overlap else set()
    return frozenset(each.replace("_v", " v") for each in found - {"name"})
