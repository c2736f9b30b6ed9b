"""A cell's result, and what `known_bug` makes of its findings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from harness._torch.compiler.settings import torch_version
from harness.graphs.compilation import Compilation, Printout
from harness.model.findings import BUG_IS_GONE, Failure, Finding, failures_by_kind
from harness.model.known_bugs import KnownBug
from harness.model.modes import Mode
from harness.model.report import Coverage
from harness.model.unchecked import Unchecked
from harness.runners.runner import Suspect


@dataclass
class CellResult:
    failures: list[Failure] = field(default_factory=list)
    known: list[Failure] = field(default_factory=list)
    torch_faults: list[Failure] = field(default_factory=list)  # Only a variant shows them.
    known_reasons: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unchecked: list[Unchecked] = field(default_factory=list)
    graphs: dict[str, str] = field(default_factory=dict)  # Canonical text, by stage.
    printout: Printout = field(default_factory=Printout)  # For the graphs' other forms.
    log: str = ""
    triton: str = ""  # INTERPRETED or REPLAYED, where Triton ran on the CPU.
    skipped: str = ""  # Why the mode could not be judged.
    served_by: str = ""  # The mode whose compile it has.
    graph_breaks: dict[str, str] = field(default_factory=dict)  # The reason, by file and line.
    coverage: Coverage = field(default_factory=Coverage)
    # For blame:
    strays: int = 0  # The elements that only the measured noise excuses, if anything does.
    compilations: list[Compilation] = field(default_factory=list)
    argument_order: Sequence[str] = ()
    suspect: Suspect | None = None  # Where the run itself has shown the stage.

    @classmethod
    def not_run(cls, reason: str) -> CellResult:
        return cls(skipped=reason, unchecked=[Unchecked("not_run", reason)])

    @property
    def findings(self) -> list[Finding]:
        """The findings that no known bug covers, worst kind first."""
        return [each for failure in self.failures for each in failure.findings]

    @property
    def miscompiles(self) -> list[Finding]:
        return [each for each in self.findings if each.is_miscompile]

    @property
    def logged_stages(self) -> set[str]:
        return {stage for each in self.compilations for stage in each.logs}

    def judged(self, mode: Mode, found: Sequence[Finding], bugs: Sequence[KnownBug]) -> CellResult:
        """Sorts the findings into failures and known bugs, and returns the result itself."""
        if not all(each.is_verdict for each in found):
            bugs = []
        known = [each for each in found if any(bug.covers(each) for bug in bugs)]
        unknown = [each for each in found if each not in known]
        code, advice = BUG_IS_GONE, "It may be fixed: narrow or remove it."
        if unknown:
            code, advice = "bug_differs", "Change its kinds= or match=."
        for bug in bugs:
            if any(map(bug.covers, known)):
                self.known_reasons.append(bug.reason)
            elif bug.strict:
                kinds, details = " or ".join(bug.kinds), [bug.reason, advice]
                headline = f"The known bug does not show as {kinds} on torch {torch_version()}"
                unknown.append(Finding("expectation", code, headline, details, observed=bug.reason))
        self.failures, self.known = failures_by_kind(unknown, mode), failures_by_kind(known, mode)
        return self
