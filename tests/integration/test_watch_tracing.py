"""The watch against the Python function: faults of Dynamo, stale graphs, and no harm."""

import collections
import dataclasses
import enum
import functools
import itertools
import os
import random
import signal
import sys
import threading

import numpy
import pytest
import torch
from planting import bump
from torch import nn
from torch._dynamo.side_effects import SideEffects
from torch.autograd import forward_ad
from watching import failures, text, watcher

eager = functools.partial(torch.compile, backend="eager")
COUNT = 0
LOG = []


@pytest.fixture
def watching(tmp_path):
    return watcher(tmp_path)


def held(run):
    return run.summary()["calls_held_against_python"]


def reasons(run):
    return " ".join(each["text"] for each in run.summary()["tracing_not_checked"])


@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    second: float


class Box:
    def __init__(self):
        self.steps = self.stops = 0


class Slotted:
    __slots__ = ("steps",)


class Color(enum.Enum):
    RED = 1


# Each returns a function that writes Python state, and one that reads that state.
def attribute():
    box = Box()

    def step(x):
        box.steps += 1
        return x + 1

    return step, lambda: box.steps


def cell():
    steps = 0

    def twice():
        return steps * 2

    def step(x):
        nonlocal steps
        steps += 1
        return x + twice()

    return step, lambda: steps


def global_name():
    global COUNT
    COUNT = 0

    def step(x):
        global COUNT
        COUNT += 1
        return x + 1

    return step, lambda: COUNT


def global_list():
    LOG.clear()

    def step(x):
        LOG.append(x * 2)
        return x + 1

    return step, lambda: len(LOG)


def dict_entry():
    counts = collections.defaultdict(int, steps=0)

    def step(x):
        counts["steps"] += 1
        return x + 1

    return step, lambda: counts["steps"]


def slot():
    box = Slotted()
    box.steps = 0

    def step(x):
        box.steps += 1
        return x + 1

    return step, lambda: box.steps


def rebound_buffer():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = torch.zeros(())

        def forward(self, x):
            self.total = self.total + 1
            return x + 1

    module = Counter()
    return module, lambda: int(module.total)


def queue():
    recent = collections.deque(maxlen=5)

    def step(x):
        recent.append(x + 1)
        return x * 2

    return step, lambda: len(recent)


WRITERS = [attribute, cell, global_name, global_list, dict_entry, slot, rebound_buffer, queue]


@pytest.mark.parametrize("make", WRITERS)
def test_a_write_to_python_state_happens_once(watching, make):
    step, read = make()
    with watching() as run:
        for _ in range(3):
            eager(step)(torch.ones(2))
    assert (read(), held(run), failures(run)) == (3, 3, []), text(run)


@pytest.mark.parametrize("make", WRITERS)
def test_a_write_that_dynamo_loses_is_found_and_stays_lost(watching, make, monkeypatch):
    monkeypatch.setattr(SideEffects, "codegen_update_mutated", lambda *args, **kwargs: None)
    step, read = make()
    with watching() as run:
        eager(step)(torch.ones(2))
    assert [each.blame.stage for each in failures(run)] == ["dynamo"], text(run)
    assert read() == 0


def test_a_lost_reordering_is_found(watching, monkeypatch):
    def renew(x, recent):
        recent["a"] = recent.pop("a")
        return x + 1

    with watching() as sound:
        eager(renew)(torch.ones(2), {"a": 1, "b": 2})
    monkeypatch.setattr(SideEffects, "codegen_update_mutated", lambda *args, **kwargs: None)
    with watching() as run:
        eager(renew)(torch.ones(2), {"a": 1, "b": 2})
    assert (held(sound), failures(sound)) == (1, [])
    assert "`list(recent)` is ['b', 'a'] in eager, ['a', 'b'] compiled" in text(run)


def written_in_place(x, net):
    x.mul_(2)
    return x, x[1:], net


def with_gradient_reset(x, net):
    net[0].weight.grad = None
    return net(x)


def under_contexts(x, net):
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        return net(x)


class Halve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x / 2

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


class Bag:
    def __init__(self, tensor):
        self.tensor = tensor

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return func([each.tensor for each in args[0]])


