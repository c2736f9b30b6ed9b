"""The modes, and that each is what its name says."""

import functools
import types

import pytest
import torch
from planting import (
    ONE,
    bump,
    bumped,
    check,
    check_planted,
    failing_modes,
    loses_writes,
    only_failure,
    vector,
)

from harness import op
from harness._torch.compiler.settings import torch_version

SEEN = []


@op("(Tensor(a!) x) -> ()")
def record(x):
    SEEN.append((len(x), float(x[0]), torch.is_inference_mode_enabled(), x.is_inference()))


def recorded(x):
    record(x)


def test_sixteen_modes_each_with_its_own_graph():
    report = check(bumped, vector)
    assert report.ok and len(set(report.modes)) == 16
    for mode, graphs in report.graphs.items():
        assert list(graphs) == (["aot", "post_grad"] if "inductor" in mode else ["aot"])
        assert ("f32[s0]" in graphs["aot"]) == ("dynamic" in mode)
        assert ("auto_functionalized_v2(" in graphs["aot"]) == ("v2" in mode)
        assert ("auto_functionalized(" in graphs["aot"]) == ("v1" in mode)
        assert ("AFTER POST GRAD" in report.logs[mode]) == ("inductor" in mode)


@pytest.mark.parametrize("grad", ["default", "inference"])
def test_inference_mode_holds_for_the_call_and_its_inputs(grad):
    SEEN.clear()
    with torch.inference_mode(grad == "default"):  # The caller's own mode does not leak in.
        assert check(recorded, vector, backend="eager", modes=f"static-v2-{grad}").ok
    # The contract's checks come first, on copies.
    assert {seen[2:] for seen in SEEN[-4:]} == {(grad == "inference",) * 2}


@pytest.mark.parametrize(("shapes", "sizes"), [("static", [3, 3]), ("dynamic", [3, 3, 5, 8])])
def test_calls_on_fresh_inputs_and_at_each_size(shapes, sizes):
    SEEN.clear()
    mode = f"aot_eager-{shapes}-v2-default"
    report = check(recorded, lambda n: torch.randn(n), sizes=[3, 5, 8], modes=mode)
    eager, compiled = SEEN[-2 * len(sizes) : -len(sizes)], SEEN[-len(sizes) :]
    assert eager == compiled and [seen[0] for seen in compiled] == sizes
    assert compiled[0][1] != compiled[1][1]
    assert report.graphs[mode]["aot"].count("def ") == 1


def test_fault_that_needs_a_second_call():
    first = []

    def stale(args, outs):
        first.append(outs[0])
        return [first[0].clone()]

    report = check_planted(lambda x: x * 2, stale, inputs=lambda: torch.randn(3))
    assert "on call 2" in only_failure(report, "output")


def test_fault_that_needs_a_new_size():
    report = check_planted(
        lambda x: x * 2,
        lambda args, outs: outs[0][4:].zero_(),
        inputs=lambda n: torch.ones(n),
        sizes=[4, 6],
        modes="v2-default",
    )
    assert failing_modes(report) == {"faulty-dynamic-v2-default"}
    assert "on call 3 (size 6)" in report.failures[0].message


def test_more_recompiles_than_torch_allows_by_default():
    report = check(
        lambda x: x * list(range(20))[len(x)],
        lambda n: torch.ones(n),
        sizes=range(2, 13),
        backend="eager",
        modes="dynamic-v2-default",
    )
    assert report.ok, report
    assert report.graphs["eager-dynamic-v2-default"]["dynamo"].count("def ") == 11
    assert "compiled 11 times" in " ".join(*report.notes.values())


def test_params_are_cases_of_their_own():
    report = check_planted(
        lambda x: x * 2,
        lambda args, outs: outs[0].neg_() if outs[0].dtype == torch.float64 else None,
        inputs=lambda dtype, rows, columns: torch.ones(rows, columns, dtype=dtype),
        params={"dtype": [torch.float32, torch.float64]},
        sizes=[(2, 3)],
    )
    assert only_failure(report, "output").startswith("With params float64:")


@pytest.mark.parametrize(
    ("backend", "word"),
    [
        ("aot_eager_decomp_partition", "aot_eager_decomp_partition"),
        (lambda graph, examples: graph, "lambda"),
        (functools.partial(lambda graph, examples, extra: graph, extra=1), "lambda"),
    ],
)
def test_a_backend_has_eight_modes_named_after_it(backend, word):
    report = check(bumped, vector, backend=backend)
    assert report.ok and len(report.modes) == 8
    assert {mode.split("-")[0] for mode in report.modes} == {word}


