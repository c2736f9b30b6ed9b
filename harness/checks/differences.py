"""Compares all of a cell's calls with eager's."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from harness.checks.side_effects import (
    EFFECT,
    effect_differences,
    generator_differences,
    with_remedy,
)
from harness.compare.comparison import FLAG, NOT_MADE, Comparison, compare_backward, place_of
from harness.compare.reruns import Noise, Reruns
from harness.compare.snapshot import Call
from harness.compare.writes import map_writes
from harness.engine.cell import Cell
from harness.engine.play import Observation, PlayError
from harness.model.errors import first_line
from harness.model.findings import Finding
from harness.model.unchecked import Unchecked
from harness.subjects.eager_cell import shows_garbage, undefined_parts, with_undefined


@dataclass
class Differences:
    found: list[Finding] = field(default_factory=list)  # Each for the first call that shows it.
    unchecked: list[Unchecked] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def find_differences(cell: Cell, eager: Observation, compiled: Observation) -> Differences:
    """Judges the calls. A crash cuts `compiled` short."""
    first = _compare(cell, eager, compiled, None)
    if not cell.consensus.any(first.found):
        return first
    # Only now, so that a cell which agrees does not pay for any rerun.
    listed = []
    if shows_garbage(cell):
        try:
            eager = with_undefined(cell, eager)
            listed = list(undefined_parts(eager))
        except PlayError as stop:
            text = (
                f"Could not look for uninitialised memory, so none is excused: {first_line(stop)}"
            )
            first.notes.append(text)
    reruns = Reruns(
        eager.passes,
        lambda mode: cell.play_eager(reference=eager, under=lambda: mode).passes,
        cell.consensus,
        cell.shared.latest().setdefault(Noise, {}),
    )
    with cell.consensus.voting_on(reruns):
        second = _compare(cell, eager, compiled, reruns)
    return Differences(second.found, listed + second.unchecked, first.notes + second.notes)


def _compare(
    cell: Cell, eager: Observation, compiled: Observation, reruns: Reruns | None
) -> Differences:
    result, reported, state = Differences(), set(), cell.scenario.state
    for index, (expected, actual) in enumerate(zip(eager.calls, compiled.calls, strict=False)):
        forward = Comparison(expected, actual, cell.spec.tolerance, reruns).run()
        found: list[Finding] = []
        for each in filter(None, [forward, compare_backward(forward)]):
            result.unchecked += each.unchecked
            result.notes += each.notes
            for item in _with_effects(cell, each, index, is_wrong=bool(found or result.found)):
                if isinstance(item, Finding):
                    found.append(item)
                else:
                    result.unchecked.append(item)
        result.found += [
            _in_call(with_remedy(each, state), cell, index, expected, actual)
            for each in found
            if (each.kind, place_of(each)) not in reported
        ]
        reported |= {(each.kind, place_of(each)) for each in found}
    first = {(x.code, x.subject or x.sentence): x for x in reversed(result.unchecked)}
    result.unchecked = [each for each in result.unchecked if each in first.values()]
    return result


def _with_effects(
    cell: Cell, values: Comparison, index: int, is_wrong: bool
) -> Iterator[Finding | Unchecked]:
    state, eager, compiled = cell.scenario.state, values.eager, values.compiled
    effects = list(effect_differences(eager, compiled, state))
    yield from effects
    for each in values.found:
        if cell.runner.is_exported and (notion := _no_notion(each, eager, compiled)):
            yield Unchecked(
                "notion", f"An exported program {notion}: {each.headline}.", (), each.subject
            )
        elif each.code == NOT_MADE and each.subject not in state.written - state.scratch:
            if not (effects or each.subject in state.given):
                text = (
                    f"`{each.subject}` is made by a kernel only in eager. It is taken for a memo."
                )
                yield Unchecked("state", text)
        elif each.subject in state.scratch and each.subject in eager.hidden:
            text = f"`{each.subject}` differs. It is taken for scratch memory, which kernels fill"
            yield Unchecked("state", f"{text} before they read it. state= has it compared.")
        elif not (effects and each.subject in state.given):  # Those are other calls' values.
            yield each
    if not (is_wrong or values.found or effects):  # Other draws are no news beside other results.
        yield from generator_differences(eager, compiled, state, may_compile=index != 1)


def _no_notion(finding: Finding, eager: Call, compiled: Call) -> str:
    """Why the difference is by design in an exported program, if it is."""
    path = finding.subject
    if path in eager.outputs:
        if finding.code in ("strides", FLAG):
            return "lays out its results as it likes"
        expected, actual = (_sharing_with(path, each) for each in (eager, compiled))
        is_copy = actual < expected and actual <= eager.outputs
        return "may return a copy for a view" * (finding.code == "sharing" and is_copy)
    is_python = not (eager.after.view(path) and compiled.after.view(path))
    return "runs no Python" * (
        finding.code == "moved" or (is_python and finding.kind == "mutation")
    )


def _sharing_with(path: str, call: Call) -> set[str]:
    own = call.after.view(path)
    return {name for name, each in call.after.views.items() if own and each.storage == own.storage}


def _in_call(finding: Finding, cell: Cell, index: int, eager: Call, compiled: Call) -> Finding:
    is_written = finding.kind == "mutation" and finding.code != EFFECT
    return replace(
        finding,
        headline=finding.headline + cell.scenario.label(index),
        call=index,
        writes=map_writes(finding.subject, eager, compiled) if is_written else None,
    )
