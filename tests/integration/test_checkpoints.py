"""A call is checked stretch by stretch, and a finding says in which one values first go wrong."""

import copy
import functools
import re

import pytest
import torch
from planting import ONE, check, only_failure
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch._inductor.compile_fx import compile_fx
from watching import assert_clean, failures, gaps, kinds, text, watcher

from harness import op
from harness.checkpoints.recording import Recording
from harness.checkpoints.replaying import Replayer
from harness.compare.reruns import Reruns

F, aten = nn.functional, torch.ops.aten
DEPTH, WIDTH = 10, 64


@pytest.fixture
def watch(tmp_path):
    return watcher(tmp_path)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.down = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Deep(nn.Module):
    def __init__(self, dtype=torch.bfloat16, trains=False, depth=DEPTH):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(Block() for _ in range(depth))
        self.to(dtype).requires_grad_(trains)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def tokens(dtype=torch.bfloat16):
    return torch.randn(16, WIDTH).to(dtype)


def rewriting(forward=None, backward=None):
    """Returns a backend that changes the graphs of aten ops, and then runs them op by op."""

    def compiler(change, graph, examples):
        if change:
            change(graph.graph)
        graph.recompile()
        return graph

    return aot_autograd(
        fw_compiler=functools.partial(compiler, forward),
        bw_compiler=functools.partial(compiler, backward),
    )


def nodes(graph, target):
    return [each for each in graph.nodes if each.target is target]


def after(node, function, *args):
    with node.graph.inserting_after(node):
        new = node.graph.call_function(function, (node, *args))
    node.replace_all_uses_with(new, lambda user: user is not new)


def scaling(target, index, factor):
    return lambda graph: after(nodes(graph, target)[index], aten.mul.Tensor, factor)


def misreading(wrong, inner=compile_fx):
    """Returns a backend whose code reads `wrong[id(weight)]` in the place of a weight."""

    def backend(graph, examples):
        compiled = inner(graph, examples)
        return lambda *args: compiled(*(wrong.get(id(each), each) for each in args))

    return backend


def lost_channel(weight):
    return weight.index_fill(0, torch.tensor(5), 0)


@pytest.mark.parametrize("fault", [None, lambda x: x * 1.03, lost_channel])
def test_a_small_fault_of_inductors_code_is_found_in_its_layer(watch, fault):
    model = Deep()
    weight = model.layers[6].norm.weight
    with watch() as run:
        backend = misreading({id(weight): fault(weight)} if fault else {})
        torch.compile(model, backend=backend)(tokens())
    assert run.summary()["checkpoints"] == {"checkpoints": 20, "recorded": 20, "fused": 0}
    if not fault:
        assert_clean(run)
        return
    (failure,) = failures(run)
    assert failure.findings[0].module == "layers.6.norm" and len(failure.findings) == 1
    assert "test_checkpoints.py" in failure.message and "native_layer_norm" in failure.message


def test_the_ends_alone_miss_that_fault_and_the_run_says_so(watch, monkeypatch):
    monkeypatch.setattr(Recording, "_can_copy", lambda _: False)
    model = Deep()
    weight = model.layers[6].norm.weight
    with watch() as run:
        torch.compile(model, backend=misreading({id(weight): weight * 1.03}))(tokens())
    assert not run.failed and "at 0 of 20 checkpoints. Where none was seen" in text(run)


def test_a_sound_call_runs_no_product_again(watch, monkeypatch):
    monkeypatch.setattr(Reruns, "_attempt", lambda *_: pytest.fail("rerun"))
    computed, compute = [], Replayer._compute

    def noting(self, call, *rest):
        computed.append(call.facts.name)
        return compute(self, call, *rest)

    monkeypatch.setattr(Replayer, "_compute", noting)
    with watch() as run:
        torch.compile(Deep())(tokens())
    assert_clean(run)
    assert set(computed) == {"native_layer_norm", "gelu", "add"}


def test_the_compile_and_its_bits_are_those_of_an_unwatched_call(watch):
    model, x = Deep(), tokens()
    torch.compiler.reset()
    plain = torch.compile(model)(x)
    counters.clear()
    with watch() as run:
        watched = torch.compile(model)(x)
    assert watched.equal(plain) and run.summary()["checkpoints"]["recorded"] == 20
    assert counters["inductor"]["fxgraph_cache_hit"] == 1


