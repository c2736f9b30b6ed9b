"""Cases on two ranks: what is planted is caught, and the cell after it passes."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from planting import ONE, check, only_failure
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from harness import DeclarationError, calls, op
from harness.execute.rank_executor import rank_executor

EAGER_ONE = f"aot_eager-{ONE}"


def vector():
    return torch.randn(4)


def reduced(x):
    return collectives.all_reduce(x, "sum", dist.group.WORLD) + 1


def on_two(function=reduced, inputs=vector, **options):
    modes = ONE if "backend" in options else EAGER_ONE
    return check(function, inputs=inputs, **{"ranks": 2, "modes": modes, **options})


def replacing(name, function, ranks=(0, 1)):
    """A backend that calls the function in the place of an op, on these ranks."""

    def faulty(graph, examples):
        for node in graph.graph.nodes:
            if name in str(node.target) and dist.get_rank() in ranks:
                node.target, node.args = function, node.args[:1]
        graph.recompile()
        return graph

    return faulty


def twice(x):
    return x * 2


def processes():
    return [each._process.pid for each in rank_executor(2, "cpu")._processes]


def assert_the_next_passes():
    report = on_two(expect=calls(dist.all_reduce, 1, modes="aot_eager"))
    assert report.ok and not report.unchecked, report


def test_a_dropped_collective_is_caught_and_the_processes_are_kept():
    message = only_failure(on_two(backend=replacing("all_reduce", twice)), "output")
    assert message.startswith("On ranks 0, 1: `output` differs")
    before = processes()
    assert_the_next_passes()
    assert processes() == before


def test_a_collective_that_one_rank_drops_is_named_before_anyone_waits_in_it():
    message = only_failure(on_two(backend=replacing("all_reduce", twice, [1])), "crash")
    assert "rank 0 issues all_reduce of 4 float32; rank 1 issues no more" in message
    assert_the_next_passes()


def test_the_ranks_must_issue_their_collectives_in_one_order():
    def both(x):
        return reduced(x), reduced(x[:2])

    def swapping(graph, examples):
        in_order = dist.get_rank() == 0
        return graph if in_order else lambda x: (reduced(x[:2]), reduced(x))[::-1]

    assert "in one order" in only_failure(on_two(both, backend=swapping), "crash")
    assert on_two(both).ok


def itself(x):
    return x


def test_a_missing_wait_is_caught_every_time():
    def returned(x):
        return collectives.all_reduce(x, "sum", dist.group.WORLD)

    no_wait = replacing("wait_tensor", itself)
    assert "compiled nan" in only_failure(on_two(backend=no_wait), "output")
    assert "is not waited for" in only_failure(on_two(returned, backend=no_wait), "output")
    assert on_two(returned).ok


def test_a_shard_from_the_wrong_rank_is_caught():
    def own_half(x):
        return collectives.all_gather_tensor(x, 0, dist.group.WORLD).chunk(2)[dist.get_rank()] * 2

    def other_half(graph, examples):
        return lambda x: [collectives.all_gather_tensor(x, 0, dist.group.WORLD)[:4] * 2]

    assert only_failure(on_two(own_half, backend=other_half), "output").startswith("On rank 1:")
    assert on_two(own_half).ok


def wrong_on_rank_1(graph, examples):
    return graph if dist.get_rank() == 0 else lambda x: [each + 1 for each in graph(x)]


def test_a_fault_of_one_rank_has_its_stage_and_a_reproducer_that_starts_the_ranks():
    report = on_two(backend=wrong_on_rank_1, blame=True)
    assert only_failure(report, "output").startswith("On rank 1:")
    assert report.failures[0].blame.stage == "backend", report
    assert "init_process_group" in Path(report.failures[0].blame.reproducer).read_text(), report
    assert_the_next_passes()


def test_an_error_of_one_rank_is_that_ranks_alone():
    def refusing(graph, examples):
        return graph if dist.get_rank() == 0 else 1 / 0

    message = only_failure(on_two(backend=refusing), "crash")
    assert message.startswith("On rank 1:") and "ZeroDivisionError" in message
    assert "rank 0" not in message
    assert_the_next_passes()


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (lambda: time.sleep(500), "Rank 0 waited"),
        pytest.param(lambda: os._exit(3), "Rank 1 exited (3)", marks=pytest.mark.slow),
        pytest.param(lambda: dist.recv(torch.ones(1), 0), "Rank 0 waited", marks=pytest.mark.slow),
    ],
    ids=["hang", "death", "recv"],
)
def test_a_lost_rank_fails_its_cell_and_the_next_has_new_processes(fault, said):
    def stopping(graph, examples):
        return graph if dist.get_rank() == 0 else lambda x: fault()

    assert_the_next_passes()
    before = processes()
    message = only_failure(on_two(backend=stopping, rank_timeout=2), "crash")
    assert said in message and "rank 0 " in message and "rank 1 " in message
    assert "has not begun" not in message
    assert "exited" in said or "issued no collective, in <lambda>, at " in message
    assert not any(Path(f"/proc/{each}").exists() for each in before)
    assert_the_next_passes()


@pytest.mark.slow
@pytest.mark.parametrize("library", [ctypes.CDLL, ctypes.PyDLL], ids=["idle", "holding the GIL"])
def test_ranks_that_all_stand_still_time_out(library):
    def stopping(graph, examples):
        return lambda x: (time.sleep(1), library(None).sleep(100))

    message = only_failure(on_two(backend=stopping, rank_timeout=1), "crash")
    assert "No rank has moved" in message and message.count("in <lambda>, at ") == 2


def test_each_rank_has_its_own_data_and_the_same_parameters():
    class Probe(torch.nn.Linear):
        def __init__(self):
            super().__init__(4, 1)

        def forward(self, x, rank):
            gather = collectives.all_gather_tensor
            return [gather(each.flatten(), 0, dist.group.WORLD) for each in (x, self.weight, rank)]

    def expected(self, x, rank):
        xs, weights, _ = self.forward(x, rank)
        assert not xs[:4].equal(xs[4:]) and weights[:4].allclose(weights[4:])
        return [xs, weights, torch.tensor([0, 1])]

    report = on_two(Probe, lambda rank: (vector(), torch.tensor(rank)), reference=expected)
    assert report.ok, report


@op("(Tensor(a!) x) -> ()")
def reduce_in_place(x):
    dist.all_reduce(x)


@op("(Tensor x) -> Tensor", fake=lambda x: torch.empty_like(x))
def reduce_unsaid(x):
    dist.all_reduce(x)
    return x.clone()


def test_in_place_collectives_beside_and_inside_an_op():
    def both(x):
        dist.all_reduce(x[:2])
        reduce_in_place(x)

    assert (report := on_two(both)).ok and not report.unchecked, report
    assert on_two(lambda x: reduce_unsaid(x)).failures[0].kind == "contract"
    assert_the_next_passes()


def test_rounding_on_one_rank_is_measured_with_all():
    def summed(x):
        return collectives.all_reduce(x.sum(0), "sum", dist.group.WORLD).exp()

    def reversed_on_rank_1(graph, examples):
        return lambda x: [graph(x.flip(0) if dist.get_rank() else x)[0] * 1]

    report = on_two(summed, lambda: torch.randn(400, 64) / 2, backend=reversed_on_rank_1)
    assert report.ok, report


def sharded():
    mesh = init_device_mesh("cpu", (2,))
    return DTensor.from_local(torch.randn(2, 4), mesh, [Shard(0)]).requires_grad_()


def test_dtensors_are_compared_by_values_placement_and_gradient():
    def gathered(x):
        return (x * x).redistribute(placements=[Replicate()])

    def replicating(graph, examples):
        return lambda x: [graph(x)[0].redistribute(placements=[Replicate()])]

    def halving_gradients(graph, examples):
        return lambda x: graph(x / 2 + x.detach() / 2)

    assert (report := on_two(gathered, sharded)).ok and not report.unchecked, report
    assert "Shard(dim=0)" in str(on_two(twice, sharded, backend=replicating))
    assert "x.grad" in only_failure(on_two(twice, sharded, backend=halving_gradients), "gradient")


def test_a_partial_sum_has_eagers_gradient():
    def partial():
        mesh = init_device_mesh("cpu", (2,))
        return DTensor.from_local(torch.randn(2, 4), mesh, [Partial()]).requires_grad_()

    assert (report := on_two(twice, partial)).ok, report


def test_graphs_stand_once_where_ranks_agree_and_name_no_group_of_the_process():
    def in_new_group(x, group):
        return collectives.all_reduce(x, "sum", group) + 1

    def by_rank(x):
        return reduced(x) * (dist.get_rank() + 2)

    first, second = (on_two(in_new_group, lambda: (vector(), dist.new_group())) for _ in range(2))
    assert first.graphs == second.graphs and "'world'" in first.graphs[EAGER_ONE]["aot"]
    assert "on_rank" not in str(first.graphs)
    assert on_two(by_rank).graphs[EAGER_ONE]["aot"].count("def by_rank_on_rank_1(") == 1


@pytest.mark.slow
def test_a_new_collective_is_a_cost(project):
    source = """
        import torch.distributed._functional_collectives as collectives

        @case(inputs=vector, ranks=2, modes=ONE)
        def step(x):
            return x * 2
    """
    project.write("cases/parallel.py", source)
    project.run("--update-goldens").assert_outcomes(passed=1)
    reduction = 'collectives.all_reduce(x, "sum", torch.distributed.group.WORLD) * 2'
    project.edit("cases/parallel.py", "x * 2", reduction)
    project.run().stdout.fnmatch_lines(["*[[]cost[]] new collective: `all_reduce`*"])


@pytest.mark.parametrize("options", [{"ranks": 0}, {"ranks": "2"}, {"rank_timeout": 0}])
def test_bad_options_are_named(options):
    with pytest.raises(DeclarationError, match=f"{next(iter(options))}= takes"):
        on_two(**options)


def test_too_few_gpus_is_a_skip_with_the_reason(monkeypatch):
    monkeypatch.setattr("harness._torch.devices.why_unavailable", lambda device: "")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert "ranks=2, and this machine has 1 GPU" in on_two(device="cuda").not_run[EAGER_ONE]


SCRIPT = """\
import ctypes, os, sys
import torch, torch.distributed as dist, torch.distributed._functional_collectives as collectives
from harness import check

