"""What the expectations that count have in common."""

import collections
import itertools
import sys
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from harness.engine.cell import Cell, Compiled, Expectation
from harness.graphs.canonical import display_op_name
from harness.graphs.compilation import Compilation
from harness.graphs.parse import Node
from harness.model.errors import DeclarationError
from harness.model.findings import Finding

_SHOWN = 12
_REASONS_SHOWN = 4
NO_PASS = (
    "no pass of yours ran. Install one through inductor_config, as post_grad_custom_post_pass, "
    "or through the backend's config_patches."
)

# All of the function, as it is compiled at one call: one graph, or with graph breaks several.
Parts = Sequence[Compilation]


# A number, a `range`, or (least, most), where None leaves that end open.
Times = int | range | tuple[int | None, int | None]


@dataclass(frozen=True)
class Counts:
    """The numbers that an expectation allows."""

    allowed: range
    text: str  # As the user wrote it.

    def __contains__(self, number: int) -> bool:
        return number in self.allowed

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, eq=False)
class Count(Expectation):
    """A number that must hold again each time that the function is compiled."""

    n: Counts

    def judge(self, cell: Cell, compiled: Compiled) -> Finding | None:
        latest: dict[int, Compilation] = {}
        for call, group in itertools.groupby(compiled.compilations, lambda each: each.call):
            # With graph breaks, a later call may compile only some of the parts again.
            latest |= {each.frame: each for each in group if not each.is_cached}
            if latest and (found := self.judge_parts(cell, list(latest.values()))):
                which = [f"That is the graph compiled{cell.scenario.label(call)}."] if call else []
                return replace(found, details=[*found.details, *which], call=call)
        return None

    @abstractmethod
    def judge_parts(self, cell: Cell, parts: Parts) -> Finding | None: ...


def unmet(
    code: str, title: str, problem: str, details: Iterable[str] = (), observed: object = ""
) -> Finding:
    """The finding for an expectation. `title` is the expectation, as the user wrote it."""
    headline = f"{title}: {problem}"
    return Finding("expectation", code, headline, [*details], subject=title, observed=str(observed))


def parse_count(taker: str, n: object, least: int = 0) -> Counts:
    match n:
        case int() if not isinstance(n, bool):
            allowed = range(n, n + 1)
        case (int() | None as low, int() | None as high) if isinstance(n, tuple):
            allowed = range(
                least if low is None else low, sys.maxsize if high is None else high + 1
            )
        case _:
            allowed = n if isinstance(n, range) else range(0)
    if not allowed or min(allowed[0], allowed[-1]) < least:
        raise DeclarationError(
            f"{taker} takes a count of {least} or more, a range of counts, or (least, most); "
            f"got {n!r}."
        )
    return Counts(allowed, repr(n))


def tally(nodes: Iterable[Node]) -> str:
    names = (node.kernel or display_op_name(node.op) or node.function for node in nodes)
    counted = collections.Counter(filter(None, names)).most_common()
    listed = [f"{name} ({number})" for name, number in counted[:_SHOWN]]
    return ", ".join([*listed, *(["..."] if len(counted) > _SHOWN else [])]) or "nothing"


def pass_hints(parts: Parts) -> Iterator[str]:
    for compilation in parts:
        for run, graph in zip(compilation.passes, compilation.graphs("before_pass"), strict=True):
            for reason in run.misses[:_REASONS_SHOWN]:
                yield f"In {run.setting}, {reason}."
            if run.before == run.after and not run.misses:
                wrappers = sorted({f"`{node.wrapper}`" for node in graph.nodes if node.wrapper})
                through = f" Here, ops that write are called through {' and '.join(wrappers)}."
                yield f"{run.setting} changed nothing.{through if wrappers else ''}"
