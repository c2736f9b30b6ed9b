"""Finds the stage of the compiler at which a failing cell goes wrong."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from harness._torch.compiler import passes
from harness._torch.compiler.pass_hooks import Pass
from harness._torch.compiler.passes import Replay, bisect_lowerings, replaying
from harness.checks.judging import run_cell
from harness.checks.verdict import CellResult
from harness.diagnose.excerpts import Excerpts
from harness.engine.cell import Cell
from harness.engine.executor import Died, safest_executor
from harness.runners.runner import Runner, Suspect

# Each runner adds the stage of its own `Suspect`.
OP, PASS, CODEGEN, UNKNOWN = "op", "pass", "codegen", "unknown"

_PLAIN_NAMES = {passes.NO_OP_REMOVAL: "no-op removal", passes.REINPLACING: "reinplacing"}
_FLAKY = Suspect(UNKNOWN, "no stage that was found", ["A second run did not go wrong."], (), False)
_GENERATED = "Run op by op, Inductor's final graph is right. The code made from it is not."
_CODEGEN = Suspect(CODEGEN, "code generation", [_GENERATED], ["post_grad"])


@dataclass
class Locator:
    """Reruns the cell with less and less of the compiler, until it is right."""

    cell: Cell
    failed: CellResult

    def locate(self) -> Suspect:
        if not self.cell.runner.may_use_inductor:
            return self._simplest_wrong_runner(self.failed.logged_stages)
        is_wrong, whole = self._replay(None)
        if not is_wrong:
            return self._with_graphs(_CODEGEN) if whole.graphs else _FLAKY
        ladder, after = whole.ladder, whole
        for height in reversed(range(len(ladder))):
            is_wrong, before = self._replay(ladder[:height])
            if not is_wrong:
                return self._pass(ladder[: height + 1], before, after)
            after = before
        with replaying([]):
            reached = {"post_grad"} if after.graphs else set()
            return self._simplest_wrong_runner(self.failed.logged_stages | reached)

    def wrong_lowering(self) -> str:
        """The op whose generated code is wrong, or nothing. Each step builds kernels: seconds."""
        executor = safest_executor()
        if not (self.cell.runner.generates_code and executor.isolates):
            return ""
        name = executor.run(lambda: bisect_lowerings(lambda: not self._is_wrong(self.cell.runner)))
        return "" if isinstance(name, Died) else self._excerpts.op_of(name)

    @property
    def _kinds(self) -> set[str]:
        return {each.kind for each in self.failed.findings}

    @property
    def _excerpts(self) -> Excerpts:
        failed = self.failed
        return Excerpts(failed.compilations, failed.argument_order, "gradient" in self._kinds)

    def _is_wrong(self, runner: Runner) -> bool:
        # An interpreted graph need not keep the strides and aliases that later stages restore.
        kinds = {"crash", "output", "mutation", *self._kinds} - {"expectation"}
        found = run_cell(self.cell.under(runner)).findings
        return any(each.is_verdict and each.kind in kinds for each in found)

    def _replay(self, enabled: Collection[Pass] | None) -> tuple[bool, Replay]:
        with replaying(enabled) as replay:
            return self._is_wrong(self.cell.runner), replay

    def _simplest_wrong_runner(self, reached: set[str]) -> Suspect:
        """Tries the simpler runners whose stages the failing run has `reached`."""
        if "crash" in self._kinds:  # It may have come before they were logged.
            reached = reached | {"dynamo", "aot"}
        chain = [self.cell.runner]
        while chain[0].simpler:
            chain.insert(0, chain[0].simpler)
        simpler = (each for each in chain[:-1] if set(each.stages) <= reached)
        wrong = next(filter(self._is_wrong, simpler), chain[-1])
        reason = f"{wrong.simpler.name if wrong.simpler else 'eager'} gets this right."
        itself = Suspect(wrong.name, f"the runner {wrong.name}", [reason], is_torchs=False)
        return self._with_graphs(wrong.suspect or itself)

    def _with_graphs(self, suspect: Suspect) -> Suspect:
        shown = [line for stage in suspect.graphs for line in self._excerpts.of_stage(stage)]
        return replace(suspect, details=[*suspect.details, *shown])

    def _pass(self, ladder: list[Pass], before: Replay, after: Replay) -> Suspect:
        *earlier, step = ladder
        lines = ["Run op by op, the graph is right before this pass and wrong after it."]
        # A pass may go wrong only on what an earlier one, by itself harmless, has left.
        for other in earlier:
            if not other.name.startswith("decompose_"):
                is_wrong, without = self._replay([each for each in ladder if each != other])
                if not is_wrong:
                    lines.append(f"It is also right without {_title(other)}.")
                    before = before if other.users else without
        lines += self._excerpts.of_change(before.graphs, after.graphs)
        return Suspect(PASS, _title(step), lines, (), not step.users, step.users or step.name)


def _title(step: Pass) -> str:
    if step.users:
        return f"your {step.phase} pass `{step.users}` ({step.name})"
    plain = _PLAIN_NAMES.get(step.name)
    return f"the {step.phase} pass `{step.name}`" + (f" ({plain})" if plain else "")
