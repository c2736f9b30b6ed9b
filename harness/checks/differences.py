"""Compares all of a cell's calls with eager's."""

from collections.abc import Iterator
from dataclasses import replace

from harness.compare.calls import compare_backward, compare_calls, place_of
from harness.compare.snapshot import Call, Undefined
from harness.compare.writes import map_writes
from harness.engine.cell import Cell
from harness.engine.play import Observation
from harness.engine.reference import find_undefined
from harness.model.findings import Finding

_UNREPEATABLE = (
    "Eager itself gives other values here each time: the case uses randomness or state that "
    "the harness cannot seed or reset."
)


def find_differences(
    cell: Cell, eager: Observation, compiled: Observation, notes: list[str]
) -> Iterator[Finding]:
    """Yields what differs, for the first call in which it does. A crash cuts `compiled` short."""
    reported, tolerance = set(), cell.spec.tolerance
    probed: list[tuple[Call, Undefined]] = []
    for index, actual in enumerate(compiled.calls):
        expected, undefined = eager.calls[index], Undefined()
        found = compare_calls(expected, actual, tolerance)
        in_backward = compare_backward(expected, actual, tolerance, found)
        if any(each.kind in ("output", "mutation") for each in found):
            # Only now, so that a passing cell does not pay for the reruns.
            probed = probed or _probe(cell, eager, notes)
            expected, undefined = probed[index]
            left = compare_calls(expected, actual, tolerance, undefined)
            notes += _excuses(found, left)
            found = left
        found += in_backward
        for each in found:
            if (each.kind, place_of(each)) not in reported:
                is_unrepeatable = each.subject in undefined.unrepeatable
                is_written = each.kind == "mutation"
                yield replace(
                    each,
                    headline=each.headline + cell.scenario.label(index),
                    details=[*each.details, *[_UNREPEATABLE] * is_unrepeatable],
                    call=index,
                    writes=map_writes(each.subject, expected, actual) if is_written else None,
                )
        reported |= {(each.kind, place_of(each)) for each in found}


def _probe(cell: Cell, eager: Observation, notes: list[str]) -> list[tuple[Call, Undefined]]:
    try:
        return find_undefined(cell, eager)
    except Exception as error:
        cause = str(error).partition("\n")[0]
        notes.append(f"Could not look for uninitialised memory, so none is excused: {cause}")
        return [(call, Undefined()) for call in eager.calls]


def _excuses(found: list[Finding], left: list[Finding]) -> list[str]:
    return [
        f"{'The storage of ' * is_around}`{path}` holds uninitialised memory; those elements were "
        "not compared."
        for path, is_around in sorted(set(map(place_of, found)) - set(map(place_of, left)))
    ]
