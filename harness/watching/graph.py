"""One compiled graph of a watched program: keeps its record, and reports its findings."""

from __future__ import annotations

import time
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from harness.capture.frozen_args import FrozenArgs
from harness.diagnose.blame import UNKNOWN
from harness.diagnose.catalogue import look_up
from harness.diagnose.tracing import Trace
from harness.model.findings import Blame, Failure, Finding, failures_by_kind, module_of, paragraph
from harness.model.limits import MIB
from harness.model.modes import WATCH, Mode, matrix
from harness.model.report import Coverage
from harness.model.unchecked import Unchecked
from harness.model.watch_options import COPIES_PER_CHECK
from harness.results.baseline import entry_of
from harness.results.graph_record import GraphRecord
from harness.watching.process_state import ProcessState, WatchOnce
from harness.watching.replay import GraphReplay, Replayed
from harness.watching.traced_path import TracedPath
from harness.watching.twin import Twin

GUARDS = "guards"  # The code of a finding, and its stage.
_SMALL_CALL = 1 << 20  # Bytes. A first call is kept up to this size, to explain a later one.
_MOST_UNCHECKED = 20
_MOST_SHAPES, _ARGUMENTS_WITH_SHAPES = 6, 4
_SAVE_EVERY = 5  # Seconds, for a process that is killed.
_HELD = "The graph was traced for a call in which that held."
_DROPPED = "The program drops a guard that would have refused this call: {}"
_TRACING = paragraph(
    "It first goes wrong in Dynamo",
    [
        "The compiled code does what Dynamo's graph does. The Python function does not.",
        "Write a case with these calls for a reproducer, or put the lines at fault under "
        "torch.compiler.disable.",
    ],
)
_KEEP_GUARD = "Keep this guard, or compile for this kind of call too."


@dataclass(frozen=True)
class CallSite:
    """Which call of a graph it is."""

    index: int
    caller: str  # Such as ", made at serve.py:11".
    guard: str = ""  # One that the program has dropped, and that would have refused the call.
    kind_of_guard: str = ""  # The same, without its numbers.
    trace: Hashable = None  # The new trace that fits the call.


