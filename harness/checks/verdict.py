"""A cell's result, and what `known_bug` makes of its findings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from harness._torch.compiler.settings import torch_version
from harness.api.known_bug import KnownBug
from harness.graphs.compilation import Compilation
from harness.model.modes import EAGER, Mode
from harness.model.report import KINDS, KINDS_WITH_RIGHT_VALUES, Failure, Writes, finding

_FINDINGS_SHOWN = 8


class Evidence(NamedTuple):
    """Where a reproducer has to look."""

    call: int
    subject: str  # A path; for a crash, the exception's class.
    partner: str = ""
    bounds: tuple[float, float] = (0, 0)


class Finding(NamedTuple):
    kind: str
    text: str
    # False if the mode was not really tested, which no known bug can excuse.
    is_verdict: bool = True
    evidence: Evidence | None = None
    writes: Writes | None = None


@dataclass
class CellResult:
    failures: list[Failure] = field(default_factory=list)
    known: list[Failure] = field(default_factory=list)
    known_reasons: list[str] = field(default_factory=list)
    fixed: list[str] = field(default_factory=list)  # If the only news is that bugs are gone.
    notes: list[str] = field(default_factory=list)
    graphs: dict[str, str] = field(default_factory=dict)  # Canonical text, by stage.
    log: str = ""
    how: str = ""  # INTERPRETED or REPLAYED, where Triton ran on the CPU.
    skipped: str = ""  # Why the mode could not be judged.
    # For blame:
    unexcused: list[Finding] = field(default_factory=list)
    compilations: list[Compilation] = field(default_factory=list)
    argument_order: list[str] = field(default_factory=list)

    @property
    def values_are_right(self) -> bool:
        return all(each.kind in KINDS_WITH_RIGHT_VALUES for each in self.failures + self.known)

    def judge(self, mode: Mode, findings: Sequence[Finding], bugs: Sequence[KnownBug]) -> None:
        if not all(each.is_verdict for each in findings):
            bugs = []
        known = [each for each in findings if any(bug.covers(*each[:2]) for bug in bugs)]
        unknown = [each for each in findings if each not in known]
        advice = (
            "Change its kinds= or match=." if unknown else "It may be fixed: narrow or remove it."
        )
        self.fixed, is_sound = [], not unknown
        for bug in bugs:
            if any(bug.covers(*each[:2]) for each in known):
                self.known_reasons.append(bug.reason)
            else:
                kinds = " or ".join(bug.kinds)
                headline = f"The known bug does not show as {kinds} on torch {torch_version()}"
                unknown.append(Finding("expectation", finding(headline, [bug.reason, advice])))
                self.fixed += [bug.reason] * is_sound
        self.unexcused = unknown
        self.failures, self.known = _by_kind(mode, unknown), _by_kind(mode, known)


def _by_kind(mode: Mode, findings: Sequence[Finding]) -> list[Failure]:
    """One failure per kind, worst kind first."""
    failures = []
    for kind in KINDS:
        texts = [each.text for each in findings if each.kind == kind]
        if len(texts) > _FINDINGS_SHOWN:
            texts[_FINDINGS_SHOWN:] = [f"and {len(texts) - _FINDINGS_SHOWN} more"]
        if texts:
            failures.append(
                Failure(EAGER if kind == "contract" else str(mode), kind, "\n".join(texts))
            )
    return failures
