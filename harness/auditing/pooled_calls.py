"""Pools the calls that xdist's workers have recorded, so that any of them can audit any op."""

from __future__ import annotations

import functools
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any, cast

from filelock import FileLock

from harness._torch.ops.library import ops_in
from harness.auditing.eager_trials import eager_trial
from harness.auditing.recorded_calls import MOST_CHECKED, Recorder, Sighting
from harness.auditing.telling import Size
from harness.capture.frozen_call import FrozenCall
from harness.checks.contracts.examining import examine_writes
from harness.execute import task_pickling
from harness.execute.trials import run_trial
from harness.model.outcome import Outcome, attempt
from harness.model.raising import UserCodeError, users_code
from harness.results.journal import Journal
from harness.system.files import claim

_OFFERS, _DIFFERENTIATED, _TESTING = "recorded calls", "differentiated ops", ".testing"
_MOST_BYTES_SENT = 4 << 20  # A larger call is audited by the worker that has recorded it.


@dataclass(frozen=True)
class Offer:
    sighting: Sighting
    key: str
    is_whole: bool = False  # Whether it gets a whole audit.
    is_spare: bool = False  # Whether it gets one if another turns out not to run.


@dataclass
class CallPool:
    recorder: Recorder
    journal: Journal
    has_peers: bool
    _own: dict[str, FrozenCall] = field(default_factory=dict)  # By key.

    def __post_init__(self) -> None:
        # The system frees the lock of a worker that dies, so nobody waits for that one.
        self._testing = FileLock(self.journal.folder / f"{uuid.uuid4().hex}{_TESTING}")
        self._testing.acquire()

    def leave(self) -> None:
        self._testing.release()

    def plan(self) -> dict[str, list[Offer]]:
        """Waits until all workers have run their tests. Returns, by op, the calls to audit."""
        known = {name for each in self.recorder.namespaces for name in ops_in(each)}
        for calls in self.recorder.calls.values():
            for sighting, call in calls.frozen.items():
                self._own[key := uuid.uuid4().hex] = call
                if self.has_peers and call.nbytes <= _MOST_BYTES_SENT:
                    with suppress(UserCodeError), users_code():  # An argument may not pickle.
                        self._file(key).write_bytes(
                            task_pickling.dumps(functools.partial(_same, call), known)
                        )
                self.journal.note(_OFFERS, key, astuple(sighting))
        for name in self.recorder.differentiated:
            self.journal.note(_DIFFERENTIATED, name, None)
        self.leave()
        for file in self.journal.folder.glob(f"*{_TESTING}"):
            with FileLock(file):
                pass
        self.recorder.differentiated.update(self.journal.notes(_DIFFERENTIATED))
        by_op: dict[str, dict[Sighting, str]] = {}
        for key, (op, kind, exact, merit, *rest) in self.journal.notes(_OFFERS).items():
            by_op.setdefault(op, {})[Sighting(op, kind, exact, tuple(merit), *rest)] = key
        return {op: self._chosen(by_op[op]) for op in sorted(by_op)}

    def _chosen(self, keys: Mapping[Sighting, str]) -> list[Offer]:
        ranked = sorted(keys, key=lambda each: ([-x for x in each.merit], each.test, each.exact))
        best = list({each.kind: each for each in reversed(ranked)}.values())
        best = [
            x for x in ranked if x in best and x.merit[0] >= min(ranked[0].merit[0], Size.TELLING)
        ]
        whole = best[: self.recorder.most_audited]
        taken = {each.exact for each in whole}
        others = {x.exact: x for x in reversed(ranked) if x.exact not in taken}
        # Of the rest, other kinds tell most.
        rest = sorted(others.values(), key=lambda each: each not in best)[:MOST_CHECKED]
        if ranked[0].op in self.recorder.differentiated:
            rest += [x for x in ranked if x.lacks_formula and x not in whole + rest][:1]
        offers = [Offer(each, keys[each], is_whole=True) for each in whole]
        return offers + [Offer(each, keys[each], is_spare=each in best) for each in rest]

    def take(self, plan: Mapping[str, Sequence[Offer]]) -> Iterator[list[tuple[Offer, FrozenCall]]]:
        """Yields the calls of one op after another, leaving out what another worker has taken."""
        own_first = sorted(plan, key=lambda op: plan[op][0].key not in self._own)
        for op in (each for each in own_first if claim(self.journal.folder, f"audit {each}")):
            if taken := self._claimed(
                [(x, self._own.get(x.key) or self._load(x)) for x in plan[op]]
            ):
                yield taken
        for offers in plan.values():
            if taken := self._claimed([(each, self._own.get(each.key)) for each in offers]):
                yield taken

    def _claimed(
        self, calls: Sequence[tuple[Offer, FrozenCall | None]]
    ) -> list[tuple[Offer, FrozenCall]]:
        return [(x, call) for x, call in calls if call and claim(self.journal.folder, x.key)]

    def _load(self, offer: Offer) -> FrozenCall | None:
        """Returns another worker's call, if it runs here. It may need what a test did there."""
        try:
            with users_code():
                call = cast(FrozenCall, task_pickling.loads(self._file(offer.key).read_bytes())())
        except UserCodeError:
            return None
        trial = eager_trial(call, lambda: Outcome(examine_writes(call)), builds=False)
        return None if attempt(lambda: run_trial(trial)).ending else call

    def _file(self, key: str) -> Path:
        return self.journal.folder / f"{key}.call"


def _same(value: Any) -> Any:
    return value
