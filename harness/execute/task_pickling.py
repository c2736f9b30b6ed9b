"""Takes a task, and what it needs of this process, to another."""

from __future__ import annotations

import builtins
import functools
import importlib
import importlib.util
import io
import linecache
import marshal
import os
import sys
import types
from collections.abc import Callable, Iterator, Set
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from harness._torch import devices, isolation
from harness._torch.compiler.caches import KERNEL_VARIABLE, is_generated
from harness._torch.ops import library
from harness._torch.ops.definitions import loaded_libraries
from harness._torch.ops.op_pickling import OpSender
from harness._torch.triton.interpreter import interpreting_triton, is_interpreting
from harness._torch.triton.launches import reduce_kernel
from harness.capture.captured import global_names
from harness.system.origins import Origin, is_being_imported, origin_of_file

_OF_THIS_PROCESS = ("PYTEST_CURRENT_TEST", KERNEL_VARIABLE)
_stand_ins: set[str] = set()  # Modules here that hold only what was sent of them.


@dataclass(frozen=True)
class Surroundings:
    """What another process needs to have the same modules, and so the same ops."""

    path: list[str]
    folder: str
    environment: dict[str, str]
    gpu: int | None
    modules: dict[str, tuple[str, int]]  # In the order of import, each with its file and its id.
    libraries: list[str]
    namespaces: dict[tuple[str, int, str], str]

    @classmethod
    def here(cls) -> Surroundings:
        environment = {
            name: text for name, text in os.environ.items() if name not in _OF_THIS_PROCESS
        }
        modules = {name: (file, id(sys.modules[name])) for name, file in _importable()}
        place = list(sys.path), os.getcwd(), environment, devices.current_gpu()  # noqa: PTH109
        return cls(*place, modules, loaded_libraries(), dict(library.CHOSEN_NAMESPACES))

    def for_ranks(self, variables: dict[str, str]) -> Surroundings:
        """Each rank keeps its own GPU."""
        return replace(self, environment=self.environment | variables, gpu=None)

    def extends(self, earlier: Surroundings) -> bool:
        """Whether a process that has entered those can enter these. Nothing can be unimported."""
        return earlier.modules.items() <= self.modules.items() and earlier.gpu in (None, self.gpu)

    def enter(self) -> None:
        sys.path[:] = self.path
        os.chdir(self.folder)
        os.environ.clear()
        os.environ.update(self.environment)
        library.CHOSEN_NAMESPACES.update(self.namespaces)
        if self.gpu:
            devices.select_gpu(self.gpu)
        importlib.invalidate_caches()
        for name, (file, _) in self.modules.items():
            with suppress(BaseException):  # If a task needs it, that will show.
                _import(name, file)
        for file in set(self.libraries) - set(loaded_libraries()):
            torch.ops.load_library(file)


def _importable() -> Iterator[tuple[str, str]]:
    for name, module in list(sys.modules.items()):
        file = isinstance(module, types.ModuleType) and vars(module).get("__file__")
        if isinstance(file, str) and _is_importable(name, module) and not is_generated(name):
            origin = origin_of_file(file)
            if origin.is_under_test or origin is Origin.TORCH:
                yield name, file


def _is_importable(name: str, module: types.ModuleType) -> bool:
    """A script, or a module that is calling the harness as it is imported, would do so again."""
    is_script = name.endswith(("__main__", "__mp_main__"))
    return vars(module).get("__name__") == name and not (is_script or is_being_imported(module))


def _only_here() -> list[types.ModuleType]:
    modules = [(n, m) for n, m in list(sys.modules.items()) if isinstance(m, types.ModuleType)]
    return [m for n, m in modules if vars(m).get("__name__") == n and not _is_importable(n, m)]


def _import(name: str, file: str) -> None:
    if name in _stand_ins:  # Its own import had not finished when it was first needed.
        _stand_ins.remove(name)
        del sys.modules[name]
    if name in sys.modules:
        return
    with suppress(ImportError, ValueError):
        if (found := importlib.util.find_spec(name)) and found.origin == file:
            importlib.import_module(name)
            return
    # pytest imports some files under names that no search finds.
    spec = importlib.util.spec_from_file_location(name, file)
    if spec and spec.loader and name not in sys.modules:
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


