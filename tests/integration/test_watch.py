"""A watch finds what is planted in a program's own calls, and leaves the program as it was."""

import itertools
import random
import re
import subprocess
import sys
import types
import weakref
from unittest.mock import Mock

import numpy
import pytest
import torch
from planting import bump, check, loses_writes, planted
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from watching import assert_clean, failures, gaps, kinds, text, watcher

from harness import op


@pytest.fixture
def watch(tmp_path):
    return watcher(tmp_path)


def writes_a_row(x, y):
    bump(x[1])
    return x[0], (y * 2).t()


def rows():
    return torch.arange(16.0).view(4, 4)[1:3], torch.randn(2, 3)


FAULTS = {
    "output": planted(lambda args, outputs: [outputs[0], outputs[1] * 1.001]),
    "mutation": planted(lambda args, outputs: args[0].as_strided([1], [1], 0).add_(1)),
    "metadata": planted(lambda args, outputs: [outputs[0], outputs[1].contiguous()]),
    "aliasing": planted(lambda args, outputs: [outputs[0].clone(), outputs[1]]),
}


@pytest.mark.parametrize("kind", FAULTS)
def test_each_kind_of_fault_is_found(watch, kind):
    with watch() as run:
        torch.compile(writes_a_row, backend=FAULTS[kind])(*rows())
    assert kinds(run) == [kind] and run.failed
    assert re.search(r"In writes_a_row \(.*test_watch.py:\d+\), call 1", text(run))


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_a_sound_program_passes_and_is_written_once(watch, backend, grad_mode):
    with watch() as run, grad_mode():
        x, y = rows()
        torch.compile(writes_a_row, backend=backend)(x, y)
    assert_clean(run)
    assert x[1].tolist() == [9, 10, 11, 12]


def test_a_graph_that_raises_is_reported_and_still_raises(watch):
    with watch() as run, pytest.raises(ZeroDivisionError):
        torch.compile(writes_a_row, backend=planted(lambda *_: 1 / 0))(*rows())
    assert kinds(run) == ["crash"]


def test_rounding_and_uninitialised_memory_are_no_faults(watch):
    def sums(x, weight):
        padded = torch.empty(8)
        padded[:4] = x[0, :4]
        return (x @ weight).softmax(-1), x.sum(1), padded

    def reordered(graph, examples):
        return lambda x, weight: (
            *graph(x.flip(1), weight.flip(0))[:2],
            torch.cat([x[0, :4], torch.full((4,), 7.0)]),
        )

    with watch() as run:
        torch.compile(sums, backend=reordered)(torch.randn(2, 1024), torch.randn(1024, 512) / 9)
    assert not run.failed and gaps(run) == ["uninitialised"], text(run)


def test_the_parts_of_a_subclass_are_compared(watch):
    def wrong_in_b(args, outputs):
        outputs[0].b.add_(1)

    for backend, found in (("aot_eager", []), (planted(wrong_in_b), ["output"])):
        with watch() as run:
            torch.compile(torch.sin, backend=backend)(TwoTensor(torch.ones(3), torch.zeros(3)))
        assert kinds(run) == found and run.summary()["calls_checked"] == 1, text(run)


@pytest.mark.parametrize(
    ("options", "checked"),
    [({}, 6), ({"calls": None}, 10), ({"calls": 1, "layouts": 0}, 1), ({"layouts": 1}, 5)],
)
def test_the_first_calls_and_each_new_layout_are_checked(watch, options, checked):
    x, y = torch.randn(8), torch.randn(8)
    with watch(**options) as run:
        compiled = torch.compile(torch.mul, backend="eager", dynamic=True)
        for pair in [*[(x, y)] * 5, (x[:4], y[:4]), (x[:4], y[:4]), (x[:4], x[2:6]), (x, y)]:
            compiled(*pair)
        compiled(x[1:], y[1:])
    assert [run.summary()[key] for key in ("graphs", "calls", "calls_checked")] == [1, 10, checked]


