"""Finds the stage of the compiler at which a failing cell goes wrong."""

import functools
import re
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass, replace
from enum import Enum

from harness._torch.compiler import passes
from harness._torch.compiler.decompositions import noting_decompositions
from harness._torch.compiler.pass_hooks import Pass
from harness._torch.compiler.passes import Replay, bisect_lowerings, replaying, skipping
from harness.capture.backward import Under
from harness.checks.cell_run import cell_trial, result_of, run_cell
from harness.checks.expectations.compiles import recompile_reason
from harness.checks.stretch_findings import STRETCH
from harness.checks.verdict import CellResult
from harness.compare.elements import ROUNDING
from harness.diagnose.excerpts import Excerpts
from harness.diagnose.kernel_blame import blame_kernel
from harness.diagnose.symptoms import symptom_of
from harness.engine.cell import Cell
from harness.execute.choosing import safest_executor
from harness.execute.executor import Executor
from harness.execute.trials import Trial, run_trial
from harness.model.findings import DIED, Finding
from harness.model.outcome import Outcome
from harness.runners.runner import Runner, Suspect
from harness.runners.stock import CACHE
from harness.runners.torch_compile import AOT_EAGER, DYNAMO_ALONE, TorchCompile

# Each runner adds the stage of its own `Suspect`.
PASS, CODEGEN, DECOMPOSITION, UNKNOWN = "pass", "codegen", "decomposition", "unknown"

_PLAIN_NAMES = {passes.NO_OP_REMOVAL: "no-op removal", passes.REINPLACING: "reinplacing"}
_ONLY_PATTERNS = re.compile(r"pass_pattern_\d+|early_patterns|patterns")  # Such names say nothing.
_MORE_ROUNDS = 2
_FLAKY, _UNCLEAR, _BY_CHANCE = (
    Suspect(UNKNOWN, "", [reason], (), False)
    for reason in (
        "A second run did not go wrong in the same way.",
        "With less of the compiler the case fails in another way, so no stage can be cleared.",
        "The result differs from run to run, and the reruns do not agree on a stage.",
    )
)
_TAKEN_APART = "The traced graph is right, and wrong once that is used in it, with nothing else."
_GENERATED = "Run op by op, Inductor's final graph is right. The code made from it is not."
_CODEGEN = Suspect(CODEGEN, "code generation", [_GENERATED], ["post_grad"])


class RerunVerdict(Enum):
    """How a run with part of the compiler ends. A stage needs a WRONG with it, a RIGHT without."""

    RIGHT = "it does what eager does"
    WRONG = "it shows the failure that is being traced"
    OTHER = "it shows another"
    UNTESTED = "it could not be judged"


# From the verdict on a run without the suspect, to that on whether the suspect is at fault.
_MENDED = {
    RerunVerdict.RIGHT: RerunVerdict.WRONG,
    RerunVerdict.WRONG: RerunVerdict.OTHER,
    RerunVerdict.OTHER: RerunVerdict.OTHER,
    RerunVerdict.UNTESTED: RerunVerdict.UNTESTED,
}


