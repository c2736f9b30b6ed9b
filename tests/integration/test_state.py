"""State is restored and compared, however a call reaches it."""

import ctypes
import dataclasses
import functools
import itertools
import threading
import uuid

import pytest
import torch
from planting import ONE, check, check_planted, only_failure, vector

from harness import DeclarationError, op
from harness._torch.compiler.settings import torch_version

AOT = f"aot_eager-{ONE}"


def dropping(name):
    def drops(graph, examples):
        for node in list(graph.graph.nodes):
            if name in str(node.target) and node.op != "placeholder":
                node.replace_all_uses_with(node.args[0])
                graph.graph.erase_node(node)
        graph.recompile()
        return graph.forward

    return drops


TOTAL, LOCAL = torch.zeros(4), threading.local()
LOCAL.total = torch.zeros(4)


class Holder:
    total = torch.zeros(4)

    @staticmethod
    def static(x):
        TOTAL.add_(x)

    @classmethod
    def of_class(cls, x):
        cls.total.add_(x)

    def method(self, x):
        TOTAL.add_(x)


def hook(module, args, output):
    TOTAL.add_(output)


HOOKED = torch.nn.Sequential(torch.nn.ReLU())
HOOKED[0].register_forward_hook(hook)
ROUTES = {
    "class attribute": lambda x: Holder.total.add_(x),
    "static method": lambda x: Holder.static(x),
    "class method": lambda x: Holder.of_class(x),
    "object made inside": lambda x: Holder().method(x),
    "hook": lambda x: HOOKED(x),
    "thread-local": lambda x: LOCAL.total.add_(x),
}


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_a_lost_write(route):
    def function(x):
        route(x)
        return x + 1

    assert check(function, vector, backend="eager", modes=ONE).ok
    only_failure(check(function, vector, backend=dropping("add_"), modes=ONE), "mutation")
    assert not (TOTAL.any() or Holder.total.any() or LOCAL.total.any())


@functools.cache
def cache_of(layer):
    """No walk leads into this."""
    return torch.zeros(8)


CACHES, LAZY = {"layer": torch.zeros(8)}, {}
FINDERS = {
    "by name": lambda: CACHES["layer"],
    "behind a function": lambda: cache_of("layer"),
    "made on first use": lambda: LAZY.setdefault("layer", torch.zeros(8)),
}


@pytest.mark.parametrize("find", FINDERS.values(), ids=FINDERS)
@pytest.mark.parametrize("mode", [ONE, "dynamic-v1-inference"])
def test_a_cache_that_only_a_kernel_reaches(find, mode):
    @op("(Tensor k) -> Tensor", fake=torch.empty_like)
    def store(k):
        find()[:4] += k
        return k.clone()

    assert check(lambda k: store(k), vector, backend="eager", modes=mode).ok
    report = check(lambda k: store(k) + 0, vector, backend=dropping("store"), modes=mode)
    assert "store reaches it" in only_failure(report, "mutation")
    assert not (CACHES["layer"].any() or LAZY)


def test_eagers_write_does_not_cover_for_a_lost_one():
    cache = torch.zeros(4)
    write = op("write(Tensor k) -> Tensor", fake=torch.empty_like)(lambda k: cache.copy_(k) + 0)
    read = op("read(Tensor k) -> Tensor", fake=torch.empty_like)(lambda k: cache + 0)
    report = check(lambda k: (write(k), read(k))[1], vector, modes=AOT)
    assert {failure.kind for failure in report.failures} == {"output", "mutation"}
    assert check(lambda k: read(write(k)), vector, modes=AOT).ok and not cache.any()


def test_a_position_that_a_kernel_keeps_in_python():
    position = {"next": 0}

    @op("(Tensor x) -> Tensor", fake=torch.empty_like)
    def shifted(x):
        position["next"] += 1
        return x + position["next"]

    assert check(lambda x: shifted(x), vector, modes="aot_eager-v2").ok
    assert position == {"next": 0}


def test_a_kernels_one_time_set_up_stays_done():
    done, runs = [], itertools.count()

    @op("(Tensor x) -> Tensor", fake=torch.empty_like)
    def lazily(x):
        if not done:
            assert next(runs) == 0
            done.append(True)
        return x + 1

    assert check(lambda x: lazily(x), vector, modes="aot_eager-v2").ok


def test_a_tensor_that_the_factory_hides():
    registry = functools.cache(lambda: {})

    def inputs():
        registry()["cache"] = torch.zeros(4)
        return vector()

    keep = op("keep(Tensor x) -> Tensor", fake=torch.empty_like)(
        lambda x: x + 0 * registry()["cache"].add_(x)
    )
    assert check(lambda x: keep(x), inputs, modes=AOT).ok
    only_failure(
        check(lambda x: keep(x) + 0, inputs, backend=dropping("keep"), modes=ONE), "mutation"
    )


def test_state_names_what_only_native_code_reaches():
    cache = torch.zeros(4)
    address = cache.data_ptr()

    @op("(Tensor x) -> Tensor", fake=torch.empty_like)
    def native(x):
        (ctypes.c_float * 4).from_address(address)[0] += 1
        return x.clone()

    options = {"modes": ONE, "state": lambda: {"cache": cache}}
    assert check(lambda x: native(x), vector, backend="eager", **options).ok and not cache.any()
    report = check(lambda x: native(x) + 0, vector, backend=dropping("native"), **options)
    assert "`state['cache']` differs" in only_failure(report, "mutation")
    with pytest.raises(DeclarationError, match="state= takes a function"):
        check(native, vector, state=[cache])
    assert "its state= function raised" in str(
        check(native, vector, modes=AOT, state=lambda: 1 / 0)
    )


