"""Holds an expectation against the compiles of a cell."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from harness.api.options import Spec
from harness.checks.compiling import judge_compiles, judge_counter
from harness.checks.counting import Group, judge_calls, judge_matches, judge_pieces
from harness.checks.differences import call_label
from harness.checks.expectations import Calls, Compiles, Counter, Expectation, Matches, Pieces
from harness.graphs.compilation import Compilation
from harness.model.modes import Mode


def judge(
    expected: Expectation, compilations: Sequence[Compilation], spec: Spec, mode: Mode
) -> str | None:
    """What is wrong, if anything. `no_copies` needs runs of its own, and is judged elsewhere."""
    groups = [list(each) for _, each in itertools.groupby(compilations, lambda each: each.call)]
    if isinstance(expected, Compiles):
        return judge_compiles(expected, groups, spec, mode)
    latest: dict[int, Compilation] = {}
    for group in groups:
        # With graph breaks, a later call may compile only some of the parts again.
        latest |= {each.frame: each for each in group}
        if problem := _judge_group(expected, list(latest.values()), spec):
            label = call_label(spec, mode, group[0].call)
            return problem + (f"\n  That is the graph compiled{label}." if label else "")
    return None


def _judge_group(expected: Expectation, group: Group, spec: Spec) -> str | None:
    match expected:
        case Calls():
            return judge_calls(expected, group)
        case Matches():
            return judge_matches(expected, group)
        case Pieces():
            return judge_pieces(expected, group)
        case Counter():
            return judge_counter(expected, group, spec)
    return None