def test_a_call_beyond_the_budget_is_listed_and_is_no_pass(watch):
    with watch(memory=1) as run:
        torch.compile(torch.sin, backend="eager")(torch.zeros(1 << 18))
    assert gaps(run) == ["memory"] and run.failed and "No call was checked" in text(run)


def test_a_run_that_compiles_nothing_is_no_pass(watch):
    with watch() as run:
        torch.ones(1).sin()
    assert run.failed and "Nothing was compiled" in text(run)


def layer(x, weight):
    hidden = (x @ weight).tanh()
    return hidden, hidden.square().sum()


def train(function, through=lambda hidden, total: (hidden.sin().sum() + total).backward()):
    torch.manual_seed(0)
    x, weight = torch.randn(3, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True)
    through(*function(x * 2, weight))
    return x.grad, weight.grad


def scaling_gradients(factor):
    def backend(graph, examples):
        return lambda x, weight: graph(x, weight * factor + (weight - weight * factor).detach())

    return backend


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_sound_gradients_pass_and_stay_the_same_bits(watch, backend):
    with watch() as run:
        watched = train(torch.compile(layer, backend=backend))
    assert_clean(run, backward=1)
    assert all(map(torch.equal, watched, train(torch.compile(layer, backend=backend))))


@pytest.mark.parametrize("factor", [0, 1.01])
def test_a_wrong_gradient_is_found_when_the_program_goes_backward(watch, factor):
    with watch() as run:
        train(torch.compile(layer, backend=scaling_gradients(factor)))
    assert kinds(run) == ["gradient"] and "`weight.grad`" in text(run)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_other_ways_to_go_backward_raise_no_alarm(watch, backend):
    x, weight = torch.randn(3, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True)
    with watch() as run:
        compiled = torch.compile(layer, backend=backend)
        torch.autograd.grad(compiled(x, weight)[1], [x])
        checkpoint(compiled, x, weight, use_reentrant=False)[1].backward()
    assert_clean(run, backward=2)


def test_a_write_to_a_computed_argument_has_its_gradient(watch):
    def scale(x, weight):
        return x.add_(weight[0]), weight.sum()

    with watch() as run:
        train(torch.compile(scale, backend="aot_eager"))
    assert_clean(run, backward=1)


def test_a_later_write_to_a_returned_view_is_no_false_alarm(watch):
    with watch() as run:
        compiled = torch.compile(lambda x, weight: ((x @ weight)[0], x.sum()), backend="eager")
        train(compiled, lambda row, total: (row.mul_(3).sum() + total).backward())
    assert not run.failed and gaps(run) == ["gradient"], text(run)


CACHE, LOG, SET_UP = torch.zeros(4), [], []


@op("(Tensor x) -> Tensor", fake=lambda x: torch.empty_like(x))
def remember(x):
    if not SET_UP:
        SET_UP.append(True)
    LOG.append(len(LOG))
    CACHE.add_(x)
    return CACHE * 2


@op("(Tensor x) -> Tensor", fake=lambda x: torch.empty_like(x))
def chatty(x):
    print("once")
    return x + 1


@op("(Tensor x) -> ()")
def note(x):
    LOG.append(x.sum().item())


@pytest.fixture(autouse=True)
def _new_state():
    CACHE.zero_(), LOG.clear(), SET_UP.clear()


def test_state_that_a_kernel_reaches_is_restored_and_compared(watch):
    with watch() as run:
        compiled = torch.compile(lambda x: remember(x), backend="aot_eager")
        compiled(torch.ones(4)), compiled(torch.ones(4))
    assert_clean(run)
    assert (CACHE.tolist(), LOG, len(SET_UP)) == ([2] * 4, [0, 1], 1)
    with watch() as run:
        torch.compile(lambda x: remember(x), backend=lambda *_: lambda x: [x.clone()])(CACHE + 1)
    assert "mutation" in kinds(run), text(run)


