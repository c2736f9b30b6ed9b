"""A watched run, put together from the journals of its processes."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.goldens.judging import CellGraphs
from harness.goldens.updating import GoldenNews
from harness.goldens.watch_goldens import judge_recordings
from harness.model.errors import display_path
from harness.model.findings import failures_by_kind
from harness.model.modes import Mode
from harness.model.unchecked import Unchecked
from harness.model.watch_options import VARIABLE, WATCH, GraphRecord, WatchOptions
from harness.reporting.cells import CellRecord, CellReport
from harness.system.namesakes import OWN_FOLDER

_COPIES_SHOWN = 5


def variables_for_children(options: WatchOptions) -> dict[str, str]:
    """The environment with which every Python below this process is watched."""
    startup = str(OWN_FOLDER.parent / "torch_op_harness_plugin" / "startup")
    others = [
        x for x in os.environ.get("PYTHONPATH", "").split(os.pathsep) if x not in ("", startup)
    ]
    return {VARIABLE: options.to_text(), "PYTHONPATH": os.pathsep.join([startup, *others])}


@dataclass
class WatchedRun:
    fails_unchecked: bool = False
    rerun: str = ""
    graphs: dict[str, GraphRecord] = field(default_factory=dict)
    breaks: dict[str, str] = field(default_factory=dict)  # The reason, by file and line.
    problems: dict[str, None] = field(default_factory=dict)
    recordings: dict[str, list[Mapping[str, Any]]] = field(default_factory=dict)  # By test.
    golden_cells: list[CellReport] = field(default_factory=list)
    news: GoldenNews = field(default_factory=GoldenNews)

    def add(self, entries: Iterable[Mapping[str, Any]]) -> None:
        for entry in entries:
            if graph := entry.get("graph"):  # The last of a key is the newest.
                self.graphs[graph["key"]] = GraphRecord.from_dict(graph)
            if golden := entry.get("golden"):
                self.recordings.setdefault(golden["test"], []).append(golden)
            for place, reason in entry.get("breaks", {}).items():
                self.breaks.setdefault(display_path(Path(place)), reason)
            self.problems |= dict.fromkeys(filter(None, [entry.get("problem")]))

    def judge_golden(
        self, name: str, tests: Iterable[str], file: Path, is_update: bool
    ) -> CellGraphs | None:
        """Judges the graphs of these tests as one golden. Returns what an update would record."""
        tests = set(tests)
        recordings = [each for test in sorted(tests) for each in self.recordings.get(test, ())]
        failures = [x for each in self.graphs.values() if each.test in tests for x in each.failures]
        verdict = judge_recordings(recordings, file, failures, is_update)
        if verdict is None:
            return None
        record = CellRecord(name, WATCH, failures_by_kind(verdict.findings, Mode(WATCH)))
        record.changes, record.update, record.rerun = verdict.changes, verdict.update, self.rerun
        outcome = "golden" if verdict.findings else "passed"
        self.golden_cells.append(CellReport(f"{name}[{WATCH}]", record, outcome))
        return verdict.update

    def accept(self, news: GoldenNews) -> None:
        self.news = news
        for cell in self.golden_cells:
            if update := cell.record.update:
                cell.record.changes = news.accepted.get((update.slot, update.mode), [])

    @property
    def records(self) -> list[GraphRecord]:
        return sorted(
            self.graphs.values(), key=lambda x: (x.test, x.place, x.process, x.compile_id)
        )

    def cells(self) -> list[CellReport]:
        """A cell for each graph, and one for each golden."""
        cells, taken = [], Counter[str]()
        for each in self.records:
            where = ", ".join(filter(None, [f"graph {each.compile_id}", each.process, each.test]))
            name = f"{each.title}, {where}"
            taken[name] += 1
            name += f" #{taken[name]}" * (taken[name] > 1)
            record = CellRecord(name, WATCH, list(each.failures), each.unchecked, rerun=self.rerun)
            record.ran_on, record.torch = each.device, each.torch
            if self.fails_unchecked:
                gaps = [entry.finding for entry in each.unchecked]
                record.failures += failures_by_kind(gaps, Mode(WATCH))
            outcome = "passed" if each.checked else "skipped"
            outcome = record.failures[0].kind if record.failures else outcome
            reason = "" if each.checked else " ".join(map(str, each.unchecked[:1]))
            cells.append(CellReport(f"{name}[{WATCH}]", record, outcome, reason))
        return [*cells, *self.golden_cells]

    @property
    def unchecked(self) -> list[tuple[str, Unchecked]]:
        listed = [(each.title, entry) for each in self.records for entry in each.unchecked]
        return [*dict.fromkeys(listed), *(("", Unchecked("process", x)) for x in self.problems)]

    @property
    def failed(self) -> bool:
        is_wrong = any(each.record.failures for each in self.cells()) or bool(self.news.errors)
        has_gaps = self.fails_unchecked and bool(self.problems)
        return is_wrong or has_gaps or not any(each.checked for each in self.records)

    def summary(self) -> dict[str, Any]:
        """The value of `watch` in a report."""
        records = self.records
        copies = {(x.title, what): size for x in records for what, size in x.copies.items()}
        recompiles = Counter((x.title, x.recompile_reason) for x in records if x.recompile_reason)
        return {
            "graphs": len(records),
            "graphs_checked": sum(bool(each.checked) for each in records),
            "calls": sum(each.calls for each in records),
            "calls_checked": sum(each.checked for each in records),
            "backward_passes_checked": sum(each.backward_passes for each in records),
            "graph_breaks": [
                {"place": at, "reason": why} for at, why in sorted(self.breaks.items())
            ],
            "recompiles": [
                {"function": function, "reason": reason, "times": times}
                for (function, reason), times in recompiles.most_common()
            ],
            "copies": [
                {"function": function, "argument": what, "bytes": size}
                for (function, what), size in Counter(copies).most_common(_COPIES_SHOWN)
            ],
            "problems": list(self.problems),
        }
