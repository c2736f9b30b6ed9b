"""Turns the differences of all of a cell's calls into findings."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from harness.api.options import Spec
from harness.checks.verdict import Evidence, Finding
from harness.compare.calls import STORAGE_OF, Difference, compare_backward, compare_calls
from harness.compare.snapshot import Call
from harness.compare.undefined import Undefined
from harness.compare.writes import map_writes
from harness.engine.play import plan
from harness.engine.reference import find_undefined
from harness.engine.target import Target
from harness.model.modes import Mode
from harness.model.report import finding

_UNREPEATABLE = (
    "Eager itself gives other values here each time: the case uses randomness or state that "
    "the harness cannot seed or reset."
)


def call_label(spec: Spec, mode: Mode, index: int) -> str:
    """Empty for the first call, which needs no explanation."""
    size = plan(spec, mode)[index].label
    return f" on call {index + 1}" + (f" ({size})" if size else "") if index else ""


def find_differences(
    target: Target,
    spec: Spec,
    mode: Mode,
    eager: Sequence[Call],
    compiled: Sequence[Call],
    notes: list[str],
) -> Iterator[Finding]:
    """Each subject once. `compiled` is shorter after a crash."""
    reported = set()
    undefined: list[Undefined] = []
    for index, actual in enumerate(compiled):
        found = compare_calls(eager[index], actual, spec.tolerance)
        in_backward = compare_backward(eager[index], actual, spec.tolerance, found)
        if any(each.kind in ("output", "mutation") for each in found):
            # Only now, so that a passing cell does not pay for the reruns.
            undefined = undefined or _try_to_find_undefined(target, spec, mode, eager, notes)
            left = compare_calls(eager[index], actual, spec.tolerance, undefined[index])
            notes += _excuses(found, left)
            found = left
        found += in_backward
        for each in found:
            if (each.kind, each.subject) not in reported:
                unrepeatable = undefined and each.subject in undefined[index].unrepeatable
                details = [*each.details, *([_UNREPEATABLE] if unrepeatable else [])]
                text = finding(each.headline + call_label(spec, mode, index), details)
                evidence = Evidence(index, each.subject, each.partner, each.bounds)
                path, writes = each.subject.removeprefix(STORAGE_OF), None
                if each.kind == "mutation":
                    writes = map_writes(path, eager[index], actual)
                yield Finding(each.kind, text, evidence=evidence, writes=writes)
        reported |= {(each.kind, each.subject) for each in found}


def _try_to_find_undefined(
    target: Target, spec: Spec, mode: Mode, eager: Sequence[Call], notes: list[str]
) -> list[Undefined]:
    try:
        return find_undefined(target, spec, mode, eager)
    except Exception as error:
        cause = str(error).partition("\n")[0]
        notes.append(f"Could not look for uninitialised memory, so none is excused: {cause}")
        return [Undefined() for _ in eager]


def _excuses(found: list[Difference], left: list[Difference]) -> list[str]:
    subjects = {each.subject for each in found} - {each.subject for each in left}
    return [
        f"`{subject}` holds uninitialised memory; those elements were not compared."
        for subject in sorted(subjects)
    ]
