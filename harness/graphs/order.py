"""Fixes the order of the statements whose order means nothing, and varies between versions."""

import ast

from harness.graphs.flow import argument_name, builtin_name, is_view, memory_owners
from harness.graphs.parse import Graph, Node, names_in
from harness.graphs.types import scalar_expression


def ordered_nodes(graph: Graph, inputs: list[str]) -> list[Node]:
    """The nodes in canonical order. `inputs` are the input names, as they are printed."""
    positions = {name: index for index, name in enumerate(inputs)}
    return _sizes_at_first_use(_sorted_write_backs(graph, positions), graph.result)


def computes_size(node: Node) -> bool:
    """Whether the node is arithmetic on sizes, which reads no tensor's data."""
    if scalar_expression(node.type) is None or isinstance(node.value, ast.Subscript):
        return False
    if not isinstance(node.value, ast.Call):
        return True
    function = ast.unparse(node.value.func)
    return builtin_name(node).startswith("sym_") or function.startswith(("torch.sym_", "math."))


def _sizes_at_first_use(nodes: list[Node], result: ast.expr) -> list[Node]:
    # A view that is taken only to ask for its offset or size moves with the question.
    needed = set(names_in(result))
    asked: set[str] = set()
    movable: dict[str, Node] = {}
    for node in reversed(nodes):
        only_asked = node.name in asked and node.name not in needed
        is_used = node.name in asked or node.name in needed
        if is_used and (computes_size(node) or (only_asked and is_view(node))):
            movable[node.name] = node
        (asked if node.name in movable else needed).update(node.reads)

    fixed = [node for node in nodes if node.name not in movable]
    ordered = []
    end = Node("", "", result)
    for user in [*fixed, end]:
        pending = [(user, iter(user.reads))]
        while pending:
            waiting = next((name for name in pending[-1][1] if name in movable), None)
            if waiting:
                node = movable.pop(waiting)
                pending.append((node, iter(node.reads)))
            else:
                ordered.append(pending.pop()[0])
    return ordered[:-1]


def _sorted_write_backs(graph: Graph, inputs: dict[str, int]) -> list[Node]:
    """Orders the final `copy_`s into inputs as the inputs are, unless their order matters."""
    start = len(graph.nodes)
    while start and _writes_back(graph.nodes[start - 1], inputs):
        start -= 1
    tail = graph.nodes[start:]
    owners = memory_owners(graph)
    targets = {argument_name(node, 0) for node in tail}
    results = {node.name for node in tail}
    independent = len(targets) == len(tail) and not any(
        name in results or (owners.get(name) in targets and owners[name] != argument_name(node, 0))
        for node in tail
        for name in node.reads
    )
    if independent:
        tail.sort(key=lambda node: inputs[argument_name(node, 0)])
    return graph.nodes[:start] + tail


def _writes_back(node: Node, inputs: dict[str, int]) -> bool:
    return builtin_name(node) == "copy_" and argument_name(node, 0) in inputs
