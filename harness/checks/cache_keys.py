"""The pieces of a case that the key of torch's caches leaves out, so that an edit goes unseen."""

from collections.abc import Iterator, Sequence

from harness._torch.compiler.caches import hashes_source, key_tag
from harness._torch.ops.definitions import has_backward_formula
from harness._torch.ops.library import Op, find_overloads, is_composite, is_custom, schema_of
from harness.engine.cell import Cell
from harness.graphs.canonical import display_op_name
from harness.graphs.compilation import Compilation
from harness.model.unchecked import Unchecked

_TAG = "put a hash of that source into torch.compiler.config.cache_key_tag"
_UUID = "give it a uuid() that hashes its source, as a CustomGraphPass with get_hash_for_files"


def blind_spots(
    cell: Cell, cold: Sequence[Compilation], warm: Sequence[Compilation]
) -> Iterator[Unchecked]:
    """What ran in the first process's compiles, and was skipped in the second one's."""
    if key_tag() or not any(each.is_cached for each in warm):
        return
    is_untraced = any(each.is_untraced for each in warm)
    has_backward = any("aot_backward" in each.logs for each in cold)
    for op in _custom_ops(cold):
        is_inlined = is_composite(op)
        pieces = {
            "fake kernel": not (is_inlined or schema_of(op).returns_nothing),
            "backward formula": is_untraced and has_backward and has_backward_formula(op),
            "Python kernel, which torch traces into,": is_untraced and is_inlined,
        }
        if hidden := [name for name, is_hidden in pieces.items() if is_hidden]:
            yield _entry(f"the {' or '.join(hidden)} of {display_op_name(op.name())}", _TAG)
    for setting in sorted(_passes_run(cold) - _passes_run(warm)):
        held = cell.spec.passes.get(setting, [])
        if not (held and all(map(hashes_source, held))):
            yield _entry(f"the pass in {setting}", f"{_UUID}, or {_TAG}")


def _entry(piece: str, remedy: str) -> Unchecked:
    text = (
        f"An edit to {piece} will not reach a process with a warm cache, whose key leaves it out."
    )
    return Unchecked("cache_key", f"{text} To add it, {remedy}.")


def _custom_ops(compilations: Sequence[Compilation]) -> list[Op]:
    names = {
        node.op
        for each in compilations
        for stage in each.logs
        for graph in each.graphs(stage)
        for node in graph.all_nodes()
        if node.op
    }
    ops = (op for name in sorted(names) for op in find_overloads(name) if is_custom(op))
    return list(dict.fromkeys(ops))


def _passes_run(compilations: Sequence[Compilation]) -> set[str]:
    return {run.setting for each in compilations for run in each.passes}