def dumps(task: Callable[[], object], known_ops: Set[str]) -> bytes:
    """Pickles the task with this process's settings. `known_ops` need not be defined there."""
    import cloudpickle  # type: ignore[import-untyped]

    ops = OpSender(known_ops)
    scopes: dict[int, dict[str, object]] = {}  # Stand-ins for globals that are no module's.

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: object) -> object:
            return (
                ops.reduce(value)
                or reduce_kernel(value)
                or _reduce_function(value, scopes)
                or super().reducer_override(value)
            )

    settings = isolation.read_switches(), isolation.assigned_settings(), is_interpreting()
    pickling: Any = types.SimpleNamespace(Pickler=Pickler, __name__="cloudpickle")
    with ExitStack() as stack, io.BytesIO() as file:
        for module in _only_here():
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        # Unlike pickle, torch.save keeps views of one storage together.
        torch.save((functools.partial(_run, task, *settings), ops), file, pickling, 4)
        return file.getvalue()


def loads(payload: bytes) -> Callable[[], object]:
    task: Callable[[], object] = torch.load(io.BytesIO(payload), weights_only=False)[0]
    return task


def _run(task: Callable[[], object], switches: Any, settings: Any, interprets: bool) -> object:
    with isolation.isolated(), interpreting_triton("cpu" if interprets else ""):
        isolation.write_switches(switches)
        isolation.assign_settings(settings)
        return task()


def _reduce_function(value: object, scopes: dict[int, dict[str, object]]) -> tuple[Any, ...] | None:
    """Gives a function that has no importable name the globals of its module there.

    cloudpickle would give it copies. Then it would not see the state that the module's kernels
    change, and Dynamo, which finds a helper's globals by importing its module, would not either.
    """
    if isinstance(value, types.CodeType):  # cloudpickle would drop its file's name.
        return marshal.loads, (marshal.dumps(value),)
    if isinstance(value, types.CellType):
        with suppress(ValueError):  # It is empty.
            return _make_cell, (), [value.cell_contents], None, None, _fill_cell
    if not isinstance(value, types.FunctionType):
        return None
    scope, code = value.__globals__, value.__code__
    name = scope.get("__name__", "")
    home = sys.modules.get(name)
    is_at_home = home is not None and vars(home) is scope
    found: object = sys.modules.get(value.__module__)
    for part in value.__qualname__.split("."):
        found = getattr(found, part, None)
    is_importable = bool(home and is_at_home and _is_importable(name, home))
    if found is value and _is_importable(value.__module__, sys.modules[value.__module__]):
        return None
    kept = (*functools.WRAPPER_ASSIGNMENTS, "__defaults__", "__kwdefaults__", "__dict__")
    attributes = {each: getattr(value, each) for each in kept if "annot" not in each}
    used = {} if is_importable else {x: scope[x] for x in global_names(code) if x in scope}
    # The source of generated code, or of a notebook's cell, is in no file.
    source = None if is_importable else linecache.cache.get(code.co_filename)
    source = source if source and len(source) > 1 else None  # Else it is a lazy entry.
    where = (
        (name, is_importable) if is_at_home else scopes.setdefault(id(scope), {"__name__": name})
    )
    state = attributes, used, source
    return _make_function, (code, where, value.__closure__), state, None, None, _set_all


def _make_cell() -> types.CellType:
    return types.CellType()


def _fill_cell(cell: types.CellType, contents: list[object]) -> None:
    cell.cell_contents = contents[0]


def _make_function(
    code: types.CodeType, where: tuple[str, bool] | dict[str, object], closure: Any
) -> types.FunctionType:
    if isinstance(where, tuple):
        name, is_importable = where
        if not is_importable and name not in sys.modules:
            sys.modules[name] = types.ModuleType(name)
            _stand_ins.add(name)
        where = vars(sys.modules.get(name) or importlib.import_module(name))
    where.setdefault("__builtins__", builtins)
    return types.FunctionType(code, where, closure=closure)


def _set_all(
    function: types.FunctionType, state: tuple[dict[str, Any], dict[str, Any], Any]
) -> None:
    attributes, used, source = state
    for name, value in attributes.items():
        setattr(function, name, value)
    function.__globals__.update(used)
    if source:
        linecache.cache[function.__code__.co_filename] = source
