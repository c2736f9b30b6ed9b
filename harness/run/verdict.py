"""A cell's result, and what `known_bug` makes of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from harness._torch.settings import torch_version
from harness.declare.spec import Spec
from harness.modes import Mode
from harness.report import KINDS, KINDS_WITH_RIGHT_VALUES, Failure, finding

_FINDINGS_SHOWN = 8


@dataclass
class CellResult:
    failures: list[Failure] = field(default_factory=list)
    known: list[Failure] = field(default_factory=list)
    known_reasons: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    graphs: dict[str, str] = field(default_factory=dict)  # Canonical text, by stage.
    log: str = ""

    @property
    def values_are_right(self) -> bool:
        return all(each.kind in KINDS_WITH_RIGHT_VALUES for each in self.failures + self.known)


def merge_findings(mode: Mode, findings: Sequence[tuple[str, str]]) -> list[Failure]:
    """One failure per kind, worst kind first."""
    failures = []
    for kind in KINDS:
        texts = [text for each, text in findings if each == kind]
        if len(texts) > _FINDINGS_SHOWN:
            texts[_FINDINGS_SHOWN:] = [f"and {len(texts) - _FINDINGS_SHOWN} more"]
        if texts:
            failures.append(Failure(str(mode), kind, "\n".join(texts)))
    return failures


def apply_known_bugs(result: CellResult, spec: Spec, mode: Mode) -> CellResult:
    found = result.failures
    if not all(failure.is_verdict for failure in found):
        return result
    bugs = [bug for bug, modes in spec.known_bugs if mode in modes]
    marked = {kind for bug in bugs for kind in bug.kinds}
    result.known = [failure for failure in found if failure.kind in marked]
    result.failures = [failure for failure in found if failure.kind not in marked]
    for bug in bugs:
        if any(failure.kind in bug.kinds for failure in found):
            result.known_reasons.append(bug.reason)
            continue
        advice = "This cell fails in another way." if found else "It may be fixed."
        message = finding(
            f"The known bug does not show as {' or '.join(bug.kinds)} on torch {torch_version()}",
            [bug.reason, f"{advice} Narrow the mark's modes= or torch=, or remove it."],
        )
        result.failures.append(Failure(str(mode), "expectation", message))
    return result