def test_scratch_memory_is_listed_and_no_failure():
    workspace = torch.zeros(16)

    @op("(Tensor x) -> Tensor", fake=torch.empty_like)
    def doubled(x):
        return workspace[:4].copy_(x) * 2

    report = check(lambda x: (doubled(x), doubled(x + 1))[0], vector, modes=AOT)
    assert report.ok and [each.code for each in report.unchecked] == ["state"]
    assert not check(
        lambda x: (doubled(x), doubled(x + 1))[0], vector, modes=AOT, state=lambda: workspace
    ).ok


def test_the_gradient_of_a_parameter_that_no_walk_finds():
    weight = functools.cache(lambda: torch.nn.Parameter(torch.ones(4)))
    weight()
    scale = op("scale(Tensor x) -> Tensor", fake=torch.empty_like)(lambda x: x * weight())
    assert check(lambda x: scale(x), vector, modes=AOT).ok and weight().grad is None


STATS = {}


class Steps:
    count = 0


@pytest.mark.skipif(torch_version().release < (2, 13), reason="Dynamo cannot set a class attribute")
def test_python_values_in_captured_containers():
    def function(x):
        STATS["calls"] = 1 + torch.compiler.is_compiling()
        Steps.count += 1
        return x + Steps.count

    report = check(function, vector, backend="eager", modes=ONE)
    assert only_failure(report, "mutation") == "`STATS['calls']` is 1 in eager, 2 compiled"
    assert not STATS and Steps.count == 0


STACK = []


def test_a_variable_that_is_set_only_during_a_call_is_left_as_it_was():
    top = op("top(Tensor x) -> Tensor", fake=torch.empty_like)(lambda x: x + STACK[-1])
    # These stand for a library's context, whose code is not followed.
    push, pop = (
        torch.compiler.disable(functools.partial(*each))
        for each in [(STACK.append, torch.ones(4)), (STACK.pop,)]
    )

    def function(x):
        push()
        result = top(x)
        pop()
        return result

    assert check(function, vector, modes=AOT, graph_breaks=range(9)).ok and STACK == []


def test_a_backends_own_notes_are_not_compared():
    notes = {"scale": 2}

    def noting(graph, examples):
        notes["compiled"] = True
        return graph

    assert check(lambda x: x * notes["scale"], vector, backend=noting, modes=ONE).ok


def test_the_progress_of_a_generator():
    def rewinds(graph, examples):
        def run(*args):
            with torch.random.fork_rng(devices=[]):
                return graph(*args)

        return run

    assert check(lambda x: x + torch.rand(4), vector, modes=AOT).ok
    report = check(lambda x: x + torch.rand(4), vector, backend=rewinds, modes=ONE)
    assert "draws the same numbers again" in only_failure(report, "mutation")
    report = check_planted(lambda x: x + 1, lambda args, outs: torch.rand(1))
    assert "moves only when compiled" in only_failure(report, "mutation")


def test_a_kernels_own_generator_is_restored():
    generator = torch.Generator()
    noise = op("noise(Tensor x) -> Tensor", fake=torch.empty_like)(
        lambda x: torch.rand(4, generator=generator)
    )
    assert check(lambda x: noise(x), vector, modes=AOT).ok


class Scaled(torch.Tensor):
    def __new__(cls, inner, scale):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner, scale):
        self.inner, self.scale = inner, scale

    def __repr__(self):
        return f"Scaled({self.scale})"

    def __tensor_flatten__(self):
        return ["inner"], self.scale

    @staticmethod
    def __tensor_unflatten__(parts, scale, *_):
        return Scaled(parts["inner"], scale)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return Scaled(func(args[0].inner, *args[1:], **(kwargs or {})), args[0].scale)


@pytest.mark.parametrize("scale", [1.0, 99.0])
def test_the_metadata_of_a_subclass(scale):
    inputs, rescaled = (
        lambda: (Scaled(torch.ones(4), 1.0),),
        lambda a, outs: [Scaled(outs[0].inner, scale)],
    )
    assert check_planted(lambda x: x * 2, rescaled, inputs).ok == (scale == 1)


@pytest.mark.parametrize(
    ("fault", "text"),
    [
        (lambda a, outs: outs[0].requires_grad_(), "requires grad only when compiled"),
        (lambda a, outs: [torch.inference_mode()(outs[0].clone)()], "inference tensor only when"),
    ],
)
def test_the_flags_of_a_result(fault, text):
    assert text in only_failure(check_planted(lambda x: x + 1, fault), "metadata")


class Link:
    def __init__(self, rest):
        self.rest, self.value = rest, torch.zeros(1)


def test_a_long_linked_list():
    def inputs():
        return torch.ones(1), functools.reduce(lambda rest, _: Link(rest), range(1500), None)

    assert check(lambda x, head: x + head.value, inputs, backend="eager", modes=ONE).ok


@dataclasses.dataclass
class Request:
    id: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    done: bool = False


def test_a_field_that_differs_before_the_call():
    def finish(x, request):
        request.done = torch.compiler.is_compiling()
        return x + 1

    inputs = lambda: (torch.ones(4), Request())  # noqa: E731
    assert check(lambda x, request: (x + 1, request), inputs, backend="eager", modes=ONE).ok
    report = check(finish, inputs, backend="eager", modes=ONE)
    assert (
        only_failure(report, "mutation")
        == "argument `request.done` is False in eager, True compiled"
    )
