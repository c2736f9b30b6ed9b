"""Judges the expectations that count what graphs call: `calls`, `matches` and `pieces`."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Sequence

from harness._torch.ops.library import find_overloads, is_custom
from harness.checks.expectations import Callee, Calls, Matches, Pieces
from harness.graphs.canonical import NAMESPACE_SUFFIX, display_op_name, stable_op_name
from harness.graphs.compilation import Compilation
from harness.graphs.parse import Node
from harness.model.report import count, finding
from harness.model.stages import BACKWARD_STAGES, PASS_STAGES

_SHOWN = 12
_REASONS_SHOWN = 4
_NO_PASS = (
    "no pass of yours ran. Install one through inductor_config, as post_grad_custom_post_pass, "
    "or through the backend's config_patches."
)

# The compiles that one call caused: one, or with graph breaks several.
Group = Sequence[Compilation]


def judge_calls(expected: Calls, group: Group) -> str | None:
    callee, at = expected.callee, expected.at
    title = f"calls({_title(callee)}, {expected.n}{f', at={at!r}' if at else ''})"
    if _is_missing(callee):
        return f"{title}: there is no such op"  # A typo must not pass as zero calls.
    graphs = [graph for each in group for graph in each.counted_graphs(at)]
    if not graphs:
        return f"{title}: {_why_no_graph(at)}"
    nodes = [node for graph in graphs for node in graph.all_nodes()]
    found = sum(_is_call_of(callee, node) for node in nodes)
    if not expected.n and at in (None, "after_pass", "post_grad") and _is_decomposed(callee, group):
        return finding(
            f"{title}: torch takes it apart before your pass runs, so this would always hold",
            [f"Count one of its parts. The pass gets: {_tally(_nodes(group, 'before_pass'))}"],
        )
    if found == expected.n:
        return None
    is_passed = at in (None, "after_pass", "post_grad")
    hints = list(_what_passes_did(group)) if is_passed else []
    if at == "rewritten" and not any(at in each.logs for each in group):
        hints.append("The backend left Dynamo's graph as it was.")
    return finding(
        f"{title}: the {at or group[0].final_stage} graph calls it {count(found, 'time')}",
        [f"It calls: {_tally(nodes)}", *hints],
    )


def judge_matches(expected: Matches, group: Group) -> str | None:
    runs = [run for each in group for run in each.passes]
    if not runs:
        return f"matches({expected.n}): {_NO_PASS}"
    found = sum(run.matches for run in runs)
    if found == expected.n:
        return None
    hints = list(_what_passes_did(group)) if found < expected.n else []
    if not found and any(run.before != run.after for run in runs):
        hints.append("The pass changed the graph without the pattern matcher: count with `calls`.")
    return finding(f"matches({expected.n}): your patterns matched {count(found, 'time')}", hints)


def judge_pieces(expected: Pieces, group: Group) -> str | None:
    title = f"pieces({expected.n})"
    for callee in filter(_is_missing, expected.outside or ()):
        return f"{title}: there is no such op as {_title(callee)}"
    outer = [graph for each in group for graph in each.counted_graphs("rewritten")]
    nodes = [node for graph in outer for node in graph.nodes]
    found = sum(bool(node.submodule) for node in nodes)
    outside = [node for node in nodes if node.function and not node.submodule]
    problems = [] if found == expected.n else [f"the backend made {count(found, 'piece')}"]
    if expected.outside is not None:
        wanted = expected.outside
        if extra := [node for node in outside if not any(_is_call_of(c, node) for c in wanted)]:
            problems.append(f"it left {_tally(extra)} outside")
        if lost := [c for c in wanted if not any(_is_call_of(c, node) for node in outside)]:
            problems.append(f"it did not leave {', '.join(map(_title, lost))} outside")
    if not problems:
        return None
    return finding(f"{title}: {'; '.join(problems)}", [f"Outside the pieces: {_tally(outside)}"])


def _nodes(group: Group, stage: str) -> list[Node]:
    graphs = (graph for each in group for graph in each.counted_graphs(stage))
    return [node for graph in graphs for node in graph.all_nodes()]


def _is_decomposed(callee: Callee, group: Group) -> bool:
    def has_it(stage: str) -> bool:
        return any(node.function == callee.bare_name for node in _nodes(group, stage))

    is_passed = any(each.passes for each in group)
    return is_passed and has_it("rewritten") and not (has_it("before_pass") or has_it("aot"))


def _title(callee: Callee) -> str:
    return display_op_name(callee.name)


def _is_missing(callee: Callee) -> bool:
    renamed = callee.name.replace(".", f"{NAMESPACE_SUFFIX}2.", 1)
    return callee.is_op and not (find_overloads(callee.name) or find_overloads(renamed))


def _is_call_of(callee: Callee, node: Node) -> bool:
    if callee.is_op:
        op = stable_op_name(node.op) if callee.by_name else node.op
        return f"{op}.".startswith(f"{callee.name}.")
    # A function also stands for the method and the built-in op of its name.
    is_users = node.submodule or (node.op and is_custom(node.op.partition(".")[0]))
    return not is_users and node.function == callee.name


def _tally(nodes: Iterable[Node]) -> str:
    names = (node.kernel or display_op_name(node.op) or node.function for node in nodes)
    tally = collections.Counter(filter(None, names)).most_common()
    listed = [f"{name} ({number})" for name, number in tally[:_SHOWN]]
    return ", ".join([*listed, *(["..."] if len(tally) > _SHOWN else [])]) or "nothing"


def _why_no_graph(stage: str | None) -> str:
    if stage in PASS_STAGES:
        return _NO_PASS
    cause = ", or no result requires grad" if stage in BACKWARD_STAGES else ""
    return f"there is no {stage} graph: this mode's backend makes none{cause}"


def _what_passes_did(group: Group) -> Iterator[str]:
    for compilation in group:
        for run, graph in zip(compilation.passes, compilation.graphs("before_pass"), strict=True):
            for reason in run.misses[:_REASONS_SHOWN]:
                yield f"In {run.setting}, {reason}."
            if run.before == run.after and not run.misses:
                wrappers = sorted({f"`{node.wrapper}`" for node in graph.nodes if node.wrapper})
                through = f" Here, ops that write are called through {' and '.join(wrappers)}."
                yield f"{run.setting} changed nothing.{through if wrappers else ''}"
