"""Finds the module and the source line for which an op is being called."""

import bisect
import functools
import inspect
import linecache
import re
import types
from collections.abc import Iterator, Mapping

import torch
from torch.fx import GraphModule

from harness._torch.compiler.node_notes import ORIGINAL_PLACES
from harness.graphs.notes import Place
from harness.system.origins import Origin, origin_of_file

PLACE = "place"  # The key in a node's `meta`.
NOWHERE = Place("", "", 0, "")


class Places:
    """For one run of a graph of Dynamo's, or else of Python code."""

    def __init__(self, graph: GraphModule | None = None) -> None:
        self._lines = None if graph is None else _lines_of(graph)
        self._files = {file for file, _ in self._lines or ()}
        self._ranges: dict[str, list[tuple[int, int, int | None]]] = {}
        self._paths: dict[int, str] = {}
        self._modules: list[torch.nn.Module] = []  # So that no id is used twice.
        self._of_nodes: dict[int, Place] = {}

    def here(self) -> Place:
        """In a backward pass, it is the place of the op whose gradient is computed."""
        if (node := torch._C._current_autograd_node()) is not None:
            return self._of_nodes.get(node._sequence_nr(), NOWHERE)
        place = self._in_python() if self._lines is None else self._in_graph(self._lines)
        self._of_nodes.setdefault(torch._C._autograd._get_sequence_nr() - 1, place)
        return place

    def _in_graph(self, lines: Mapping[tuple[str, int], Place]) -> Place:
        generated = (x for x in _frames() if x.f_code.co_filename in self._files)
        found = (lines.get((each.f_code.co_filename, self._line_of(each))) for each in generated)
        return next(filter(None, found), NOWHERE)

    def _line_of(self, frame: types.FrameType) -> int:
        """Returns `f_lineno`, which itself walks all of a long graph's lines each time."""
        if (file := frame.f_code.co_filename) not in self._ranges:
            self._ranges[file] = list(frame.f_code.co_lines())
        ranges = self._ranges[file]
        return ranges[bisect.bisect_right(ranges, frame.f_lasti, key=lambda x: x[0]) - 1][2] or 0

    def _in_python(self) -> Place:
        frames: list[types.FrameType] = []
        for frame in _frames():
            origin = origin_of_file(frame.f_code.co_filename)
            if origin is Origin.HARNESS and frames:
                break
            if origin.is_under_test or frame.f_code.co_name == "_call_impl":
                frames.append(frame)
        own = next((each for each in frames if each.f_code.co_name != "_call_impl"), None)
        called = (x.f_locals["self"] for x in frames if x.f_code.co_name == "_call_impl")
        if (module := next(called, None)) is not None and id(module) not in self._paths:
            self._name_modules(frames)
        file, line = (own.f_code.co_filename, own.f_lineno) if own else ("", 0)
        return Place(self._paths.get(id(module), ""), file, line, _code(file, line))

    def _name_modules(self, frames: list[types.FrameType]) -> None:
        """Calls each module as the outermost frame does, through the largest that holds it."""
        for frame in reversed(frames):
            used = {x: frame.f_globals[x] for x in frame.f_code.co_names if x in frame.f_globals}
            held = [list(_modules_in(*each)) for each in (used | dict(frame.f_locals)).items()]
            held = sorted(filter(None, held), key=len, reverse=True)
            if held and not self._paths and _holds_all(held):  # As `named_modules` calls them.
                held[0] = [(x.removeprefix(f"{held[0][0][0]}."), y) for x, y in held[0]]
            for modules in held:
                for path, module in modules:
                    self._paths.setdefault(id(module), path)
                    self._modules.append(module)


def as_written(place: Place) -> Place:
    """Returns the user's own line, if the place is in the source of a watched graph."""
    return ORIGINAL_PLACES.get(place.code, place)


def _holds_all(held: list[list[tuple[str, torch.nn.Module]]]) -> bool:
    """Returns whether the first is one model, and no list, and the others are parts of it."""
    parts = {id(module) for _, module in held[0]}
    return "." not in held[0][0][0] and all(id(x) in parts for each in held for _, x in each)


def _modules_in(name: str, value: object) -> Iterator[tuple[str, torch.nn.Module]]:
    if issubclass(type(value), torch.nn.Module):
        assert isinstance(value, torch.nn.Module)
        yield from value.named_modules(prefix="" if name == "self" else name)
    elif type(value) in (list, tuple):
        assert isinstance(value, list | tuple)
        for index, each in enumerate(value):
            if issubclass(type(each), torch.nn.Module):
                yield from each.named_modules(prefix=f"{name}.{index}")


def _frames() -> Iterator[types.FrameType]:
    frame = inspect.currentframe()
    while frame and (frame := frame.f_back):
        yield frame


@functools.lru_cache(maxsize=4096)
def _code(file: str, line: int) -> str:
    return linecache.getline(file, line).strip()


def _lines_of(root: GraphModule) -> dict[tuple[str, int], Place]:
    """Returns the place of each line of the graph's generated code."""
    if PLACE not in root.meta:
        lines = root.meta[PLACE] = {}
        for module in (each for each in root.modules() if isinstance(each, GraphModule)):
            calls = (each for each in module.graph.nodes if each.op.startswith("call"))
            places = {each.name: each.meta.get(PLACE, NOWHERE) for each in calls}
            file = type(module).forward.__code__.co_filename
            for number, text in enumerate(module.code.splitlines(), 1):
                names = (x for x in re.findall(r"(?:^|;) +(\w+) ?[=:]", text) if x in places)
                lines[file, number] = places.get(next(names, ""), NOWHERE)
    found: dict[tuple[str, int], Place] = root.meta[PLACE]
    return found
