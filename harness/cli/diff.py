"""`harness diff`: pairs the graphs of two saved logs, and prints what differs by cause."""

import functools
import os
import shutil
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from harness.cli.logs import Log, LogError, LoggedGraph, read_log
from harness.graphs.diff.changes import Edit, GraphChange
from harness.graphs.diff.edits import changes_between
from harness.graphs.diff.partners import partners
from harness.graphs.diff.rows import side_by_side, unified
from harness.graphs.notes import Place
from harness.model.report import count
from harness.model.stages import STAGES
from harness.reporting.group_lines import SIGN_COLOURS, group_lines, place
from harness.reporting.groups import Member, group_changes, worst_first

SAME, DIFFERENT, TROUBLE = 0, 1, 2

_ESCAPES = {"bold": "1", "red": "31", "green": "32"}
_Pair = tuple[LoggedGraph | None, LoggedGraph | None]


def diff(old_name: str, new_name: str, verbose: bool = False) -> int:
    try:
        if old_name == new_name == "-":
            raise LogError("only one of the logs can be standard input")
        old, new = read_log(old_name), read_log(new_name)
    except LogError as error:
        print(f"harness diff: {error}", file=sys.stderr)
        return TROUBLE
    problems = [*old.problems, *new.problems]
    for log, other in ((old, new), (new, old)):
        missing = [rank for rank in _ranks(other) if rank not in _ranks(log)]
        if missing and None not in (*missing, *_ranks(log)):
            problems.append(f"{log.name} has no graph of rank {', '.join(map(str, missing))}.")
    pairs: list[_Pair] = []
    for stage in STAGES:
        sides = [[each for each in log.graphs if each.stage == stage] for log in (old, new)]
        artifact = stage.removesuffix("_backward")
        lacking = [log for log in (old, new) if artifact not in {g.stage for g in log.graphs}]
        if any(sides) and lacking and stage == artifact:
            problems.append(f"{lacking[0].name} has no {stage} graphs; they are not compared.")
        elif not lacking:
            for graphs in _by_rank(old, new, *sides):
                pairs += _paired(*graphs)
    members = [_member(pair, old, new) for pair in pairs if _texts(pair)[0] != _texts(pair)[1]]
    groups = worst_first(group_changes(members))
    print(_overview(old), _overview(new), sep="\n")
    if old.device != new.device:
        print("The logs are from different devices, which is not counted as a difference.")
    if constants := sum("self._tensor_constant" in _texts(pair)[1] for pair in pairs):
        print(f"In {count(constants, 'graph')}, the values of constant tensors are not in the log.")
    for line, colour in group_lines(groups, shutil.get_terminal_size().columns, verbose, ""):
        _print(line, colour)
    for member in members if verbose else ():
        assert member.change
        _print(f"\n{place(member)}", "bold")
        for line in unified(side_by_side(member.change.before, member.change.after)):
            _print(line, SIGN_COLOURS.get(line[0], ""))
    if members:
        print(f"{len(members)} of {count(len(pairs), 'graph')} differ, in ", end="")
        print(f"{count(len(groups), 'group')}.{'' if verbose else ' -v prints each diff whole.'}")
    elif pairs:
        print(f"No difference in {count(len(pairs), 'graph')}{' compared' if problems else ''}.")
    sys.stdout.flush()
    for problem in problems:
        print(f"harness diff: {problem}", file=sys.stderr)
    return DIFFERENT if members else TROUBLE if problems or not pairs else SAME


def _print(line: str, colour: str) -> None:
    is_coloured = colour and sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    print(f"\x1b[{_ESCAPES[colour]}m{line}\x1b[0m" if is_coloured else line)


def _ranks(log: Log) -> list[int | None]:
    return sorted(
        {graph.rank for graph in log.graphs if graph.stage},
        key=lambda rank: (rank is not None, rank),
    )


def _overview(log: Log) -> str:
    stages = Counter(graph.stage for graph in log.graphs if graph.text)
    listed = ", ".join(f"{stages[stage]} {stage}" for stage in STAGES if stages[stage])
    ranks = f" from {len(_ranks(log))} ranks" if _ranks(log)[1:] else ""
    return f"{log.name}: {count(stages.total(), 'graph')}{ranks} ({listed})"


def _by_rank(
    old: Log, new: Log, *sides: Sequence[LoggedGraph]
) -> Iterator[list[list[LoggedGraph]]]:
    """Both logs' graphs for each rank. One that a log lacks is compared with that log's first."""
    ranks = _ranks(old), _ranks(new)
    wanted = (
        tuple(rank if rank in known else known[0] for known in ranks)
        for rank in (*ranks[0], *ranks[1])
    )
    for chosen in dict.fromkeys(wanted):
        yield [
            [graph for graph in side if graph.rank == rank]
            for side, rank in zip(sides, chosen, strict=True)
        ]


def _paired(old: Sequence[LoggedGraph], new: Sequence[LoggedGraph]) -> Iterator[_Pair]:
    """Pairs equal graphs first, and then the most alike, whatever their order."""
    waiting: defaultdict[str, list[LoggedGraph]] = defaultdict(list)
    for graph in reversed(old):
        waiting[graph.text].append(graph)
    unread = len(waiting.pop("", [])), sum(not graph.text for graph in new)
    right = []
    for graph in filter(lambda graph: graph.text, new):
        if waiting[graph.text]:
            yield waiting[graph.text].pop(), graph
        else:
            right.append(graph)
    unmatched = {graph for graphs in waiting.values() for graph in graphs}
    left = [graph for graph in old if graph in unmatched]
    found = dict(partners(*([(x.text, x.compile_id) for x in side] for side in (left, right))))
    yield from ((left[one], right[other]) for one, other in found.items())
    # What is left may be the partner of a graph that could not be read.
    gone, come = set(range(len(left))) - set(found), set(range(len(right))) - set(found.values())
    yield from ((left[at], None) for at in sorted(gone)[unread[1] :])
    yield from ((None, right[at]) for at in sorted(come)[unread[0] :])


def _texts(pair: _Pair) -> list[str]:
    return [graph.text if graph else "" for graph in pair]


def _member(pair: _Pair, old: Log, new: Log) -> Member:
    present = [(log, graph) for log, graph in zip((old, new), pair, strict=True) if graph]
    log, graph = present[-1]
    lines = " and ".join(each.where for _, each in present)
    rank = "" if graph.rank is None else f"rank {graph.rank}"
    before, after = _texts(pair)
    if len(present) == 2:
        return Member(lines, rank, _change(graph.stage, before, after, graph.places))
    edit = Edit(f"a graph is only in {log.name}")
    return Member(lines, rank, GraphChange(graph.stage, before, after, (edit,)))


@functools.cache
def _change(stage: str, before: str, after: str, places: tuple[Place | None, ...]) -> GraphChange:
    return changes_between({stage: before}, {stage: after}, {stage: places})[0]
