"""Finds the stage of the compiler at which a failing cell goes wrong."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import Enum

from harness._torch.compiler import passes
from harness._torch.compiler.pass_hooks import Pass
from harness._torch.compiler.passes import Replay, bisect_lowerings, replaying
from harness.checks.judging import result_or_death, run_cell
from harness.checks.verdict import CellResult
from harness.compare.elements import ROUNDING
from harness.diagnose.excerpts import Excerpts
from harness.diagnose.habits import find_habit
from harness.engine.cell import Cell
from harness.engine.crashes import DIED
from harness.engine.executor import Died, safest_executor
from harness.model.findings import Finding
from harness.runners.runner import Runner, Suspect
from harness.runners.torch_compile import DYNAMO_ALONE

# Each runner adds the stage of its own `Suspect`.
PASS, CODEGEN, UNKNOWN = "pass", "codegen", "unknown"

_PLAIN_NAMES = {passes.NO_OP_REMOVAL: "no-op removal", passes.REINPLACING: "reinplacing"}
_FLAKY, _UNCLEAR = (
    Suspect(UNKNOWN, "", [reason], (), False)
    for reason in (
        "A second run did not go wrong in the same way.",
        "With less of the compiler the case fails in another way, so no stage can be cleared.",
    )
)
_GENERATED = "Run op by op, Inductor's final graph is right. The code made from it is not."
_CODEGEN = Suspect(CODEGEN, "code generation", [_GENERATED], ["post_grad"])


class Rerun(Enum):
    """How a run with part of the compiler ends. A stage needs a WRONG with it, a RIGHT without."""

    RIGHT = "it does what eager does"
    WRONG = "it shows the failure that is being traced"
    UNCLEAR = "it fails otherwise, or tests nothing"


@dataclass
class Locator:
    """Reruns the cell with less and less of the compiler, until it is right."""

    cell: Cell
    failed: CellResult

    def locate(self) -> Suspect:
        if habit := find_habit(self.cell, self.failed, lambda: self._again() is Rerun.RIGHT):
            return habit
        if not self.cell.runner.may_use_inductor:
            return self._simplest_wrong_runner(self.failed.logged_stages)
        outcome, whole = self._replay(None)
        if outcome is Rerun.RIGHT:
            is_shown = whole.graphs and self._again() is Rerun.WRONG
            return self._with_graphs(_CODEGEN) if is_shown else _FLAKY
        ladder, after = whole.ladder, whole
        for height in reversed(range(len(ladder))):
            without, before = self._replay(ladder[:height])
            if without is Rerun.RIGHT:
                is_shown = outcome is Rerun.WRONG
                return self._pass(ladder[: height + 1], before, after) if is_shown else _UNCLEAR
            outcome, after = without, before
        if outcome is Rerun.UNCLEAR:
            return _UNCLEAR
        with replaying([]):
            reached = {"post_grad"} if after.graphs else set()
            return self._simplest_wrong_runner(self.failed.logged_stages | reached)

    def wrong_lowering(self) -> str:
        """The op whose generated code is wrong, or nothing. Each step builds kernels: seconds."""
        executor = safest_executor()
        if not (self.cell.runner.generates_code and executor.isolates):
            return ""
        name = executor.run(
            lambda: bisect_lowerings(lambda: self._rerun(self.cell.runner) is Rerun.RIGHT)
        )
        return "" if isinstance(name, Died) else self._excerpts.op_of(name)

    @property
    def _kinds(self) -> set[str]:
        return {each.kind for each in self.failed.findings}

    @property
    def _excerpts(self) -> Excerpts:
        failed = self.failed
        return Excerpts(failed.compilations, failed.argument_order, "gradient" in self._kinds)

    def _rerun(self, runner: Runner) -> Rerun:
        return self._outcome(run_cell(self.cell.under(runner)))

    def _again(self) -> Rerun:
        """The cell as it is. Its generated code is known to be wrong, so it runs apart."""
        cell = self.cell.under(self.cell.runner)
        return self._outcome(result_or_death(cell, safest_executor().run(lambda: run_cell(cell))))

    def _outcome(self, result: CellResult) -> Rerun:
        def places(findings: list[Finding]) -> set[tuple[str, str]]:
            return {("", "") if x.kind == "crash" else (x.kind, x.subject) for x in findings}

        found, traced = (_beyond_rounding(each.miscompiles) for each in (result, self.failed))
        # A wrong write may kill the process in one run, and only show in the next.
        has_died = any(each.code == DIED for each in (*found, *traced))
        if places(found) & places(traced) or (found and has_died):
            return Rerun.WRONG
        # An interpreted graph need not keep the strides and aliases that later stages restore.
        kinds = {"crash", "output", "mutation", "gradient"}
        is_unclear = result.skipped or any(
            each.kind in kinds for each in _beyond_rounding(result.findings)
        )
        return Rerun.UNCLEAR if is_unclear else Rerun.RIGHT

    def _replay(self, enabled: Collection[Pass] | None) -> tuple[Rerun, Replay]:
        with replaying(enabled) as replay:
            return self._rerun(self.cell.runner), replay

    def _simplest_wrong_runner(self, reached: set[str]) -> Suspect:
        """Goes down the simpler runners whose stages the failing run has `reached`."""
        if "crash" in self._kinds:  # It may have come before they were logged.
            reached = reached | {"dynamo", "aot"}
        wrong = self.cell.runner
        simpler = wrong.simpler
        while simpler:
            if set(simpler.stages) <= reached:
                outcome = Rerun.UNCLEAR if self._is_no_evidence(simpler) else self._rerun(simpler)
                if outcome is Rerun.UNCLEAR:
                    return _UNCLEAR
                if outcome is Rerun.RIGHT:
                    break
                wrong = simpler
            simpler = simpler.simpler
        if (
            wrong is self.cell.runner
            and not wrong.may_use_inductor
            and self._rerun(wrong) is not Rerun.WRONG
        ):
            return _FLAKY
        reason = f"{simpler.name if simpler else 'eager'} gets this right."
        itself = Suspect(wrong.name, f"the runner {wrong.name}", [reason], is_torchs=False)
        return self._with_graphs(wrong.suspect or itself)

    def _is_no_evidence(self, runner: Runner) -> bool:
        """Run as it is, Dynamo's graph draws anew in a checkpoint's recomputation, by design."""
        is_checkpointed = "tag_activation_checkpoint" in self.failed.log
        draws = self.cell.scenario.state.draws and "gradient" in self._kinds
        return runner is DYNAMO_ALONE and is_checkpointed and draws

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
                if outcome is Rerun.RIGHT:
                    lines.append(f"It is also right without {_title(other)}.")
                    before = before if other.users else without
        lines += self._excerpts.of_change(before.graphs, after.graphs)
        return Suspect(PASS, _title(step), lines, (), not step.users, step.users or step.name)


def _beyond_rounding(findings: list[Finding]) -> list[Finding]:
    return [each for each in findings if each.code != ROUNDING]


def _title(step: Pass) -> str:
    if step.users:
        return f"your {step.phase} pass `{step.users}` ({step.name})"
    plain = _PLAIN_NAMES.get(step.name)
    return f"the {step.phase} pass `{step.name}`" + (f" ({plain})" if plain else "")