SOUND = {
    "overrides": lambda x, net: torch.cat([Bag(x), Bag(x.add_(1))]),
    "weights_under_vmap": lambda x, net: torch.vmap(lambda row: row * net[0].bias)(x),
    "containers": lambda x, net: {"a": [x + 1, (x.shape, None)], "b": Pair(x * 2, 0.5), "c": {1}},
    "constants": lambda x, net: (x + 1, Color.RED, x.dtype, "text", slice(1, 2), x.numel() / 3),
    "named_tuple": lambda x, net: x.max(0),
    "model": lambda x, net: net(x),
    "in_place": written_in_place,
    "grad": with_gradient_reset,
    "contexts": under_contexts,
    "function": lambda x, net: Halve.apply(net(x)),
    "checkpoint": lambda x, net: torch.utils.checkpoint.checkpoint(net, x, use_reentrant=False),
    "random": lambda x, net: x + torch.rand_like(x),
    "vmap": lambda x, net: torch.vmap(torch.sin)(x),
    "numpy": lambda x, net: numpy.sum(x.numpy() * 0.1),
    "asks": lambda x, net: x + 1 if torch.compiler.is_compiling() else print("eager"),
    "comprehension": lambda x, net: [x * each for each in range(3)],
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_function_passes_and_gives_what_it_gives_unwatched(watching, name, capsys):
    def program():
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
        torch.compiler.reset()
        results = [eager(SOUND[name])(torch.randn(3, 4), net) for _ in range(2)]
        return repr([results, net.state_dict(), torch.rand(1)])

    with watching() as run:
        watched = program()
    assert (held(run), failures(run)) == (2, []), text(run)
    assert watched == program() and not capsys.readouterr().out


def test_a_hook_on_an_input_is_registered_once(watching):
    seen = []

    def step(x):
        x.register_hook(lambda grad: seen.append(1))
        return x * 2

    with watching() as run:
        eager(step)(torch.ones(2, requires_grad=True)).sum().backward()
    assert (seen, failures(run)) == ([1], []), text(run)


def late_hook(watching, hook, at, calls, **options):
    net = nn.Sequential(nn.Linear(3, 2), nn.Tanh())
    compiled = eager(lambda x: net(x))
    with watching(**options) as run, torch.no_grad():
        for index in range(calls):
            if index == at:
                net[0].register_forward_hook(hook)
            compiled(torch.ones(3))
    return run


def test_a_graph_that_goes_stale_late_is_found_and_called_that(watching):
    run = late_hook(watching, lambda module, args, out: out * 0, at=20, calls=40)
    assert "call 32 of its graph" in text(run)
    assert "may be stale" in text(run) and "`net.0._forward_hooks[" in text(run)
    assert list(failures(run)[0].blame.looks_like) == ["late_forward_hook_ignored"]


def test_calls_are_checked_at_growing_intervals_unless_their_number_is_given(watching):
    assert held(late_hook(watching, None, at=None, calls=40)) == 6
    compiled = eager(lambda x: x + 1)
    with watching(calls=3) as run:
        for _ in range(40):
            compiled(torch.ones(1))
    assert run.summary()["calls_checked"] == 3


def test_a_late_hook_that_only_listens_is_found_and_hears_nothing(watching):
    heard = []
    run = late_hook(watching, lambda module, args, out: heard.append(out), at=1, calls=2)
    assert "`heard[0]` is a [2] tensor in eager, nothing compiled" in text(run)
    assert not heard


def test_a_late_hook_that_cannot_be_traced_is_found_and_never_runs(watching, tmp_path_factory):
    file = tmp_path_factory.mktemp("hook") / "written"
    run = late_hook(watching, lambda *_: file.touch(), at=1, calls=2)
    assert "now calls `<lambda>`" in text(run) and not file.exists()


def test_a_late_hook_is_found_while_other_threads_run(watching):
    done = threading.Event()

    def serve():
        while not done.wait(0.0001):
            pass

    threading.Thread(target=serve).start()
    try:
        run = late_hook(watching, lambda module, args, out: out * 0, at=1, calls=2)
    finally:
        done.set()
    assert "may be stale" in text(run)


def test_a_lost_write_is_found_beside_a_custom_op(watching, monkeypatch):
    monkeypatch.setattr(SideEffects, "codegen_update_mutated", lambda *args, **kwargs: None)
    with watching() as run:
        eager(lambda x, steps: steps.append(bump(x)))(torch.ones(2), [])
    assert [each.blame.stage for each in failures(run)] == ["dynamo"], text(run)


@pytest.mark.parametrize("at", [0, 1])
def test_a_backward_hook_is_a_finding_only_if_it_comes_late(watching, at):
    net, heard = nn.Sequential(nn.Linear(3, 2)), []
    compiled = eager(lambda x: net(x * 2))
    with watching() as run:
        for index in range(2):
            if index == at:
                net[0].register_full_backward_hook(lambda *_: heard.append(1))
            compiled(torch.ones(3, requires_grad=True)).sum().backward()
    assert (len(heard), len(failures(run))) == ((0, 1) if at else (2, 0)), text(run)
    assert ("now calls a module's backward hook" in text(run)) == bool(at), text(run)


def test_a_late_hook_that_changes_nothing_passes(watching):
    run = late_hook(watching, lambda module, args, out: None, at=1, calls=3)
    assert (held(run), failures(run)) == (3, []), text(run)


@torch.compiler.assume_constant_result
def loud():
    print("asked")
    return 2


def with_break(x):
    x = x + 1
    print("asked")
    return x


inner = eager(lambda x: x * 2)
UNSAFE = {
    "its graph breaks": with_break,
    "which Dynamo does not trace": lambda x: x * loud(),
    "would compile something": lambda x: inner(x) + 1,
    "Python's generator": lambda x: x + random.randint(1, 1),
    "asks `is_dynamo_compiling`": lambda x: x + torch.compiler.is_dynamo_compiling(),
}


@pytest.mark.parametrize("why", UNSAFE)
def test_what_cannot_run_again_is_listed_and_does_not_run(watching, why, capsys):
    with watching() as run:
        eager(UNSAFE[why])(torch.ones(2))
    assert why in reasons(run) and "Tracing was not checked. These could not" in text(run)
    assert not run.failed and capsys.readouterr().out.count("asked") <= 1


def test_an_iterator_is_not_moved(watching):
    steps = iter((1, 2, 3))
    with watching() as run:
        eager(lambda x: x + next(steps))(torch.ones(2))
    assert list(steps) == [2, 3] and not run.failed, text(run)


def test_python_state_is_not_written_beside_the_programs_threads(watching):
    (step, read), done = attribute(), threading.Event()
    thread = threading.Thread(target=lambda: done.wait())
    thread.start()
    with watching() as run:
        eager(step)(torch.ones(2))
        eager(lambda x: x * 2)(torch.ones(2))
    done.set()
    thread.join()
    assert (read(), held(run)) == (1, 1) and "while other threads run" in reasons(run)


@pytest.mark.skipif(sys.platform == "win32", reason="It has no such signal.")
def test_a_handler_sees_no_write_of_the_rerun_and_keeps_its_own(watching, monkeypatch):
    from harness.watching import function_twin

    box, seen, call = Box(), [], function_twin.call_with
    once = itertools.count()

    def step(x):
        box.steps += 1
        return x + 1

    def handler(*_):
        seen.append(box.steps)
        box.stops += 1

    def call_and_signal(*args):
        result = call(*args)
        if not next(once):
            os.kill(os.getpid(), signal.SIGUSR1)
        return result

    monkeypatch.setattr(function_twin, "call_with", call_and_signal)
    earlier = signal.signal(signal.SIGUSR1, handler)
    try:
        with watching() as run:
            eager(step)(torch.ones(2))
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert (seen, box.steps, box.stops, failures(run)) == ([0], 1, 1, []), text(run)


def dropping_guards(function):
    options = {"guard_filter_fn": lambda guards: [False] * len(guards)}
    return torch.compile(function, backend=lambda graph, _, **__: graph, options=options)


def test_a_dropped_guard_on_a_python_value_is_judged_by_values(watching):
    def step(x, mode):
        return x * 2 if mode != "triple" else x * 3

    with watching() as harmless:
        compiled = dropping_guards(step)
        for mode in ("double", "twice"):
            compiled(torch.ones(2), mode)
    with watching() as run:
        compiled = dropping_guards(step)
        for mode in ("double", "triple"):
            compiled(torch.ones(2), mode)
    assert (held(harmless), failures(harmless)) == (2, []), text(harmless)
    assert [each.blame.stage for each in failures(run)] == ["guards"]


def test_a_result_where_eager_raises_is_a_finding(watching):
    def lenient(graph, _):
        return lambda *args: (torch.zeros(2),)

    def pick(x, index):
        return x[index]

    with watching() as run:
        torch.compile(pick, backend=lenient)(torch.ones(3), torch.tensor([1, 7]))
    with watching() as refused, pytest.raises(IndexError):
        eager(pick)(torch.ones(3), torch.tensor([1, 7]))
    assert "returns a result, though eager raises IndexError" in text(run)
    assert not failures(refused)


@pytest.mark.parametrize("is_dropped", [False, True])
def test_tangents_are_compared(watching, is_dropped):
    def backend(graph, _):
        return (lambda x: graph(forward_ad.unpack_dual(x).primal)) if is_dropped else graph

    with watching() as run, forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.randn(3), torch.ones(3))
        torch.compile(lambda x: x.sin(), backend=backend)(dual)
    assert ("(its tangent)" in text(run)) == run.failed == is_dropped, text(run)