def reduced(x):
    return collectives.all_reduce(x, "sum", dist.group.WORLD) + 1

def run(function=reduced, **options):
    return check(function, inputs=lambda: torch.randn(4), blame=False, **options)
"""


@pytest.mark.slow
def test_under_torchrun_the_group_that_exists_is_used(project):
    source = """
        dist.init_process_group("gloo")
        def wrong(graph, examples):
            return graph if dist.get_rank() == 0 else lambda x: [graph(x)[0] + 1]
        assert "On rank 1" in str(run(backend=wrong, modes="static-v2-default"))
        assert run(ranks=2, modes="aot_eager-static-v2")
        assert "group has 2" in str(run(ranks=3))
        if dist.get_rank() == 0:  # With no collective, a case needs no other rank.
            assert run(torch.sin, modes="aot_eager-static-v2")
        dist.destroy_process_group()
    """
    script = project.write("main.py", source, SCRIPT)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    options = ["--local-addr=127.0.0.1", "--nproc-per-node=2", script]
    subprocess.run([*torchrun, *options], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_rank_is_left_behind(project, ending):
    source = """
        def hanging(graph, examples):
            print(os.getpid(), file=sys.stderr, flush=True)
            ctypes.PyDLL(None).sleep(500)  # It holds the GIL, so no thread of Python can act.
        run(ranks=2, backend=hanging)
    """
    script = project.write("main.py", source, SCRIPT)
    default = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(
        [sys.executable, script], stderr=subprocess.PIPE, preexec_fn=default
    ) as run:
        next(line for line in run.stderr if line.strip().isdigit())
        run.send_signal(ending)
        run.communicate(timeout=60)  # The ranks hold that pipe for as long as they live.
    assert run.returncode == -ending
