"""One cell as a pytest test."""

import os
import shlex
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from harness._torch import devices
from harness._torch.compiler.settings import torch_version
from harness.api.case import Case
from harness.api.check import judge_cell
from harness.api.inputs import fixture_names
from harness.checks.verdict import CellResult
from harness.engine.cell import Cell, Shared
from harness.goldens.judging import CHANGED, CellGraphs, GoldenVerdict, judge_golden
from harness.goldens.store import Slot
from harness.model.findings import failures_by_kind
from harness.model.report import REPLAYED, TRITON_NOTES
from harness.plugin.faults import default_timeout, under_name
from harness.plugin.stash import IS_LEFT_OUT, RECORD, SHARD_KEY
from harness.plugin.update_goldens import is_update
from harness.results.record import Record


@dataclass(frozen=True, repr=False)
class CellTest:
    case: Case
    cell: Cell
    slot: Slot | None
    reproducer_folder: Callable[[], Path]
    is_left_out: bool  # By the modes of the run.

    def __repr__(self) -> str:
        return self.cell.label

    def run(self, request: pytest.FixtureRequest) -> None:
        spec, item = self.cell.spec, request.node
        if spec.only_device not in (None, spec.device):
            pytest.skip(f"The case runs only with --harness-device {spec.only_device}.")
        result = judge_cell(self._with_fixtures(request), self.reproducer_folder)
        item.stash[RECORD].unchecked = result.unchecked
        if result.skipped and not result.failures:
            pytest.skip(result.skipped)
        golden, record = self._judge_golden(result, is_update(item.config)), item.stash[RECORD]
        record.failures = result.failures + failures_by_kind(golden.findings, self.cell.mode)
        record.torch_faults = [each for each in result.torch_faults if not spec.strict]
        record.rerun = self._rerun(item, "--harness-strict") if record.torch_faults else ""
        record.changes, record.update = golden.changes, golden.update
        record.old_golden = str(self.slot) if golden.is_in_format_1 else ""
        record.ran_on, record.torch = devices.name_of(spec.device), str(torch_version())
        record.triton, record.served_by = result.triton, result.served_by
        record.coverage = result.coverage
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

    def _with_fixtures(self, request: pytest.FixtureRequest) -> Cell:
        spec = self.cell.spec
        if not (values := {name: request.getfixturevalue(name) for name in fixture_names(spec)}):
            return self.cell
        inputs = [replace(each, kwargs={**each.kwargs, **values}) for each in spec.inputs]
        # Another cell's fixtures may be other objects, so its results are of no use here.
        return replace(self.cell, spec=replace(spec, inputs=inputs), shared=Shared())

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

    def _explain(self, item: pytest.Item, record: Record) -> str:
        flags = (
            ["--harness-unchecked=fail"]
            if any(x.kind == "unchecked" for x in record.failures)
            else []
        )
        if item.config.getoption("--harness-strict"):
            flags.append("--harness-strict")
        record.rerun = self._rerun(item, *flags)
        replay = [TRITON_NOTES[REPLAYED]] if record.triton == REPLAYED else []
        lines = [*map(str, record.failures), *replay, "", f"rerun:  {record.rerun}"]
        if record.findings[0].code == CHANGED:
            lines.append(f"accept: {self._rerun(item, '--update-goldens', name=self.cell.name)}")
        return "\n".join(lines)

    def _rerun(self, item: pytest.Item, *flags: str, name: str = "") -> str:
        file = Path(os.path.relpath(item.path, item.config.invocation_params.dir)).as_posix()
        device, modes = self.cell.spec.device, item.config.getoption("--harness-modes")
        chosen = (["--harness-device", device] if device != "cpu" else []) + (
            [f"--harness-modes={modes}"] if modes else []
        )
        return shlex.join(["pytest", *chosen, *flags, f"{file}::{name or item.name}"])


def marks_of(case: Case) -> list[pytest.Mark]:
    return list(getattr(case.target, "pytestmark", []))


def make_items(module: pytest.Module, cells: Sequence[CellTest]) -> list[pytest.Function]:
    """The cells of one case as an ordinary parametrized test, so all of pytest applies to them."""
    name, case = cells[0].cell.name, cells[0].case

    def test(harness_cell: CellTest, request: pytest.FixtureRequest) -> None:
        item, place = request.node, harness_cell.case.location
        under_name(item.name, place.file, place.line, lambda: harness_cell.run(request))

    marked = [pytest.param(each, marks=each.cell.spec.marks) for each in cells]
    parameters = pytest.mark.parametrize("harness_cell", marked, ids=repr)
    fixtures = dict.fromkeys(name for each in cells for name in fixture_names(each.cell.spec))
    uses = [pytest.mark.usefixtures(*fixtures)] if fixtures else []
    here = test.__code__.replace(co_filename=case.location.file, co_firstlineno=case.location.line)
    test.__doc__ = case.target.__doc__
    vars(test).update(
        __test__=True,
        pytestmark=[parameters, *uses, *marks_of(case)],
        place_as=types.FunctionType(here, {}),
    )
    # pytest looks a test up by its name in the module, once, while it makes the items.
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(module.obj), name, test)
        items: list[pytest.Function] = module.ihook.pytest_pycollect_makeitem(
            collector=module, name=name, obj=test
        )
    is_multiplied = bool(fixtures) and len(items) > len(cells)
    if is_multiplied and case.golden is not False:
        problem = "A golden cannot follow a parametrized fixture. Use params=, or golden=False."
        raise module.CollectError(case.location.annotate(problem))
    for item in items:
        each = item.callspec.params["harness_cell"]
        assert isinstance(each, CellTest)
        params_id = each.cell.spec.params_id
        if is_multiplied:
            params_id = "-".join(
                filter(
                    None,
                    (x.strip("-") for x in item.callspec.id.rpartition(str(each.cell.mode))[::2]),
                )
            )
        params = f"[{params_id}]" if params_id else ""
        item.stash[IS_LEFT_OUT] = each.is_left_out
        item.stash[RECORD] = Record(f"{module.nodeid}::{name}{params}", str(each.cell.mode))
        is_inline = not isinstance(case.golden, bool)
        item.stash[SHARD_KEY] = module.nodeid if is_inline else item.stash[RECORD].case
        if not item.get_closest_marker("timeout"):
            for mark in default_timeout(module.config):
                item.add_marker(mark)
    return items
