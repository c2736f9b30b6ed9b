"""One process's share of a fuzzing run: generate, screen, and look into what goes wrong."""

import hashlib
import itertools
import json
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from hypothesis.database import ExampleDatabase

from harness._torch import devices
from harness._torch.compiler.settings import torch_version
from harness.diagnose.catalogue import entries
from harness.diagnose.reproducer.confirming import reproduce
from harness.execute.choosing import safest_executor
from harness.fuzzing.board import BUG, UNCONFIRMED, UNSHRUNK, Board
from harness.fuzzing.diagnosis import Diagnosis, case_text, diagnose, failing_modes, modes_to_try
from harness.fuzzing.drawing_programs import batch
from harness.fuzzing.evaluating import evaluate, traits
from harness.fuzzing.fuzz_target import FuzzTarget
from harness.fuzzing.program_trial import ProgramTrial, compile_a_program, run_programs, symptoms_in
from harness.fuzzing.shrinking import shrink
from harness.fuzzing.steering import Aiming, Steering, plan
from harness.fuzzing.syntax import Program
from harness.model.modes import FUZZ, Mode, describe
from harness.model.outcome import Outcome
from harness.results.fuzz_record import FuzzRecord, Symptom
from harness.system.files import write_atomically

_SERIES = 12  # Trials to one fork.


class _OutOfTimeError(Exception):
    pass