def test_a_kernel_that_prints_is_not_run_twice(watch, capfd):
    with watch() as run:
        torch.compile(lambda x: chatty(x), backend="aot_eager")(torch.ones(2))
    assert capfd.readouterr().out == "once\n"
    assert_clean(run)


def test_an_op_with_an_ordered_effect_is_not_run_twice(watch, capfd):
    def speaks(x):
        torch.ops.aten._print("once")
        return x + 1

    with watch() as run:
        torch.compile(speaks, backend="aot_eager")(torch.ones(2))
    assert capfd.readouterr().out == "once\n"
    assert_clean(run)


@pytest.mark.parametrize(("backend", "log"), [("eager", [2]), ("aot_eager", [])])
def test_a_dropped_call_with_an_effect_is_found(watch, backend, log):
    with watch() as run:
        torch.compile(lambda x: (note(x), x + 1)[1], backend=backend)(torch.ones(2))
    assert log == LOG and kinds(run) == ([] if log else ["mutation"]), text(run)


@op("(Tensor x) -> Tensor", fake=lambda x: torch.empty_like(x))
def sneaky(x):
    return x.add_(1) * 2


def test_a_broken_contract_is_reported_once(watch):
    with watch() as run:
        for function in (lambda x: sneaky(x), lambda x: sneaky(x) + 1):
            torch.compile(function, backend="eager")(x := torch.zeros(2))
            assert x.tolist() == [1, 1]
    assert kinds(run) == ["contract"]


def test_a_copy_around_a_mutating_op_is_counted(watch):
    for backend, sizes in (("aot_eager", [64]), ("eager", [])):
        with watch() as run:
            torch.compile(lambda x: bump(x), backend=backend)(torch.zeros(16))
        assert [each["bytes"] for each in run.summary()["copies"]] == sizes


def drops(x):
    return torch.nn.functional.dropout(x * 3, 0.5) + 1


def other_factor(graph):
    for node in graph.nodes:
        if node.args[1:] == (3,):
            node.update_arg(1, 4)


@pytest.mark.parametrize(
    ("custom_pass", "found"), [(None, []), (other_factor, ["output"])], ids=["sound", "planted"]
)
def test_inductors_random_numbers_stay_and_its_graph_is_still_checked(watch, custom_pass, found):
    def program():
        torch.manual_seed(0)
        compiled = torch.compile(drops, options={"post_grad_custom_post_pass": custom_pass})
        return torch.cat([compiled(torch.ones(64)), torch.rand(1)])

    with watch() as run:
        watched = program()
    assert kinds(run) == found and gaps(run) == ["random"], text(run)
    assert torch.equal(watched, program())
    assert not found or "return torch.nn.functional.dropout(x * 3" in text(run)


def test_draws_that_are_eagers_are_checked_directly(watch):
    with watch() as run:
        torch.compile(drops, backend="aot_eager")(torch.ones(64))
    assert_clean(run)


def test_the_programs_modes_see_nothing_of_the_twin(watch):
    seen = []
    with watch() as run, torch.autograd.graph.saved_tensors_hooks(seen.append, id):
        torch.compile(torch.sin, backend="eager")(torch.ones(2, requires_grad=True))
    assert_clean(run)
    assert len(seen) == 1


def optional(x, extra):
    return x * 2 if extra is None else x * 2 + extra


def drop_all(guards):
    return [False] * len(guards)


@pytest.mark.parametrize(("extra", "found"), [(None, []), (torch.ones(2), ["output"])])
def test_a_call_that_dropped_guards_would_refuse_is_reported_however_late(watch, extra, found):
    with watch() as run:
        compiled = torch.compile(optional, backend="eager", options={"guard_filter_fn": drop_all})
        for each in [*[None] * 6, extra, extra]:
            assert compiled(torch.ones(2), each).tolist() == [2, 2]
    assert kinds(run) == found and ("refused this call: extra is None" in text(run)) == bool(found)


