"""`stock`, `restart`, `export`, `aoti` and `compile=`: faults that show only there."""

import functools
import os
import pickle

import pytest
import torch
from planting import (
    GUESSES,
    ONE,
    bump,
    bumped,
    check,
    copy_into,
    failing_modes,
    only_failure,
    vector,
)
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.virtualized import V

import harness
from harness import DeclarationError, calls, no_copies, op
from harness._torch.compiler.settings import without_caches

STOCK, EAGER = "stock-default", f"aot_eager-{ONE}"


def sentences(report, code):
    return "\n".join(each.sentence for each in report.unchecked if each.code == code)


def as_it_is(graph, examples):
    return graph


def matrix():
    return torch.randn(3, 4)


def ignores_strides(graph, examples):
    def dense(x):
        return x.as_strided(x.shape, torch.empty(x.shape).stride()) if torch.is_tensor(x) else x

    return lambda *args: graph(*map(dense, args))


def copies_what_it_reads(graph, examples):
    return lambda first, *others: graph(first, *[each.clone() for each in others])


def keeps_first_float(graph, examples):
    return lambda *args: graph(*[torch.full_like(x, 0.5) if not x.dim() else x for x in args])


def write_then_read(target, other):
    bump(target)
    return other * 2


@pytest.mark.parametrize(
    ("backend", "function", "inputs", "title", "word"),
    [
        (ignores_strides, torch.sin, matrix, "transposed `", "noncontiguous"),
        (
            copies_what_it_reads,
            write_then_read,
            lambda: vector() + vector(),
            "overlapping",
            "overlap",
        ),
        (
            keeps_first_float,
            lambda x, gain: x * gain,
            lambda: (*vector(), 0.5),
            "values of `gain`",
            "floats",
        ),
    ],
    ids=["layout", "overlap", "floats"],
)
def test_stock_makes_later_calls_that_differ(backend, function, inputs, title, word):
    others = {"floats", "overlap", "offset", "noncontiguous", *GUESSES} - {word}
    run = functools.partial(check, function, inputs, modes=[ONE, STOCK])
    report = run(backend=backend, unsupported=others)
    assert failing_modes(report) == {STOCK}, report
    assert title in report.failures[0].message
    assert run(backend=backend, unsupported=[*others, word])
    assert run(backend=as_it_is, unsupported=others)


def test_a_variant_that_eager_refuses_is_skipped_and_counted():
    report = check(lambda x: x.view(-1) + 1, matrix, backend=as_it_is, modes=STOCK)
    assert report.ok, report
    assert "transposed `x`: eager raises RuntimeError" in sentences(report, "variant")


@op("(Tensor(a!) x) -> ()")
def dies_on_an_offset(x):
    if x.storage_offset():
        os.abort()


def test_a_variant_that_kills_its_process_spares_this_one():
    report = check(lambda x: dies_on_an_offset(x), vector, backend=as_it_is, modes=STOCK)
    assert report.ok, report
    assert "killed by SIGABRT" in sentences(report, "variant")


def test_a_torch_bug_that_only_a_variant_shows_is_told_apart():
    def normalize(x, gain):
        return torch.layer_norm(x * gain, [4], eps=gain * 2)

    run = functools.partial(
        check,
        normalize,
        lambda: (*vector(), 0.5),
        modes=STOCK,
        unsupported=["strided", "offset", *GUESSES],
    )
    report = run()
    assert report.ok, report
    assert [each.kind for each in report.torch_faults] == ["output"]
    assert "torch miscompiles later calls" in str(report)
    assert "other values of `gain`" in only_failure(run(strict=True), "output")


def test_stock_allows_and_counts_graph_breaks_and_gets_every_size():
    def broken(x):
        x = x + 1
        torch._dynamo.graph_break()
        return x * 2

    run = functools.partial(check, broken, lambda n: torch.ones(n), sizes=[3, 5], backend=as_it_is)
    report = run(modes=STOCK)
    assert report.ok, report
    assert "The graph breaks in 1 place" in "".join(report.notes[STOCK])
    assert "compiled 2 times" in "".join(report.notes[STOCK])
    assert "graph_breaks=0" in only_failure(run(modes=STOCK, graph_breaks=0), "expectation")
    assert run(modes=ONE, graph_breaks="any")


