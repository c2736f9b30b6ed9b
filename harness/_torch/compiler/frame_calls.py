"""Makes again the call that a running frame has got."""

import dis
import gc
import itertools
import types
from collections.abc import Mapping
from inspect import CO_VARARGS, CO_VARKEYWORDS
from typing import Any

_Cells = tuple[types.CellType, ...]


def parameters_of(code: types.CodeType) -> tuple[str, ...]:
    rest = sum(bool(code.co_flags & each) for each in (CO_VARARGS, CO_VARKEYWORDS))
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + rest]


def call_with(function: types.FunctionType, variables: Mapping[str, Any]) -> Any:
    """Calls it with the values of its parameters, by name. A missing one is None."""
    code = function.__code__
    names = iter(code.co_varnames)
    args = [variables.get(next(names)) for _ in range(code.co_argcount)]
    kwargs = {name: variables.get(name) for name in itertools.islice(names, code.co_kwonlyargcount)}
    more = variables.get(next(names)) if code.co_flags & CO_VARARGS else None
    by_name = variables.get(next(names)) if code.co_flags & CO_VARKEYWORDS else None
    return function(*args, *more or (), **kwargs, **by_name or {})


def lost_variables(code: types.CodeType, variables: Mapping[str, object]) -> set[str]:
    """Returns what the code reads, and Dynamo's bytecode has deleted before its graph."""
    if not (missing := {*parameters_of(code), *code.co_freevars} - variables.keys()):
        return set()
    loads = (x.argval for x in dis.get_instructions(code) if "LOAD_" in x.opname)
    return missing & {x for each in loads for x in (each if isinstance(each, tuple) else [each])}


def closure_of(
    running: types.CodeType, own: types.CodeType, variables: Mapping[str, object]
) -> _Cells | None:
    """Finds the frame's very cells, which it does not show, through the function that has them."""

    def fits(cells: _Cells) -> bool:
        pairs = zip(own.co_freevars, cells, strict=True)
        return all(any(x is variables.get(name) for x in gc.get_referents(y)) for name, y in pairs)

    if not own.co_freevars:
        return ()
    functions = [x for x in gc.get_referrers(running, own) if type(x) is types.FunctionType]
    for code in (running, own):
        closures = (x.__closure__ for x in functions if x.__code__ is code and x.__closure__)
        if len(found := {tuple(map(id, each)): each for each in closures if fits(each)}) == 1:
            return found.popitem()[1]
    return None