class WatchedGraph:
    def __init__(self, state: ProcessState, record: GraphRecord) -> None:
        self.state, self.record = state, record
        self.is_wrong = False  # Then later calls would only say so again.
        self.returned: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # When checked.
        self.refusals: set[str] = set()  # The kinds of dropped guards that have been reported.
        self.judged_traces: set[Hashable] = set()
        self.paths: dict[Hashable, TracedPath] = {}  # By trace.
        self.never_traced: set[str] = set()  # What its function calls, and no trace shows.
        self.first_state: dict[str, str] | None = None  # Its function's, in words.
        self._has_tried_casts = False
        self._first: FrozenArgs | None = None
        self._second_compile: Replayed | None = None
        self._reported: set[Hashable] = set()
        self._saved_at = time.monotonic()

    def count_call(self) -> int:
        with self.state.counting:
            self.record.calls += 1
            if time.monotonic() > self._saved_at + _SAVE_EVERY:
                self.save()
            return self.record.calls - 1

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Notes in the journal that a check is going on, in case the process never ends it."""
        self._add_open(1)
        try:
            yield
        finally:
            self._add_open(-1)

    def _add_open(self, number: int) -> None:
        with self.state.guarded(), self.state.counting:
            self.record.open_checks += 0 if self.state.is_exiting else number
            self.save()

    def refuse(self, site: CallSite, why: str) -> None:
        """Reports a dropped guard that values have not judged."""
        self.refusals.add(site.kind_of_guard)
        self.record.failures += self.guard_failures(site, why)
        self.save()

    def guard_failures(self, site: CallSite, why: str, is_final: bool = True) -> list[Failure]:
        headline = "Dynamo's guards would have refused this call, but the program drops them"
        details = [f"guard: {site.guard}", _HELD]
        if why:
            details.append(f"The call was not compared with eager, since {why}.")
        finding = Finding("output", GUARDS, headline, details, _KEEP_GUARD, call=site.index)
        finding = replace(finding, observed=site.kind_of_guard)
        failures = [
            Failure.of([x], WATCH) for x in (self._unaccepted([finding]) if is_final else [finding])
        ]
        return [replace(self._introduced(x, site), blame=Blame(GUARDS)) for x in failures]

    def keep_if_first(self, arguments: FrozenArgs, site: CallSite) -> None:
        is_small = arguments.nbytes <= _SMALL_CALL and not arguments.lent
        if site.index == 0 and is_small and self.state.options.blame:
            self._first = arguments

    def _unaccepted(self, found: Sequence[Finding]) -> list[Finding]:
        entries = [entry_of(self.record.function, each) for each in found]
        accepted = list(filter(self.state.accepts, entries))
        self.record.accepted = sorted({*self.record.accepted, *accepted})
        return [each for each, entry in zip(found, entries, strict=True) if entry not in accepted]

    def report(
        self, found: Sequence[Finding], site: CallSite, twin: Twin | None = None, stage: str = ""
    ) -> None:
        """Saves the findings at once, since the program may not live long. Then explains them."""
        found = [each for each in self._unaccepted(found) if each.identity not in self._reported]
        self._reported.update(each.identity for each in found)
        if not found:
            return
        is_guarded = bool(site.guard and twin)
        if is_guarded:
            lines = [_DROPPED.format(site.guard), _HELD]
            found[0] = replace(found[0], details=[*found[0].details, *lines], remedy=_KEEP_GUARD)
        plain = failures_by_kind([replace(each, call=site.index) for each in found], Mode(WATCH))
        module = module_of(found)
        blame = Blame(GUARDS if is_guarded else stage or UNKNOWN, module=module)
        first = [self._introduced(each, site) for each in plain]
        first = [replace(x, blame=blame if is_guarded or module or stage else None) for x in first]
        self.record.failures += first
        self.is_wrong |= has_wrong_values(found)
        self.save()
        if not (twin and self.state.options.blame):
            return
        calls = [
            *([self._first] if self._first and site.index and not is_guarded else []),
            twin.arguments,
        ]
        sought = [] if is_guarded else [replace(x, findings=found) for x in plain[:1]]
        replayed = self._run_again(twin, calls, sought)
        if is_guarded and not replayed.failures:  # A compile for this very call is right.
            return
        text = replayed.explanation or paragraph(
            "No stage is blamed", [f"The graph was not replayed, since {replayed.problem}."]
        )
        blamed = (
            replace(replayed.blame, module=module or replayed.blame.module)
            if replayed.blame
            else first[0].blame
        )
        *others, last = (replace(x, blame=blamed) for x in first)
        self.withdraw(first)
        self.record.failures += [*others, last.followed_by(text)]

    def report_tracing(self, found: Sequence[Finding], site: CallSite, twin: Twin) -> None:
        """Reports what differs from the Python function, though not from Dynamo's graph."""
        if not (found := self._unaccepted(found)):
            return
        stage = "dynamo"
        known = [] if site.guard else look_up(matrix(), [stage], found, twin.graph.text, Trace)
        lines = [_TRACING, *map(str, known)]
        if site.guard:
            stage, lines = GUARDS, [_DROPPED.format(site.guard), _HELD, f"remedy: {_KEEP_GUARD}"]
        plain = failures_by_kind([replace(each, call=site.index) for each in found], Mode(WATCH))
        blame = Blame(stage, looks_like=tuple(x.name for x in known), module=module_of(found))
        *others, last = (replace(self._introduced(each, site), blame=blame) for each in plain)
        self.record.failures += [*others, last.followed_by(*lines)]
        self.is_wrong |= has_wrong_values(found)
        self.save()

    def leave_out_tracing(self, why: str) -> None:
        if why not in (listed := self.record.why_not_traced) and len(listed) < _MOST_UNCHECKED:
            listed.append(why)

    def add_notes(self, notes: Iterable[str]) -> None:
        self.record.notes = list(dict.fromkeys([*self.record.notes, *notes]))[:_MOST_UNCHECKED]

    def explain_casts(self, twin: Twin) -> None:
        """Notes, once, if a case of the graph shows that Inductor has dropped a cast."""
        if self.state.options.blame and not self._has_tried_casts:
            self._has_tried_casts = True
            self.add_notes(self._run_again(twin, [twin.arguments], ()).dropped_casts)

    def withdraw(self, failures: Sequence[Failure]) -> None:
        with self.state.counting:
            own = self.record.failures
            own[:] = [each for each in own if not any(each is other for other in failures)]

    def check_second_compile(
        self, twin: Twin, site: CallSite, code: str, why: str, how: str
    ) -> bool:
        """Checks the graph once as a case, where a twin cannot. Returns whether that was done."""
        if not (replayed := self._second_compile):
            # A case follows kernels to their state, which a watch does not.
            watch_once = None if twin.graph.custom_ops else self.state.watch_once
            replayed = self._second_compile = self._run_again(
                twin, [twin.arguments], (), watch_once
            )
            again = replace(site, caller=f"{site.caller}, compiled again{how}")
            for each in replayed.failures:
                if not (each.blame or replayed.explanation) and watch_once:
                    self.report(each.findings, again, twin)
                elif found := self._unaccepted(each.findings):
                    self.record.failures.append(replace(self._introduced(each, again), mode=WATCH))
                    self.is_wrong |= has_wrong_values(found)
        text = f"checked once, with its gradients, on a second compile{how}."
        if replayed.problem:
            text = f"not checked. A second compile would not serve, since {replayed.problem}."
        self.leave_out(code, f"{why} {text}")
        return not replayed.problem

    def _run_again(
        self,
        twin: Twin,
        calls: Sequence[FrozenArgs],
        found: Sequence[Failure],
        watch_once: WatchOnce | None = None,
    ) -> Replayed:
        options = self.state.options
        if not self.state.watch_once:
            return Replayed(problem="this is one already")
        if twin.graph.backend is None:
            return Replayed(problem="its code was loaded, and how that was compiled is not known")
        if twin.tangents:
            return Replayed(problem="its arguments have tangents, which a file does not keep")
        problem = ""
        if (need := COPIES_PER_CHECK * twin.loans.nbytes // MIB) > options.memory:
            problem = f"it needs {need:,} MiB, and the budget is {options.memory:,}"
        elif twin.graph.has_collectives:
            problem = "it has collectives, which need the other ranks"
        replay = GraphReplay.of(twin.graph, twin.call_state, options.blame)
        return replay.run(calls, found, options, self.state.tick, watch_once, problem)

    def count_checked(self, coverage: Coverage, uncopied: int, named: Mapping[str, object]) -> None:
        record = self.record
        record.checked += 1
        record.uncopied = max(record.uncopied, uncopied)
        record.coverage = Coverage.total([record.coverage, coverage])
        tensors = [(name, x) for name, x in named.items() if type(x) is torch.Tensor]
        shapes = {name: list(each) for name, each in record.shapes.items()}
        for name, tensor in tensors[:_ARGUMENTS_WITH_SHAPES]:
            seen = {*map(tuple, shapes.get(name, ())), tuple(tensor.shape)}
            ordered = sorted(map(list, seen))
            shapes[name] = ordered[: _MOST_SHAPES - 1] + ordered[_MOST_SHAPES - 1 :][-1:]
        record.shapes = shapes

    def count_backward(self, coverage: Coverage) -> None:
        self.record.backward_passes += 1
        self.record.coverage = Coverage.total([self.record.coverage, coverage])

    def add_copies(self, copies: Iterable[tuple[str, int]]) -> None:
        known = self.record.copies  # Another thread may be saving it.
        self.record.copies = known | {what: max(known.get(what, 0), size) for what, size in copies}

    def _introduced(self, failure: Failure, site: CallSite) -> Failure:
        where = f"In {self.record.case}, call {site.index + 1} of its graph{site.caller}:"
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
        with self.state.counting:
            self._saved_at = time.monotonic()
            self.state.journal.add(self.record)


def has_wrong_values(found: Sequence[Finding]) -> bool:
    """Returns whether later checks would say nothing new, as they do after a wrong layout."""
    return any(each.kind in ("crash", "output", "mutation", "gradient") for each in found)