@pytest.mark.parametrize("factor", [1, 1.03])
def test_a_case_names_the_module_without_blame(factor):
    backend = rewriting(scaling(aten.gelu.default, 3, factor))
    report = check(Deep(), tokens, backend=backend, modes=ONE)
    assert report.ok == (factor == 1) and not report.unchecked
    if not report.ok:
        assert "Values first go wrong in `layers.3`" in only_failure(report, "output")
        assert report.failures[0].findings[0].module == "layers.3"
        depths = report.failures[0].findings[0].depths
        assert [each.module for each in depths if each.is_first_wrong] == ["layers.3"]


def test_one_large_fault_is_one_finding():
    backend = rewriting(scaling(aten.gelu.default, 3, 2))
    report = check(
        Deep(torch.float32, True, depth=4),
        lambda: tokens(torch.float32),
        backend=backend,
        modes=ONE,
    )
    (failure,) = report.failures
    assert len(failure.findings) == 1 and failure.findings[0].module == "layers.3"


def test_a_given_tolerance_still_decides():
    def passes(factor):
        backend = rewriting(scaling(aten.gelu.default, 3, factor))
        return check(Deep(depth=5), tokens, backend=backend, modes=ONE, tolerance=0.1)

    assert passes(1.03).ok and passes(3).failures[0].findings[0].module == "layers.3"


@pytest.mark.parametrize("factor", [1, 1.03])
@pytest.mark.parametrize("way", ["case", "watch"])
def test_a_fault_of_the_backward_pass(watch, way, factor):
    backend = rewriting(backward=scaling(aten.gelu_backward.default, 2, factor))
    if way == "case":
        found = check(Deep(trains=True, depth=4), tokens, backend=backend, modes=ONE).failures
    else:
        with watch() as run:
            torch.compile(Deep(trains=True, depth=4), backend=backend)(tokens()).backward(tokens())
        found = failures(run)
    assert [(x.kind, x.findings[0].module) for x in found] == [("gradient", "layers.1")] * (
        factor != 1
    )


def test_a_fault_after_the_last_checkpoint():
    def last(graph):
        after(nodes(graph, aten.add.Tensor)[-1], aten.mul.Tensor, 1.03)

    report = check(Deep(depth=4), tokens, backend=rewriting(last), modes=ONE)
    assert "after the last checkpoint" in only_failure(report, "output")
    assert report.failures[0].findings[0].module == "layers.3"


def product_inputs():
    return [torch.randn(each).bfloat16() for each in [(16, 32), (32, 32), (32, 8)]]


@pytest.mark.parametrize("undone_by", [1 / 3, 0.35])
@pytest.mark.parametrize("way", ["case", "watch"])
def test_a_scale_that_is_moved_across_a_product(watch, way, undone_by):
    def move(graph):
        first = nodes(graph, aten.mm.default)[0]
        after(first.args[0], aten.mul.Tensor, 3)
        after(first, aten.mul.Tensor, undone_by)

    def function(x, a, b):
        return (x.sin() @ a / 8).tanh().add(x) @ b

    if way == "case":
        has_failed = not check(function, product_inputs, backend=rewriting(move), modes=ONE).ok
    else:
        with watch() as run:
            torch.compile(function, backend=rewriting(move))(*product_inputs())
        has_failed = run.failed
    assert has_failed == (undone_by == 0.35)


@pytest.mark.parametrize("beta", [1, 0.5])
def test_a_bias_that_is_moved_into_a_product(watch, beta):
    def fold(graph):
        (add,) = nodes(graph, aten.add.Tensor)
        product, bias = add.args
        add.target, add.args, add.kwargs = aten.addmm.default, (bias, *product.args), {"beta": beta}
        graph.erase_node(product)

    with watch() as run:
        function = torch.compile(lambda x, a, b: (x @ a + x[0]) @ b, backend=rewriting(fold))
        function(*product_inputs())
    assert run.failed == (beta != 1)


def test_a_product_with_another_weight_is_not_taken_for_eagers(watch):
    model = Deep()
    first, second = (model.layers[each].up.weight for each in (4, 5))
    with watch() as run:
        backend = misreading({id(first): second}, lambda graph, examples: graph)
        torch.compile(model, backend=backend)(tokens())
    assert [each.findings[0].module[:8] for each in failures(run)] == ["layers.4"]


FP8 = torch.float8_e4m3fn


