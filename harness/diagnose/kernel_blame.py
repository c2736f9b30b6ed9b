"""Blames an op for what its kernel does behind its schema, if curbing that mends the cell."""

import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from harness._torch.generators import generators_restored
from harness._torch.isolation import seed
from harness._torch.ops.interception import Args, Kwargs
from harness._torch.ops.kernels import AroundKernel, Run, around_kernels
from harness._torch.ops.library import Op, by_name, schema_of
from harness._torch.pytree import tree_map
from harness.capture.backward import Under
from harness.checks.side_effects import COPY, EFFECT, TAG
from harness.checks.verdict import CellResult
from harness.engine.cell import Cell
from harness.graphs.canonical import display_op_name
from harness.runners.runner import Suspect

OP = "op"  # The stage.


def blame_kernel(
    cell: Cell, failed: CellResult, is_right: Callable[[Under], bool]
) -> Suspect | None:
    """`is_right` runs the cell again, on both sides, in the context that it is given."""
    state = cell.scenario.state
    if dropped := next(
        (each.op for each in failed.miscompiles if each.op and each.code == EFFECT), ""
    ):
        reason = "The compiler cannot know of an effect that the op does not declare."
        return Suspect(OP, f"your op {dropped}", [reason], (), False, dropped)
    trials: list[tuple[Collection[Op], AroundKernel, str, str]] = [
        (
            state.untagged_random,
            _same_draws,
            "draws random numbers, and has no tag that says so",
            TAG,
        ),
        (
            state.retained_args,
            functools.partial(_on_copies, state.retained_args),
            "keeps an argument",
            COPY,
        ),
    ]
    for ops, curb, what, remedy in trials:
        if not (
            cell.consensus.any(ops) and is_right(functools.partial(around_kernels, list(ops), curb))
        ):
            continue
        names = ", ".join(_names(ops))
        lines = [f"Its kernel {what}. With that ruled out, the mode is right.", f"remedy: {remedy}"]
        return Suspect(OP, f"your op {names}", lines, (), False, names)
    return None


def _names(ops: Iterable[Op]) -> list[str]:
    return sorted(display_op_name(op.name()) for op in ops)


def _same_draws(op: Op, run: Run, args: Args, kwargs: Kwargs) -> Any:
    """Makes the op the pure function that the compiler takes it for."""
    with generators_restored():
        seed(0)
        return run(args, kwargs)


def _on_copies(kept: dict[Op, set[str]], op: Op, run: Run, args: Args, kwargs: Kwargs) -> Any:
    schema, values = schema_of(op), by_name(op, args, kwargs)
    for name in (kept[op] - set(schema.mutated)) & values.keys():
        values[name] = tree_map(
            lambda x: x.clone() if isinstance(x, torch.Tensor) else x, values[name]
        )
    return run(*schema.arrange(values))