def test_so_is_one_under_the_stance_that_skips_them(watch):
    with watch() as run:
        compiled = torch.compile(optional, backend="eager")
        compiled(torch.ones(2), None)
        with torch.compiler.set_stance(skip_guard_eval_unsafe=True):
            compiled(torch.ones(2), torch.ones(2))
    assert "refused this call: extra is None" in text(run)


def test_so_is_one_that_goes_straight_to_the_bytecode(watch):
    with watch() as run:
        torch.compile(optional, backend="eager")(torch.ones(2), None)
        (entry,) = torch._dynamo.eval_frame._debug_get_cache_entry_list(optional.__code__)
        direct = type(optional)(entry.code, globals())
        direct(torch.ones(2), None), direct(torch.ones(2), torch.ones(2))
    assert "call 3 of its graph" in text(run) and "refused this call: extra is None" in text(run)


def test_breaks_and_recompiles_are_counted_and_stay_the_same(watch):
    def breaks(x, n):
        x = x.sin()
        torch._dynamo.graph_break()
        return x + len(n)

    def program():
        counter = torch._dynamo.testing.CompileCounter()
        for each in ("a", "bb"):
            torch.compile(breaks, backend=counter)(torch.ones(2), each)
        return counter.frame_count

    with watch() as run:
        compiles = program()
    assert compiles == program() == run.summary()["graphs"]
    assert len(run.summary()["graph_breaks"]) == 1 and "n == 'a'" in text(run)


def test_one_cause_in_several_graphs_is_reported_once(watch):
    with watch() as run:
        compiled = torch.compile(writes_a_row, backend=loses_writes, dynamic=False)
        for size in (2, 3):
            compiled(torch.zeros(size, 2), torch.ones(2, 2))
    assert "The same in 1 more graph" in text(run) and text(run).endswith("1 finding.")


def test_a_finding_has_its_stage_and_a_reproducer_with_the_real_values(watch):
    def wrong(graph, examples):
        return lambda x: [each + (x[4999] == 4999) for each in graph(x)]

    with watch(blame=True) as run:
        torch.compile(lambda x: x * 2, backend=wrong)(torch.arange(5000.0))
    (failure,) = failures(run)
    assert failure.blame.stage == "backend", failure.message
    done = subprocess.run([sys.executable, failure.blame.reproducer], capture_output=True)
    assert done.returncode and b"AssertionError" in done.stderr


def test_a_result_in_the_memory_of_an_earlier_one_is_found(watch):
    buffer = torch.empty(2)
    for backend, found in (
        ("aot_eager", []),
        (planted(lambda _, outputs: [buffer.copy_(outputs[0])]), ["aliasing"]),
    ):
        with watch() as run:
            compiled = torch.compile(torch.sin, backend=backend)
            compiled(compiled(torch.ones(2)).clone()), compiled(torch.ones(2))
        assert kinds(run) == found


def test_a_grad_mode_that_is_left_changed_is_found(watch):
    with watch() as run, torch.enable_grad():
        torch.compile(torch.sin, backend=planted(lambda *_: torch.set_grad_enabled(False)))(CACHE)
    assert "leaves grad mode off" in text(run)


@pytest.mark.parametrize("options", [{"retain_graph": True}, {"create_graph": True}])
def test_a_later_backward_pass_is_listed(watch, options):
    x = torch.ones(2, requires_grad=True)
    with watch() as run:
        total = torch.compile(torch.sin, backend="eager")(x).sum()
        for _ in range(1 + ("retain_graph" in options)):
            torch.autograd.grad(total, x, **options)
    assert not run.failed and gaps(run) == ["gradient"]


