"""Makes programs of the graphs that Dynamo traces, with their real arguments."""

import ast
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy
import torch
from torch.fx import GraphModule

from harness._torch.call_context import GradAndAutocastState
from harness._torch.compiler.graph_source import graph_source
from harness._torch.compiler.plain_source import FUNCTIONAL, plain_source, with_contexts
from harness._torch.compiler.traced_graph import Frame, TracedGraph
from harness._torch.isolation import dispatch_state_restored, isolated
from harness._torch.ops.places import NOWHERE
from harness._torch.tensors import is_plain
from harness._torch.triton.interpreter import interpreting_triton
from harness.capture.frozen_args import FrozenArgs
from harness.diagnose.reproducer.literals import literal
from harness.diagnose.shrinking.cutting import with_numbers
from harness.diagnose.shrinking.inputs import LEAF, TensorInput, inputs_of
from harness.diagnose.shrinking.program import Call, Input, Program
from harness.diagnose.shrinking.statement import Statement
from harness.engine.cell import Cell
from harness.engine.generated_code import run_source
from harness.engine.play import PlayError, play
from harness.graphs.notes import Place
from harness.runners.runner import InputSummary
from harness.runners.torch_compile import DYNAMO_ALONE

_EARLIER_CALLS = 2


@dataclass(frozen=True)
class GraphText:
    """What `graph_source` returns."""

    source: str
    scope: Mapping[str, object] = field(repr=False)
    places: Mapping[str, Place] = field(repr=False)

    @functools.cached_property
    def _tree(self) -> ast.Module:
        return plain_source(self.source)

    @property
    def _main(self) -> ast.FunctionDef:
        main = self._tree.body[-1]
        assert isinstance(main, ast.FunctionDef)
        return main

    @property
    def parameters(self) -> list[str]:
        return [each.arg for each in self._main.args.args]

    def call(self, args: Sequence[object], has_gradients: bool) -> Call:
        return call_of(dict(zip(self.parameters, args, strict=True)), has_gradients)

    def outline(self, arguments: FrozenArgs, has_gradients: bool) -> Call:
        """Describes a call by its shapes alone."""
        made: dict[str, Input] = {}
        for name, (path, value) in zip(self.parameters, arguments.values.items(), strict=True):
            if view := arguments.views.get(path):
                grad = LEAF if has_gradients and path in arguments.grads else ""
                each = TensorInput(view.dtype, view.shape, view.device.type, grad=grad)
                is_parameter = issubclass(arguments.traits[path].kind, torch.nn.Parameter)
                made[name] = replace(each.filled(next(each.fills())), is_parameter=is_parameter)
            elif isinstance(value, int | float | str | None):
                made[name] = value
        return made

    def program(self, calls: Sequence[Call], like: Cell, has_data: bool = True) -> Program:
        lines, statements, aliases = self.source.splitlines(), [], dict[str, str]()
        *body, last = self._main.body
        for node, contexts in with_contexts(body):
            place = self.places.get(lines[node.lineno - 1].strip(), NOWHERE)
            each = Statement(ast.unparse(node), place, contexts).substituted(aliases)
            if each.value.isidentifier():
                aliases[each.sets[0]] = each.value
            else:
                statements.append(each)
        returned = Statement(ast.unparse(getattr(last, "value", None) or ast.Constant(None)))
        names = returned.substituted(aliases).reads
        used = {*names, *(name for each in statements for name in each.reads)}
        statements = [_without_idle_name(each, used) for each in statements]
        subgraphs = ast.unparse(ast.Module(self._tree.body[:-1], []))
        scope = run_source(subgraphs, "subgraphs", {**self.scope, **FUNCTIONAL})
        parameters = [each for each in self.parameters if each in calls[-1]]
        calls = [each for each in calls if each.keys() >= _tensors_in(calls[-1])]
        # An earlier graph had those as constants.
        sizes = {x: [calls[-1][x]] for x in parameters if type(calls[-1][x]) is int}
        last_call = Program(statements, parameters, names, calls[-1:], scope, like, 1, has_data)
        program = with_numbers(last_call, sizes) if like.mode.dynamic or calls[1:] else last_call
        calls = [{**program.calls[0], **each} for each in first_and_latest(calls)]
        return replace(program, calls=calls).without_idle_inputs()


def first_and_latest(calls: Sequence[Call]) -> Sequence[Call]:
    return [calls[0], *calls[1:][-_EARLIER_CALLS:]]


def _tensors_in(call: Call) -> set[str]:
    tensors = {name: each for name, each in call.items() if isinstance(each, TensorInput)}
    return tensors.keys() - {each.base for each in tensors.values()}


def _without_idle_name(statement: Statement, used: set[str]) -> Statement:
    is_idle = statement.value and statement.sets[0] not in used
    return replace(statement, text=statement.value) if is_idle else statement


def call_of(named: Mapping[str, Any], has_gradients: bool) -> Call:
    """Describes the arguments, less those that are neither plain tensors nor numbers."""
    tensors = {k: v for k, v in named.items() if isinstance(v, torch.Tensor)}
    made = inputs_of({k: v for k, v in tensors.items() if is_plain(v)})
    for name, each in named.items():
        if type(each) is numpy.ndarray and each.dtype.kind in "biuf" and each.dtype.isnative:
            array = TensorInput.of(torch.from_numpy(each.copy()), True, True)
            made[name] = replace(array, is_numpy=True)
    if not has_gradients:
        made = {name: replace(each, grad="") for name, each in made.items()}
    return made | {name: each for name, each in named.items() if literal(each) is not None}


def graph_programs(cell: Cell, call: int) -> Iterator[Program]:
    """Traces the cell again, and yields each graph that runs in that call."""
    seen: list[tuple[int, GraphText, Call, GradAndAutocastState]] = []
    now = 0

    def backend(module: GraphModule, examples: object) -> Callable[..., Any]:
        traced = TracedGraph.of(Frame(compile("", "", "exec"), None, {}), module, None, {})
        text = GraphText(*graph_source(traced.module, "graph"))

        def run(*args: object) -> Any:
            state = GradAndAutocastState.here()
            # A graph that runs in a loop is taken once.
            if not any(index == now and each is text for index, each, *_ in seen):
                seen.append((now, text, text.call([*args, *traced.constants], state.grad), state))
            return module(*args)

        return run

    def observer(arguments: Any) -> nullcontext[None]:
        nonlocal now
        now = arguments.index
        return nullcontext()

    runner = replace(DYNAMO_ALONE, backend=backend, is_automatic=cell.runner.is_automatic)
    with isolated(), interpreting_triton(cell.spec.device), suppress(PlayError):
        settings = cell.settings(_summary(cell))
        wrap = functools.partial(runner.wrap, settings=settings)
        with dispatch_state_restored(), runner.configured(settings):
            play(cell.scenario.up_to(call), wrap, observer, records=False)
    for index, text, made, state in seen:
        if index == now:
            earlier = [each for at, _, each, _ in seen if at < now]
            like = replace(cell, spec=replace(cell.spec, autocast=state.autocast_dtype))
            yield text.program([*earlier, made], like)


def _summary(cell: Cell) -> InputSummary:
    try:
        inputs = cell.play_eager(cell.scenario.up_to(0), records=False).inputs
    except PlayError as stop:
        inputs = stop.done.inputs
    return replace(inputs, calls=max(len(cell.scenario.steps), len(cell.scenario.calls)))