def test_config_options_reach_the_compiler_and_are_undone():
    passes = []
    report = check(
        lambda x: (bump(x), x.nonzero()),
        vector,
        modes=f"inductor-{ONE}",
        inductor_config={"post_grad_custom_post_pass": lambda graph: passes.append(graph)},
        dynamo_config={"capture_dynamic_output_shape_ops": True},
    )
    assert report.ok and len(passes) == 1
    assert torch._inductor.config.post_grad_custom_post_pass is None
    assert not torch._dynamo.config.capture_dynamic_output_shape_ops


def test_a_setting_that_overrides_the_mode():
    report = check(
        bumped,
        vector,
        modes="aot_eager-static-default",
        inductor_config={"enable_auto_functionalized_v2": True},
    )
    assert failing_modes(report) == {"aot_eager-static-v1-default"}
    message = only_failure(report, "expectation")
    assert "v1 did not take effect" in message and "inductor_config" in message


def test_a_backend_that_overrides_the_mode():
    def pinned(graph, examples):
        patches = {"enable_auto_functionalized_v2": False}
        return torch._inductor.compile_fx.compile_fx(graph, examples, config_patches=patches)

    report = check(bumped, vector, backend=pinned, modes="static-default")
    assert failing_modes(report) == {"pinned-static-v2-default"}


@pytest.mark.skipif(torch_version().release < (2, 13), reason="the tag is new in torch 2.13")
def test_an_op_that_always_takes_v2():
    with torch.library._scoped_library("tagged", "FRAGMENT") as library:
        library.define("double_(Tensor(a!) x) -> Tensor(a!)", tags=[torch.Tag.inplace])
        library.impl("double_", lambda x: x.mul_(2), "CPU")
        report = check(
            lambda x: torch.ops.tagged.double_(x) + 1, vector, modes="aot_eager-static-default"
        )
        wrong = check(
            lambda x: torch.ops.tagged.double_(x) + 1, vector, backend=loses_writes, modes="v1"
        )
    (gap,) = report.unchecked
    assert report.ok and (gap.code, gap.modes) == ("mode", ("aot_eager-static-v1-default",))
    assert "v1 did not apply to tagged.double_" in gap.sentence and not wrong.ok


@pytest.mark.parametrize(("forced", "wrong"), [(False, "dynamic"), (True, "static")])
def test_shapes_that_did_not_take_effect(monkeypatch, forced, wrong):
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **kw: real(f, **{**kw, "dynamic": forced}))
    report = check(bumped, vector, backend="eager", modes="v2-default")
    assert f"{wrong} did not take effect" in only_failure(report, "expectation")


@pytest.mark.parametrize(
    ("function", "shape"), [(lambda x: x.view(2, 3) + 1, (6,)), (lambda x: x + 1, (1,))]
)
def test_sizes_that_cannot_be_symbolic_pass_with_a_note(function, shape):
    report = check(function, lambda: torch.ones(shape), backend="eager", modes="dynamic-v2-default")
    assert report.ok and "No size is symbolic" in " ".join(*report.notes.values())


def test_a_dimension_marked_dynamic_is_no_false_alarm():
    def inputs():
        x = torch.ones(4)
        torch._dynamo.mark_dynamic(x, 0)
        return x

    assert check(bumped, inputs, backend="eager", modes="v2-default").ok


def test_capturing_no_graph_fails():
    assert not check(lambda x: 3, vector, modes=f"aot_eager-{ONE}").ok
    with torch.compiler.set_stance("force_eager"):
        assert not check(bumped, vector, modes=f"aot_eager-{ONE}").ok


def test_a_lost_log_fails(monkeypatch):
    monkeypatch.delitem(
        pytest.importorskip("harness._torch.compiler.capture")._ARTIFACTS, "post_grad_graphs"
    )
    report = check(bumped, vector, modes=f"inductor-{ONE}")
    assert "logged no post_grad graph" in only_failure(report, "crash")


def test_a_graph_that_inductor_finds_empty_is_not_a_lost_log():
    def dead(x):
        x + 1

    assert check(lambda x: (dead(x), x.view(x.shape)), vector, modes=f"inductor-{ONE}").ok


def test_a_graph_break_fails_without_a_traceback():
    def broken(x):
        bump(x)
        torch._dynamo.graph_break()
        bump(x)

    message = only_failure(check(broken, vector, modes=f"aot_eager-{ONE}"), "crash")
    assert "cannot trace the case as one graph" in message and "Traceback" not in message


def test_a_compiler_crash_has_its_traceback_even_if_errors_are_suppressed():
    def explodes(graph, examples):
        raise ZeroDivisionError("planted")

    with torch._dynamo.config.patch(suppress_errors=True):
        message = only_failure(check(bumped, vector, backend=explodes, modes=ONE), "crash")
    assert "ZeroDivisionError: planted" in message and "in explodes" in message


