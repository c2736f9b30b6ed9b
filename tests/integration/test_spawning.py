"""The guards hold where a process cannot fork: on a GPU's host, on macOS and on Windows."""

import ctypes
import os
import signal
import sys
import threading
import types

import pytest
import torch
from planting import ONE, SHARED, check, vector

from harness import audit, known_bug, op
from harness._torch import devices
from harness.execute.choosing import isolating_executor
from harness.execute.endings import Died, Unsent

AOT = f"aot_eager-{ONE}"


@pytest.fixture(scope="module", autouse=True)
def executor():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "can_fork", lambda: False)
        isolating_executor.cache_clear()
        yield isolating_executor()
        isolating_executor().close()
    isolating_executor.cache_clear()


def test_one_process_is_kept_warm_and_gets_this_ones_settings(executor):
    first = executor.run(os.getpid)
    with torch._inductor.config.patch(unroll_reductions_threshold=5):
        answer = executor.run(
            lambda: (os.getpid(), torch._inductor.config.unroll_reductions_threshold)
        )
    assert answer == (first, 5) and first != os.getpid()
    assert executor.run(lambda: torch._inductor.config.unroll_reductions_threshold) != 5
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        executor.run(lambda: 1 / 0)


def test_closures_keep_what_they_share(executor):
    pool = torch.zeros(4)
    half = pool[2:]

    @op("(Tensor x) -> Tensor", fake=torch.empty_like)
    def local(x):
        half.add_(1)
        return x + pool

    @torch.library.custom_op("test_spawning::by_name", mutates_args=())
    def by_name(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    def task():
        import planting

        return torch.ops.test_spawning.by_name(
            local(torch.ones(4))
        ).tolist(), SHARED is planting.SHARED

    assert executor.run(task) == ([2, 2, 4, 4], True) and not pool.any()


SCRIPT = """
import torch

SCALE = 3

def helper(x):
    return x * SCALE

class Model(torch.nn.Module):
    def forward(self, x):
        return helper(x)
"""


def test_a_scripts_module_is_compiled_there_and_the_script_is_not_run_again(executor, monkeypatch):
    script = types.ModuleType("tool.__main__")
    monkeypatch.setitem(sys.modules, script.__name__, script)
    exec(SCRIPT, vars(script))
    model = script.Model()
    report = executor.run(lambda: str(check(model, vector, modes=AOT)))
    assert report == "1 mode passed"


def test_what_cannot_be_sent_is_listed_and_not_run(executor):
    lock, runs = threading.Lock(), []
    assert isinstance(executor.run(lambda: lock), Unsent)

    @op("(Tensor x) -> Tensor", fake=lambda x: x.new_empty(1))
    def lying(x):
        with lock:
            return x + 1

    def noting(graph, examples):
        runs.append(graph)
        return graph

    report = check(lambda x: lying(x), vector, backend=noting, modes=ONE)
    assert [each.kind for each in report.failures] == ["contract"] and not runs
    assert "cannot pickle" in report.unchecked[0].sentence and report.unchecked[0].code == "not_run"
    sound = op("sound(Tensor x) -> Tensor", fake=torch.empty_like)(lambda x: x + lock.locked())
    report = audit(sound, vector, modes=AOT)
    assert report.variants == ["the call as given"] and report.unchecked[0].code == "not_run"


def test_a_marked_miscompile_runs_apart(executor):
    mark = known_bug("planted", kinds="mutation")
    setting = {
        "post_grad_custom_post_pass": lambda graph: [
            graph.erase_node(node)
            for node in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        ]
    }
    report = check(
        lambda x: x.add_(1).sum(),
        vector,
        modes=f"inductor-{ONE}",
        known_bug=mark,
        inductor_config=setting,
    )
    assert report.ok and [each.kind for each in report.known] == ["mutation"], report


@op("(Tensor x) -> Tensor", fake=lambda x: x.new_empty(x.shape))
def dies_of_strides(x):
    if not x.is_contiguous():
        ctypes.string_at(0)
    return x + 1


@pytest.mark.slow
def test_a_death_costs_one_variant_of_an_audit(executor):
    report = audit(dies_of_strides, vector, modes=AOT, unsupported=["sizes", "ranks"])
    (failure,) = report.failures
    assert "killed by SIGSEGV" in failure.message and "the plain call" in report.variants


def test_a_task_that_never_ends(executor):
    assert executor.run(signal.pause, timeout=1) == Died("did not finish in 1 seconds")
