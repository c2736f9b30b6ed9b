"""From a shrunk program to its cause, its case file and its reproducer."""

from __future__ import annotations

import hashlib
import re
import textwrap
from dataclasses import dataclass, replace

from harness._torch.compiler.settings import torch_version
from harness.checks.verdict import Finding
from harness.diagnose import blame as stages
from harness.diagnose.explaining import Explainer
from harness.engine.executor import Died, apart
from harness.fuzzing.evaluating import OVERLAPPING, traits
from harness.fuzzing.kernels import helper_source, op_source
from harness.fuzzing.trials import Trial, symptom, wrong_findings
from harness.model.modes import Mode
from harness.model.report import Blame

# Programs that differ only in other traits are taken to show one cause.
_TELLING = {
    *("op", "dtype view", "expand", "as_strided", "foreach", "index", "scatter", "detach"),
    *("offset input", "piece input", "window input", "empty input", "tensor list"),
}


@dataclass(frozen=True)
class Diagnosis:
    trial: Trial
    finding: Finding
    blame: Blame
    message: str

    @property
    def symptom(self) -> str:
        return symptom(self.finding)

    @property
    def place(self) -> str:
        return self.blame.culprit or self.blame.stage

    def name(self, modes: list[Mode]) -> str:
        """Equal for programs with one cause, as far as that can be told."""
        if self.blame.looks_like:
            return self.blame.looks_like[0]
        found = traits(self.trial.program)
        stem = re.sub(r"\W+", "_", f"{self.place} {self.symptom.partition(':')[0]}").lower()
        key: object = self.symptom, sorted(map(str, modes)), sorted(found & _TELLING)
        if self.finding.kind == "crash" and ": " in self.symptom.removeprefix("crash: "):
            key = self.symptom  # The exception's own words tell more.
        elif OVERLAPPING in found:
            stem, key = f"overlapping_arguments_{stem}", ""
        return f"{stem}_{hashlib.sha256(repr(key).encode()).hexdigest()[:4]}"


def diagnose(trial: Trial, wanted: str) -> Diagnosis | None:
    """None unless the real torch.compile shows the symptom."""
    real = replace(trial, is_cheap=False)

    def examine() -> tuple[Finding, Blame, str] | None:
        result = real.run_here()
        shown = [each for each in wrong_findings(result) if symptom(each) == wanted]
        if not shown:
            return None
        result.unexcused = shown
        spec = real.target.spec(real.program)
        Explainer(real.program.function, "program", spec, None).explain(real.mode, result, False)
        failures = [each for each in result.failures if any(each.kind == one.kind for one in shown)]
        return shown[0], failures[0].blame or Blame(stages.UNKNOWN), "\n".join(map(str, failures))

    answer = apart(examine)
    if isinstance(answer, Died):
        finding = real.died(answer)
        return Diagnosis(real, finding, Blame(stages.UNKNOWN), finding.text)
    return answer and Diagnosis(real, *answer)


def failing_modes(diagnosis: Diagnosis) -> list[Mode]:
    trial = diagnosis.trial

    others = [each for each in trial.target.spec(trial.program).modes if each != trial.mode]
    trials = [replace(trial, mode=mode) for mode in others]
    shown = apart(lambda: [each.symptoms_here() for each in trials])
    if isinstance(shown, Died):
        shown = [each.symptoms() for each in trials]
    failing = [mode for mode, each in zip(others, shown, strict=True) if diagnosis.symptom in each]
    return sorted([trial.mode, *failing], key=lambda mode: mode.rank)


def case_text(trial: Trial, story: str) -> str:
    program, target = trial.program, trial.target
    heading = f"Found by fuzzing on torch {torch_version()}, in {trial.mode}.\n\n{story}"
    imports = ["import zlib\n"] * bool(program.schemas) + ["import torch"]
    options = ""
    if target.options:
        imports.append(f"import {target.home.rpartition('.')[0]}")
        options = f", **{target.home}.options"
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
