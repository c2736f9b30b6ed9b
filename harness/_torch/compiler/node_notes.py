"""Reads from a live graph what its log leaves out: source lines, constants, sources of sizes."""

import ctypes
import functools
import hashlib
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor

from harness._torch.ops.interception import unobserved
from harness.graphs.notes import Notes, Place, SizeSource
from harness.system.origins import origin_of_file

_SPELLED_OUT = 16  # The most elements of a constant that are printed.
_SHORT = 8  # A number of so few characters is printed exactly.
_FRAME = re.compile(r'^ *File "(.+)", line (\d+), in .*(?:\n {4}(.*))?', re.MULTILINE)
_QUERY = re.compile(r"(.*?)(?:\.(size|stride|storage_offset)\(\)(?:\[(\d+)\])?)?")
# In a process that traces a graph's source: where each of its lines has come from, by its text.
ORIGINAL_PLACES: dict[str, Place] = {}


def notes_on(module: torch.fx.GraphModule) -> Notes:
    notes = Notes()
    for node in module.graph.nodes:
        if (place := place_of(node)).file:
            notes.places[node.name] = place
        if source := getattr(node.meta.get("grapharg"), "source", None):
            notes.sources[node.target] = _spelled(source)
        # Frozen parameters are the model's weights, which are no part of its program.
        if node.op == "get_attr" and not node.target.startswith("_frozen_param"):
            value = functools.reduce(getattr, node.target.split("."), module)
            if text := _constant(value):
                notes.constants[node.name] = text
    for name, child in module.named_children():
        if isinstance(child, torch.fx.GraphModule):
            notes.subgraphs[name] = notes_on(child)
    return notes


def places_in_model(graph: torch.fx.Graph) -> dict[str, Place]:
    """Returns each node's place. If one model holds all modules, their paths start from it."""
    places = {each.name: place_of(each) for each in graph.nodes}
    stacks = (each.meta.get("nn_module_stack") for each in graph.nodes)
    roots = {str(next(iter(each.values()))[0]) for each in stacks if each}
    if len(roots) == 1 and re.fullmatch(r"[LG]\['\w+'\]", root := roots.pop()):
        prefix = _place(root, "").module + "."
        return {n: replace(x, module=x.module.removeprefix(prefix)) for n, x in places.items()}
    return places


def place_of(node: torch.fx.Node) -> Place:
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    path = next((str(each[0]) for each in reversed(stack.values())), "")
    return _place(path, node.stack_trace or "")


@functools.lru_cache(maxsize=4096)
def _place(module: str, stack_trace: str) -> Place:
    """The innermost frame that is not torch's, if there is one."""
    # From `L['self']._modules['layers'][0].mlp` and the like.
    words = re.findall(r"\w+", re.sub(r"\bgetattr\(|\b[LG]\[|\._modules\b", " ", module))
    # A decorator's wrapper has the model as the first of its `args`.
    start = 2 if words[:2] == ["args", "0"] else words[:1] == ["self"]
    path = ".".join(words[start:])
    for file, line, code in reversed(_FRAME.findall(stack_trace)):
        if original := ORIGINAL_PLACES.get(code.strip()):
            return original
        if origin_of_file(file).is_under_test:
            return Place(path, file, int(line), code.strip())
    return Place(path, "", 0, "")


def _constant(value: object) -> str:
    if isinstance(value, FakeTensor):
        value = value.constant
    if type(value) is not torch.Tensor or value.is_meta or value.is_mkldnn or value.is_nested:
        return ""
    with unobserved():
        plain = value.dequantize() if value.is_quantized else value.detach().to_dense()
        plain = plain.cpu().resolve_conj().resolve_neg().contiguous()
        if 0 < plain.numel() <= _SPELLED_OUT:
            with suppress(RuntimeError):  # A packed dtype has no Python numbers.
                return f"tensor({_shortest(plain)}, dtype={value.dtype})"
        digest = hashlib.sha256(ctypes.string_at(plain.data_ptr(), plain.nbytes)).hexdigest()
        return f"tensor(size={list(value.shape)}, dtype={value.dtype}, sha256={digest[:16]!r})"


def _shortest(tensor: torch.Tensor) -> str:
    """The elements, each with the fewest digits that give it back in its dtype."""

    def short(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(short, value))
        if not isinstance(value, float) or len(repr(value)) <= _SHORT:
            return value
        near = (float(f"{value:.{digits}g}") for digits in range(1, 18))
        return next((each for each in near if tensor.new_tensor(each).item() == value), value)

    return repr(short(tensor.tolist()))


def size_sources() -> dict[str, list[SizeSource]]:
    """For each size symbol of the compile that is going on, all that it is read from."""
    context = TracingContext.try_get()
    shapes = context.fake_mode.shape_env if context and context.fake_mode else None
    found: dict[str, list[SizeSource]] = {}
    for symbol, sources in shapes.var_to_sources.items() if shapes else ():
        assert shapes
        # Symbols that proved equal stand under one of their names.
        for name in {str(symbol), str(shapes.replacements.get(symbol, symbol))}:
            found.setdefault(name, []).extend(map(_size_source, sources))
    return found


def _size_source(source: Any) -> SizeSource:
    match = _QUERY.fullmatch(_spelled(source))
    assert match
    root, kind, dimension = match.groups("")
    return SizeSource(root, f".{kind}({dimension})" if kind else "")


def _spelled(source: Any) -> str:
    return str(source.name() if callable(source.name) else source.name)