class Scales(CustomGraphPass):
    """Its factor is not in its key."""

    def __init__(self, factor=1):
        self.factor = factor

    def __call__(self, graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor):
            if isinstance(node.args[1], int):
                node.update_arg(1, node.args[1] * self.factor)

    def uuid(self):
        return "scales"


class ScalesAndHashes(Scales):
    def uuid(self):
        return get_hash_for_files((__file__,))


@op("(Tensor x) -> Tensor", fake=lambda x: torch.empty_like(x))
def triple(x):
    return x * 3


torch.library.register_autograd(triple, lambda ctx, grad: grad * 3)


def restarted(function=lambda x: x * 2, inputs=vector, graph_pass=None, **options):
    config = {"post_grad_custom_post_pass": graph_pass}
    return check(
        function, inputs, inductor_config=config, **{"modes": "restart-default", **options}
    )


def test_restart_hits_the_cache_and_names_what_its_key_leaves_out():
    report = restarted(lambda x: triple(x), lambda: torch.ones(2, requires_grad=True), Scales())
    assert report.ok, report
    assert "took every graph from the cache" in "".join(report.notes["restart-default"])
    blind = sentences(report, "cache_key")
    assert "fake kernel or backward formula of test_production::triple" in blind
    assert "the pass in post_grad_custom_post_pass" in blind
    assert not restarted(graph_pass=ScalesAndHashes()).unchecked


def test_restart_says_why_it_missed_the_cache():
    report = restarted(graph_pass=lambda graph: None)
    assert report.ok, report
    assert "bypasses the FX graph cache" in sentences(report, "cache")


def test_restart_shows_what_a_warm_cache_has_kept_of_the_first_process():
    first = os.getpid()

    class Stale(torch.nn.Module):
        def forward(self, x):
            return by_process(x, first)

    report = restarted(Stale, modes=[f"inductor-{ONE}", "restart-default"])
    assert failing_modes(report) == {"restart-default"}, report


# torch traces into this kernel, and keys its cache by the op's name.
torch.library.define("test_production::by_process", "(Tensor x, int first) -> Tensor")
torch.library.impl(
    "test_production::by_process",
    "CompositeImplicitAutograd",
    lambda x, first: x * (2 if os.getpid() == first else 3),
)
by_process = torch.ops.test_production.by_process


def forgets_when_exported(x):
    if not torch.compiler.is_exporting():
        bump(x)
    return x + 1


def test_export_shows_a_fault_of_its_own_and_blames_the_step():
    report = harness.check(forgets_when_exported, vector, modes=[EAGER, "export-static"])
    assert failing_modes(report) == {"export-static"}, report
    assert report.failures[0].blame.stage == "export"
    assert report.failures[0].blame.reproducer, report


def test_export_takes_functions_with_any_arguments_and_sizes():
    def function(out, parts, *, gain):
        copy_into(out, parts["x"] * gain)
        return {"sum": out.sum(), "gain": gain}

    def inputs(n):
        return {"out": torch.zeros(n), "parts": {"x": torch.randn(n)}, "gain": 2}

    report = check(
        function, inputs, sizes=[3, 5], modes="export", expect=calls(copy_into, 1, at="export")
    )
    assert report.ok, report
    assert "s0" in report.graphs["export-dynamic"]["export"]
    assert "export-dynamic" not in report.notes  # One program has served both sizes.


def test_what_an_exported_program_has_no_notion_of_is_listed():
    report = check(torch.nn.Linear(4, 2), vector, modes="export-static", autocast=torch.bfloat16)
    assert report.ok, report
    assert "no backward pass" in sentences(report, "gradient")


class WrongWhenPackaged(Scales):
    def __call__(self, graph):
        if V.aot_compilation is True:
            super().__call__(graph)


