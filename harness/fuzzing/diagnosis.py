"""From a shrunk program to its cause, its case file and its reproducer."""

import hashlib
import re
import textwrap
from dataclasses import dataclass, replace

from harness._torch.compiler.settings import torch_version
from harness.diagnose.blame import UNKNOWN
from harness.diagnose.explaining import explain
from harness.engine.crashes import death
from harness.execute import safest_executor
from harness.execute.executor import Died
from harness.fuzzing.board import Symptom
from harness.fuzzing.evaluating import OVERLAPPING, traits
from harness.fuzzing.generated_kernels import helper_source, op_source
from harness.fuzzing.program_trial import ProgramTrial, outcome_or_death, symptom_of
from harness.fuzzing.syntax import LATER_CALLS
from harness.model.findings import Blame, Finding, failures_by_kind
from harness.model.modes import Mode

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
    finding: Finding
    blame: Blame
    message: str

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

    def examine() -> tuple[Finding, Blame, str] | None:
        result = real.run_here()
        shown = [each for each in result.miscompiles if symptom_of(each) == wanted]
        if not shown:
            return None
        result.failures = failures_by_kind(shown, real.mode)
        explain(real.cell, result, None)
        blame = result.failures[0].blame or Blame(UNKNOWN)
        return shown[0], blame, "\n".join(map(str, result.failures))

    answer = safest_executor().run(examine)
    if isinstance(answer, Died):
        finding = death(answer)
        return Diagnosis(real, finding, Blame(UNKNOWN), str(finding))
    return answer and Diagnosis(real, *answer)


def failing_modes(diagnosis: Diagnosis) -> list[Mode]:
    trial = diagnosis.trial
    others = [replace(trial, mode=mode) for mode in trial.cell.spec.modes if mode != trial.mode]
    outcomes = map(
        outcome_or_death, others, safest_executor().map(ProgramTrial.outcome_here, others)
    )
    pairs = zip(others, outcomes, strict=True)
    failing = [other.mode for other, outcome in pairs if diagnosis.symptom in outcome.symptoms]
    return sorted([trial.mode, *failing], key=lambda mode: mode.rank)


def case_text(trial: ProgramTrial, story: str) -> str:
    program, target = trial.program, trial.target
    heading = f"Found by fuzzing on torch {torch_version()}, in {trial.mode}.\n\n{story}"
    imports = ["import zlib\n"] * bool(program.schemas) + ["import torch"]
    options = ""
    if target.options:
        imports.append(f"import {target.home.rpartition('.')[0]}")
        options = f", **{target.home}.options"
    if target.modes_of_run and "modes" not in target.options:
        options = f", modes={list(dict.fromkeys(x.runner for x in trial.cell.spec.modes))}{options}"
    imports.append(f"\nfrom harness import case{', op' * bool(program.schemas)}")
    ops = [op_source(schema, name) for name, schema in program.schemas.items()]
    decorated = f"@case(inputs=inputs, golden=False{options})\ndef program("
    comment = textwrap.indent("\n".join(heading.strip().splitlines()), "# ", lambda _: True)
    parts = [
        re.sub(r"(?m) +$", "", comment) + "\n\n" + "\n".join(imports),
        *([helper_source(), *ops] if ops else []),
        program.source.replace("def program(", decorated),
    ]
    return "\n\n\n".join(each.strip() for each in parts) + "\n"