@dataclass
class Locator:
    """Reruns the cell with less and less of the compiler, until it is right."""

    cell: Cell
    failed: CellResult
    # What `locate` has found: the simplest runner that is wrong, and the pass at fault.
    wrong_runner: Runner | None = None
    wrong_pass: Pass | None = None
    _varies: bool = False  # Whether the same compile has given other wrong values.

    def shares_cause(self, small: "Locator", suspect: Suspect) -> RerunVerdict:
        """Makes one run. WRONG means that this cell goes wrong where the small one was found to."""
        step, wrong = small.wrong_pass, small.wrong_runner or self.cell.runner
        if not suspect.is_located:
            return RerunVerdict.OTHER
        if self.failed.skipped:
            return RerunVerdict.UNTESTED
        first = self.failed.miscompiles[0]
        brief = self.cell.in_brief(first, ends_only=first.code != STRETCH)
        cell = brief.under(wrong)
        if step and not step.name.startswith("decompose_"):  # Code generation needs those.
            return _MENDED[self._verdict_of(cell, functools.partial(skipping, step))]
        if step or suspect.stage == CODEGEN:
            verdict = self._verdict_of(cell, functools.partial(replaying, None))
            return verdict if step else _MENDED[verdict]
        if suspect.stage == PASS:
            bare = replace(brief, spec=brief.spec.without_passes())
            return _MENDED[self._verdict_of(bare.under(wrong))]
        if wrong == self.cell.runner and wrong.simpler:
            return _MENDED[self._verdict_of(cell.under(wrong.simpler))]
        return self._verdict_of(cell)

    def _verdict_of(self, cell: Cell, under: Under = nullcontext) -> RerunVerdict:
        result = self._run_in_subprocess(cell, under)
        # A watch and a case call the same value by different names.
        symptoms = set(map(symptom_of, _beyond_rounding(self.failed.miscompiles)))
        is_wrong = symptoms & set(map(symptom_of, _beyond_rounding(result.miscompiles)))
        return RerunVerdict.WRONG if is_wrong else self._outcome(result)

    def locate(self) -> Suspect:
        suspect = self._locate_once()
        # A run without the suspect may have been right by chance.
        if suspect.is_located and (self._varies or suspect.stage == CACHE):
            others = (self._locate_once() for _ in range(_MORE_ROUNDS))
            if any(each.stage != suspect.stage for each in others):
                return _BY_CHANCE
        return suspect

    def _locate_once(self) -> Suspect:
        if kernel := blame_kernel(
            self.cell, self.failed, lambda under: self._again(under) is RerunVerdict.RIGHT
        ):
            return kernel
        if not self.cell.runner.can_skip_passes:
            return self._step_down()
        if not self.cell.runner.may_use_inductor:
            return self._simplest_wrong_runner(self.failed.logged_stages)
        outcome, whole = self._replay(None)
        if outcome is RerunVerdict.RIGHT:
            is_shown = self.cell.consensus.any(whole.graphs) and self._again() is RerunVerdict.WRONG
            return self._with_graphs(_CODEGEN) if is_shown else _FLAKY
        ladder, after = self.cell.consensus.pooled(whole.ladder), whole
        for height in reversed(range(len(ladder))):
            without, before = self._replay(ladder[:height])
            if without is RerunVerdict.RIGHT:
                # The pass may leave a graph that only generated code can run.
                skipped = functools.partial(skipping, ladder[height])
                is_shown = (
                    outcome is RerunVerdict.WRONG or self._again(skipped) is RerunVerdict.RIGHT
                )
                return self._pass(ladder[: height + 1], before, after) if is_shown else _UNCLEAR
            outcome, after = without, before
        if outcome is not RerunVerdict.WRONG:
            return _UNCLEAR
        with replaying([]):
            reached = {"post_grad"} if self.cell.consensus.any(after.graphs) else set()
            return self._simplest_wrong_runner(self.failed.logged_stages | reached)

    def _step_down(self) -> Suspect:
        """For a runner that can only be run whole: it is at fault if the next simpler is right."""
        cell, runner = self.cell, self.cell.runner
        if runner.simpler:
            simpler = cell.under(runner.simpler)
            result = self._run_in_subprocess(simpler)
            if (outcome := self._outcome(result)) is RerunVerdict.WRONG:
                below = Locator(simpler, result)
                suspect = below.locate()
                self.wrong_runner, self.wrong_pass = (
                    below.wrong_runner or simpler.runner,
                    below.wrong_pass,
                )
                return suspect
            if outcome is not RerunVerdict.RIGHT:
                return _UNCLEAR
        if self._again() is not RerunVerdict.WRONG:
            return _FLAKY
        if cell.spec.passes and runner.is_exported and runner.may_use_inductor:
            without = replace(cell, spec=cell.spec.without_passes()).under(runner)
            if self._outcome(self._run_in_subprocess(without)) is RerunVerdict.RIGHT:
                names = ", ".join(cell.spec.passes)
                return Suspect(
                    PASS,
                    f"your pass ({names})",
                    ["Without it, the mode is right."],
                    (),
                    False,
                    names,
                )
        assert runner.suspect
        skipped = (
            self._skipped_compiles(result)
            if runner.simpler and not runner.suspect.is_torchs
            else []
        )
        return self._with_graphs(
            replace(runner.suspect, details=[*runner.suspect.details, *skipped])
        )

    def _skipped_compiles(self, right: CellResult) -> list[str]:
        """Says why the simpler runner compiled for the wrong call, if this one did not."""
        call = self.failed.miscompiles[0].call
        if any(each.call == call for each in self.failed.compilations):
            return []
        again = [
            each for each in right.compilations if each.call == call and each.recompile_reasons
        ]
        return [
            f"It compiles again for call {call + 1}, and yours does not. A guard may have been "
            f"dropped: {recompile_reason(each.recompile_reasons)}"
            for each in again[:1]
        ]

    def wrong_lowering(self) -> str:
        """The op whose generated code is wrong, or nothing. Each step builds kernels: seconds."""
        executor, runner = safest_executor(), self.cell.runner
        if not (runner.generates_code and executor.isolates):
            return ""

        def task() -> Outcome[str]:
            return Outcome(
                value=bisect_lowerings(lambda: self._rerun(runner) is RerunVerdict.RIGHT)
            )

        name = run_trial(Trial(task), executor).value
        return "" if name is None else self._excerpts.op_of(name)

    @property
    def _kinds(self) -> set[str]:
        return {each.kind for each in self.failed.findings}

    @property
    def _excerpts(self) -> Excerpts:
        failed = self.failed
        return Excerpts(failed.compilations, failed.argument_order, "gradient" in self._kinds)

    def _rerun(self, runner: Runner) -> RerunVerdict:
        return self._outcome(run_cell(self.cell.under(runner)))

    def _again(self, under: Under = nullcontext) -> RerunVerdict:
        result = self._run_in_subprocess(self.cell.under(self.cell.runner), under)
        if under is nullcontext and "crash" not in self._kinds:
            now, before = ([x.details[:1] for x in y.miscompiles] for y in (result, self.failed))
            self._varies |= now != before
        return self._outcome(result)

    def _run_in_subprocess(self, cell: Cell, under: Under = nullcontext) -> CellResult:
        """Generated code may be wrong, so it runs in another process if that is cheap."""
        executor = safest_executor()
        if not (executor.copies_process or any(x.code == DIED for x in self.failed.findings)):
            executor = Executor()

        def task() -> CellResult:
            with under():
                return run_cell(cell)

        return result_of(cell, run_trial(cell_trial(task), executor))

    def _outcome(self, result: CellResult) -> RerunVerdict:
        def places(findings: list[Finding]) -> set[tuple[str, str]]:
            own = {("", "") if x.kind == "crash" else (x.kind, x.subject) for x in findings}
            # With less of the compiler, the same fault may or may not show in the results.
            return own | {("module", each.module) for each in findings if each.depths}

        found, traced = (_beyond_rounding(each.miscompiles) for each in (result, self.failed))
        # A wrong write may kill the process in one run, and only show in the next.
        has_died = any(each.code == DIED for each in (*found, *traced))
        if places(found) & places(traced) or (found and has_died):
            return RerunVerdict.WRONG
        # An interpreted graph need not keep the strides and aliases that later stages restore.
        kinds = {"crash", "output", "mutation", "gradient"}
        left = [each for each in _beyond_rounding(result.findings) if each.kind in kinds]
        if result.skipped or not all(each.is_verdict for each in left):
            return RerunVerdict.UNTESTED
        return RerunVerdict.OTHER if left else RerunVerdict.RIGHT

    def _replay(self, enabled: Collection[Pass] | None) -> tuple[RerunVerdict, Replay]:
        with replaying(enabled) as replay:
            return self._rerun(self.cell.runner), replay

    def _simplest_wrong_runner(self, reached: set[str]) -> Suspect:
        """Goes down the simpler runners whose stages the failing run has `reached`."""
        if "crash" in self._kinds:  # It may have come before they were logged.
            reached = reached | {"dynamo", "aot"}
        wrong, outcome = self.cell.runner, RerunVerdict.WRONG
        simpler = wrong.simpler
        while simpler:
            if set(simpler.stages) <= reached:
                below = (
                    RerunVerdict.UNTESTED if self._is_no_evidence(simpler) else self._rerun(simpler)
                )
                if below is RerunVerdict.RIGHT:
                    break
                wrong, outcome = simpler, below
            simpler = simpler.simpler
        # Inductor builds on aot_eager's graph, so it has any fault of that, however it shows.
        if outcome is RerunVerdict.UNTESTED or (
            outcome is RerunVerdict.OTHER and wrong.name != AOT_EAGER.name
        ):
            return _UNCLEAR
        has_run_twice = wrong != self.cell.runner or wrong.may_use_inductor
        if not has_run_twice and self._rerun(wrong) is not RerunVerdict.WRONG:
            return _FLAKY
        self.wrong_runner = wrong
        if wrong.name == AOT_EAGER.name and (taken_apart := self._aots_decomposition(wrong)):
            return self._with_graphs(taken_apart)
        reason = f"{simpler.name if simpler else 'eager'} gets this right."
        itself = Suspect(wrong.name, f"the runner {wrong.name}", [reason], is_torchs=False)
        return self._with_graphs(wrong.suspect or itself)

    def _aots_decomposition(self, aot_eager: Runner) -> Suspect | None:
        """AOTAutograd takes some ops apart with Python code of its own, whatever the backend."""
        dynamo = aot_eager.simpler
        if not isinstance(dynamo, TorchCompile):
            return None
        with noting_decompositions() as (backend, used):
            verdict = self._rerun(replace(dynamo, backend=backend))
        if verdict is not RerunVerdict.WRONG or not used:
            return None
        culprit = ""
        for op in used:
            with noting_decompositions(without=op) as (backend, _):
                if self._rerun(replace(dynamo, backend=backend)) is RerunVerdict.RIGHT:
                    culprit = op
                    break
        place = f"AOTAutograd's decomposition of {culprit or 'an op'}"
        return Suspect(DECOMPOSITION, place, [_TAKEN_APART], ["aot"], culprit=culprit)

    def _is_no_evidence(self, runner: Runner) -> bool:
        """Run as it is, Dynamo's graph draws anew in a checkpoint's recomputation, by design."""
        is_checkpointed = "tag_activation_checkpoint" in self.failed.log
        draws = (
            self.cell.consensus.any(self.cell.scenario.state.draws) and "gradient" in self._kinds
        )
        return runner.name == DYNAMO_ALONE.name and is_checkpointed and draws

    def _with_graphs(self, suspect: Suspect) -> Suspect:
        shown = [line for stage in suspect.graphs for line in self._excerpts.of_stage(stage)]
        return replace(suspect, details=[*suspect.details, *shown])

    def _pass(self, ladder: list[Pass], before: Replay, after: Replay) -> Suspect:
        *earlier, step = ladder
        lines = ["Run op by op, the graph is right before this pass and wrong after it."]
        # A pass may go wrong only on what an earlier one, by itself harmless, has left.
        for other in earlier:
            if not other.name.startswith("decompose_"):
                outcome, without = self._replay([each for each in ladder if each != other])
                if outcome is RerunVerdict.RIGHT:
                    lines.append(f"It is also right without {_title(other)}.")
                    before = before if other.users else without
        lines += self._excerpts.of_change(before.graphs, after.graphs)
        self.wrong_pass, title, culprit = step, _title(step), step.users or step.name
        if pattern := self._wrong_pattern(ladder, after.patterns.get(step, [])):
            if _ONLY_PATTERNS.fullmatch(step.name):
                title, culprit = f"the {step.phase} pattern `{pattern}`", pattern
            else:
                lines.insert(1, f"Of its patterns, `{pattern}` does that.")
        return Suspect(PASS, title, lines, (), not step.users, culprit, step.name)

    def _wrong_pattern(self, ladder: list[Pass], fired: list[str]) -> str:
        if len(fired) == 1:
            return fired[0]
        for pattern in fired:
            with replaying(ladder, without_pattern=pattern):
                if self._rerun(self.cell.runner) is RerunVerdict.RIGHT:
                    return pattern
        return " and ".join(fired)


def _beyond_rounding(findings: list[Finding]) -> list[Finding]:
    return [each for each in findings if each.code != ROUNDING]


def _title(step: Pass) -> str:
    if step.users:
        return f"your {step.phase} pass `{step.users}` ({step.name})"
    plain = _PLAIN_NAMES.get(step.name)
    return f"the {step.phase} pass `{step.name}`" + (f" ({plain})" if plain else "")
