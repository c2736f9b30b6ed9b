"""`Auditor`: audits the calls of one op into one report."""

from __future__ import annotations

import functools
import re
import textwrap
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from harness._torch.isolation import isolated, on_one_thread
from harness._torch.triton.interpreter import interpreting_triton
from harness.api.check import TemporaryFolder
from harness.auditing.compiling import ProgramRun
from harness.auditing.eager_audit import EagerAudit
from harness.auditing.eager_trials import eager_trial, examine_given, warm_up
from harness.auditing.fault_scripts import FaultScript
from harness.auditing.programs import PLAIN, WITH_BACKWARD, AuditProgram, programs_for
from harness.auditing.telling import Size, size_of
from harness.auditing.unsupported import Unsupported
from harness.auditing.varied_calls import with_fewer_rows
from harness.capture.frozen_call import FrozenCall
from harness.checks.contracts import rules
from harness.checks.reference import check_op_reference
from harness.compare.tolerance import Tolerance
from harness.diagnose.kernel_blame import OP
from harness.diagnose.minimal import Minimal, can_shrink
from harness.engine.cell import Spec
from harness.execute.choosing import safest_executor, start_compiler
from harness.execute.trials import run_trials
from harness.model.errors import (
    DeclarationError,
    did_you_mean,
)
from harness.model.findings import Blame, Failure, Finding, add_failures, label_prefix
from harness.model.modes import EAGER, Mode, select
from harness.model.outcome import Outcome, Status, attempt
from harness.model.report import COMPILED_PROGRAMS, ONLY_IN_EAGER, AuditReport
from harness.model.unchecked import Unchecked, add_unchecked
from harness.runners.torch_compile import AOT_EAGER, INDUCTOR
from harness.subjects.eager_op_call import EagerOpCall
from harness.variants.inner_sizes import INNER_SIZES
from harness.variants.leading_sizes import SIZES

# Each two of the other words meet in one of these.
_COVERING = select(
    ["static-v1-default", "static-v2-inference", "dynamic-v1-inference", "dynamic-v2-default"],
    INDUCTOR.modes,
)
_TRAINING = [
    *select("v2-default", AOT_EAGER.modes),
    *select("dynamic-v2-default", INDUCTOR.modes),
]
_MOST_TRACED_OPS = 100  # Beyond this a compile takes many seconds, and an audit makes some forty.


