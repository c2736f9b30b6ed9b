"""`Exported`: a function as its exported programs, which are made as its calls need them."""

import io
import re
import tempfile
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram

from harness._torch import exporting
from harness._torch.compiler.capture import active_capture
from harness._torch.compiler.capture import exporting as unlogged
from harness._torch.generators import generators_restored
from harness._torch.pytree import leaves_by_path, tree_flatten, tree_unflatten
from harness._torch.tensors import is_marked_dynamic, is_plain
from harness.capture.captured import captured_variables, owner_of
from harness.capture.restoring import Undo
from harness.compare.leaves import address, summary, walk
from harness.model.errors import NotApplicableError, first_line
from harness.model.raising import harness_code
from harness.runners.export_steps import ANY_SIZE, DECOMPOSE, PACKAGE, RELOAD
from harness.runners.runner import Function, Settings

_Tensors = dict[str, torch.Tensor]


class _Flat(torch.nn.Module):
    """The function, from tensors to tensors. All other arguments and results are constants."""

    def __init__(self, function: Function, leaves: list[Any], layout: Any) -> None:
        super().__init__()
        # As submodules, their weights are the program's. Else export would take them for constants.
        roots = {"self": owner_of(function), "args": leaves}
        roots |= {each.name: each.get() for each in captured_variables(function)}
        found: dict[int, str] = {}
        for name, root in roots.items():
            for path, value in walk(root, name):
                if isinstance(value, torch.nn.Module) and id(value) not in found:
                    self.add_module(f"{_identifier(path)}_{len(found)}_", value)
                    found |= dict.fromkeys(map(id, value.modules()), path)
        constants = [None if isinstance(each, torch.Tensor) else [each] for each in leaves]
        result: list[Any] = []  # Its constants and layout, once it has been traced.

        def run(tensors: Sequence[torch.Tensor]) -> list[Any]:
            rest = iter(tensors)
            args, kwargs = tree_unflatten([x[0] if x else next(rest) for x in constants], layout)
            values, shape = tree_flatten(function(*args, **kwargs))
            _refuse_opaque(values, "returns")
            result[:] = [None if exporting.is_traced(x) else [x] for x in values], shape
            return list(filter(exporting.is_traced, values))

        def rebuild(outputs: Sequence[object]) -> object:
            rest = iter(outputs)
            return tree_unflatten([x[0] if x else next(rest) for x in result[0]], result[1])

        self.run, self.rebuild = run, rebuild

    def forward(self, *tensors: torch.Tensor) -> tuple[Any, ...]:
        return tuple(self.run(tensors)) or (None,)  # A program with no result cannot be saved.


@dataclass
class _ExportedFunction:
    signature: object  # What is no size or stride: the layout, constants, dtypes and aliasing.
    fits: Callable[[Sequence[torch.Tensor]], bool]
    run: Function
    rebuild: Callable[[Sequence[object]], object]
    state: _Tensors  # The case's own, by the program's names.
    copies: _Tensors  # What the program has in their place.
    is_packaged: bool
    calls: int = 0

    def _stale(self) -> list[str]:
        return [name for name, x in self.copies.items() if not _same(x, self.state[name])]

    @property
    def is_outdated(self) -> bool:
        """Whether weights have been loaded since. A package may have folded them into its code."""
        return self.is_packaged and bool(self._stale())

    def __call__(self, tensors: Sequence[torch.Tensor]) -> object:
        if self.is_packaged:
            return self.rebuild(self.run(*tensors))
        # The first call has the weights that were loaded with the program.
        for name in self._stale() if self.calls else ():
            self.copies[name].data.copy_(self.state[name])
        self.calls += 1
        result = self.rebuild(self.run(*tensors))
        for name in self._stale():
            self.state[name].data.copy_(self.copies[name])
        return result


