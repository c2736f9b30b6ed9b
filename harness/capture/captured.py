"""State that a function reaches without being passed it: its module, closure and globals."""

import dis
import enum
import functools
import inspect
import types
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from harness.compare.leaves import children, is_a, is_under_test, walk
from harness.system.origins import Origin, origin_of_file, origin_of_module


@dataclass(frozen=True)
class Variable:
    name: str
    get: Callable[[], object]
    set: Callable[[object], None]
    key: Hashable  # The same for each function that uses it.


def owner_of(function: object) -> object | None:
    """What the function calls `self`."""
    if inspect.ismethod(function):
        return function.__self__
    return function if children(function) is not None else None


def captured_variables(function: object) -> list[Variable]:
    """The closure cells, globals and defaults that the function and its helpers use."""
    variables: dict[Hashable, Variable] = {}
    if isinstance(function, functools.partial):
        variables[None] = _constant("partial", (function.args, function.keywords))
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
        for variable in _variables_of(current):
            if variables.setdefault(variable.key, variable) is variable:
                pending += _functions_behind(variable.get())
    return list(variables.values())


def variables_of_frame(frame: types.FrameType, has_closure: bool) -> Iterator[Variable]:
    """What a function that is being entered uses: globals, its closure, and its class's data."""
    code, local = frame.f_code, frame.f_locals
    yield from _globals_of(code, frame.f_globals)
    if has_closure:
        yield from (_constant(name, local[name]) for name in code.co_freevars if name in local)
    if code.co_argcount and (first := local.get(code.co_varnames[0])) is not None:
        owner = first if inspect.isclass(first) else type(first)
        yield from filter(None, (_class_attribute(owner, name) for name in code.co_names))


def _constant(name: str, value: object) -> Variable:
    return Variable(name, lambda: value, lambda _: None, id(value))


def _class_attribute(of: type, name: str) -> Variable | None:
    owner = next((each for each in of.__mro__ if name in vars(each)), None)
    if owner is None or not is_under_test(owner) or issubclass(owner, enum.Enum):
        return None
    if name.startswith("__") or hasattr(type(vars(owner)[name]), "__get__"):  # A method, say.
        return None
    read, write = functools.partial(getattr, of, name), functools.partial(setattr, of, name)
    return Variable(f"{of.__name__}.{name}", read, write, (of, name))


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


def _variables_of(function: types.FunctionType) -> Iterator[Variable]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is still empty.
            cell.cell_contents  # noqa: B018
            read = functools.partial(getattr, cell, "cell_contents")
            yield Variable(name, read, functools.partial(setattr, cell, "cell_contents"), id(cell))
    defaults = function.__defaults__ or ()
    names = code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
    given = dict(zip(names, defaults, strict=True)) | (function.__kwdefaults__ or {})
    for name, value in given.items():
        yield _constant(name, value)
    yield from _globals_of(code, function.__globals__)


def _globals_of(code: types.CodeType, names: dict[str, object]) -> Iterator[Variable]:
    for chain in global_chains(code):
        scope = names
        for length, name in enumerate(chain, 1):
            if name not in scope:
                break
            value: Any = scope[name]
            if not is_a(value, types.ModuleType):
                read = functools.partial(scope.get, name)
                write = functools.partial(scope.__setitem__, name)
                yield Variable(".".join(chain[:length]), read, write, (id(scope), name))
            if is_a(value, type):
                yield from filter(None, (_class_attribute(value, x) for x in chain[length:][:1]))
            if (
                not is_a(value, types.ModuleType)
                or not origin_of_module(value.__name__).is_under_test
            ):
                break
            scope = vars(value)


def global_names(code: types.CodeType) -> set[str]:
    return {chain[0] for chain in global_chains(code)}


@functools.lru_cache(maxsize=4096)
def global_chains(code: types.CodeType) -> list[list[str]]:
    """Each use of a global, with the attributes taken from it: `state.CACHE`."""
    chain: list[str] = []
    chains = []
    for instruction in dis.get_instructions(code):
        if chain and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
            chain.append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            chains += [chain] if chain else []
            is_global = instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")
            chain = [instruction.argval] if is_global else []
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            chains += global_chains(constant)
    return chains
