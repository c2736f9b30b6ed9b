"""Makes programs of the Python functions that a cell calls, for what no graph of Dynamo's shows."""

import ast
import copy
import inspect
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from harness._torch.isolation import isolated
from harness._torch.triton.interpreter import interpreting_triton
from harness.diagnose.reproducer.literals import literal
from harness.diagnose.reproducer.python_syntax import UnportableError, function_syntax
from harness.diagnose.shrinking.graph_programs import call_of, first_and_latest
from harness.diagnose.shrinking.program import Call, Program
from harness.diagnose.shrinking.statement import Statement
from harness.engine.arguments import Arguments
from harness.engine.cell import Cell
from harness.engine.play import PlayError
from harness.system.origins import origin_of_file

_MOST_FUNCTIONS, _MOST_ITEMS = 40, 8
_RESULT = "result"


@dataclass
class _Called:
    function: types.FunctionType
    others: dict[str, object]  # Its closure, and the arguments that are no tensors or numbers.
    calls: dict[int, Call] = field(default_factory=dict)  # The first in each call of the cell.


def python_programs(cell: Cell, call: int) -> Iterator[Program]:
    """Yields the functions that eager has called, each before its callers."""
    called: dict[types.CodeType, _Called] = {}
    ended: dict[types.CodeType, None] = {}

    @contextmanager
    def observer(arguments: Arguments) -> Iterator[None]:
        def see(frame: types.FrameType, event: str, _: object) -> None:
            code = frame.f_code
            if event == "return" and code in called:
                ended.setdefault(code)
            elif event == "call" and _is_users(code):
                _note(called, frame, arguments.index)

        earlier = sys.getprofile()
        sys.setprofile(see)
        try:
            yield
        finally:
            sys.setprofile(earlier)

    with isolated(), interpreting_triton(cell.spec.device), suppress(PlayError):
        cell.play_eager(cell.scenario.up_to(call), observer=observer, records=False)
    for code in ended:
        with suppress(UnportableError):
            yield _program(called[code], cell)


def _is_users(code: types.CodeType) -> bool:
    is_plain = code.co_name.isidentifier() or code.co_name == "<lambda>"
    is_plain = is_plain and not code.co_flags & inspect.CO_GENERATOR
    return is_plain and origin_of_file(code.co_filename).is_under_test


def _note(called: dict[types.CodeType, _Called], frame: types.FrameType, index: int) -> None:
    code, named = frame.f_code, dict(frame.f_locals)
    if index in called[code].calls if code in called else len(called) >= _MOST_FUNCTIONS:
        return
    arguments = {name: each for name, each in named.items() if name not in code.co_freevars}
    call = call_of(arguments, torch.is_grad_enabled())
    call = {**call, **{k: copy.deepcopy(v) for k, v in arguments.items() if _is_plain_data(v)}}
    cells = tuple(types.CellType() for _ in code.co_freevars)
    function = types.FunctionType(code, frame.f_globals, closure=cells)
    others = {name: each for name, each in named.items() if name not in call}
    called.setdefault(code, _Called(function, others)).calls[index] = call


def _is_plain_data(value: Any) -> bool:
    """Whether it is a small list or dict that its `repr` makes again."""
    if type(value) not in (list, dict) or len(value) > _MOST_ITEMS:
        return False
    items = [*value, *value.values()] if isinstance(value, dict) else value
    return all(literal(each) and literal(each) == repr(each) for each in items)


def _program(called: _Called, like: Cell) -> Program:
    syntax = function_syntax(called.function)
    body: list[Any] = [ast.Return(syntax.body)] if isinstance(syntax, ast.Lambda) else syntax.body
    body = [ast.Global(x.names) if isinstance(x, ast.Nonlocal) else x for x in body]
    statements = [Statement(ast.unparse(each)) for each in body]
    returned = []
    if isinstance(body[-1], ast.Return) and body[-1].value:
        statements[-1] = Statement(f"{_RESULT} = {ast.unparse(body[-1].value)}")
        returned = [_RESULT]
    *earlier, last = called.calls.values()
    calls = first_and_latest([*(each for each in earlier if each.keys() == last.keys()), last])
    parameters = [each for each in called.function.__code__.co_varnames if each in last]
    scope = {**called.function.__globals__, **called.others}
    return Program(statements, parameters, returned, calls, scope, like)