@dataclass
class Exported:
    function: Function
    settings: Settings
    steps: Sequence[str]
    _programs: list[_ExportedFunction] = field(default_factory=list)

    def __call__(self, *args: object, **kwargs: object) -> object:
        leaves, layout = tree_flatten((args, kwargs))
        _refuse_opaque([x for x in leaves if not isinstance(x, torch.nn.Module)], "takes")
        tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
        signature = layout, list(map(_kind, leaves)), _sharing(tensors)
        for each in self._programs:
            fits = each.signature == signature and (ANY_SIZE in self.steps or each.fits(tensors))
            if fits and not each.is_outdated:
                with self._after_tracing():
                    return each(tensors)
        named = {**dict(zip(self.settings.inputs.order, args, strict=False)), **kwargs}
        paths = {id(x): p for n, each in named.items() for p, x in leaves_by_path(each, n).items()}
        names = [paths.get(id(each), f"args_{at}") for at, each in enumerate(tensors)]
        with generators_restored(), warnings.catch_warnings():
            # torch warns of its own use of pytrees each time that it copies a program.
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
            flat = _Flat(self.function, leaves, layout)
            self._programs.append(self._build(flat, tensors, names, signature))
        with self._after_tracing():
            return self._programs[-1](tensors)

    def _after_tracing(self) -> AbstractContextManager[object]:
        """A decomposed program has autocast's casts in its graph, and must not get them twice."""
        if DECOMPOSE not in self.steps:
            return nullcontext()
        return torch.autocast("cuda" if torch.is_autocast_enabled("cuda") else "cpu", enabled=False)

    def _build(
        self, flat: _Flat, tensors: list[torch.Tensor], names: list[str], signature: object
    ) -> _ExportedFunction:
        with unlogged():
            program = traced = self._trace(flat, tensors)
            fits, state = exporting.guards_of(program), _state_of(program)
            if RELOAD in self.steps:
                torch.export.save(program, file := io.BytesIO())
                program = torch.export.load(io.BytesIO(file.getvalue()))
            if DECOMPOSE in self.steps:
                program = program.run_decompositions()
        _announce(program, names)
        copies = {name: each for name, each in _state_of(program).items() if name in state}
        if PACKAGE not in self.steps:
            with unlogged():
                return _ExportedFunction(
                    signature, fits, program.module(), flat.rebuild, state, copies, False
                )
        written = set(program.graph_signature.buffers_to_mutate.values())
        with tempfile.TemporaryDirectory() as folder:
            # It gets what torch.export returns, as from a user. The package writes the case's own
            # buffers, so that they can be compared.
            model = exporting.packaged(traced, folder, {name: state[name] for name in written})
        copies = {name: each for name, each in copies.items() if name not in written}
        return _ExportedFunction(signature, fits, model, flat.rebuild, state, copies, True)

    def _trace(self, flat: _Flat, tensors: list[torch.Tensor]) -> ExportedProgram:
        shapes = None
        if self.settings.mode.dynamic and tensors:
            marked = any(map(is_marked_dynamic, tensors))
            shapes = (tuple(exporting.dynamic_dimensions(each, marked) for each in tensors),)
        # Tracing runs the function's Python once, on fake tensors, which must not stay behind.
        with Undo() as undo:
            with harness_code():
                undo.save_all(owner_of(self.function), captured_variables(self.function))
            try:
                program = torch.export.export(flat, tuple(tensors), dynamic_shapes=shapes)
            except Exception as error:
                if self.settings.allows_graph_breaks and not isinstance(error, NotApplicableError):
                    why = f"The case has graph breaks, and cannot be exported: {first_line(error)}"
                    raise NotApplicableError(why) from None
                raise
        if exporting.launches_triton(program):
            if RELOAD in self.steps:
                raise NotApplicableError(
                    "torch cannot save a program that launches a Triton kernel."
                )
            if PACKAGE in self.steps and not any(each.is_cuda for each in tensors):
                raise NotApplicableError("To package a Triton kernel, AOTInductor needs a GPU.")
        return program


def _announce(program: ExportedProgram, arguments: list[str]) -> None:
    signature = program.graph_signature
    names = dict(zip(map(str, signature.user_inputs), arguments, strict=True))
    for each in signature.input_specs:
        if each.target:
            names[each.arg.name] = re.sub(r"_\d+_(?=\.)", "", each.target, count=1)
    names = {node: _identifier(name) for node, name in names.items()}
    active_capture().add_export(program.graph_module, names, list(map(str, signature.user_inputs)))


def _identifier(path: str) -> str:
    return re.sub(r"\W+", "_", path).strip("_")


def _state_of(program: ExportedProgram) -> _Tensors:
    found = {**program.state_dict, **program.constants}
    return {name: x for name, x in found.items() if isinstance(x, torch.Tensor) and is_plain(x)}


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return torch.equal(
        *(x.detach().reshape(-1).contiguous().view(torch.uint8) for x in (one, other))
    )


def _kind(leaf: object) -> object:
    if isinstance(leaf, torch.Tensor):
        return type(leaf), leaf.dtype, leaf.device, leaf.dim()
    if isinstance(leaf, torch.nn.Module):
        return leaf
    return type(leaf), [summary(each) for _, each in walk(leaf, "")]


def _sharing(tensors: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
    """For each tensor, the first in its storage and the distance from that one."""
    places = [address(each) or -at for at, each in enumerate(tensors, 1)]
    firsts = map(places.index, places)
    return [
        (first, 0 if first == at else tensors[at].data_ptr() - tensors[first].data_ptr())
        for at, first in enumerate(firsts)
    ]


def _refuse_opaque(leaves: Sequence[object], verb: str) -> None:
    for leaf in (each for each in leaves if not isinstance(each, torch.Tensor)):
        if any(isinstance(value, torch.Tensor) for _, value in walk(leaf, "")):
            raise NotApplicableError(
                f"The case {verb} tensors inside a {type(leaf).__name__}, which torch.export "
                "cannot take apart. Register the class as a pytree node."
            )
