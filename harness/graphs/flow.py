"""Which values of a graph are the same memory."""

import ast

from harness.graphs.parse import Graph, Node

VIEWS = {
    *("alias", "as_strided", "chunk", "detach", "diagonal", "expand", "lift_fresh", "narrow"),
    *("permute", "reshape", "select", "slice", "split", "split_with_sizes", "squeeze", "t"),
    *("transpose", "unbind", "unfold", "unsqueeze", "view", "view_as_complex", "view_as_real"),
    *("view_of", "broadcast_in_dim", "_conj", "_neg_view", "_reshape_alias", "_unsafe_view"),
    "_unsafe_split",
}


def builtin_name(node: Node) -> str:
    """The built-in op's bare name, as `copy_` for `aten.copy_.default`; else empty."""
    namespace, _, rest = node.target.partition(".")
    return rest.partition(".")[0] if namespace in ("aten", "prims") else ""


def is_view(node: Node) -> bool:
    return builtin_name(node) in VIEWS


def argument_name(node: Node, position: int) -> str:
    argument = node.args[position] if position < len(node.args) else None
    return argument.id if isinstance(argument, ast.Name) else ""


def memory_owners(graph: Graph) -> dict[str, str]:
    """For each value, the input or node that allocated its memory."""
    owners = {item.name: item.name for item in graph.inputs}
    for node in graph.nodes:
        source = ""
        if is_view(node) or builtin_name(node).endswith("_"):
            source = argument_name(node, 0)
        elif isinstance(node.value, ast.Subscript) and isinstance(node.value.value, ast.Name):
            source = node.value.value.id
        owners[node.name] = owners.get(source, node.name) if source else node.name
    return owners


def copies_written_back(graph: Graph) -> set[str]:
    """The clones that are copied back into the memory they were taken from."""
    owners = memory_owners(graph)
    origins: dict[str, str] = {}  # A scatter's result is the next version of its first argument.
    clones: dict[str, str] = {}
    found = set()
    for node in graph.nodes:
        name = builtin_name(node)
        owner = owners.get(argument_name(node, 0), "")
        origin = origins.get(owner, owner)
        if name == "clone":
            origins[node.name] = clones[node.name] = origin
        elif name in ("copy", "copy_") or name.endswith("_scatter"):
            origins[node.name] = origin
            source = owners.get(argument_name(node, 1), "")
            if source != owner and clones.get(source) == origin:
                found.add(source)
    return found
