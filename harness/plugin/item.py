"""One cell as a pytest item."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Any

import pytest

from harness._torch.settings import torch_version
from harness.declare.cases import Case
from harness.declare.spec import Spec
from harness.goldens.diff import graph_changes
from harness.goldens.store import GoldenError, Slot
from harness.modes import Mode
from harness.plugin.records import CellRecord
from harness.plugin.updating import is_update
from harness.report import Failure
from harness.run.cell import run_cell
from harness.run.verdict import CellResult


class CellItem(pytest.Function):
    """A Function, so that marks and autouse fixtures apply as they do to any test."""

    case: Case
    spec: Spec
    mode: Mode
    slot: Slot | None
    harness_record: CellRecord

    @classmethod
    def create(
        cls, module: pytest.Module, name: str, case: Case, spec: Spec, mode: Mode, slot: Slot | None
    ) -> CellItem:
        def cell() -> None:
            """Carries the marks, and hides the case's arguments, which are not fixtures."""

        vars(cell)["pytestmark"] = getattr(case.target, "pytestmark", [])
        cell.__doc__ = case.target.__doc__
        label = f"{spec.params_id}-{mode}" if spec.params_id else str(mode)
        item = cls.from_parent(module, name=f"{name}[{label}]", callobj=cell)
        item.originalname = name  # Passed to the constructor, it would drop the mode from the id.
        item.case, item.spec, item.mode, item.slot = case, spec, mode, slot
        title = f"{module.nodeid}::{name}" + (f"[{spec.params_id}]" if spec.params_id else "")
        item.harness_record = CellRecord(title, str(mode))
        return item

    def reportinfo(self) -> tuple[Path, int, str]:
        return Path(self.case.location.file), self.case.location.line - 1, self.name

    def runtest(self) -> None:
        result = run_cell(self.case.target, self.originalname, self.spec, self.mode)
        record = CellRecord(self.harness_record.case, str(self.mode), result.failures, result.notes)
        self.harness_record = record
        if self.config.getoption("--harness-logs"):
            record.log = result.log
        if self.slot:
            self._judge_golden(self.slot, result, record)
        if result.notes:
            self.add_report_section("call", "notes", "\n".join(result.notes))
        if record.failures:
            pytest.fail(self._explain(record.failures), pytrace=False)
        if result.known:
            pytest.xfail("known bug: " + "; ".join(result.known_reasons))

    def _judge_golden(self, slot: Slot, result: CellResult, record: CellRecord) -> None:
        updating = is_update(self.config)
        record.slot = slot if updating else None
        # The graph of a miscompile is neither worth keeping nor worth a second failure.
        if not result.values_are_right:
            return
        release = torch_version()
        record.version = release.major, release.minor
        try:
            golden = slot.read()
        except GoldenError as error:
            record.failures.append(Failure(record.mode, "golden", str(error)))
            return
        if updating:
            record.graphs = {} if record.failures else result.graphs
        elif changes := graph_changes(slot, golden, self.mode, record.version, result.graphs):
            record.failures.append(Failure(record.mode, "golden", changes))

    def _explain(self, failures: list[Failure]) -> str:
        address = self.config.cwd_relative_nodeid(self.nodeid)
        lines = [*map(str, failures), "", f"rerun:  pytest {shlex.quote(address)}"]
        if all(
            "--update-goldens" not in each.message and each.kind == "golden" for each in failures
        ):
            case = address.removesuffix(self.name) + self.originalname
            lines.append(f"accept: pytest --update-goldens {shlex.quote(case)}")
        return "\n".join(lines)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException]) -> Any:  # type: ignore[override]
        text: Any = super().repr_failure(excinfo)
        if self.harness_record.failures and getattr(text, "reprcrash", None):
            # On CI, pytest's short summary would print the whole message again for each mode.
            text.reprcrash.message = str(self.harness_record.failures[0]).partition("\n")[0]
        return text
