"""Prints how many times as long a 10,000-node graph takes to print and diff as a 1,000-node one."""

import time

from harness.graphs.canonical import GraphSignature, canonical
from harness.graphs.diff.edits import changes_between, compared
from harness.graphs.diff.rows import side_by_side
from harness.graphs.parse import parse_graph
from harness.system.heap import collecting_only_new_objects

TYPE = '"f32[s3, 8][8, 1]cpu"'


def log(nodes, changed):
    """Repeated layers, each with a weight, as in a model. Every tenth may have another op."""
    layers = nodes // 4
    weights = "".join(f", w{n}: {TYPE}" for n in range(layers))
    lines = []
    for n in range(layers):
        op = "cos" if changed and n % 10 == 0 else "sin"
        lines += [
            f"a{n}: {TYPE} = torch.ops.aten.mul.Tensor(x{n}, w{n})",
            f"b{n}: {TYPE} = torch.ops.aten.{op}.default(a{n});  a{n} = None",
            f"c{n}: {TYPE} = torch.ops.aten.relu.default(b{n})",
            f"x{n + 1}: {TYPE} = torch.ops.aten.add.Tensor(c{n}, x{n})",
        ]
    head = f"class <lambda>(torch.nn.Module):\n    def forward(self, x0: {TYPE}{weights}):"
    return "\n        ".join([head, *lines, f"return (x{layers},)"])


def seconds(nodes):
    logs = log(nodes, False), log(nodes, True)
    compared.cache_clear()
    start = time.process_time()
    with collecting_only_new_objects():  # As in a cell.
        before, after = (canonical(parse_graph(each), GraphSignature("f")) for each in logs)
        (change,) = changes_between({"aot": before}, {"aot": after})
        assert len(change.edits) == 1 and side_by_side(before, after)
    return time.process_time() - start


small, large = zip(*((seconds(1_000), seconds(10_000)) for _ in range(7)), strict=True)
print(sum(large) / sum(small))