@dataclass
class Auditor:
    """Audits calls of one op into one report."""

    unsupported: Unsupported
    strict: bool
    uses_every_mode: bool = False
    compiles: bool = True
    # How the user declares these words unsupported.
    declaration: Callable[[Sequence[str]], str] = lambda words: f"unsupported={list(words)}"
    report: AuditReport = field(default_factory=AuditReport)
    _in_eager: list[EagerAudit] = field(default_factory=list)
    _not_run: int = 0
    _sizes: list[Size] = field(default_factory=list)  # Of the calls.
    on_finding: Callable[[], None] = lambda: None  # Called whenever `finish` may have more.
    needs_script: Callable[[Failure], bool] = lambda failure: True
    _scripts: dict[Hashable, Minimal] = field(default_factory=dict)  # By finding.
    _folder: Callable[[], Path] = field(default_factory=TemporaryFolder)

    def audit(self, call: FrozenCall, spec: Spec, label: str, is_whole: bool = True) -> bool:
        """Audits the call, or checks only its contract. Returns False if it cannot run here.

        An internal error costs only this call.
        """
        not_run = self._not_run

        def task() -> Outcome:
            eager = self._examine(call, spec, label)
            self.on_finding()
            if eager and is_whole and (smaller := self._smaller(eager, spec)):
                if eager.is_interpreted:  # A derivative at that size would take minutes.
                    eager.check_reference(eager.call)
                else:
                    eager.beyond_the_contract()
                add_unchecked(self.report.unchecked, eager.others.unchecked, EAGER)
                self._in_eager.append(smaller)
                self._audit(smaller, spec, ", ".join(filter(None, [label, "fewer rows"])))
                self._write_scripts(smaller, spec)
            elif eager and is_whole:
                self._audit(eager, spec, label)
            elif eager and not eager.findings:
                eager.check_reference(replace(eager.call, grads=()))
                add_unchecked(self.report.unchecked, eager.others.unchecked, EAGER)
            if eager:
                self._write_scripts(eager, spec)
            return Outcome()

        add_failures(self.report.failures, [Failure.of([x]) for x in attempt(task).findings], label)
        self.on_finding()
        return self._not_run == not_run

    def screen(self, calls: Sequence[tuple[FrozenCall, Spec]]) -> list[bool]:
        """Returns which calls keep their contract and agree with the reference, in one process."""
        safest_executor().warm_up(warm_up)
        trials = [eager_trial(x, functools.partial(_screen, x, spec)) for x, spec in calls]
        # After an internal error, each is audited by itself, which reports it.
        outcomes = attempt(lambda: Outcome(value=list(run_trials(trials)))).value
        passed = [x.status is Status.PASSED and not x.unchecked for x in outcomes or ()] or [
            False
        ] * len(calls)
        self._sizes += [
            size_of(x) for (x, _), is_sound in zip(calls, passed, strict=True) if is_sound
        ]
        return passed

    @on_one_thread()
    def _smaller(self, eager: EagerAudit, spec: Spec) -> EagerAudit | None:
        """Returns a part of a large call to go on with, in an audit that is meant to be quick."""
        is_fixed = any(
            self.unsupported.covers(x.word, eager.call.views) for x in (SIZES, INNER_SIZES)
        )
        if self.compiles or eager.findings or eager.unsent or is_fixed:
            return None
        if not (call := with_fewer_rows(eager.call, eager.is_interpreted)):
            return None
        smaller = EagerAudit(
            call, self.unsupported, spec.tolerance, spec.reference, self.on_finding
        )
        return smaller if smaller.examine_given().status is Status.PASSED else None

    @on_one_thread()
    def _write_scripts(self, eager: EagerAudit, spec: Spec) -> None:
        like = next(iter(spec.cells(eager.call.op, eager.call.name).values()))
        for each in eager.faults(self.declaration) if spec.blame and can_shrink(like) else ():
            is_wanted = each.is_verdict and self.needs_script(Failure.of([each]))
            if is_wanted and each.identity not in self._scripts:
                call = eager.shown_by.get(each.identity, eager.call)
                script = FaultScript(
                    each, call, eager.call, spec.reference, like, eager.is_interpreted
                )
                self._scripts[each.identity] = script.write(self._folder)

    def _failure(self, finding: Finding) -> Failure:
        failure = Failure.of([finding])
        if not (script := self._scripts.get(finding.identity)):
            return failure
        blame = Blame(OP, finding.op, minimal=script.path or None)
        return replace(failure, blame=blame).followed_by(textwrap.indent(script.remark, "  "))

    def _examine(self, call: FrozenCall, spec: Spec, label: str) -> EagerAudit | None:
        """Checks the call as it was given, in eager. Returns None if that does not run."""
        safest_executor().warm_up(warm_up)
        eager = EagerAudit(call, self.unsupported, spec.tolerance, spec.reference, self.on_finding)
        outcome = eager.examine_given()
        if outcome.status is Status.NOT_CHECKED:
            self._not_run += 1
            self.report.not_run[label_prefix(label) + "the call as given"] = outcome.reason
            text = f"A call of {call.name} was not audited: {outcome.reason}."
            add_unchecked(self.report.unchecked, [Unchecked("not_run", text)], EAGER)
            return None
        if problem := outcome.reason:
            problem = f"it raised {problem}" if outcome.status is Status.REFUSED else problem
            headline = f"The call is not valid in eager, so nothing was audited: {problem}"
            found = Finding("crash", "invalid", headline, [str(call)], "", "case", observed=problem)
            add_failures(self.report.failures, [Failure.of([found])], label)
            return None
        self._in_eager.append(eager)
        self._sizes.append(size_of(call))
        return eager

    def _audit(self, eager: EagerAudit, spec: Spec, label: str) -> None:
        call, is_sound = eager.call, not eager.findings
        # A kernel that writes out of bounds in the given call would do so in every variant.
        is_wild = any(each.code in rules.OUT_OF_BOUNDS for each in eager.findings)
        if not (is_wild or eager.unsent):
            eager.beyond_the_contract()
            eager.variants()
        elif is_wild:
            text = f"{call.name} leaves its memory in the given call, so nothing else was tried."
            eager.others.unchecked.append(Unchecked("not_run", text))
        prefix, report = label_prefix(label), self.report
        report.variants += [prefix + title for title in eager.ran]
        report.skipped |= {prefix + title: why for title, why in eager.skipped.items()}
        report.crashed |= {prefix + title: why for title, why in eager.crashed.items()}
        add_unchecked(report.unchecked, eager.others.unchecked, EAGER)
        if notes := [prefix + each for each in eager.others.notes]:
            report.notes.setdefault(EAGER, []).extend(notes)
        if not eager.is_repeatable and is_sound:
            report.skipped[prefix + "comparing values"] = f"the op {eager.unrepeatable}"
            text = f"{call.name} {eager.unrepeatable}, so no values were compared."
            add_unchecked(report.unchecked, [Unchecked("state", text)], EAGER)
        if eager.unsent:
            text = f"Only the given call of {call.name} was checked, in eager. {eager.unsent}"
            report.skipped[prefix + "the variants and the compiled programs"] = eager.unsent
            add_unchecked(report.unchecked, [Unchecked("not_run", text)], EAGER)
        elif not self.compiles:
            report.skipped[prefix + COMPILED_PROGRAMS] = ONLY_IN_EAGER
        elif is_sound:
            safest_executor().warm_up(start_compiler, False)
            with interpreting_triton(spec.device), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Each of dozens of compiles would repeat them.
                self._compile(eager, spec, label)
        else:
            report.skipped[prefix + COMPILED_PROGRAMS] = "the op breaks its contract"

    def _compile(self, eager: EagerAudit, spec: Spec, label: str) -> None:
        call, report, prefix = eager.call, self.report, label_prefix(label)
        spec = replace(
            spec, tolerance=_by_dtype(spec.tolerance, call), autocast=call.autocast_dtype
        )
        is_long = eager.traced_ops > _MOST_TRACED_OPS and not self.uses_every_mode
        if is_long:
            text = (
                f"{call.name} runs {eager.traced_ops:,} ops, so only its plain call and its "
                f"backward pass were compiled, in {len(_TRAINING)} modes. `audit` with modes= "
                "compiles every program."
            )
            add_unchecked(report.unchecked, [Unchecked("not_run", text)], EAGER)
        with on_one_thread():
            programs = list(programs_for(eager))
        for program in programs:
            if is_long and program.title not in (PLAIN, WITH_BACKWARD):
                report.skipped[prefix + program.title] = "the function is long"
                continue
            modes = _TRAINING if is_long else self._modes(program, spec)
            if program.title == WITH_BACKWARD and not modes:
                text = f"No mode has a backward pass, so that of {call.name} was not compiled."
                add_unchecked(report.unchecked, [Unchecked("gradient", text)], EAGER)
            if set(modes) & set(spec.inductor_modes):
                safest_executor().warm_up(start_compiler, True)
            own = replace(spec, inputs=program.inputs, modes=modes, params={}, params_id="")
            run = ProgramRun(program, call, own, eager.is_repeatable, self._folder, self.strict)
            self._take(run, label)

    def _take(self, run: ProgramRun, label: str) -> None:
        report, title = self.report, label_prefix(label) + run.program.title
        refusals: dict[Mode, str] = {}
        for verdicts in run.run():
            refusals |= verdicts.refusals
            for each in verdicts.unchecked:
                add_unchecked(report.unchecked, [replace(each, modes=())], *each.modes)
            add_failures(report.failures, verdicts.ops_faults, label)
            add_failures(report.torch_faults, verdicts.torchs_faults, label)
            if verdicts.ops_faults or verdicts.torchs_faults:
                self.on_finding()
        if ran := [str(mode) for mode in run.spec.modes if mode not in refusals]:
            report.variants.append(title)
            report.modes = list(dict.fromkeys([*report.modes, *ran]))
            report.skipped |= {f"{title}, in {mode}": why for mode, why in refusals.items()}
        elif refusals:
            report.skipped[title] = next(iter(refusals.values()))

    def _modes(self, program: AuditProgram, spec: Spec) -> list[Mode]:
        modes = spec.modes
        if not self.uses_every_mode and program.title != PLAIN:
            covering = [mode for mode in _COVERING if mode.v2 or program.calls[0].mutated]
            modes = _TRAINING if program.title == WITH_BACKWARD else covering
        if program.title == WITH_BACKWARD:
            return [x for x in modes if not (x.inference or spec.runners[x.runner].no_backward)]
        if len(program.calls) > 1:
            return [x for x in modes if x.dynamic or spec.runners[x.runner].is_automatic]
        return modes

    def finish(self, unchecked: str | None) -> AuditReport:
        """Returns the report of all that has been found so far."""
        found = (each for eager in self._in_eager for each in eager.faults(self.declaration))
        failures = [*map(self._failure, _merged(found)), *self.report.failures]
        if self.strict:
            failures += self.report.torch_faults
        report = replace(self.report, failures=failures, unchecked=list(self.report.unchecked))
        if (size := max(self._sizes, default=Size.TELLING)) is not Size.TELLING:
            report.too_small = size.words
            text = f"No call of the op could show much: {size.words}."
            report.unchecked.append(Unchecked("variant", text, (EAGER,)))
            report.has_no_elements = size is Size.EMPTY
        if unchecked == "fail":
            gaps = (replace(each.finding, at_fault="case") for each in report.unchecked)
            failures += [Failure.of([each]) for each in gaps]
        return report


