"""Collects, as source, the definitions and values that some live objects need."""

import ast
import builtins
import enum
import functools
import inspect
import itertools
import keyword
import os
import re
import sys
import types
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy
import torch

from harness._torch.compiler.matchers import is_matcher, is_registration
from harness._torch.ops.definitions import Definition
from harness._torch.ops.library import Op, find_overloads, is_custom, overloads_of
from harness._torch.tensors import is_plain
from harness.capture.frozen_call import Verbatim
from harness.compare.leaves import children
from harness.compare.snapshot import Snapshot
from harness.diagnose.reproducer import python_syntax
from harness.diagnose.reproducer.literals import literal, storage_literal, view_literal
from harness.diagnose.reproducer.python_syntax import UnportableError, is_test_tool, package_of
from harness.diagnose.reproducer.registration import registration
from harness.engine.generated_code import call_source
from harness.system.origins import Origin, is_installed, origin_of_file, origin_of_module

_MOST_DEFINITIONS = 200
_PATH = re.compile(r"^~?/[^/]+/")
_CONTAINERS = (list, set, dict, OrderedDict)


class Source:
    """The top of a script. Each method adds what it needs, and returns an expression."""

    def __init__(
        self,
        reserved: Iterable[str],
        seen: Mapping[Op, Definition],
        stands_alone: bool = False,
        holds_data: bool = True,
    ) -> None:
        self.stands_alone, self._holds_data = stands_alone, holds_data
        self.has_data = False  # Whether there are tensors or arrays among the values.
        self.imports: list[str] = []
        self.body: list[str] = []
        self.tensors: list[str] = []  # The names of those that outlive a run.
        self.containers: list[str] = []  # And of the lists, sets and dicts that do.
        self.local_modules: set[str] = set()  # Imported from the user's own files.
        self.seen = seen
        self._values: dict[str, object] = dict.fromkeys(reserved, self)
        self._ops: set[Op] = set()
        self._attributes: set[str] = set()  # Those that the copied code reads.
        self._storages: dict[int, tuple[str, torch.dtype]] = {}
        self.name(torch, "torch")

    def name(self, value: object, wanted: str) -> str:
        """Binds the value, once, to `wanted` or a name like it."""
        has_identity = literal(value) is None and not inspect.ismodule(value)
        for name, bound in self._values.items():
            if bound is value and (has_identity or name == wanted):
                return name
        name = self._free_name(wanted)
        self._values[name] = value
        if len(self._values) > _MOST_DEFINITIONS:
            raise UnportableError(f"the case needs over {_MOST_DEFINITIONS} definitions")
        self._define(name, value)
        return name

    def expression(self, value: object) -> str:
        if isinstance(value, Verbatim):
            return value
        if self.stands_alone and isinstance(value, str) and _PATH.search(value):
            raise UnportableError("it would hold a path of your machine")
        if (text := literal(value)) is not None:
            return text
        if type(value) in (list, tuple, set) and isinstance(value, list | tuple | set):
            items = ", ".join(map(self.expression, value))
            if isinstance(value, tuple):
                return f"({items}{',' * (len(value) == 1)})"
            return f"[{items}]" if isinstance(value, list) else f"set([{items}])"
        if isinstance(value, dict) and is_installed(package_of(type(value))):
            pairs = (f"{self.expression(k)}: {self.expression(v)}" for k, v in value.items())
            text = f"{{{', '.join(pairs)}}}"
            is_ordered = type(value) is OrderedDict
            return f"{self.name(OrderedDict, 'OrderedDict')}({text})" if is_ordered else text
        return self.name(value, getattr(value, "__name__", type(value).__name__.lower()))

    def call(self, function: str, args: Iterable[object], kwargs: Mapping[str, object]) -> str:
        listed = list(map(self.expression, args))
        return call_source(function, listed, {k: self.expression(v) for k, v in kwargs.items()})

    def op(self, op: Op) -> str:
        if op not in self._ops and is_custom(op):
            self._ops.add(op)
            self.body += filter(None, ["\n".join(registration(op, self))])
        return f"torch.ops.{op}"

    def _free_name(self, wanted: str) -> str:
        stem = re.sub(r"\W", "", wanted) or "value"
        numbered = (f"{stem}_{number}" for number in itertools.count(2))
        return next(
            name
            for name in itertools.chain([stem, f"_{stem}"][stem[0].isdigit() :][:1], numbered)
            if name.isidentifier()
            and not (name in self._values or keyword.iskeyword(name) or hasattr(builtins, name))
        )

    def _define(self, name: str, value: Any) -> None:
        if overloads := overloads_of(value):
            text = [self.op(each) for each in overloads][0]  # noqa: RUF015
            is_packet = hasattr(value, "overloads")
            self.body.append(f"{name} = {text.rpartition('.')[0] if is_packet else text}")
        elif inspect.ismodule(value):
            self._import(name, value)
        elif isinstance(value, functools.partial):
            partial = self.name(functools.partial, "partial")
            self.body.append(
                f"{name} = {self.call(partial, [value.func, *value.args], value.keywords)}"
            )
        elif inspect.ismethod(value):
            self.body.append(f"{name} = {self.expression(value.__self__)}.{value.__name__}")
        elif isinstance(value, torch.Tensor):
            self._tensor(name, value)
        elif isinstance(value, enum.Enum):
            self.body.append(f"{name} = {self.expression(type(value))}[{value.name!r}]")
        elif isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biuf":
            array = f"{self.name(numpy, 'numpy')}.array({self.expression(value.tolist())}"
            self.has_data |= value.size > 1
            if value.size > 1 and not self._holds_data:
                draws = f"{self.name(numpy, 'numpy')}.random.default_rng(0)"
                array = f"numpy.array({draws}.normal(0, 4, {value.shape})"
            scalar = "[()]" * isinstance(value, numpy.generic)
            self.body.append(f"{name} = {array}, {value.dtype.name!r}){scalar}")
        elif literal(value) is not None or type(value) in (tuple, *_CONTAINERS):
            self.body.append(f"{name} = {self.expression(value)}")
            self.containers += [name] * (type(value) in _CONTAINERS)
        elif not self._from_import(name, value):
            self._own_code(name, value)

    def _import(self, name: str, module: types.ModuleType) -> None:
        package = package_of(module)
        if is_test_tool(module):
            raise UnportableError(f"the case itself uses {package}")
        if module.__name__.startswith("torch.ops."):
            self.body.append(f"{name} = {module.__name__}")
            for op in list(self.seen):
                if f"torch.ops.{op.namespace}" == module.__name__:
                    self.op(op)
            return
        file = Path(getattr(sys.modules.get(package), "__file__", None) or "")
        folder = str(file.parent.parent if file.stem == "__init__" else file.parent)
        on_path = folder in os.environ.get("PYTHONPATH", "").split(os.pathsep)
        if self.stands_alone and not is_installed(package):
            raise UnportableError(f"it would need your module `{module.__name__}` beside it")
        is_found = on_path or self.stands_alone
        if origin_of_file(str(file)) is Origin.USER and file.name and not is_found:
            self.imports += ["import sys", f"sys.path.append({folder!r})"]
        if not is_installed(package):
            self.local_modules.add(module.__name__)
        alias = "" if name == module.__name__ else f" as {name}"
        self.imports.append(f"import {module.__name__}{alias}")

    def _from_import(self, name: str, value: object) -> bool:
        """Imports the value, if an installed package offers it under its own name."""
        own_name = getattr(value, "__name__", "")
        home = sys.modules.get(str(getattr(value, "__module__", "")))
        if home is None or getattr(home, own_name, None) is not value:
            return False
        if is_test_tool(value):
            raise UnportableError(f"the case itself uses {package_of(value)}")
        if not is_installed(package_of(value)):
            return False
        alias = "" if name == own_name else f" as {name}"
        self.imports.append(f"from {home.__name__} import {own_name}{alias}")
        return True

    def _own_code(self, name: str, value: Any) -> None:
        inner = value
        # Past a library's wrappers, such as torch.no_grad() and triton.jit.
        while not _is_users_function(inner) and not inspect.isclass(inner):
            wrapped = getattr(inner, "__wrapped__", None) or getattr(inner, "fn", None)
            if wrapped is None or isinstance(inner, torch.nn.Module):
                break
            inner = wrapped
        if inspect.isclass(value):
            module = sys.modules.get(value.__module__)
            scope = dict(vars(module)) if module else {}
            for method in python_syntax.methods_of(value):
                scope.update(python_syntax.scope_of(method))
            syntax = python_syntax.class_syntax(value)
            # A class that was sent from another process has only the globals of its methods.
            for at, base in enumerate(value.__bases__[: len(syntax.bases)]):
                if not scope.keys() >= set(python_syntax.free_names(syntax.bases[at])):
                    syntax.bases[at] = ast.Name(base.__name__, ast.Load())
                    scope[base.__name__] = base
            self._add_syntax(name, syntax, scope)
        elif _is_users_function(inner):
            tree = _as_definition(inner, self, keep_decorators=inner is not value)
            self._add_syntax(name, tree, python_syntax.scope_of(inner))
        elif is_matcher(value):
            self._matcher(name, value)
        elif not self._constructed(name, value):
            self._instance(name, value)

    def _constructed(self, name: str, value: object) -> bool:
        """Calls the constructor, if the object holds just its arguments, and patterns."""
        state, cls = getattr(value, "__dict__", {}), type(value)
        constructor: Any = cls.__init__
        is_written = isinstance(constructor, types.FunctionType)
        named = list(inspect.signature(constructor).parameters)[1:] if is_written else []
        if isinstance(value, torch.nn.Module) or not state.keys() >= set(named):
            return False
        only_keeps = is_written and python_syntax.only_keeps_arguments(constructor)
        is_bare = constructor is object.__init__ and cls.__new__ is object.__new__
        is_bare = is_bare and not any(getattr(each, "__slots__", ()) for each in cls.__mro__)
        is_plain_data = state.keys() == set(named) and (only_keeps or is_bare)
        if not (is_plain_data or (is_written and any(map(is_matcher, state.values())))):
            return False
        made = self.call(self.expression(cls), [], {each: state[each] for each in named})
        self.body.append(f"{name} = {made}")
        return True

    def _matcher(self, name: str, matcher: object) -> None:
        """Copies the statements with which the user's module has made and filled it."""
        modules = (x for n, x in list(sys.modules.items()) if origin_of_module(n) is Origin.USER)
        for module in modules:
            scope = dict(vars(module))
            for own in (key for key, each in scope.items() if each is matcher):
                if found := python_syntax.statements_that_fill(module, own, is_registration):
                    # In a function of their own, so that their variables take no name.
                    tree = ast.parse(f"def _(): global {own}").body[0]
                    assert isinstance(tree, ast.FunctionDef)
                    tree.body += found
                    fill = self._free_name(f"make_{name}")
                    self._values[fill] = self
                    self._add_syntax(fill, tree, scope)
                    self.body.append(f"{fill}()")
                    return
        raise UnportableError("the statements that register its patterns were not found")

    def _add_syntax(
        self, name: str, tree: ast.FunctionDef | ast.ClassDef, scope: dict[str, Any]
    ) -> None:
        tree.decorator_list = [
            decorator
            for decorator in tree.decorator_list
            if not is_test_tool(scope.get(re.split(r"\W", ast.unparse(decorator))[0]))
        ]
        if self.stands_alone:
            scope = python_syntax.without_local_modules(tree, scope)
        attributes = (each for each in ast.walk(tree) if isinstance(each, ast.Attribute))
        self._attributes.update(x.attr for x in attributes if isinstance(x.ctx, ast.Load))
        for used in re.findall(r"\btorch\.ops\.(\w+\.\w+)", ast.unparse(tree)):
            for op in find_overloads(used):
                self.op(op)
        free = [each for each in python_syntax.free_names(tree) if each in scope]
        renamed = {each: self.name(scope[each], each) for each in free}
        for node in ast.walk(tree):
            if isinstance(node, ast.Name):
                node.id = renamed.get(node.id, node.id)
            elif isinstance(node, ast.Global):
                node.names = [renamed.get(each, each) for each in node.names]
        tree.name = name
        self.body.append(ast.unparse(ast.fix_missing_locations(tree)))

    def _tensor(self, name: str, tensor: torch.Tensor) -> None:
        if not is_plain(tensor):
            raise UnportableError(f"`{name}` is not a plain tensor")
        snapshot = Snapshot.of([(name, tensor)])
        view, memory = snapshot.views[name], snapshot.storages[0]
        address = tensor.untyped_storage().data_ptr()
        if address not in self._storages:
            flat = self._free_name(f"{name}_memory")
            self._values[flat] = self
            self._storages[address] = flat, view.dtype
            self.body.append(f"{flat} = {storage_literal(memory, view, self._holds_data)}")
            self.tensors.append(flat)
            self.has_data = True
        text = view_literal(*self._storages[address], len(memory) // view.dtype.itemsize, view)
        if isinstance(tensor, torch.nn.Parameter):
            text = f"torch.nn.Parameter({text}, requires_grad={tensor.requires_grad})"
        elif tensor.requires_grad:
            text += ".detach().requires_grad_()"
        self.body.append(f"{name} = {text}")

    def _instance(self, name: str, value: object) -> None:
        if children(value) is None or not hasattr(value, "__dict__"):
            raise UnportableError(f"a {type(value).__name__} cannot be written as source")
        cls = self.expression(type(value))
        lines = [f"{name} = {cls}.__new__({cls})"]
        state = dict(vars(value))
        if isinstance(value, torch.nn.Module):
            lines.append(f"torch.nn.Module.__init__({name})")
            blank = vars(torch.nn.Module())
            state = {
                key: item
                for key, item in state.items()
                if (key not in blank or item != blank[key]) and "dynamo" not in key
            }
        bases = (each for each in type(value).__mro__ if each not in (object, torch.nn.Module))
        if self.stands_alone and not any(is_installed(package_of(each)) for each in bases):
            own = self._attributes | vars(torch.nn.Module()).keys()
            state = {key: item for key, item in state.items() if key in own}
        self.body.append("\n".join(lines))
        self.body.append(f"vars({name}).update({self.expression(state)})")


def _is_users_function(value: object) -> bool:
    if not isinstance(value, types.FunctionType):
        return False
    package = str(value.__globals__.get("__name__")).partition(".")[0]
    return origin_of_module(package) is not Origin.HARNESS and not (
        is_installed(package) and hasattr(value, "__wrapped__")
    )


def _as_definition(
    function: types.FunctionType, source: Source, keep_decorators: bool
) -> ast.FunctionDef:
    """The function as it would be written at the top of a file."""
    found = python_syntax.function_syntax(function)
    tree = ast.parse("def _(): pass").body[0]
    assert isinstance(tree, ast.FunctionDef)
    tree.args = found.args
    tree.body = [ast.Return(found.body)] if isinstance(found, ast.Lambda) else found.body
    if keep_decorators and isinstance(found, ast.FunctionDef):
        tree.decorator_list = found.decorator_list
    else:
        for node in ast.walk(tree.args):
            if isinstance(node, ast.arg):
                node.annotation = None

    def frozen(value: object) -> ast.expr:
        # Hidden from renaming, since it is made of the script's names already.
        text = source.expression(value)
        return ast.Name(f"({text})" if text.isidentifier() else text, ast.Load())

    tree.args.defaults = [frozen(value) for value in function.__defaults__ or ()]
    keywords = function.__kwdefaults__ or {}
    tree.args.kw_defaults = [
        frozen(keywords[item.arg]) if item.arg in keywords else None
        for item in tree.args.kwonlyargs
    ]
    tree.body = [
        ast.Global(node.names) if isinstance(node, ast.Nonlocal) else node for node in tree.body
    ]
    return tree