def normed(x):
    return (x.float() * x.float().square().mean(-1, keepdim=True).rsqrt()).to(x.dtype)


def like_in_fp8(x, *_):
    return torch.empty_like(x, dtype=FP8)


@op("(Tensor x) -> Tensor", fake=torch.empty_like)
def norm(x):
    return normed(x)


@op("(Tensor x, float scale) -> Tensor", fake=like_in_fp8)
def quantise(x, scale):
    return (x.float() / scale).to(FP8)


@op("(Tensor x, float scale) -> Tensor", fake=like_in_fp8)
def norm_and_quantise(x, scale):
    return (x.float() * x.float().square().mean(-1, keepdim=True).rsqrt() / scale).to(FP8)


@pytest.mark.parametrize("error", [1, 1.05])
@pytest.mark.parametrize("way", ["case", "watch"])
def test_a_fused_op_is_held_against_those_it_replaced_in_fp8(watch, way, error):
    def layers(x, w):
        for _ in range(3):
            x = x + (quantise(norm(x), 0.02).float() * 0.02).bfloat16() @ w
        return x

    def fuse(graph):
        for index, node in enumerate(nodes(graph, quantise)):
            inner = node.args[0]
            node.target = norm_and_quantise
            node.args = inner.args[0], 0.02 * (error if index == 1 else 1)
            graph.erase_node(inner)

    def inputs():
        return tokens(), torch.randn(WIDTH, WIDTH).bfloat16() / 8

    if way == "case":
        found = check(layers, inputs, backend=rewriting(fuse), modes=ONE).failures
    else:
        with watch() as run:
            torch.compile(layers, backend=rewriting(fuse))(*inputs())
        found = failures(run)
        assert not run.unchecked and run.summary()["checkpoints"]["fused"] == 3
    assert len(found) == (error != 1)
    for each in found:
        assert re.search(r"_quantise in the place of \S+::norm, \S+::quantise", each.message), (
            each.message
        )


@pytest.mark.parametrize("momentum", [0.1, 0.11, 0.3])
def test_a_write_that_the_schema_does_not_declare_is_no_noise(watch, momentum):
    def other_momentum(graph):
        for node in nodes(graph, aten._native_batch_norm_legit_functional.default):
            node.update_arg(6, momentum)

    model, x = nn.BatchNorm2d(4), torch.randn(8, 4, 6, 6) * 2 + 3
    report = check(
        copy.deepcopy(model), lambda: x.clone(), backend=rewriting(other_momentum), modes=ONE
    )
    with watch() as run:
        torch.compile(lambda x: model(x), backend=rewriting(other_momentum))(x)
    for found in report.failures, failures(run):
        subjects = [each.subject.split(".")[-1] for x in found for each in x.findings]
        assert subjects == ["running_mean", "running_var"] * (momentum != 0.1)
    assert not report.unchecked and not run.unchecked


@pytest.mark.parametrize("is_rounded", [False, True])
def test_a_step_function_is_exact_unless_its_operand_was_rounded(is_rounded):
    def divides_first(graph):
        (node,) = nodes(graph, aten.floor_divide.default)
        node.target = aten.div.Tensor
        after(node, aten.floor.default)

    def function(x):
        return (x * 0.7 / 0.7 if is_rounded else x) // 0.1

    report = check(
        function, lambda: torch.arange(1, 201) / 2, backend=rewriting(divides_first), modes=ONE
    )
    assert report.ok == is_rounded


def test_no_rerun_leaves_an_ops_domain(monkeypatch):
    def function(x, table):
        rows = table[(x.sigmoid() * 255).round().long()]
        return F.binary_cross_entropy((rows + x[:, None] * 3).sigmoid(), rows.gt(0).to(x.dtype))

    def inputs():
        return torch.randn(256).mul(3).bfloat16(), torch.randn(256, 8).bfloat16()

    problems, make = [], Reruns.make

    def noting(self, *args):
        make(self, *args)
        problems.extend(each.problem for each in self.known.values())

    monkeypatch.setattr(Reruns, "make", noting)
    backend = rewriting(scaling(aten.binary_cross_entropy.default, 0, 20))
    assert not check(function, inputs, backend=backend, modes=ONE).ok
    assert set(problems) == {""}


LARGE = 5 << 20  # Elements of float32, and more bytes than a watch copies.


