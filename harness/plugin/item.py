"""One cell as a pytest test."""

from __future__ import annotations

import os
import shlex
import types
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness._torch import devices
from harness._torch.compiler.settings import torch_version
from harness.api.case import Case
from harness.api.check import CaseRun
from harness.checks.verdict import CellResult
from harness.goldens.judging import describe_changes, describe_missing, lost_edit
from harness.goldens.store import GoldenError, Slot
from harness.goldens.updating import is_update
from harness.graphs.diff.edits import changes_between
from harness.model.modes import Mode
from harness.model.report import REPLAYED, Failure
from harness.plugin.faults import default_timeout, under_name
from harness.plugin.records import RECORD, SHARD_KEY, CellRecord


@dataclass(frozen=True, repr=False)
class CellTest:
    case: Case
    shared: CaseRun
    mode: Mode
    slot: Slot | None

    def __repr__(self) -> str:
        return self.shared.spec.label(self.mode)

    def run(self, item: pytest.Item) -> None:
        spec = self.shared.spec
        if spec.only_device not in (None, spec.device):
            pytest.skip(f"The case runs only with --harness-device {spec.only_device}.")
        result = self.shared.cell(self.mode)
        if result.skipped and not result.failures:
            pytest.skip(result.skipped)
        record = item.stash[RECORD]
        record.device, record.how = spec.device, result.how
        record.ran_on = devices.name_of(spec.device)
        item.user_properties += [
            ("device", record.ran_on),
            *[("triton", result.how)] * bool(result.how),
        ]
        record.torch = str(torch_version())
        record.failures, record.fixed = list(result.failures), result.fixed
        record.writes = list(dict.fromkeys(each.writes for each in result.unexcused if each.writes))
        if item.config.getoption("--harness-logs"):
            record.log = result.log
        if self.slot:
            self._judge_golden(self.slot, result, record, is_update(item.config))
        if result.notes:
            item.add_report_section("call", "notes", "\n".join(result.notes))
        if record.failures:
            pytest.fail(self._explain(item, record.failures), pytrace=False)
        if result.known:
            pytest.xfail("known bug: " + "; ".join(result.known_reasons))

    def _judge_golden(
        self, slot: Slot, result: CellResult, record: CellRecord, updating: bool
    ) -> None:
        record.slot = slot if updating else None
        # The graph of a miscompile is neither worth keeping nor worth a second failure.
        if not result.values_are_right:
            return
        release = torch_version()
        record.version = release.major, release.minor
        try:
            golden = slot.peek()
        except GoldenError as error:
            record.failures.append(Failure(record.mode, "golden", str(error)))
            return
        expected = golden.graphs(self.mode, record.version, record.device)
        if updating:
            counted = self.shared.spec.counted_in_result(self.mode)
            if counted is not None and (lost := lost_edit(slot, expected, result.graphs, counted)):
                record.failures.append(Failure(record.mode, "golden", lost))
            record.graphs = {} if record.failures else result.graphs
        elif expected != result.graphs:
            message = describe_missing(slot, golden)
            if expected:
                record.changes = changes_between(expected, result.graphs)
                message = describe_changes(
                    slot, golden, record.changes, record.version, record.device
                )
            record.failures.append(Failure(record.mode, "golden", message))

    def _explain(self, item: pytest.Item, failures: list[Failure]) -> str:
        file = Path(os.path.relpath(item.path, item.config.invocation_params.dir)).as_posix()
        device = self.shared.spec.device
        command = "pytest" if device == "cpu" else f"pytest --harness-device {device}"
        record = item.stash[RECORD]
        record.rerun = f"{command} {shlex.quote(f'{file}::{item.name}')}"
        lines = [*map(str, failures), *[REPLAYED] * (record.how == REPLAYED)]
        lines += ["", f"rerun:  {record.rerun}"]
        first = failures[0]
        if first.kind == "golden" and "--update-goldens" not in first.message:
            lines.append(
                f"accept: {command} --update-goldens {shlex.quote(f'{file}::{self.shared.name}')}"
            )
        return "\n".join(lines)


def marks_of(case: Case) -> list[pytest.Mark]:
    return list(getattr(case.target, "pytestmark", []))


def make_items(module: pytest.Module, cells: Sequence[CellTest]) -> list[pytest.Function]:
    """The cells of one case as an ordinary parametrized test, so all of pytest applies to them."""
    name, case = cells[0].shared.name, cells[0].case

    def test(harness_cell: CellTest, request: pytest.FixtureRequest) -> None:
        item, place = request.node, harness_cell.case.location
        under_name(item.name, place.file, place.line, lambda: harness_cell.run(item))

    parameters = pytest.mark.parametrize("harness_cell", cells, ids=repr)
    here = test.__code__.replace(co_filename=case.location.file, co_firstlineno=case.location.line)
    test.__doc__ = case.target.__doc__
    vars(test).update(
        __test__=True,
        pytestmark=[parameters, *marks_of(case)],
        place_as=types.FunctionType(here, {}),
    )
    # pytest looks a test up by its name in the module, once, while it makes the items.
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(module.obj), name, test)
        items: list[pytest.Function] = module.ihook.pytest_pycollect_makeitem(
            collector=module, name=name, obj=test
        )
    for item in items:
        cell = item.callspec.params["harness_cell"]
        assert isinstance(cell, CellTest)
        params = f"[{cell.shared.spec.params_id}]" if cell.shared.spec.params_id else ""
        item.stash[RECORD] = CellRecord(f"{module.nodeid}::{name}{params}", str(cell.mode))
        is_inline = cell.slot and cell.slot.inline is not None
        item.stash[SHARD_KEY] = module.nodeid if is_inline else item.stash[RECORD].case
        if not item.get_closest_marker("timeout"):
            for mark in default_timeout(module.config):
                item.add_marker(mark)
    return items
