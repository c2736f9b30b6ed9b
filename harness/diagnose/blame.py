"""Finds the stage of the compiler at which a failing cell goes wrong."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from harness._torch.compiler.pass_hooks import Pass
from harness._torch.compiler.passes import (
    NO_OP_REMOVAL,
    REINPLACING,
    Replay,
    bisect_lowerings,
    replaying,
)
from harness.api.options import Backend, Spec
from harness.checks.judging import run_cell
from harness.checks.verdict import CellResult
from harness.diagnose.excerpts import Excerpts
from harness.engine.executor import Died, apart, can_fork
from harness.engine.target import Target
from harness.graphs.canonical import display_op_name
from harness.model.modes import Mode

OP, DYNAMO, FUNCTIONALIZATION, DECOMPOSITION = "op", "dynamo", "functionalization", "decomposition"
PASS, CODEGEN, BACKEND, UNKNOWN = "pass", "codegen", "backend", "unknown"

_PLAIN_NAMES = {NO_OP_REMOVAL: "no-op removal", REINPLACING: "reinplacing"}


@dataclass(frozen=True)
class Located:
    stage: str
    place: str  # In words.
    details: list[str] = field(default_factory=list)
    culprit: str = ""
    is_torchs: bool = True


@dataclass
class Locator:
    """Reruns the cell with less and less of the compiler, until it is right."""

    target: Target
    spec: Spec
    mode: Mode
    failed: CellResult

    def locate(self) -> Located:
        backend = self.spec.backend or self.mode.backend
        if backend == "aot_eager":
            return self._before_inductor() or self._functionalization()
        is_wrong, whole = self._replay(None)
        if not is_wrong:
            return self._codegen() if whole.graphs else _unrepeatable()
        ladder, after = whole.ladder, whole
        for height in reversed(range(len(ladder))):
            is_wrong, before = self._replay(ladder[:height])
            if not is_wrong:
                return self._pass(ladder[: height + 1], before, after)
            after = before
        return self._before_inductor() or self._before_passes(backend, after)

    def wrong_lowering(self) -> str:
        """The op whose generated code is wrong, or nothing. Each step builds kernels: seconds."""
        if self.spec.backend not in (None, "inductor") or not can_fork():
            return ""
        name = apart(lambda: bisect_lowerings(lambda: not self._is_wrong()))
        return "" if isinstance(name, Died) else self._excerpts.op_of(name)

    @property
    def _excerpts(self) -> Excerpts:
        is_gradient = any(each.kind == "gradient" for each in self.failed.unexcused)
        return Excerpts(self.failed.compilations, self.failed.argument_order, is_gradient)

    def _is_wrong(self, backend: Backend | None = None) -> bool:
        spec = replace(
            self.spec, expectations=[], known_bugs=[], backend=backend or self.spec.backend
        )
        # An interpreted graph need not keep the strides and aliases that later stages restore.
        kinds = {"crash", "output", "mutation", *(each.kind for each in self.failed.unexcused)}
        result = run_cell(self.target, "", spec, self.mode)
        return any(
            each.is_verdict and each.kind in kinds - {"expectation"} for each in result.unexcused
        )

    def _replay(
        self, enabled: Collection[Pass] | None, backend: Backend | None = None
    ) -> tuple[bool, Replay]:
        with replaying(enabled) as replay:
            return self._is_wrong(backend), replay

    def _before_inductor(self) -> Located | None:
        if not self._is_wrong("eager"):
            return None
        why = 'It is wrong with backend="eager" too, which runs just what Dynamo traced.'
        return Located(DYNAMO, "Dynamo", [why, *self._excerpts.of_stage("dynamo")])

    def _functionalization(self) -> Located:
        why = "The traced graph is right, and the one that AOTAutograd makes of it is not."
        return Located(
            FUNCTIONALIZATION, "functionalization", [why, *self._excerpts.of_stage("aot")]
        )

    def _before_passes(self, backend: Backend, bare: Replay) -> Located:
        traced = any("aot" in each.logs for each in self.failed.compilations)
        crashed = any(each.kind == "crash" for each in self.failed.unexcused)
        if (traced or crashed) and self._is_wrong("aot_eager"):
            return self._functionalization()
        is_stock = backend in ("inductor", "aot_eager_decomp_partition")
        if is_stock or (bare.graphs and self._replay([], "inductor")[0]):
            why = "aot_eager is right, and the graph that the passes start from is not."
            lines = [why, *self._excerpts.of_stage("aot")]
            return Located(DECOMPOSITION, "the decompositions or the partitioner", lines)
        lines = ["torch's own backends get this right.", *self._excerpts.of_stage("dynamo")]
        lines += self._excerpts.of_stage("rewritten")
        return Located(BACKEND, f"your backend, {self.mode.backend}", lines, is_torchs=False)

    def _pass(self, ladder: list[Pass], before: Replay, after: Replay) -> Located:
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
        return Located(PASS, _title(step), lines, step.users or step.name, not step.users)

    def _codegen(self) -> Located:
        why = "Run op by op, Inductor's final graph is right. The code made from it is not."
        return Located(CODEGEN, "code generation", [why, *self._excerpts.of_stage("post_grad")])


def lowering_remark(op: str) -> str:
    return f"torch's bisector points at the lowering of {display_op_name(op)}."


def _title(step: Pass) -> str:
    if step.users:
        return f"your {step.phase} pass `{step.users}` ({step.name})"
    plain = _PLAIN_NAMES.get(step.name)
    return f"the {step.phase} pass `{step.name}`" + (f" ({plain})" if plain else "")


def _unrepeatable() -> Located:
    return Located(
        UNKNOWN, "no stage that could be found", ["A second run did not go wrong."], "", False
    )
