"""Chooses a program's mode: away from the bugs that are found, and towards those sought."""

import functools
import random
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from harness.diagnose.catalogue import Entry, entries
from harness.diagnose.tracing import Trace
from harness.fuzzing.evaluating import evaluate
from harness.fuzzing.fuzz_target import FuzzTarget, fuzz
from harness.fuzzing.program_trial import ProgramTrial
from harness.fuzzing.syntax import LARGER, LATER_CALLS, Program
from harness.model.findings import WRONG_KINDS
from harness.model.modes import OWN, STANDARD, Mode, matrix

# Of the trials, by whether they use Inductor and whether they stop after its passes. One that
# builds kernels takes about four times as long as the others.
_SHARES = {(False, False): 0.1, (True, True): 0.45, (True, False): 0.45}
_MOST_AIMED = 8  # Programs for each bug, on each worker.
# Of the trials that go to production modes. The last two take ten seconds and more each.
_PRODUCTION_SHARES = {"stock": 0.5, "export": 0.4, "restart": 0.05, "aoti": 0.05}


@dataclass
class Steering:
    """Moves trials to modes in which they meet none of the `avoided` entries of the catalogue."""

    avoided: Collection[str]

    def bugs_in(self, trial: ProgramTrial) -> list[str]:
        found = [each for each in _patterns_in(trial.program) if each.name in self.avoided]
        # Any other runner may have the bugs of either standard one.
        runners = [trial.mode.runner] if trial.mode.runner in STANDARD else STANDARD
        modes = [trial.mode, *(trial.mode.spelled_out()._replace(runner=name) for name in runners)]
        if (
            trial.program.later == LARGER and not trial.mode.shapes
        ):  # torch then makes sizes dynamic.
            modes += [mode._replace(shapes="dynamic") for mode in modes[1:]]
        return [
            entry.name
            for entry in found
            if any(set(x.kinds) & set(WRONG_KINDS) and x.holds_in(modes) for x in entry.occurrences)
        ]

    def detour(self, trial: ProgramTrial) -> ProgramTrial | None:
        """The same program in the next mode of that runner in which it meets no known bug."""
        modes = _modes_for(trial.program, trial.target.spec(trial.program).modes)
        at = modes.index(trial.mode)
        others = [each for each in modes[at:] + modes[:at] if each.runner == trial.mode.runner]
        detours = (replace(trial, mode=mode) for mode in others)
        return next((each for each in detours if not self.bugs_in(each)), None)


@dataclass
class Aiming:
    """Moves a program that has the pattern of a sought bug to a mode in which that shows."""

    _tries: Counter[str] = field(default_factory=Counter)

    def aimed(self, trial: ProgramTrial, found: Steering) -> ProgramTrial:
        # A pattern is wider than its bug, and must not take all the time.
        names = {each.name for each in entries() if self._tries[each.name] < _MOST_AIMED}
        sought, spec = Steering(names - {*found.avoided}), trial.target.spec(trial.program)
        modes = [x for x in _modes_for(trial.program, spec.modes) if x.runner in STANDARD]
        if trial.mode not in modes:
            return trial
        # Inductor's come last, since they take longest.
        moved = (
            replace(trial, mode=x, is_cheap=False) for x in sorted(modes, key=lambda x: x.rank)
        )
        options = [(x, bugs) for x in moved if (bugs := sought.bugs_in(x)) and not found.bugs_in(x)]
        if not options:
            return trial
        chosen, bugs = min(options, key=lambda each: min(self._tries[x] for x in each[1]))
        self._tries.update(bugs)
        needs_code = any("codegen" in each.stages for each in entries() if each.name in bugs)
        return chosen if needs_code else chosen.cheapened()


def plan(target: FuzzTarget, program: Program, chance: random.Random) -> ProgramTrial:
    """Chooses a program's one mode. A new program finds more than another mode of an old one."""
    spec = target.spec(program)
    modes = _modes_for(program, spec.modes)
    production = [mode for mode in modes if mode.runner in _PRODUCTION_SHARES]
    others = [mode for mode in modes if mode not in production]
    # Only these modes opt in to later calls. For the others, a seed gives what it always has.
    if (production or OWN in spec.runners) and chance.random() < 0.5:
        longer = program.but(later=chance.choice(LATER_CALLS))
        program = longer if evaluate(longer) else program
    if production and (not others or chance.random() < 0.5):
        shares = [_PRODUCTION_SHARES[mode.runner] for mode in production]
        return ProgramTrial(target, program, chance.choices(production, shares)[0])
    ((with_inductor, is_cheap),) = chance.choices(list(_SHARES), list(_SHARES.values()))
    fitting = [mode for mode in others if (mode in spec.inductor_modes) == with_inductor]
    trial = ProgramTrial(target, program, chance.choice(fitting or others))
    return trial.cheapened() if is_cheap else trial


def _modes_for(program: Program, modes: list[Mode]) -> list[Mode]:
    """Those that have a backward pass, if the program has gradients and there are any."""
    training = [x for x in modes if not x.inference and x.runner not in ("export", "aoti")]
    return training if training and any(each.grad for each in program.arguments) else modes


@functools.lru_cache(maxsize=64)
def _patterns_in(program: Program) -> list[Entry]:
    cell = ProgramTrial(fuzz(), program, matrix()[0]).cell
    calls = range(1 + bool(program.later))
    traces = [functools.cache(functools.partial(Trace.of, cell, call)) for call in calls]
    return [
        entry
        for entry in entries()
        if entry.stages
        and entry.has_pattern
        and entry.traced in program.source
        and any(map(entry.is_in, traces))
    ]
