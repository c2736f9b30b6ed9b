"""State that a function reaches without being passed it: its module, closure and globals."""

import dis
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from harness.compare.leaves import children, is_under_test, walk
from harness.system.origins import Origin, origin_of_file, origin_of_module


@dataclass(frozen=True)
class Variable:
    name: str
    get: Callable[[], object]
    set: Callable[[object], None]


def owner_of(function: object) -> object | None:
    """What the function calls `self`."""
    if inspect.ismethod(function):
        return function.__self__
    return function if children(function) is not None else None


def captured_variables(function: object) -> list[Variable]:
    """The closure cells, globals and defaults that the function and its helpers use."""
    variables: dict[tuple[int, str], Variable] = {}
    if isinstance(function, functools.partial):
        variables[0, ""] = _constant("partial", (function.args, function.keywords))
    pending = list(_functions_behind(function))
    own_files = {each.__code__.co_filename for each in pending}
    done = set()
    while pending:
        current = pending.pop()
        file = current.__code__.co_filename
        # Following installed packages would lead through all of their registries.
        if current in done or (file not in own_files and origin_of_file(file) is not Origin.USER):
            continue
        done.add(current)
        for holder, variable in _variables_of(current):
            if variables.setdefault((id(holder), variable.name), variable) is variable:
                pending += _functions_behind(variable.get())
    return list(variables.values())


def _constant(name: str, value: object) -> Variable:
    return Variable(name, lambda: value, lambda _: None)


def _functions_behind(root: object) -> Iterator[types.FunctionType]:
    """The functions in a value, and the methods of the objects in it."""
    classes: dict[type, None] = {}
    for _, value in walk(root, ""):
        if isinstance(value, functools.partial):
            yield from _functions_behind(value.func)
        elif inspect.ismethod(value):
            yield from _functions_behind([value.__func__])
            classes[type(value.__self__)] = None
        elif isinstance(value, types.FunctionType):
            if origin_of_module(value.__globals__.get("__name__")).is_under_test:
                yield value
            yield from _functions_behind(getattr(value, "__wrapped__", None))
        elif children(value) is not None:
            classes[type(value)] = None
    for owner in (base for each in classes for base in each.__mro__):
        if is_under_test(owner):
            for member in vars(owner).values():
                method = getattr(member, "__func__", None) or getattr(member, "fget", member)
                if isinstance(method, types.FunctionType):
                    yield from _functions_behind(method)


def _variables_of(function: types.FunctionType) -> Iterator[tuple[object, Variable]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is still empty.
            cell.cell_contents  # noqa: B018
            read = functools.partial(getattr, cell, "cell_contents")
            yield cell, Variable(name, read, functools.partial(setattr, cell, "cell_contents"))
    defaults = function.__defaults__ or ()
    names = code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
    given = dict(zip(names, defaults, strict=True)) | (function.__kwdefaults__ or {})
    for name, value in given.items():
        yield function, _constant(name, value)
    for chain in _global_chains(code):
        scope = function.__globals__
        for length, name in enumerate(chain, 1):
            if name not in scope:
                break
            value = scope[name]
            if not inspect.ismodule(value):
                read, write = (functools.partial(f, name) for f in (scope.get, scope.__setitem__))
                yield scope, Variable(".".join(chain[:length]), read, write)
            if not inspect.ismodule(value) or not origin_of_module(value.__name__).is_under_test:
                break
            scope = vars(value)


def _global_chains(code: types.CodeType) -> Iterator[list[str]]:
    """Each use of a global, with the attributes taken from it: `state.CACHE`."""
    chain: list[str] = []
    for instruction in dis.get_instructions(code):
        if chain and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
            chain.append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            if chain:
                yield chain
            is_global = instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")
            chain = [instruction.argval] if is_global else []
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_chains(constant)