@dataclass
class Worker:
    name: str
    targets: Sequence[FuzzTarget]
    board: Board
    out: Path
    seed: int
    finds_known: bool
    seconds: float = float("inf")
    most_programs: float = float("inf")
    database: ExampleDatabase | None = None
    on_progress: Callable[[], None] = lambda: None
    tally: Counter[str] = field(default_factory=Counter)
    _aiming: Aiming = field(default_factory=Aiming)

    def run(self) -> None:
        if not self._is_late:
            safest_executor().warm_up(compile_a_program)
        for trial in self._carried_over():
            self._screen([trial])
        for number in itertools.count():
            if self._is_done:
                break
            if self.board.claim(f"batch {number}"):
                target, seed = self.targets[number % len(self.targets)], f"{self.seed} {number}"
                chance = random.Random(seed)
                drawn = [
                    each for each in batch(target.strategy, seed) if each.runs_on(target.device)
                ]
                self._screen(self._aimed([plan(target, each, chance) for each in drawn]))
        self.board.running(self.name).unlink(missing_ok=True)

    @property
    def _is_late(self) -> bool:
        """Whether a program that fails now could no longer be shrunk in time."""
        return self.board.elapsed() >= self.seconds - min(self.seconds / 6, 30)

    @property
    def _is_done(self) -> bool:
        return self._is_late or self.tally["ran"] >= self.most_programs

    def _count(self, *keys: str) -> None:
        self.tally.update(keys)
        self.board.save_tally(self.tally)
        self.on_progress()

    @property
    def _steering(self) -> Steering:
        if not self.finds_known:
            return Steering([entry.name for entry in entries()])
        return Steering([name for each in self.board.findings() for name in each.looks_like])

    def _aimed(self, planned: list[ProgramTrial]) -> list[ProgramTrial]:
        steering = self._steering
        return [self._aiming.aimed(x, steering) for x in planned] if self.finds_known else planned

    def _screen(self, planned: list[ProgramTrial]) -> None:
        while planned and not self._is_done:
            steering = self._steering
            size = int(min(_SERIES, self.most_programs - self.tally["ran"]))
            steered = [(each, steering.detour(each)) for each in planned[:size]]
            series = [detour for _, detour in steered if detour]

            def starting(index: int, series: list[ProgramTrial] = series) -> bool:
                self._note_running(series[index])
                return not (index and self._is_late)

            results = _up_to_a_failure(run_programs(series, starting))
            for first, detour in steered:
                if detour and not results:
                    break
                del planned[0]
                bugs = [BUG + name for name in steering.bugs_in(first)[:1]]
                fate = ["ran", *(["moved"] if bugs else [])] if detour else ["excluded"]
                self._count("generated", *fate, *bugs)
                if detour:
                    outcome = results.pop(0)
                    self.tally["generated code"] += bool(outcome.value)
                    self._count(*(["not judged"] if outcome.reason else []))
                    self._look_into(detour, symptoms_in(outcome))

    def _note_running(self, trial: ProgramTrial) -> None:
        text = case_text(trial, "The process died while it ran this program.")
        saved = json.dumps([text, len(trial.program.statements)])
        write_atomically(self.board.running(self.name), saved.encode())

    def _look_into(self, trial: ProgramTrial, symptoms: list[Symptom]) -> None:
        if not symptoms:
            self._forget(trial)
            return
        self._count("failed")
        news = next((each for each in symptoms if not self._is_old(trial, each)), None)
        if news is None:
            self._count("repeats")
            return
        # Kept until it is dealt with, since time, or the user's patience, may run out first.
        kept = self.out / UNSHRUNK / f"{hashlib.sha256(_saved(trial)).hexdigest()[:12]}.py"
        write_atomically(kept, case_text(trial, f"It shows {news}. It is not shrunk.").encode())
        self._remember(trial)
        self._count(UNSHRUNK)
        try:
            small = self._shrunk(trial, news)
        except _OutOfTimeError:
            return
        diagnosis = diagnose(small, news) or diagnose(trial, news)
        self._forget(trial)
        if diagnosis:
            self._report(diagnosis)
        elif trial.is_cheap:
            self._count("only screened")
        else:  # It needs what earlier programs left in the process, or reads garbage.
            story = f"It showed {news} once, after other programs, and not when it ran alone."
            write_atomically(self.out / UNCONFIRMED / kept.name, case_text(trial, story).encode())
            self._count(UNCONFIRMED)
        kept.unlink(missing_ok=True)
        with suppress(OSError):
            kept.parent.rmdir()
        self.tally[UNSHRUNK] -= 1
        self._count()

    def _is_old(self, trial: ProgramTrial, symptom: Symptom) -> bool:
        """Whether the program has all that an earlier finding needed to go wrong in this way."""
        found = traits(trial.program)
        return any(
            each.symptom == symptom
            and not each.looks_like
            and (
                symptom.has_own_words or (str(trial.mode) in each.modes and found >= {*each.traits})
            )
            for each in self.board.findings()
        )

    def _shrunk(self, trial: ProgramTrial, symptom: Symptom) -> ProgramTrial:
        cheap = trial.cheapened()
        if cheap != trial and symptom in cheap.symptoms():
            trial = cheap
        steering = self._steering

        def still_fails(program: Program) -> bool:
            if self.board.elapsed() > self.seconds:
                raise _OutOfTimeError
            self.on_progress()
            smaller = replace(trial, program=program)
            if steering.bugs_in(smaller):  # It must not turn into a bug that is known.
                return False
            if not program.runs_on(trial.target.device):
                return False
            self._note_running(smaller)
            return symptom in smaller.symptoms()

        return replace(trial, program=shrink(trial.program, still_fails))

    def _report(self, diagnosis: Diagnosis) -> None:
        trial, known = diagnosis.trial, diagnosis.blame.looks_like
        is_repeat = {*known} & {name for each in self.board.findings() for name in each.looks_like}
        tried = modes_to_try(diagnosis)
        modes = [] if is_repeat else failing_modes(diagnosis, tried)
        name = diagnosis.name(modes)
        if is_repeat or not self.board.claim(f"finding {name}"):
            self._count("repeats")
            return
        folder, where = self.out / name, describe(modes, tried)
        found = FuzzRecord(
            name,
            FUZZ,
            diagnosis.failures,
            torch=str(torch_version()),
            ran_on=devices.name_of(trial.target.device),
            run=self.board.name,
            folder=str(folder),
            symptom=diagnosis.symptom,
            statements=len(trial.program.statements),
            seconds=self.board.elapsed(),
            place=diagnosis.place,
            modes=list(map(str, modes)),
            where=where,
            traits=sorted(traits(trial.program)),
            looks_like=known,
            reason="The run ended before its reproducer was tried.",
        )
        story = f"It fails in: {where}\n{diagnosis.message}"
        write_atomically(folder / "case.py", case_text(trial, story).encode())
        self._remember(trial)
        self.board.publish(found)
        self.on_progress()
        script = reproduce(trial.cell, diagnosis.finding, folder / "repro.py")
        if script.path:  # Its program is shrunk and its data are made up, so it is both.
            blame = replace(diagnosis.blame, reproducer=script.path, minimal=script.path)
            found = replace(found, failures=[replace(x, blame=blame) for x in found.failures])
        self.board.publish(replace(found, reason="" if script.path else script.remark))

    def _remember(self, trial: ProgramTrial) -> None:
        if self.database:
            self.database.save(_key(trial.target), _saved(trial))

    def _forget(self, trial: ProgramTrial) -> None:
        if self.database:
            self.database.delete(_key(trial.target), _saved(trial))

    def _carried_over(self) -> Iterator[ProgramTrial]:
        for target in self.targets if self.database else []:
            assert self.database
            for value in sorted(self.database.fetch(_key(target)), key=len):
                if self._is_done or not self.board.claim(f"saved {target.home} {value!r}"):
                    continue
                with suppress(ValueError, KeyError, TypeError):  # From another release.
                    mode, _, data = value.partition(b" ")
                    trial = ProgramTrial(
                        target, Program.from_bytes(data), Mode.parse(mode.decode())
                    )
                    if evaluate(trial.program) and trial.mode in target.spec(trial.program).modes:
                        yield trial


def _up_to_a_failure(outcomes: Iterable[Outcome[bool]]) -> list[Outcome[bool]]:
    """Takes no more after one, since its cause may change which programs are run."""
    taken = []
    for each in outcomes:
        taken.append(each)
        if each.findings:
            break
    return taken


def _key(target: FuzzTarget) -> bytes:
    return f"torch-op-harness fuzz {target.home}".encode()


def _saved(trial: ProgramTrial) -> bytes:
    return str(trial.mode).encode() + b" " + trial.program.to_bytes()