def test_the_notes_of_a_case_are_given(watching):
    def backend(graph, _):
        return lambda x: (graph(x)[0] + 0.0,)

    with watching() as run:
        torch.compile(lambda x: -x, backend=backend)(torch.zeros(2))
    assert "a zero whose sign differs" in text(run) and not run.failed


@pytest.mark.slow
def test_a_dropped_cast_is_explained_and_passes(watching):
    with watching(blame=True) as run:
        torch.compile(lambda w: w.half().float())(torch.randn(64))
    assert "w.half().float()" in text(run) and "emulate_precision_casts" in text(run)
    assert not run.failed


@pytest.mark.slow
def test_a_package_that_takes_another_size_is_a_finding(watching, tmp_path_factory):
    sizes = ({0: torch.export.Dim("rows", max=8)},)
    program = torch.export.export(nn.Tanh(), (torch.ones(2, 3),), dynamic_shapes=sizes)
    path = str(tmp_path_factory.mktemp("package") / "tanh.pt2")
    torch._inductor.aoti_compile_and_package(program, package_path=path)
    for shape, why in {(5, 3): "", (2, 4): "a size of 3", (9, 3): "at most 8"}.items():
        with watching() as run:
            torch._inductor.aoti_load_package(path)(torch.ones(shape))
        assert bool(failures(run)) == bool(why) and why in text(run)
