"""From a shrunk program to its cause, its case file and its reproducer."""

import hashlib
import re
import textwrap
from dataclasses import dataclass, replace

from harness._torch.compiler.settings import torch_version
from harness.diagnose.blame import UNKNOWN
from harness.diagnose.explaining import explain
from harness.diagnose.symptoms import symptom_of
from harness.engine.crashes import cell_death
from harness.execute.trials import Trial, run_trial
from harness.fuzzing.evaluating import OVERLAPPING, traits
from harness.fuzzing.generated_kernels import helper_source, op_source
from harness.fuzzing.program_trial import ProgramTrial, run_programs, symptoms_in
from harness.fuzzing.syntax import LATER_CALLS
from harness.model.findings import Blame, Failure, Finding, failures_by_kind
from harness.model.modes import Mode
from harness.model.outcome import Outcome
from harness.results.fuzz_record import Symptom

# Programs that differ only in other traits are taken to show one cause.
_TELLING = {
    *("op", "dtype view", "expand", "as_strided", "foreach", "index", "scatter", "detach"),
    *("offset input", "piece input", "window input", "empty input", "tensor list"),
    "requires grad",
    *(f"later call: {each}" for each in LATER_CALLS),
}


@dataclass(frozen=True)
class Diagnosis:
    trial: ProgramTrial
    failures: list[Failure]

    @property
    def finding(self) -> Finding:
        return self.failures[0].findings[0]

    @property
    def blame(self) -> Blame:
        return self.failures[0].blame or Blame(UNKNOWN)

    @property
    def message(self) -> str:
        return "\n".join(map(str, self.failures))

    @property
    def symptom(self) -> Symptom:
        return symptom_of(self.finding)

    @property
    def place(self) -> str:
        return self.blame.culprit or self.blame.stage

    def name(self, modes: list[Mode]) -> str:
        """A name that is equal for programs with one cause, as far as that can be told."""
        if self.blame.looks_like:
            return self.blame.looks_like[0]
        found = traits(self.trial.program)
        stem = re.sub(r"\W+", "_", f"{self.place} {self.symptom.what}").lower()
        key: object = str(self.symptom), sorted(map(str, modes)), sorted(found & _TELLING)
        if self.symptom.has_own_words:
            key = str(self.symptom)
        elif OVERLAPPING in found:
            stem, key = f"overlapping_arguments_{stem}", ""
        return f"{stem}_{hashlib.sha256(repr(key).encode()).hexdigest()[:4]}"


def diagnose(trial: ProgramTrial, wanted: Symptom) -> Diagnosis | None:
    """Finds the stage of the symptom. Returns None unless the real torch.compile shows it."""
    real = replace(trial, is_cheap=False)

    def examine() -> Outcome[list[Failure]]:
        result = real.run_here()
        shown = [each for each in result.miscompiles if symptom_of(each) == wanted]
        result.failures = failures_by_kind(shown, real.mode)
        if shown:
            explain(real.cell, result, None)
        return Outcome(shown, value=result.failures)

    outcome = run_trial(Trial(examine, cell_death))
    failures = outcome.value or failures_by_kind(outcome.findings, real.mode)
    return Diagnosis(real, failures) if failures else None


def modes_to_try(diagnosis: Diagnosis) -> list[Mode]:
    """All modes, or for a bug whose modes the catalogue has, those that differ in one word."""
    own, modes = diagnosis.trial.mode, diagnosis.trial.cell.spec.modes
    near = [x for x in modes if sum(a != b for a, b in zip(x, own, strict=True)) <= 1]
    return near if diagnosis.blame.looks_like else modes


def failing_modes(diagnosis: Diagnosis, tried: list[Mode]) -> list[Mode]:
    trial = diagnosis.trial
    others = [replace(trial, mode=mode) for mode in tried if mode != trial.mode]
    pairs = zip(others, run_programs(others), strict=True)
    failing = [other.mode for other, outcome in pairs if diagnosis.symptom in symptoms_in(outcome)]
    return sorted([trial.mode, *failing], key=lambda mode: mode.rank)


def case_text(trial: ProgramTrial, story: str) -> str:
    program, target = trial.program, trial.target
    heading = f"Found by fuzzing on torch {torch_version()}, in {trial.mode}.\n\n{story}"
    imports = (["import zlib\n"] if program.schemas else []) + ["import torch"]
    options = ""
    if target.options:
        imports.append(f"import {target.home.rpartition('.')[0]}")
        options = f", **{target.home}.options"
    if target.modes_of_run and "modes" not in target.options:
        options = f", modes={list(dict.fromkeys(x.runner for x in trial.cell.spec.modes))}{options}"
    imports.append(f"\nfrom harness import case{', op' if program.schemas else ''}")
    ops = [op_source(schema, name) for name, schema in program.schemas.items()]
    decorated = f"@case(inputs=inputs, golden=False{options})\ndef program("
    comment = textwrap.indent("\n".join(heading.strip().splitlines()), "# ", lambda _: True)
    parts = [
        re.sub(r"(?m) +$", "", comment) + "\n\n" + "\n".join(imports),
        *([helper_source(), *ops] if ops else []),
        program.source.replace("def program(", decorated),
    ]
    return "\n\n\n".join(each.strip() for each in parts) + "\n"