def test_a_weight_larger_than_the_budget_is_checked(watch):
    weight = torch.randn(LARGE // 1024, 1024)
    for factor in 1, 1.001:
        with watch(memory=4) as run:
            backend = rewriting(scaling(aten.sin.default, 0, factor))
            torch.compile(lambda x: F.linear(x.sin(), weight), backend=backend)(
                torch.randn(2, 1024)
            )
        assert kinds(run) == ["output"] * (factor != 1) and not gaps(run)
        assert "stray write" in text(run)


def test_a_case_still_finds_a_stray_write_to_a_large_weight():
    def strays(graph, examples):
        return lambda *args: [graph(*args), max(args, key=torch.numel)[77, 7].add_(1)][0]

    def inputs():
        return torch.randn(2, 1024), torch.randn(LARGE // 1024, 1024)

    report = check(lambda x, w: F.linear(x, w), inputs, backend=strays, modes=ONE)
    assert "w[77, 7]" in only_failure(report, "mutation")


@pytest.mark.parametrize("shift", [0, 1])
def test_a_large_cache_that_generated_code_writes(watch, shift):
    def store(cache, slots, x):
        cache[slots] = x * 1.1

    def shifted(graph, examples):
        return lambda *args: graph(*(x if x.is_floating_point() else x + shift for x in args))

    cache = torch.zeros(LARGE // 64, 64)
    with watch(memory=32) as run:
        torch.compile(store, backend=shifted)(cache, torch.tensor([3, 900]), torch.ones(2, 64))
    assert kinds(run) == ["mutation"] * shift and not gaps(run)
    assert cache.any(1).nonzero()[:, 0].tolist() == [3 + shift, 900 + shift]


@op("(Tensor(a!) cache, Tensor slots, Tensor x) -> ()")
def accumulate(cache, slots, x):
    cache.index_add_(0, slots, x)


@pytest.mark.parametrize("fault", [None, "values", "copy"])
def test_a_large_cache_that_a_kernel_writes_is_written_once(watch, fault):
    def backend(graph, examples):
        def run(cache, slots, x):
            accumulate(
                cache.clone() if fault == "copy" else cache,
                slots,
                x * (2 if fault == "values" else 3),
            )
            return ()

        return lambda *args: run(*sorted(args, key=lambda x: (x.numel() != LARGE, x.dim())))

    cache = torch.zeros(LARGE // 64, 64)
    with watch() as run:
        compiled = torch.compile(lambda c, s, x: accumulate(c, s, x * 3), backend=backend)
        for _ in range(2):
            compiled(cache, torch.tensor([3, 900]), torch.ones(2, 64))
    assert run.failed == bool(fault), text(run)
    assert cache.sum() == 256 * {None: 3, "values": 2, "copy": 0}[fault]


def test_blame_has_the_module():
    backend = rewriting(scaling(aten.gelu.default, 1, 1.03))
    (failure,) = check(Deep(depth=3), tokens, backend=backend, modes=ONE, blame=True).failures
    assert failure.blame.module == "layers.1" and failure.blame.stage == "backend"


def test_a_dropped_call_does_not_take_the_next_ones_recording(watch):
    with watch() as run:
        torch.compile(lambda x: (norm(x + 1), norm(x))[1] * 2, backend="aot_eager")(tokens())
    assert_clean(run)


@pytest.mark.parametrize("factor", [1, 1.03])
def test_a_relu_that_rounding_flips_is_no_noise_in_the_backward_pass(watch, factor):
    def backend(graph, examples):
        change = scaling(aten.threshold_backward.default, 0, factor)
        return (
            compile_fx(graph, examples) if factor == 1 else rewriting(None, change)(graph, examples)
        )

    torch.manual_seed(0)
    layers = [nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1)]
    model = nn.Sequential(*layers).bfloat16()
    with watch() as run:
        result = torch.compile(lambda x: model(x), backend=backend)(
            torch.randn(8, 8, 8, 8).bfloat16() + 9
        )
        result.backward(torch.randn_like(result))
    assert kinds(run) == ["gradient"] * (factor != 1) and not run.unchecked, text(run)


@pytest.mark.parametrize("way", ["case", "watch"])
def test_a_path_starts_from_the_model_unless_there_are_several(watch, way):
    first, second = (nn.Sequential(Block()).requires_grad_(False) for _ in range(2))
    backend = rewriting(scaling(aten.gelu.default, 0, 1.03))

    def module_of(function):
        if way == "case":
            report = check(function, lambda: tokens(torch.float32), backend=backend, modes=ONE)
            return report.failures[0].findings[0].module
        with watch() as run:
            torch.compile(function, backend=backend)(tokens(torch.float32))
        return failures(run)[0].findings[0].module

    assert module_of(lambda x: first(x)) == "0"
    assert module_of(lambda x: second(first(x))) == "first.0"


@pytest.mark.parametrize("has_other_user", [False, True])
def test_a_scale_that_a_norm_undoes(watch, has_other_user):
    def function(x, a, b):
        hidden = x.sin()
        first = F.normalize(hidden @ a) @ b
        return first, (hidden @ a.t()).tanh() @ b if has_other_user else None

    with watch() as run:
        backend = rewriting(scaling(aten.sin.default, 0, 1.1))
        torch.compile(function, backend=backend)(*(each.float() for each in product_inputs()))
    assert ["go wrong in aten::sin" in x.message for x in failures(run)] == [True] * has_other_user


@pytest.mark.parametrize("fault", [None, "late", "twice"])
def test_the_order_of_calls_on_a_large_cache(watch, fault):
    def function(cache, slots, x):
        accumulate(cache, slots, x)
        return x @ cache[:64]

    def backend(graph, examples):
        def run(*args):
            cache, slots, x = sorted(args, key=lambda x: (x.numel() != LARGE, x.dim()))
            early = x @ cache[:64] if fault == "late" else None
            for _ in range(1 + (fault == "twice")):
                accumulate(cache, slots, x)
            return [x @ cache[:64] if early is None else early]

        return run

    cache = torch.zeros(LARGE // 64, 64)
    with watch() as run:
        accumulate_small = torch.compile(lambda *args: accumulate(*args), backend="eager")
        accumulate_small(cache[:9].clone(), torch.tensor([3]), torch.ones(1, 64))
        compiled = torch.compile(function, backend=backend)
        for _ in range(2):
            compiled(cache, torch.tensor([3, 9]), torch.ones(2, 64))
    assert (run.failed, gaps(run)) == ((True, ["twin"]) if fault else (False, [])), text(run)


def test_statistics_in_a_large_storage_are_updated_once(watch):
    flat, x = torch.zeros(LARGE), torch.full((8, 4, 2), 3.0)
    with watch() as run:
        update = torch.compile(lambda *args: F.batch_norm(*args, training=True), backend="eager")
        for _ in range(2):
            update(x, flat[:4], flat[4:8])
    assert flat[0].item() == pytest.approx(0.57) and not run.failed
    assert run.summary()["calls_checked"] == 1


def test_a_large_cache_in_inference_mode(watch):
    with watch() as run, torch.inference_mode():
        cache = torch.zeros(LARGE // 64, 64)
        store = torch.compile(
            lambda x: cache.index_copy_(0, torch.arange(2), x).size(), backend="eager"
        )
        store(torch.ones(2, 64))
    assert_clean(run)


def test_a_graph_with_a_transform_inside(watch):
    with watch() as run:
        torch.compile(lambda x: torch.vmap(torch.sin)(x), backend="aot_eager")(torch.ones(2, 2))
    assert_clean(run)


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_few_rows_of_a_large_weight_that_change_before_the_backward_pass(watch, is_changed):
    bank, x = torch.randn(LARGE // 64, 64), torch.randn(64, requires_grad=True)
    with watch() as run:
        loss = torch.compile(lambda i: (x * bank[i]).tanh().sum(), backend="eager")(
            torch.tensor([9])
        )
        bank[9] += is_changed
        loss.backward()
    assert not run.failed and gaps(run) == ["gradient"] * is_changed


def test_draws_that_move_the_generator_as_far_as_inductors_seed(watch):
    with watch() as run:
        torch.compile(lambda x: x * torch.rand(2, 1))(torch.ones(2, 4))
    assert not run.failed and gaps(run) == ["random"]


def test_eager_draws_on_from_where_a_recorded_kernel_stopped(watch):
    @op("(Tensor x) -> Tensor", fake=torch.empty_like)
    def noisy(x):
        return x + torch.rand_like(x)

    with watch() as run:
        torch.compile(lambda x: F.dropout(noisy(x)), backend="eager")(torch.ones(32))
    assert_clean(run)
