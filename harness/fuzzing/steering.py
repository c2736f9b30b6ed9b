"""Keeps trials away from bugs that are known, or that this run has found already."""

from __future__ import annotations

import functools
import random
from collections.abc import Collection
from dataclasses import dataclass, replace

from harness.diagnose.catalogue import Entry, entries
from harness.diagnose.features import FEATURES
from harness.diagnose.tracing import Trace
from harness.fuzzing.syntax import Program
from harness.fuzzing.target import FuzzTarget, fuzz
from harness.fuzzing.trials import Trial
from harness.model.modes import BACKENDS, Mode
from harness.model.report import WRONG_KINDS

# Of the trials. One that builds kernels takes about four times as long as the others.
_SHARES = {"aot_eager": 0.1, "passes": 0.45, "inductor": 0.45}


@dataclass
class Steering:
    """`avoided` names the catalogue's entries to steer round."""

    avoided: Collection[str]

    def bugs_in(self, trial: Trial) -> list[str]:
        found = [each for each in _patterns_in(trial.program) if each.name in self.avoided]
        # A backend of the user's may have the bugs of either of torch's.
        backends = [trial.mode.backend] if trial.mode.backend in BACKENDS else BACKENDS
        return [
            entry.name
            for entry in found
            if any(
                set(each.kinds) & set(WRONG_KINDS)
                and each.holds_in(trial.mode._replace(backend=name))
                for each in entry.occurrences
                for name in backends
            )
        ]

    def detour(self, trial: Trial) -> Trial | None:
        """The same program in the next mode of that backend in which it meets no known bug."""
        modes = trial.target.spec(trial.program).modes
        at = modes.index(trial.mode)
        others = [each for each in modes[at:] + modes[:at] if each.backend == trial.mode.backend]
        detours = (replace(trial, mode=mode) for mode in others)
        return next((each for each in detours if not self.bugs_in(each)), None)


def plan(target: FuzzTarget, program: Program, chance: random.Random) -> Trial:
    """Each program runs in one mode: a new program finds more than another mode of an old one."""
    modes = target.spec(program).modes
    (engine,) = chance.choices(list(_SHARES), list(_SHARES.values()))
    wanted = "aot_eager" if engine == "aot_eager" else "inductor"
    mode = chance.choice([each for each in modes if each.backend == wanted] or modes)
    is_cheap = engine == "passes" and mode.backend == "inductor" and "backend" not in target.options
    return Trial(target, program, mode, is_cheap)


@functools.lru_cache(maxsize=64)
def _patterns_in(program: Program) -> list[Entry]:

    mode = Mode.parse("aot_eager-static-v2-default")
    trace = Trace.of(program.function, fuzz().spec(program), mode)
    return [
        entry
        for entry in entries()
        if entry.stages
        and entry.traced in program.source
        and all(FEATURES[name](trace) for name in entry.features)
    ]
