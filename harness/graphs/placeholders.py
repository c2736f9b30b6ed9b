"""Gives a graph's inputs the user's names, in a fixed order."""

import re
from collections import Counter
from collections.abc import Sequence

from harness.graphs.notes import SizeSource
from harness.graphs.parse import Graph, Placeholder
from harness.graphs.types import SYMBOL, same_kind, scalar_expression

# A case file whose own name is taken is imported under that name, this and twelve digits.
MODULE_SUFFIX = "_harness"

_SOURCE = re.compile(r"([LG])_(.+?)_?")
_MODULE_TABLES = re.compile(r"_+(?:modules|parameters|buffers)_+")
_IMPORT = re.compile(rf"^_*import_|_*{MODULE_SUFFIX}\d{{12}}")
_ROOT = re.compile(r"\b[LG]\['([^']*)'\]")
_TABLE_ENTRY = re.compile(r"\.(?:_modules|_parameters|_buffers|__dict__)\['([^']*)'\]")
_STEP = re.compile(r"""\['([^']*)'\]|\["([^"]*)"\]|\[(-?\d+)\]|(?<!\w)(?!__)(\w+)""")
_PLAIN_WORD = re.compile(r"[a-zA-Z0-9]+(_[a-zA-Z0-9]+)*")
_WRAPPED = re.compile(r"(?P<wrapper>args_(?P<position>\d+)|kwargs|fn_self|fn)(?P<rest>_.*|)")


def user_name(dynamo_name: str, order: Sequence[str]) -> str | None:
    """The user's name for one of Dynamo's inputs, such as `self_proj_weight`; None for a size."""
    source = _SOURCE.fullmatch(dynamo_name)
    if not source:
        return None
    name = _MODULE_TABLES.sub("_", source[2])
    if source[1] == "G":
        return _IMPORT.sub("", name)
    # Under a decorator such as `torch.no_grad()`, Dynamo sees `fn(*args, **kwargs)`.
    wrapped = _WRAPPED.fullmatch(name)
    if not wrapped or _position(name, order)[0] < len(order):
        return name
    if wrapped["position"] is None:
        is_keyword = wrapped["wrapper"] == "kwargs"
        return name.removeprefix("kwargs_") if is_keyword else f"self{wrapped['rest']}"
    position = int(wrapped["position"])
    is_named = position < len(order) and order[position].isidentifier()
    return order[position] + wrapped["rest"] if is_named else name


def name_inputs(graph: Graph, dynamo: Graph | None, order: Sequence[str]) -> dict[Placeholder, str]:
    """The inputs to print, in order. Those that only pass a size are left out."""
    if dynamo and same_inputs(graph, dynamo):
        pairs = zip(graph.inputs, dynamo.inputs, strict=True)
        named = {
            item: name or source.name
            for item, source in pairs
            if (name := user_name(source.name, order)) or not _is_size(item)
        }
        return dict(sorted(named.items(), key=lambda pair: _position(pair[1], order)))
    # torch merged aliased inputs or unpacked a subclass, or this is a piece of the graph.
    tensors = [item for item in graph.inputs if not _is_size(item)]
    return {item: f"arg{index}" for index, item in enumerate(tensors)}


def unclear_sources(dynamo: Graph, order: Sequence[str]) -> dict[str, str]:
    """The source of each of Dynamo's inputs whose name could also stand for another."""
    named = {
        item.name: dynamo.sources[item.name]
        for item in dynamo.inputs
        if item.name in dynamo.sources and not SYMBOL.fullmatch(item.name)
    }
    uses = Counter(_name_of(source, order) for source in named.values())
    return {
        name: source_path(source)
        for name, source in named.items()
        if uses[_name_of(source, order)] > 1 or _loses_characters(source)
    }


def traced_order(dynamo: Graph, order: Sequence[str]) -> list[str]:
    """Dynamo's inputs and constants, from whose order that of unnamed inputs follows."""
    unclear = unclear_sources(dynamo, order)
    inputs = (unclear.get(item.name) or user_name(item.name, order) for item in dynamo.inputs)
    return list(filter(None, [*inputs, *(node.constant for node in dynamo.nodes)]))


def size_origins(dynamo: Graph, order: Sequence[str]) -> dict[str, str]:
    """Where each size symbol is read from, as in `x.size(0)`, in the order of the arguments."""

    def ranked(source: SizeSource) -> tuple[tuple[int, str], str]:
        name = _name_of(source.input, order)
        spelled = source_path(source.input) if _loses_characters(source.input) else name
        return _position(name, order), spelled + source.query

    found = [(min(map(ranked, each)), symbol) for symbol, each in dynamo.sizes.items() if each]
    return {symbol: text for (_, text), symbol in sorted(found)}


def _name_of(source: str, order: Sequence[str]) -> str:
    """The name of the input that Dynamo would make of a source such as `L['x'][0]`."""
    start = found.start() if (found := _ROOT.search(source)) else 0
    name = re.sub(r"[^a-zA-Z0-9]+", "_", source[start:])
    return user_name(name, order) or name


def source_path(source: str) -> str:
    """A source as the user would write it."""
    path = _TABLE_ENTRY.sub(r".\1", _ROOT.sub(r"\1", source))
    return _IMPORT.sub("", path)


def _loses_characters(source: str) -> bool:
    """Whether it has a key or an attribute that is no plain word, as `[-1]` and `._cache` are."""
    steps = _STEP.findall(source_path(source))
    return not all(_PLAIN_WORD.fullmatch("".join(each)) for each in steps)


def _is_size(item: Placeholder) -> bool:
    return scalar_expression(item.type) is not None


def same_inputs(graph: Graph, dynamo: Graph) -> bool:
    return len(graph.inputs) == len(dynamo.inputs) and all(
        same_kind(one.type, other.type)
        for one, other in zip(graph.inputs, dynamo.inputs, strict=True)
    )


def _position(name: str, order: Sequence[str]) -> tuple[int, str]:
    owners = [argument for argument in order if f"{name}_".startswith(f"{argument}_")]
    index = order.index(max(owners, key=len)) if owners else len(order)
    return index, re.sub(r"\d+", lambda digits: digits[0].zfill(9), name)
