"""One cell as a pytest test."""

import os
import shlex
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness._torch import devices
from harness._torch.compiler.settings import torch_version
from harness.api.case import Case
from harness.api.check import judge_cell
from harness.checks.verdict import CellResult
from harness.engine.cell import Cell
from harness.goldens.judging import CHANGED, CellGraphs, GoldenVerdict, judge_golden
from harness.goldens.store import Slot
from harness.model.findings import failures_by_kind
from harness.model.report import REPLAYED, TRITON_NOTES
from harness.plugin.faults import default_timeout, under_name
from harness.plugin.stash import RECORD, SHARD_KEY
from harness.plugin.update_goldens import is_update
from harness.reporting.cells import CellRecord


@dataclass(frozen=True, repr=False)
class CellTest:
    case: Case
    cell: Cell
    slot: Slot | None
    reproducer_folder: Callable[[], Path]

    def __repr__(self) -> str:
        return self.cell.label

    def run(self, item: pytest.Item) -> None:
        spec = self.cell.spec
        if spec.only_device not in (None, spec.device):
            pytest.skip(f"The case runs only with --harness-device {spec.only_device}.")
        result = judge_cell(self.cell, self.reproducer_folder)
        item.stash[RECORD].unchecked = result.unchecked
        if result.skipped and not result.failures:
            pytest.skip(result.skipped)
        golden, record = self._judge_golden(result, is_update(item.config)), item.stash[RECORD]
        record.failures = result.failures + failures_by_kind(golden.findings, self.cell.mode)
        record.changes, record.update = golden.changes, golden.update
        record.old_golden = str(self.slot) * golden.is_in_format_1
        record.ran_on, record.torch = devices.name_of(spec.device), str(torch_version())
        record.triton = result.triton
        record.log = result.log if item.config.getoption("--harness-logs") else ""
        item.user_properties.append(("device", record.ran_on))
        if result.triton:
            item.user_properties.append(("triton", TRITON_NOTES[result.triton]))
        if result.notes:
            item.add_report_section("call", "notes", "\n".join(result.notes))
        if record.failures:
            pytest.fail(self._explain(item, record), pytrace=False)
        if result.known:
            pytest.xfail("known bug: " + "; ".join(result.known_reasons))

    def _judge_golden(self, result: CellResult, updating: bool) -> GoldenVerdict:
        def is_stated(op: str) -> bool:
            return any(each.states_count_of(op) for each in cell.expectations)

        if not self.slot:
            return GoldenVerdict()
        cell, version = self.cell, (torch_version().major, torch_version().minor)
        graphs = CellGraphs(self.slot, cell.mode, version, cell.spec.device, result.graphs)
        return judge_golden(
            graphs, result.printout, result.failures, result.known, updating, is_stated
        )

    def _explain(self, item: pytest.Item, record: CellRecord) -> str:
        file = Path(os.path.relpath(item.path, item.config.invocation_params.dir)).as_posix()
        device = self.cell.spec.device
        command = "pytest" if device == "cpu" else f"pytest --harness-device {device}"
        flags = " --harness-unchecked=fail" * any(x.kind == "unchecked" for x in record.failures)
        record.rerun = f"{command}{flags} {shlex.quote(f'{file}::{item.name}')}"
        replay = [TRITON_NOTES[REPLAYED]] * (record.triton == REPLAYED)
        lines = [*map(str, record.failures), *replay, "", f"rerun:  {record.rerun}"]
        if record.findings[0].code == CHANGED:
            case = shlex.quote(f"{file}::{self.cell.name}")
            lines.append(f"accept: {command} --update-goldens {case}")
        return "\n".join(lines)


def marks_of(case: Case) -> list[pytest.Mark]:
    return list(getattr(case.target, "pytestmark", []))


def make_items(module: pytest.Module, cells: Sequence[CellTest]) -> list[pytest.Function]:
    """The cells of one case as an ordinary parametrized test, so all of pytest applies to them."""
    name, case = cells[0].cell.name, cells[0].case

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
        each = item.callspec.params["harness_cell"]
        assert isinstance(each, CellTest)
        params = f"[{each.cell.spec.params_id}]" if each.cell.spec.params_id else ""
        item.stash[RECORD] = CellRecord(f"{module.nodeid}::{name}{params}", str(each.cell.mode))
        is_inline = each.slot and each.slot.inline is not None
        item.stash[SHARD_KEY] = module.nodeid if is_inline else item.stash[RECORD].case
        if not item.get_closest_marker("timeout"):
            for mark in default_timeout(module.config):
                item.add_marker(mark)
    return items
