"""One compiled graph of a watched program: counts its calls, chooses some, and reports."""

from __future__ import annotations

import re
import time
import traceback
import types
import weakref
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

import torch

from harness._torch.call_context import layout_key
from harness._torch.compiler.frames import TracedGraph
from harness.capture.frozen_args import FrozenArgs
from harness.diagnose.blame import UNKNOWN
from harness.graphs.placeholders import source_path
from harness.model.errors import Location
from harness.model.findings import Blame, Failure, Finding, failures_by_kind, module_of, paragraph
from harness.model.limits import MIB
from harness.model.modes import WATCH, Mode
from harness.model.report import Coverage
from harness.model.unchecked import Unchecked
from harness.model.watch_options import COPIES_PER_CHECK
from harness.results.graph_record import GraphRecord
from harness.system.origins import Origin, origin_of_file
from harness.watching.process_state import ProcessState
from harness.watching.replay import GraphReplay, Replayed
from harness.watching.twin import Twin

GUARDS = "guards"  # The code of a finding, and its stage.
_SMALL_CALL = 1 << 20  # Bytes. A first call is kept up to this size, to explain a later one.
_MOST_UNCHECKED = 20
_SAVE_EVERY = 5  # Seconds, for a process that is killed.


class WatchedGraph:
    def __init__(
        self,
        state: ProcessState,
        traced: TracedGraph,
        record: GraphRecord,
    ) -> None:
        self.state, self.traced, self.record = state, traced, record
        self.names = _names(traced.sources)
        self.uses = dict(zip(self.names, traced.uses, strict=True))
        self.is_wrong = False  # Then later calls would only say so again.
        self.returned: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # When checked.

        self._layouts: set[int] = set()
        self._checked_layouts = 0
        self._first: FrozenArgs | None = None
        self._has_second_compile = self._has_usable_guards = False
        self._reported: set[Hashable] = set()
        self._refusals: set[str] = set()
        self._saved_at = time.monotonic()

    def choose(self, args: Sequence[object], caller: types.FrameType) -> tuple[int, str] | None:
        """Counts a call. If it is to be checked, returns its index and where it was made."""
        index = self.record.calls
        self.record.calls += 1
        if self._guards_hold(caller, index) and self._is_chosen(args, index):
            return index, _called_at(self._own_frame(caller))
        if time.monotonic() > self._saved_at + _SAVE_EVERY:
            self.save()
        return None

    def _is_chosen(self, args: Sequence[object], index: int) -> bool:
        options = self.state.options
        if self.is_wrong or options.calls is None:
            return not self.is_wrong
        has_room = options.layouts is None or self._checked_layouts < options.layouts
        if index >= options.calls and not has_room:
            return False
        is_new = (key := layout_key(args)) not in self._layouts
        self._layouts.add(key)
        self._checked_layouts += is_new and index >= options.calls
        return is_new or index < options.calls

    def _own_frame(self, caller: types.FrameType) -> types.FrameType | None:
        """The frame of the bytecode that Dynamo has made of the function."""
        code = self.traced.frame.code
        for frame, _ in traceback.walk_stack(caller):
            if (frame.f_code.co_filename, frame.f_code.co_name) == (code.co_filename, code.co_name):
                return frame
        return None

    def _guards_hold(self, caller: types.FrameType, index: int) -> bool:
        guards = self.traced.frame.guards
        is_needed = index == 0 or (
            self._has_usable_guards and guards and guards.were_skipped(caller)
        )
        if not (guards and is_needed and (frame := self._own_frame(caller))):
            return True
        refusal = guards.refusal(frame)
        if index == 0:  # They were made from this call, so a refusal is no fault of the program.
            self._has_usable_guards = not refusal
            if refusal and guards.were_skipped(caller):
                self.leave_out(GUARDS, f"The dropped guards could not be evaluated: {refusal}.")
            return True
        if refusal and (kind := re.sub(r"\d+", "", refusal)) not in self._refusals:
            self._refusals.add(kind)
            headline = "Dynamo's guards would have refused this call, but the program drops them"
            details = [f"guard: {refusal}", "The graph was traced for a call in which that held."]
            remedy = "Keep this guard, or compile for this kind of call too."
            finding = Finding(
                "output", GUARDS, headline, details, remedy, observed=kind, call=index
            )
            failure = self._introduced(Failure.of([finding], WATCH), index, _called_at(frame))
            self.record.failures.append(replace(failure, blame=Blame(GUARDS)))
            self.save()
        return not refusal

    def keep_if_first(self, arguments: FrozenArgs, index: int) -> None:
        is_small = arguments.nbytes <= _SMALL_CALL and not arguments.lent
        if index == 0 and is_small and self.state.options.blame:
            self._first = arguments

    def report(
        self, found: Sequence[Finding], index: int, caller: str, twin: Twin | None = None
    ) -> None:
        """Saves the findings at once, since the program may not live long. Then explains them."""
        found = [each for each in found if each.identity not in self._reported]
        self._reported.update(each.identity for each in found)
        if not found:
            return
        plain = failures_by_kind([replace(each, call=index) for each in found], Mode(WATCH))
        start = len(self.record.failures)
        self.record.failures += [self._introduced(each, index, caller) for each in plain]
        self.is_wrong |= has_wrong_values(found)
        self.save()
        if not (twin and self.state.options.blame):
            return
        calls = [*([self._first] if self._first and index else []), twin.arguments]
        replayed = self._run_again(twin, calls, [replace(x, findings=found) for x in plain[:1]])
        text = replayed.explanation or paragraph(
            "No stage is blamed", [f"The graph was not replayed, since {replayed.problem}."]
        )
        blame = replayed.blame
        if module := module_of(found):
            blame = replace(blame or Blame(UNKNOWN), module=module)
        *others, last = (replace(x, blame=blame) for x in self.record.failures[start:])
        self.record.failures[start:] = [*others, last.followed_by(text)]

    def check_second_compile(
        self, twin: Twin, index: int, caller: str, code: str, why: str, how: str
    ) -> bool:
        """Checks the graph once as a case, where a twin cannot. Returns whether that was done."""
        if self._has_second_compile:
            return False
        self._has_second_compile = True
        replayed = self._run_again(twin, [twin.arguments])
        text = f"checked once, with its gradients, on a second compile{how}."
        if replayed.problem:
            text = f"not checked. A second compile would not serve, since {replayed.problem}."
        self.leave_out(code, f"{why} {text}")
        for each in replayed.failures:
            introduced = self._introduced(each, index, f"{caller}, compiled again{how}")
            self.record.failures.append(replace(introduced, mode=WATCH))
            self.is_wrong |= has_wrong_values(each.findings)
        return not replayed.problem

    def _run_again(
        self, twin: Twin, calls: Sequence[FrozenArgs], found: Sequence[Failure] = ()
    ) -> Replayed:
        options = self.state.options
        if (need := COPIES_PER_CHECK * twin.loans.nbytes // MIB) > options.memory:
            return Replayed(problem=f"it needs {need:,} MiB, and the budget is {options.memory:,}")
        replay = GraphReplay.of(self.traced, twin.call_state, options.reproducers, options.blame)
        return replay.run(calls, found)

    def count_checked(self, coverage: Coverage, uncopied: int) -> None:
        record = self.record
        record.checked += 1
        record.uncopied = max(record.uncopied, uncopied)
        record.coverage = Coverage.total([record.coverage, coverage])

    def count_backward(self, coverage: Coverage) -> None:
        self.record.backward_passes += 1
        self.record.coverage = Coverage.total([self.record.coverage, coverage])

    def add_copies(self, copies: Iterable[tuple[str, int]]) -> None:
        for what, size in copies:
            self.record.copies[what] = max(self.record.copies.get(what, 0), size)

    def _introduced(self, failure: Failure, index: int, caller: str) -> Failure:
        where = f"In {self.record.case}, call {index + 1} of its graph{caller}:"
        return replace(failure, message=f"{where}\n{failure.message}")

    def leave_out(self, code: str, sentence: str) -> None:
        self.add_unchecked([Unchecked(code, sentence)])

    def add_unchecked(self, entries: Iterable[Unchecked]) -> None:
        listed = self.record.unchecked
        for each in entries:
            alike = [other for other in listed if other.code == each.code]
            if each not in alike and len(alike) < _MOST_UNCHECKED:
                listed.append(each)

    def save(self) -> None:
        self._saved_at = time.monotonic()
        self.state.journal.add(self.record)


def _names(sources: Sequence[str]) -> list[str]:
    names, taken = [], Counter(["output"])
    for name in map(source_path, sources):
        names.append(name + "'" * taken[name])
        taken[name] += 1
    return names


def _called_at(own: types.FrameType | None) -> str:
    for frame, line in traceback.walk_stack(own.f_back) if own and own.f_back else ():
        if origin_of_file(frame.f_code.co_filename) is Origin.USER and line:
            return f", made at {Location(frame.f_code.co_filename, line)}"
    return ""


def has_wrong_values(found: Sequence[Finding]) -> bool:
    """Returns whether later checks would say nothing new, as they do after a wrong layout."""
    return any(each.kind in ("crash", "output", "mutation", "gradient") for each in found)