def test_eager_raising_is_the_cases_fault_and_is_said_once():
    report = check(lambda x: x.view(3), vector, modes="default")
    message = only_failure(report, "crash")
    assert report.failures[0].mode == "eager"
    assert "The case is at fault" in message and "test_matrix.py" in message
    assert "site-packages" not in message


def test_the_factory_raising_is_named():
    report = check(bumped, lambda n: torch.ones(n), sizes=[-1], modes=ONE)
    assert "its inputs factory at size -1 raised" in only_failure(report, "crash")


def test_an_already_compiled_function_is_not_its_own_reference():
    @torch.compile(backend="eager")
    def differs(x):
        return x + torch.compiler.is_compiling()

    assert only_failure(check(differs, vector, modes=f"aot_eager-{ONE}"), "output")


def test_a_kernel_that_compiles_adds_no_graph():
    inner = torch.compile(lambda x: x.cos(), backend="aot_eager")

    @op("(Tensor(a!) x) -> ()")
    def nested(x):
        x.copy_(inner(x))

    report = check(lambda x: nested(x), vector, modes=f"aot_eager-{ONE}")
    assert report.ok and "cos" not in report.graphs[f"aot_eager-{ONE}"]["aot"]


def test_forward_and_backward_graphs_are_kept_apart():
    mode = "inductor-dynamic-v2-default"
    report = check(lambda w: w @ w, lambda: torch.ones(3, 3, requires_grad=True), modes=mode)
    assert report.ok and "Backward graph" in report.logs[mode]
    assert [text.count("def ") for text in report.graphs[mode].values()] == [1] * 4


def test_a_restarted_compile_keeps_one_graph():
    mode = "aot_eager-dynamic-v2-default"
    report = check(
        lambda x, beta: torch.nn.functional.softplus(x, beta), lambda: (*vector(), 0.5), modes=mode
    )
    assert report.ok and report.graphs[mode]["aot"].count("def ") == 1


def test_a_real_miscompile_fails_in_its_modes_only():
    """v1 gives each of two overlapping views a copy of its own, and one write is lost."""

    @op("(Tensor(a!) x, Tensor(b!) y) -> ()")
    def raise_both(x, y):
        x.add_(10)
        y.add_(100)

    report = check(lambda x: raise_both(x[:3], x[1:]), vector, modes="aot_eager")
    assert failing_modes(report) == {mode for mode in report.modes if "v1" in mode}
    assert str(report).count("[mutation]") == 1 and "fails in: only v1" in str(report)


def test_dynamic_is_confirmed_for_a_tensor_in_an_object():
    def inputs():
        holder = types.SimpleNamespace(x=torch.ones(4))
        torch._dynamo.mark_static(holder.x)
        return (holder,)

    report = check(lambda held: held.x + 1, inputs, backend="eager", modes="dynamic-v2-default")
    assert "dynamic did not take effect" in only_failure(report, "expectation")


class Decorated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = torch.nn.Linear(4, 4, bias=False)

    @torch.no_grad()
    def forward(self, y, x):
        return self.proj(x) + y


def test_inputs_keep_their_names_under_a_decorator():
    report = check(Decorated, lambda: vector() + vector(), modes=f"aot_eager-{ONE}")
    signature = "def Decorated(y: f32[4][1], x: f32[4][1], self_proj_weight: f32[4, 4][4, 1]):"
    assert report.graphs[f"aot_eager-{ONE}"]["aot"].startswith(signature)


@pytest.mark.filterwarnings("ignore:Error detected in")
def test_common_crashes_say_what_to_do():
    @torch.library.custom_op("matrix::forward_only", mutates_args=[])
    def forward_only(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    def run():
        inputs = lambda: torch.ones(2, requires_grad=True)  # noqa: E731
        return str(check(lambda x: forward_only(x), inputs, modes=f"aot_eager-{ONE}"))

    assert "fake kernel" in run()
    forward_only.register_fake(torch.empty_like)
    assert "requires_grad_(False)" in run()


class Recurrent(torch.nn.Module):
    """Rebinds its state to part of a temporary, and to a tensor that grows."""

    def __init__(self):
        super().__init__()
        self.last, self.keys = torch.zeros(4), None

    def forward(self, x):
        hidden = torch.nn.functional.gelu(x) * x.exp() + self.last
        self.last = hidden[-1]
        key = (x * 2).view(1, 1, -1, 4).transpose(1, 2)
        self.keys = key + 1 if self.keys is None else torch.cat([self.keys, key], 2)
        return hidden.sum()


def test_state_that_a_call_allocates_may_have_any_layout():
    inputs = lambda: torch.randn(12, 4)  # noqa: E731
    assert check(Recurrent, inputs, modes=f"inductor-{ONE}", tolerance=1e-4).ok
    report = check_planted(Recurrent, lambda args, outs: [out + 1 for out in outs], inputs)
    assert "`self.last` differs" in str(report)
