"""Adds to a failing cell's message its stage, what it looks like, and a reproducer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness.api.options import Spec
from harness.checks.verdict import CellResult, Finding
from harness.diagnose import blame as stages
from harness.diagnose.blame import Located, Locator
from harness.diagnose.catalogue import Entry, look_up
from harness.diagnose.reproducer.confirming import Reproducer, reproduce
from harness.diagnose.tracing import Trace
from harness.engine.target import Target
from harness.goldens.paths import file_stems
from harness.model.errors import first_line
from harness.model.modes import Mode
from harness.model.report import WRONG_KINDS, Blame, finding

_BROKEN_OP = Located(
    stages.OP, "your op", ["Mend its broken contract first: that may explain this."], "", False
)


@dataclass
class Explainer:
    """For the cells of one case. What takes seconds is done once for each cause."""

    target: Target
    name: str
    spec: Spec
    folder: Callable[[], Path] | None  # For reproducers; None for none.
    _reproducers: dict[tuple[str, str, bool], Reproducer] = field(default_factory=dict)
    _lowering: str | None = None

    def explain(self, mode: Mode, result: CellResult, op_is_broken: bool) -> None:
        judged = [each for each in result.unexcused if each.is_verdict]
        wrong = [each for each in judged if each.kind in WRONG_KINDS]
        others = [each for each in judged if each not in wrong]
        try:
            if wrong:
                self._explain_wrong(mode, result, wrong, op_is_broken)
            if known := self._look_up(mode, "", others, result):
                _append(result, others, known, None)
        except Exception as error:  # The failure itself must still be reported.
            result.notes.append(f"The failure could not be traced further: {first_line(error)}")

    def _explain_wrong(
        self, mode: Mode, result: CellResult, wrong: list[Finding], op_is_broken: bool
    ) -> None:
        locator = Locator(self.target, self.spec, mode, result)
        located = _BROKEN_OP if op_is_broken else locator.locate()
        known = []
        if located.is_torchs:
            known = self._look_up(mode, located.culprit or located.stage, wrong, result)
        details, culprit, reproducer = list(located.details), located.culprit, Reproducer("", "")
        if self.folder and located.stage != stages.UNKNOWN:
            if located.stage == stages.CODEGEN:
                if self._lowering is None:
                    self._lowering = locator.wrong_lowering()
                if self._lowering and self._lowering in result.log:
                    culprit = self._lowering
                    details.insert(1, stages.lowering_remark(culprit))
            reproducer = self._reproducer(mode, located, wrong, self.folder)
            details.append(reproducer.remark)
        blame = Blame(located.stage, culprit, tuple(each.name for each in known), reproducer.path)
        _append(
            result,
            wrong,
            [finding(f"It first goes wrong in {located.place}", details), *known],
            blame,
        )

    def _look_up(
        self, mode: Mode, stage: str, findings: list[Finding], result: CellResult
    ) -> list[Entry]:
        if not findings:
            return []
        if self.spec.backend:  # A backend of the user's has the bugs of the parts that it uses.
            uses_inductor = any("post_grad" in each.logs for each in result.compilations)
            mode = mode._replace(backend="inductor" if uses_inductor else "aot_eager")
        trace = functools.cache(lambda: Trace.of(self.target, self.spec, mode))
        return look_up(mode, stage, findings, result.log, trace)

    def _reproducer(
        self, mode: Mode, located: Located, wrong: list[Finding], folder: Callable[[], Path]
    ) -> Reproducer:
        shown = min(wrong, key=lambda each: WRONG_KINDS.index(each.kind))
        cause = located.stage, located.culprit, shown.kind == "crash"
        if cause not in self._reproducers:
            (stem,) = file_stems([f"{self.name}-{self.spec.label(mode)}"])
            path = folder() / f"{stem}.py"
            self._reproducers[cause] = reproduce(self.target, self.spec, mode, shown, path)
        return self._reproducers[cause]


def _append(
    result: CellResult,
    findings: list[Finding],
    texts: Sequence[object],
    blame: Blame | None,
) -> None:
    """The text stands once, after the last of the failures that it explains."""
    kinds = {each.kind for each in findings}
    explained = [index for index, each in enumerate(result.failures) if each.kind in kinds]
    for index in explained:
        failure = result.failures[index]
        more = texts if index == explained[-1] else []
        message = "\n".join([failure.message, *map(str, more)])
        result.failures[index] = replace(failure, message=message, blame=blame)
