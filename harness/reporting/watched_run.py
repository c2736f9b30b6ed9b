"""A watched run, put together from its journal."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from harness.goldens.judging import CellGraphs
from harness.goldens.updating import GoldenNews
from harness.goldens.watch_goldens import judge_recordings
from harness.model.errors import display_path
from harness.model.findings import failures_by_kind
from harness.model.modes import WATCH, Mode
from harness.model.report import Coverage
from harness.model.unchecked import Unchecked
from harness.model.watch_options import VARIABLE, WatchOptions
from harness.reporting.watched_functions import function_table, unmet_requirements
from harness.results.baseline import Baseline, BaselineError, is_of_audit
from harness.results.graph_record import BREAKS, COMPILATIONS, UNWATCHED, GraphRecord
from harness.results.journal import Journal
from harness.results.record import Record
from harness.system.namesakes import OWN_FOLDER

_COPIES_SHOWN = 5


def variables_for_children(options: WatchOptions) -> dict[str, str]:
    """The environment with which every Python below this process is watched."""
    startup = str(OWN_FOLDER.parent / "torch_op_harness_plugin" / "startup")
    path = os.environ.get("PYTHONPATH", "")  # An empty entry in it means the current folder.
    if startup not in path.split(os.pathsep):
        path = os.pathsep.join(filter(None, [startup, path]))
    return {VARIABLE: options.to_text(), "PYTHONPATH": path}


@dataclass
class WatchedRun:
    fails_unchecked: bool = False
    rerun: str = ""
    required: Sequence[str] = ()  # Globs for the functions that must be checked.
    baseline: Baseline = field(default_factory=Baseline)
    ending: str = ""  # How the program was cut short, if it was.
    baseline_news: str = ""
    errors: list[str] = field(default_factory=list)  # Of writing the baseline.
    graphs: dict[str, GraphRecord] = field(default_factory=dict)
    breaks: dict[str, str] = field(default_factory=dict)  # The reason, by file and line.
    # Processes, and compiles that raised. The second have the function's name.
    unwatched: dict[str, str | None] = field(default_factory=dict)
    problems: list[Record] = field(default_factory=list)  # Internal errors, and lost results.
    recordings: dict[str, list[list[Any]]] = field(default_factory=dict)  # By test, then process.
    golden_cells: list[Record] = field(default_factory=list)
    news: GoldenNews = field(default_factory=GoldenNews)

    def read(self, journal: Journal) -> None:
        self.graphs = {each.key: each for each in journal.records(GraphRecord)}
        for each in self.graphs.values():
            if each.open_checks:
                each.unchecked.append(Unchecked("signal", "Its process ended during a check."))
        self.breaks = {display_path(Path(at)): why for at, why in journal.notes(BREAKS).items()}
        self.unwatched, self.problems = journal.notes(UNWATCHED), journal.problems(WATCH)
        by_recorder: dict[str, list[Any]] = {}
        for key, each in journal.notes(COMPILATIONS).items():
            by_recorder.setdefault(key.partition(" ")[0], []).append(each)
        for compilations in by_recorder.values():
            self.recordings.setdefault(compilations[0]["test"], []).append(compilations)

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
        record = Record(name, WATCH, failures_by_kind(verdict.findings, Mode(WATCH)))
        record.changes, record.update, record.rerun = verdict.changes, verdict.update, self.rerun
        record.outcome = "golden" if verdict.findings else "passed"
        self.golden_cells.append(record)
        return verdict.update

    def accept(self, news: GoldenNews) -> None:
        self.news = news
        for cell in self.golden_cells:
            if update := cell.update:
                cell.changes = news.accepted.get((update.slot, update.mode), [])

    @property
    def records(self) -> list[GraphRecord]:
        return sorted(
            self.graphs.values(), key=lambda x: (x.test, x.place, x.process, x.compile_id)
        )

    def cells(self) -> list[Record]:
        """Returns a record for each graph and each golden, and for what belongs to neither."""
        cells, taken = list[Record](), Counter[str]()
        for each in self.records:
            where = ", ".join(
                filter(
                    None, [each.compile_id and f"graph {each.compile_id}", each.process, each.test]
                )
            )
            taken[name := f"{each.case}, {where}".removesuffix(", ")] += 1
            name += f" #{taken[name]}" if taken[name] > 1 else ""
            cells.append(self._judged(replace(each, case=name), each.checked > 0))
        if gaps := [Unchecked("process", text) for text in self.unwatched]:
            cells.append(self._judged(Record("the program", WATCH, unchecked=gaps), False))
        return [*cells, *self.unmet, *self.golden_cells, *self.problems]

    def _judged(self, record: Record, is_checked: bool) -> Record:
        gaps = [entry.finding for entry in record.unchecked] if self.fails_unchecked else []
        failures = record.failures + failures_by_kind(gaps, Mode(WATCH))
        outcome = "passed" if is_checked else "skipped"
        return replace(
            record,
            failures=failures,
            outcome=failures[0].kind if failures else outcome,
            reason="" if is_checked else " ".join(map(str, record.unchecked[:1])),
            rerun=self.rerun,
        )

    @property
    def unmet(self) -> list[Record]:
        found = unmet_requirements(
            self.required, self.records, filter(None, self.unwatched.values())
        )
        return [Record.of_finding(f"required: {each.subject}", WATCH, each) for each in found]

    @property
    def cut_short(self) -> str:
        """How the run has ended before its time, if it has."""
        has_open = any(each.open_checks for each in self.graphs.values())
        return self.ending or ("a process ended during a check" if has_open else "")

    @property
    def accepted(self) -> set[str]:
        return {entry for each in self.graphs.values() for entry in each.accepted}

    def update_baseline(self, file: Path, is_whole: bool) -> None:
        """Unless the run `is_whole`, it keeps the entries of functions that it has not checked."""
        if self.cut_short or self.problems or not any(each.checked for each in self.records):
            self.errors.append(f"{display_path(file)} was not written: this run is incomplete.")
            return
        checked = tuple(f"{each.function}: " for each in self.records if each.checked)
        try:
            entries = Baseline.update(
                file,
                self.accepted,
                lambda x: is_of_audit(x) or not (is_whole or x.startswith(checked)),
            )
        except (OSError, BaselineError) as error:
            self.errors.append(f"{display_path(file)} could not be written: {error}")
            return
        self.baseline = Baseline({each: [] for each in entries})
        self.baseline_news = f"{display_path(file)} was written."

    @property
    def unchecked(self) -> list[tuple[str, Unchecked]]:
        listed = [(each.case, entry) for each in self.records for entry in each.unchecked]
        return [*dict.fromkeys(listed), *(("", Unchecked("process", x)) for x in self.unwatched)]

    @property
    def failed(self) -> bool:
        is_wrong = any(each.failures for each in self.cells()) or bool(
            self.news.errors or self.errors
        )
        is_wrong |= any(each.open_checks for each in self.records)
        return is_wrong or not any(each.checked for each in self.records)

    def summary(self) -> dict[str, Any]:
        """The value of `watch` in a report."""
        records = self.records
        copies = {(x.case, what): size for x in records for what, size in x.copies.items()}
        recompiles = Counter((x.case, x.recompile_reason) for x in records if x.recompile_reason)
        return {
            "graphs": len(records),
            "graphs_checked": sum(bool(each.checked) for each in records),
            "calls": sum(each.calls for each in records),
            "calls_checked": sum(each.checked for each in records),
            "calls_held_against_python": sum(each.traced_calls for each in records),
            "tracing_not_checked": _distinct(
                (x.case, y) for x in records for y in x.why_not_traced
            ),
            "notes": _distinct((each.case, note) for each in records for note in each.notes),
            "backward_passes_checked": sum(each.backward_passes for each in records),
            "checkpoints": Coverage.total(each.coverage for each in records)._asdict(),
            "uncopied_bytes": max((each.uncopied for each in records), default=0),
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
            "problems": list(self.unwatched),
            "functions": function_table(records),
            "cut_short": self.cut_short,
            "accepted": sorted(self.accepted),
            "no_longer_found": sorted(
                x for x in self.baseline.entries.keys() - self.accepted if not is_of_audit(x)
            ),
        }


def _distinct(pairs: Iterable[tuple[str, str]]) -> list[dict[str, str]]:
    return [{"function": function, "text": text} for function, text in dict.fromkeys(pairs)]
