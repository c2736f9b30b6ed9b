"""Judges what is expected of compiling itself: `counter`, `compiles` and `graph_breaks`."""

from __future__ import annotations

import collections
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness._torch.compiler import counters
from harness.api.options import Spec
from harness.checks.counting import Group
from harness.checks.differences import call_label
from harness.checks.expectations import Compiles, Counter
from harness.model.errors import did_you_mean, display_path
from harness.model.modes import Mode
from harness.model.report import count, finding


def judge_counter(expected: Counter, group: Group, spec: Spec) -> str | None:
    name, title = expected.name, f"counter({expected.name!r}, {expected.n})"
    if not any("post_grad" in each.logs for each in group):
        return f"{title}: Inductor does not run in this mode"
    moved = sum((each.counters for each in group), collections.Counter[str]())
    # A typo must not pass as zero.
    if name not in moved and name not in (known := counters.torch_counter_names()):
        known = known | counters.other_counter_names()
        if name not in known:
            return f"{title}: there is no such counter.{did_you_mean(name, known)}"
    if moved[name] == expected.n:
        return None
    listed = ", ".join(f"{each} ({number})" for each, number in sorted(moved.items()))
    hints = [f"The compile counted: {listed or 'nothing'}"]
    if not moved[name] and (option := counters.optional_passes().get(name)):
        chosen = spec.inductor_config.get(option)
        if counters.is_empty_pass(name):
            hints.append("This torch has no pattern in that pass, so it never fires.")
        elif not (isinstance(chosen, Mapping) and name in chosen):
            hints.append(f"The pass is off unless {option} has {name!r}.")
    return finding(f"{title}: it is {moved[name]}", hints)


def judge_compiles(
    expected: Compiles, groups: Sequence[Group], spec: Spec, mode: Mode
) -> str | None:
    if len(groups) == expected.n:
        return None
    details = [
        f"Again{call_label(spec, mode, each.call)}: {_reason(each.recompile_reasons)}"
        for group in groups[1:]
        for each in group
    ]
    if not mode.dynamic and len(spec.inputs) > 1:
        details.append("Static modes use only the first of the case's sizes.")
    headline = f"compiles({expected.n}): the case was compiled {count(len(groups), 'time')}"
    return finding(headline, details)


def _reason(reasons: Sequence[str]) -> str:
    """torch gives one for each earlier compile, after that compile's id."""
    lines = (re.sub(r"^\d+/\d+: ", "", each).partition("\n")[0] for each in reasons)
    return "; ".join(dict.fromkeys(" ".join(line.split()) for line in lines)) or "no reason given"


def judge_breaks(expected: int, breaks: Mapping[str, str]) -> str | None:
    if len(breaks) == expected:
        return None
    return finding(
        f"graph_breaks={expected}: the graph breaks in {count(len(breaks), 'place')}",
        [f"{display_path(Path(place))}: {reason}" for place, reason in breaks.items()],
    )
