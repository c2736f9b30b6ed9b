"""The functions of a watched run: how large each is, and whether it was checked."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from harness.model.findings import Finding
from harness.model.report import count
from harness.results.graph_record import GraphRecord

_SHOWN = 5


def function_table(records: Sequence[GraphRecord]) -> list[dict[str, Any]]:
    """Returns a row for each function's checked graphs, and one for its others, largest first."""
    groups: dict[tuple[str, str, bool], list[GraphRecord]] = {}
    for each in records:
        groups.setdefault((each.function, each.place, bool(each.checked)), []).append(each)
    total = sum(each.ops for each in records)
    rows = [
        {
            "function": function,
            "name": graphs[0].qualname,
            "place": graphs[0].place,
            "checked": is_checked,
            "graphs": len(graphs),
            "ops": (ops := sum(each.ops for each in graphs)),
            "share_of_ops": ops / total if total else 0,
            "calls": sum(each.calls for each in graphs),
            "calls_checked": sum(each.checked for each in graphs),
            "shapes_checked": _varying_shapes(graphs),
        }
        for (function, _, is_checked), graphs in groups.items()
    ]
    return sorted(rows, key=lambda row: -row["ops"])


def _varying_shapes(graphs: Iterable[GraphRecord]) -> dict[str, list[list[int]]]:
    """Returns the shapes of the first argument that had several."""
    shapes: dict[str, set[tuple[int, ...]]] = {}
    for name, seen in (each for graph in graphs for each in graph.shapes.items()):
        shapes.setdefault(name, set()).update(map(tuple, seen))
    varying = ({name: sorted(map(list, seen))} for name, seen in shapes.items() if len(seen) > 1)
    return next(varying, {})


def unmet_requirements(
    patterns: Iterable[str], records: Sequence[GraphRecord], not_compiled: Iterable[str]
) -> Iterator[Finding]:
    """`not_compiled` are the functions whose compile has raised."""
    raised = sorted(set(not_compiled))
    for pattern in dict.fromkeys(patterns):
        fitting = [each for each in records if _fits(pattern, each.function)]
        left_out = [each for each in fitting if not each.checked]
        details = [f"{x.case}: {next(iter(x.unchecked), 'No call was checked.')}" for x in left_out]
        details += [f"{each}: Its compile raised." for each in raised if _fits(pattern, each)]
        headline = f"`{pattern}` is required, and a graph that fits it was not checked"
        if not (fitting or details):
            headline = f"`{pattern}` is required, and no function that fits it was seen compiled"
            names = [each["function"] for each in function_table(records)]
            details = [f"seen: {each}" for each in list(dict.fromkeys(names))[:_SHOWN]]
        elif not details:
            continue
        details = list(dict.fromkeys(details))
        yield Finding("unchecked", "required", headline, details, at_fault="setup", subject=pattern)


def _fits(pattern: str, function: str) -> bool:
    """The pattern may leave out any of the first parts of the name, such as its module."""
    return fnmatchcase(function, pattern) or fnmatchcase(function, f"*.{pattern}")


def row_line(row: Mapping[str, Any]) -> str:
    place = f" ({row['place'].rpartition('site-packages/')[2]})" if row["place"] else ""
    size = f"{count(row['ops'], 'op')}, {percent(row['share_of_ops'])} of all"
    calls = count(row["calls"], "call")
    parts = [size if row["ops"] else "size unknown"]
    parts.append(f"{row['calls_checked']} of {calls}" if row["checked"] else calls)
    for name, shapes in row["shapes_checked"].items():
        shown = [*shapes[:_SHOWN], "...", shapes[-1]] if shapes[_SHOWN + 1 :] else shapes
        parts[-1] += f", with {name} of {', '.join(map(str, shown))}"
    return f"  {row['name']}{place}: {'; '.join(parts)}"


def percent(share: float) -> str:
    """Rounds nothing to none, or to all."""
    return "under 1%" if 0 < share < 0.01 else "over 99%" if 0.99 < share < 1 else f"{share:.0%}"