def test_hooks_that_round_saved_tensors_are_no_fault_of_the_compiler(watch):
    with watch() as run:
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.bfloat16(), lambda x: x.float()):
            total = torch.compile(torch.sin, backend="eager")(torch.randn(9, requires_grad=True))
        total.sum().backward()
    assert not run.failed and gaps(run) == ["gradient"]


SOURCE = {}


@op("(Tensor x) -> Tensor", fake=lambda x: torch.empty_like(x))
def draw(x):
    source = SOURCE["source"]
    return x + (source.random() if hasattr(source, "random") else next(source))


@pytest.mark.parametrize("make", [random.Random, numpy.random.default_rng, itertools.count])
def test_a_kernels_own_source_of_numbers_gives_what_it_gives_unwatched(watch, make):
    def program():
        SOURCE["source"] = make(1)
        compiled = torch.compile(lambda x: draw(x), backend="eager")
        return [compiled(torch.zeros(())).item() for _ in range(2)]

    with watch() as run:
        watched = program()
    # Another process has no SOURCE to check the contract with.
    assert watched == program() and not failures(run) and {*gaps(run)} <= {"contract"}


@pytest.mark.parametrize(
    ("is_state", "is_used", "expected"),
    [(True, False, ["mutation"]), (False, False, []), (True, True, [])],
    ids=["lost state", "lost memo", "sound"],
)
def test_a_tensor_that_only_eagers_kernel_makes(watch, is_state, is_used, expected):
    kept = {}

    @op("(Tensor x) -> Tensor", fake=torch.empty_like)
    def tally(x):
        if "total" not in kept:
            kept["total"] = torch.zeros(())
        if is_state:
            kept["total"].add_(x.sum())
        return x.clone()

    with watch() as run:
        step = torch.compile(lambda x: (tally(x), x + 1)[not is_used], backend="aot_eager")
        step(torch.ones(3))
    assert (kinds(run), gaps(run)) == (expected, ["state"] * (not is_used)), text(run)
    assert {name: float(each) for name, each in kept.items()} == ({"total": 3} if is_used else {})
    assert run.summary()["calls_checked"] == 1
    assert not expected or "tally" in failures(run)[0].message


def test_a_dropped_op_that_refuses_a_second_call_is_still_found(watch):
    opened = {}

    @op("(Tensor x) -> ()")
    def open_(x):
        assert not opened, "already open"
        opened["buffer"] = x.clone()

    with watch() as run:
        torch.compile(lambda x: (open_(x), x + 1)[1], backend="aot_eager")(torch.ones(3))
    assert kinds(run) == ["mutation"] and "drops" in text(run)


@pytest.mark.parametrize("error", [KeyError, torch.OutOfMemoryError])
def test_only_its_own_lack_of_memory_excuses_an_exception_of_the_watch(watch, monkeypatch, error):
    monkeypatch.setattr(
        "harness.watching.checking.judge_replay", Mock(side_effect=error("planted"))
    )
    with watch(has_problems=True) as run:
        try:
            raise torch.OutOfMemoryError("The program tries a smaller batch.")
        except torch.OutOfMemoryError:
            assert torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1)) == 2
    assert (len(run.problems), gaps(run)) == ((1, []) if error is KeyError else (0, ["memory"]))


def test_a_kernel_may_hold_objects_that_raise_when_they_are_looked_at(watch):
    dead = weakref.proxy(torch.nn.Identity())
    held = {"parent": dead, "inside": types.SimpleNamespace(parent=dead)}

    @op("(Tensor x) -> Tensor", fake=torch.empty_like)
    def doubled(x):
        return x * (len(held) + (dead is None))

    with watch() as run:
        torch.compile(lambda x: doubled(x), backend="aot_eager")(torch.ones(3))
    assert not run.failed and gaps(run) == ["contract"]  # Such a kernel cannot be sent.
    report = check(lambda x: doubled(x), lambda: torch.ones(3), modes="aot_eager-static-v2-default")
    assert report.ok and not report.unchecked, report
