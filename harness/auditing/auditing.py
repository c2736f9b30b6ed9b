"""`audit`: the whole of it, for the calls that a factory makes or that tests made."""

from __future__ import annotations

import functools
import inspect
import os
import re
import textwrap
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness._torch.autograd import function_class
from harness._torch.isolation import isolated, on_one_thread
from harness._torch.ops.interception import Args, Kwargs, chosen_overload
from harness._torch.ops.library import (
    Op,
    coordinates,
    find_overloads,
    is_opaque,
    overloads_of,
    schema_of,
)
from harness._torch.triton.interpreter import interpreting_triton
from harness.api.check import TemporaryFolder
from harness.api.options import Options, parse_options, require_device
from harness.auditing.compiling import ProgramRun
from harness.auditing.eager_audit import EagerAudit
from harness.auditing.eager_trials import eager_trial, examine_given, warm_up
from harness.auditing.fault_scripts import FaultScript
from harness.auditing.programs import PLAIN, WITH_BACKWARD, AuditProgram, programs_for
from harness.auditing.telling import Size, size_of
from harness.auditing.unsupported import Unsupported
from harness.auditing.varied_calls import with_fewer_rows
from harness.capture.frozen_args import CannotFreezeError
from harness.capture.frozen_call import FrozenCall
from harness.capture.function_op import FunctionOp
from harness.checks.contracts import rules
from harness.checks.reference import check_op_reference
from harness.compare.tolerance import Tolerance
from harness.diagnose.kernel_blame import OP
from harness.diagnose.minimal import Minimal, can_shrink
from harness.engine.cell import Spec
from harness.engine.scenario import INPUT_SEEDS, Inputs, making_tensors
from harness.execute.choosing import safest_executor, start_compiler
from harness.execute.trials import run_trials
from harness.model.errors import (
    DeclarationError,
    did_you_mean,
    first_line,
    points_at_user,
)
from harness.model.findings import Blame, Failure, Finding, add_failures, label_prefix
from harness.model.modes import EAGER, ONLY_EAGER, Mode, select
from harness.model.outcome import Outcome, Status, attempt
from harness.model.report import COMPILED_PROGRAMS, ONLY_IN_EAGER, AuditReport
from harness.model.unchecked import Unchecked, add_unchecked
from harness.runners.torch_compile import AOT_EAGER, INDUCTOR
from harness.subjects.eager_op_call import EagerOpCall
from harness.variants.inner_sizes import INNER_SIZES
from harness.variants.leading_sizes import SIZES

if TYPE_CHECKING:
    from typing_extensions import Unpack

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


@points_at_user
def audit(
    op: object,
    inputs: Callable[..., object],
    *,
    unsupported: str | Sequence[str] | Mapping[str, str | Sequence[str]] | None = None,
    strict: bool = False,
    **options: Unpack[Options],
) -> AuditReport:
    """Tests `op` in the programs and layouts that it should survive, from one valid call.

    It may be an op, a `torch.autograd.Function` or any callable. `inputs` makes the call's
    arguments. Only the op's own faults fail the report, unless `strict` is set. See docs/audit.md.
    """
    overloads = _overloads(op)
    for name in ("expect", "known_bug", "ranks", "rank_timeout"):
        if name in options:
            raise DeclarationError(f"audit writes its own programs, so it takes no {name}=.")
    if not overloads:
        options = {"graph_breaks": "any", **options}
    options, compiles = _without_eager(options)
    specs = parse_options(inputs, options, extra=("inputs", "unsupported", "strict"))
    if inspect.isgeneratorfunction(inputs):
        raise DeclarationError(
            "audit starts from one call, so inputs= is no generator. Use `check`."
        )
    for name in specs[0].params.keys() - specs[0].inputs[0].kwargs.keys():
        raise DeclarationError(f"params= has {name!r}, which the inputs factory does not take.")
    require_device(specs[0])
    calls = [
        (_freeze(op, overloads, factory, spec), spec, factory.label)
        for spec in specs
        for factory in spec.inputs
    ]
    schemas = [*map(schema_of, overloads), *(call.schema for call, _, _ in calls)]
    arguments = [argument.name for each in schemas for argument in each.arguments]
    auditor = Auditor(
        Unsupported.parse(unsupported, arguments),
        bool(strict),
        uses_every_mode=any(options.get(x) is not None for x in ("modes", "backend", "compile")),
        compiles=compiles,
    )
    for call, spec, size in calls:
        labels = [spec.params_id and f"params {spec.params_id}", size]
        auditor.audit(call, spec, ", ".join(filter(None, labels)))
    return auditor.finish(specs[0].unchecked)


def _without_eager(options: Options) -> tuple[Options, bool]:
    """Takes "eager", which every audit runs, out of `modes`. Says whether anything is compiled."""
    modes = options.get("modes")
    if modes is None:
        has_compiler = options.get("backend") is not None or options.get("compile") is not None
        return options, has_compiler or not os.environ.get(ONLY_EAGER)
    if modes != EAGER and not (isinstance(modes, list | tuple | set) and EAGER in modes):
        return options, True
    others = [] if isinstance(modes, str) else [each for each in modes if each != EAGER]
    return {**options, "modes": others or None}, bool(others)


def _overloads(op: object) -> list[Op]:
    """Returns the op's overloads; none for a callable that is no registered op."""
    found = find_overloads(op.replace("::", ".")) if isinstance(op, str) else overloads_of(op)
    if not (found or callable(op)) or (inspect.isclass(op) and not function_class(op)):
        raise DeclarationError(
            f'audit takes an op, "namespace::name", an autograd Function or a callable; got {op!r}.'
        )
    if found and (not is_opaque(found[0]) or coordinates(found[0])):
        raise DeclarationError(f"{found[0].name()} is one of torch's own ops. Use `check` for it.")
    return found


@on_one_thread()
def _freeze(target: Any, overloads: list[Op], factory: Inputs, spec: Spec) -> FrozenCall:
    with interpreting_triton(spec.device), isolated(), making_tensors(spec.device, INPUT_SEEDS):
        try:
            args, kwargs = factory.make()
        except Exception as error:
            raise DeclarationError(f"The inputs factory raised {first_line(error)}") from None
    if kwargs and function_class(target):
        raise DeclarationError("A Function's `apply` takes no keywords, so inputs= gives a tuple.")
    op = (
        _fitting(overloads, args, kwargs)
        if overloads
        else FunctionOp.of(target, len(args), [*kwargs])
    )
    try:
        call = FrozenCall.of(op, args, kwargs)
    except CannotFreezeError as error:
        raise DeclarationError(f"audit needs tensors that it can copy, but {error}.") from None
    return replace(call, autocast_dtype=spec.autocast or call.autocast_dtype)


def _fitting(overloads: list[Op], args: Args, kwargs: Kwargs) -> Op:
    op: Op | None = overloads[0]
    if len(overloads) > 1:
        op = chosen_overload(overloads[0].overloadpacket, args, kwargs)
    names = [argument.name for argument in schema_of(op).arguments] if op else []
    if op is None or len(args) > len(names) or kwargs.keys() - names[len(args) :]:
        raise DeclarationError(f"The factory's arguments do not fit {overloads[0].name()}.")
    return op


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