def _screen(call: FrozenCall, spec: Spec) -> Outcome[Any]:
    found = examine_given(call)
    if spec.reference and not found.findings:
        found.add(check_op_reference(replace(call, grads=()), spec.reference, spec.tolerance))
    return found


def _merged(found: Iterable[Finding]) -> Iterable[Finding]:
    """Each fault once, as the first call shows it, with the variants of all."""
    first: dict[Hashable, Finding] = {}
    for each in found:
        # The items of a list of results mostly share a fault.
        subject = re.sub(r"(?<=\])\[\d+\]|\[([3-9]|\d\d+)\]", "[]", each.subject)
        key = replace(each, subject=subject) if each.subject.startswith("output") else each
        old = first.setdefault(key.identity, each)
        words = [*old.variants, *each.variants] if old.variants and each.variants else []
        first[key.identity] = replace(
            old if old.variants == () or words else each, variants=tuple(dict.fromkeys(words))
        )
    return first.values()


def _by_dtype(tolerance: Tolerance, call: FrozenCall) -> Tolerance:
    """Turns bounds by name into bounds by dtype, since the uses give results other names."""
    if not tolerance.by_name:
        return tolerance
    with isolated():
        results = EagerOpCall(call, "").calls[0].after.views
    for name in tolerance.unused_names(results):
        raise DeclarationError(
            f"tolerance= names {name!r}, which the op neither writes nor returns."
            + did_you_mean(name, results)
        )
    named = {view.dtype: own for path, view in results.items() if (own := tolerance.named(path))}
    return Tolerance(tolerance.overall, {**tolerance.by_dtype, **named})
