"""`matches` and `counter`: what Inductor's passes, and the user's, have done."""

import collections
from collections.abc import Mapping
from dataclasses import dataclass

from harness._torch.compiler import counters
from harness.checks.expectations.counting import (
    NO_PASS,
    Count,
    Parts,
    Times,
    parse_count,
    pass_hints,
    unmet,
)
from harness.engine.cell import Cell, Expectation
from harness.model.errors import DeclarationError, did_you_mean, points_at_user
from harness.model.findings import Finding
from harness.model.modes import Selector
from harness.model.report import count


@points_at_user
def matches(n: Times, *, modes: Selector | None = None) -> Expectation:
    """Expects `n` matches of the pattern matcher inside your passes. torch's own do not count."""
    return Matches(modes, parse_count("matches", n))


@dataclass(frozen=True, eq=False)
class Matches(Count):
    def states_count_of(self, op: str) -> bool:
        return True

    def judge_parts(self, cell: Cell, parts: Parts) -> Finding | None:
        title, runs = f"matches({self.n})", [run for each in parts for run in each.passes]
        if not runs:
            return unmet("no_such_graph", title, NO_PASS)
        if (found := sum(run.matches for run in runs)) in self.n:
            return None
        hints = list(pass_hints(parts)) if found < self.n.allowed[0] else []
        if not found and any(run.before != run.after for run in runs):
            hints += ["The pass changed the graph without the pattern matcher: count with `calls`."]
        problem = f"your patterns matched {count(found, 'time')}"
        return unmet("matches", title, problem, hints, found)


@points_at_user
def counter(name: str, n: Times, *, modes: Selector | None = None) -> Expectation:
    """Expects that compiling the forward graph adds `n` to Inductor's counter `name`."""
    if not isinstance(name, str) or not name:
        raise DeclarationError(f'counter takes a name such as "split_cat_pass"; got {name!r}.')
    return InductorCounter(modes, parse_count("counter", n), name)


@dataclass(frozen=True, eq=False)
class InductorCounter(Count):
    name: str

    def judge_parts(self, cell: Cell, parts: Parts) -> Finding | None:
        name, title = self.name, f"counter({self.name!r}, {self.n})"
        if not any("post_grad" in each.logs for each in parts):
            return unmet("no_such_graph", title, "Inductor does not run in this mode")
        moved = sum((each.counters for each in parts), collections.Counter[str]())
        # A typo must not pass as zero.
        if name not in moved and name not in (known := counters.torch_counter_names()):
            known = known | counters.other_counter_names()
            if name not in known:
                problem = f"there is no such counter.{did_you_mean(name, known)}"
                return unmet("no_such_counter", title, problem)
        if moved[name] in self.n:
            return None
        listed = ", ".join(f"{each} ({number})" for each, number in sorted(moved.items()))
        hints = [f"The compile counted: {listed or 'nothing'}"]
        if not moved[name] and (option := counters.optional_passes().get(name)):
            chosen = cell.spec.configs["inductor"].get(option)
            if counters.is_empty_pass(name):
                hints.append("This torch has no pattern in that pass, so it never fires.")
            elif not (isinstance(chosen, Mapping) and name in chosen):
                hints.append(f"The pass is off unless {option} has {name!r}.")
        return unmet("counter", title, f"it is {moved[name]}", hints, moved[name])
