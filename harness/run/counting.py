"""Judges `calls(op, n)`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from harness._torch.library import find_overloads
from harness.declare.expectations import Calls
from harness.graphs.canonical import NAMESPACE_SUFFIX, display_op_name, stable_op_name
from harness.graphs.compilation import Compilation
from harness.report import count, finding

_SHOWN = 12


def judge_calls(expected: Calls, compilations: Sequence[Compilation]) -> str | None:
    title = f"calls({display_op_name(expected.op)}, {expected.n})"
    renamed = expected.op.replace(".", f"{NAMESPACE_SUFFIX}2.", 1)
    if not (find_overloads(expected.op) or find_overloads(renamed)):
        return f"{title}: there is no such op"  # A typo must not pass as zero calls.
    for compilation in compilations:
        ops = [node.op for graph in compilation.final_graphs for node in graph.all_nodes()]
        ops = [stable_op_name(op) if expected.by_name else op for op in ops if op]
        found = sum(f"{op}.".startswith(f"{expected.op}.") for op in ops)
        if found != expected.n:
            tally = Counter(map(display_op_name, ops)).most_common()
            listed = [f"{name} ({number})" for name, number in tally[:_SHOWN]]
            listed += ["..."] if len(tally) > _SHOWN else []
            return finding(
                f"{title}: the {compilation.stages[-1]} graph calls it {count(found, 'time')}",
                [f"It calls: {', '.join(listed) or 'nothing'}"],
            )
    return None
