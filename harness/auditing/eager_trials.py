"""The eager checks of one call, each as a task that may take its process down."""

import functools
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import torch

from harness._torch.isolation import isolated
from harness._torch.ops.dispatching import Dispatched, EveryOp, decomposition_of
from harness._torch.ops.running import opcheck_complaints, run_fake
from harness._torch.triton.interpreter import has_launched, interpreting_triton
from harness.capture.frozen_call import FrozenCall
from harness.capture.function_op import FunctionOp
from harness.checks.contracts import formula_rules, rules
from harness.checks.contracts.examining import examine
from harness.checks.contracts.rules import breach
from harness.execute.trials import Trial
from harness.model.findings import Finding
from harness.model.outcome import Outcome
from harness.model.raising import UserCodeError
from harness.subjects.eager_op_call import Forward

_T = TypeVar("_T")


def eager_trial(
    call: FrozenCall, task: Callable[[], Outcome[_T]], where: str = "", builds: bool = True
) -> Trial[_T]:
    """Makes a trial of a check of the call. If the op raises in it, the trial is refused.

    Without `builds`, Triton kernels are built only to confirm a fault, since a call that no GPU
    would take shows none.
    """
    run = functools.partial(_in_eager, call, task, builds)
    return Trial(run, functools.partial(_death, call, where))


def _in_eager(call: FrozenCall, task: Callable[[], Outcome[_T]], builds: bool) -> Outcome[_T]:
    with (
        isolated(),
        torch.compiler.set_stance("force_eager"),
        interpreting_triton(call.device, builds) as triton,
    ):
        warnings.simplefilter("ignore")  # Each of dozens of calls would repeat them.
        try:
            outcome = task()
        except UserCodeError as error:
            outcome = Outcome.refused(error)
    if triton.unsound:
        return Outcome.not_checked(f"{triton.unsound}, so this needs a GPU")
    if triton.overruns and not outcome.reason:
        # After a store that was held back, its values say nothing.
        others = [] if any(each.writes for each in triton.overruns) else outcome.findings
        outcome.findings = [*map(rules.triton_overrun, sorted(triton.overruns)), *others]
    if outcome.findings and triton.launches and not builds:
        return _in_eager(call, task, True)
    return outcome


def _death(call: FrozenCall, where: str, how: str) -> Finding:
    remedy = "Check the arguments, and raise for those that the kernel cannot handle."
    return breach(call, rules.DEATH, where, f"takes its process down{where}: it {how}", remedy)


@dataclass(frozen=True)
class Examined:
    written: list[str]  # The arguments that a function is seen to write.
    is_interpreted: bool  # Whether it launches Triton kernels on the CPU.
    traced_ops: int  # How many a compiler would see.
    seconds: float  # Of CPU time, for one call.


def examine_given(call: FrozenCall) -> Outcome[Examined]:
    call = call.writing(written := call.seen_writes())
    found = examine(call)
    if not {each.code for each in found} & rules.CORRUPTING:
        with suppress(UserCodeError):  # torch refuses `out=` with gradients by itself.
            found += formula_rules.missing_formula(call)
    start = time.process_time()
    ops = _traced_ops(call) if not {each.code for each in found} & rules.OUT_OF_BOUNDS else 1
    return Outcome(found, value=Examined(written, has_launched(), ops, time.process_time() - start))


def _traced_ops(call: FrozenCall) -> int:
    count = 0

    def around(made: Dispatched) -> object:
        nonlocal count
        before, result = count, made.run(made.args, made.kwargs)
        count = before + 1  # Without those inside a kernel.
        return result

    with suppress(UserCodeError):  # The other checks say why.
        Forward.of(call, EveryOp(around))
    return count if isinstance(call.op, FunctionOp) else 1


def warm_up() -> None:
    """Has torch load what the checks need of it, which each fork would otherwise load anew."""
    with isolated(), torch.inference_mode(False), EveryOp():
        args = (torch.ones(2, device="cpu"),)
        run_fake(torch.ops.aten.sin.default, args, {})
        list(
            opcheck_complaints(
                torch.ops.aten.sin.default, args, {}, ["test_schema", "test_faketensor"]
            )
        )
        decomposition_of(torch.ops.aten.sin.default)