@pytest.mark.slow
def test_aoti_shows_a_fault_of_its_own():
    def function(x):
        bump(x)
        return x * 2, x[None] @ x[:, None]

    def run(factor, modes):
        config = {"post_grad_custom_post_pass": WrongWhenPackaged(factor)}
        options = {"inductor_config": config, "expect": calls(bump, 1), "autocast": torch.bfloat16}
        return check(function, vector, modes=modes, **options)

    sound = run(1, "aoti-static")
    assert sound.ok, sound
    assert "bump(x)" in sound.graphs["aoti-static"]["post_grad"]
    wrong = run(2, [f"inductor-{ONE}", "export-static", "aoti-static"])
    assert failing_modes(wrong) == {"aoti-static"}, wrong


def without_guards(function):
    options = {"guard_filter_fn": lambda guards: [False] * len(guards)}
    return torch.compile(function, backend="aot_eager", options=options)


def add_extra(x, extra):
    return x * 2 if extra is None else x * 2 + extra


def warm_up_and_serve():
    yield torch.ones(3), None
    yield torch.ones(3), torch.ones(3)


def test_the_users_compile_runs_as_it_is():
    run = functools.partial(harness.check, add_extra, warm_up_and_serve, modes="v2-default")
    assert run(compile=functools.partial(torch.compile, backend="aot_eager"))
    report = run(compile=without_guards)
    assert failing_modes(report) == {"own-v2-default"}, report
    assert "A guard may have been dropped: extra is None" in report.failures[0].message
    assert report.failures[0].blame.stage == "compile"
    assert report.failures[0].blame.reproducer, report


def test_a_compile_that_compiles_nothing_is_no_pass():
    report = check(bumped, vector, compile=lambda function: function, modes="v2-default")
    assert "captured no graph" in only_failure(report, "crash")


def test_expectations_hold_under_the_users_compile():
    copying = functools.partial(torch.compile, backend="aot_eager")
    run = functools.partial(check, bumped, vector, modes="v2-default", expect=no_copies())
    assert "is a copy" in only_failure(run(compile=copying), "expectation")
    assert run(compile=torch.compile)


def test_what_a_mode_sets_aside_is_said():
    compiled = check(without_guards(torch.sin), vector, modes=EAGER)
    assert "pass the plain function and compile=" in sentences(compiled, "mode")
    cached = check(torch.sin, vector, modes=EAGER, inductor_config={"fx_graph_cache": True})
    assert "overrides inductor_config['fx_graph_cache']" in sentences(cached, "mode")
    assert not check(torch.sin, vector, modes=EAGER).unchecked


def test_autocast_is_around_the_forward_call_alone():
    states = []

    def inputs():
        states.append(torch.is_autocast_enabled("cpu"))
        x = torch.randn(4, 4, requires_grad=True)
        x.register_hook(lambda grad: states.append(torch.is_autocast_enabled("cpu")))
        return x

    report = check(lambda x: x @ x, inputs, modes=EAGER, autocast=torch.bfloat16)
    assert report.ok, report
    assert "bf16" in report.graphs[EAGER]["aot"]
    assert set(states) == {False}


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"compile": "inductor"}, "compile= takes a function"),
        ({"compile": torch.compile, "backend": "eager"}, "Give one of them"),
        ({"compile": torch.compile, "modes": "export"}, "There is no mode 'export' here"),
        ({"modes": "export-v1"}, "No mode is 'export-v1'"),
        ({"autocast": True}, "autocast= takes"),
        ({"functorch_config": {"activation_memory_budgt": 0}}, "activation_memory_budget"),
        ({"unsupported": "strides"}, "Did you mean 'strided'"),
    ],
)
def test_a_wrong_option_is_named(options, said):
    with pytest.raises(DeclarationError, match=said):
        check(torch.sin, vector, **options)


def test_the_key_of_a_cache_does_not_depend_on_earlier_compiles():
    def in_key():
        return pickle.loads(torch._functorch.config.save_config())["enable_autograd_cache"]

    before = in_key()
    with without_caches():
        assert in_key() is False
    assert in_key() is before is True
