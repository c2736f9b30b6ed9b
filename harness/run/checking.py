"""`check`: a case's matrix without pytest or goldens."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from harness.declare.spec import Options, parse_options
from harness.declare.target import Target, check_target, own_name
from harness.errors import DeclarationError, points_at_user
from harness.report import Failure, Report
from harness.run.cell import run_cell

if TYPE_CHECKING:
    from typing_extensions import Unpack


@points_at_user
def check(
    fn: Target,
    inputs: Callable[..., object],
    *,
    golden: Literal[False] = False,
    **options: Unpack[Options],
) -> Report:
    """Compares `fn`, compiled in each mode, with eager. Takes the options of `case`."""
    if golden is not False:
        raise DeclarationError("check keeps no golden. Use `case`, or read `Report.graphs`.")
    specs = parse_options(inputs, options, extra=("inputs",))
    for spec in specs:
        check_target(fn, spec)
    report = Report(modes=[str(mode) for mode in specs[0].modes])
    for spec in specs:
        for mode in spec.modes:
            result = run_cell(fn, own_name(fn), spec, mode)
            for failure in _labelled(result.failures, spec.params_id):
                if failure not in report.failures:  # Eager's own failure recurs in each mode.
                    report.failures.append(failure)
            report.known += _labelled(result.known, spec.params_id)
            key = spec.label(mode)
            report.graphs[key], report.logs[key] = result.graphs, result.log
            if notes := result.notes + spec.idle_expectations():
                report.notes[key] = notes
    return report


def _labelled(failures: list[Failure], params_id: str) -> list[Failure]:
    if not params_id:
        return failures
    return [replace(each, message=f"With params {params_id}: {each.message}") for each in failures]
