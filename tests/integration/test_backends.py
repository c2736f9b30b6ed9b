"""The bundled backends, broken in each way; graph breaks; recompiles."""

import copy
import functools

import partitioning
import pytest
import recompiles
import rewriting
import torch
from planting import ONE, bump, check, only_failure, vector
from torch._inductor.compile_fx import compile_fx

from harness import DeclarationError, calls, compiles, op, pieces

STYLES = [lambda graph, examples: graph.forward, compile_fx]


def rewritten(replacement, style, **options):
    def backend(graph, examples):
        return style(rewriting.replace_sigmoid(graph, replacement), examples)

    inputs = functools.partial(rewriting.inputs, 3)
    return check(rewriting.activations, inputs, modes=ONE, backend=backend, **options)


@pytest.mark.parametrize("style", STYLES)
def test_a_rewrite_that_never_matches(style):
    report = rewritten(torch.sigmoid, style, expect=rewriting.replaced_by(rewriting.own_sigmoid))
    message = only_failure(report, "expectation")
    assert "calls(sigmoid, 0, at='rewritten'): the rewritten graph calls it 1 time" in message
    assert "The backend left Dynamo's graph as it was." in message


@pytest.mark.parametrize("style", STYLES)
def test_a_wrong_replacement(style):
    kinds = [failure.kind for failure in rewritten(torch.tanh, style).failures]
    assert kinds == ["output", "gradient"]


@pytest.mark.parametrize("style", STYLES)
def test_a_wrong_backward(style):
    forward = op("wrong(Tensor x) -> Tensor", fake=rewriting.like)(lambda x: x.sigmoid())
    rewriting.give_backward(forward, lambda grad, out: grad * out)
    message = only_failure(rewritten(forward, style), "gradient")
    assert "`x.grad` differs" in message and "`y.grad` differs" in message


def test_a_wrong_backward_for_the_cpp_op():
    sigmoid = rewriting.cpp_sigmoid()

    class Swapped(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(out := sigmoid(x))
            return out

        @staticmethod
        def backward(context, grad):
            return torch.ops.cpp_ops.sigmoid_backward(*context.saved_tensors, grad)

    def swapped(x):
        return Swapped.apply(x)

    only_failure(rewritten(swapped, STYLES[0]), "gradient")


def test_a_backend_that_builds_a_new_graph_and_hands_it_on():
    class Swap(torch.fx.Transformer):
        def call_function(self, target, args, kwargs):
            target = rewriting.own_sigmoid if target is torch.sigmoid else target
            return super().call_function(target, args, kwargs)

    report = check(
        rewriting.activations,
        lambda: (torch.randn(4), torch.randn(4)),
        modes=ONE,
        backend=lambda graph, examples: compile_fx(Swap(graph).transform(), examples),
        expect=rewriting.replaced_by(rewriting.own_sigmoid),
    )
    assert report.ok, report


def test_torchs_pre_grad_passes_are_not_the_backends_rewrite():
    def program(x):
        x += 1
        return torch.cat([x, x]).relu()

    report = check(program, vector, modes=ONE, backend=lambda *args: compile_fx(*args))
    assert report.ok and [list(each) for each in report.graphs.values()] == [["aot", "post_grad"]]


THREE = pieces(3, outside=[torch.sigmoid, torch.cumsum])


def partitioned(expect=THREE, **options):
    backend = functools.partial(partitioning.partitioning, **{"single_nodes": True, **options})
    inputs = functools.partial(partitioning.inputs, 3)
    return check(partitioning.layers, inputs, modes=ONE, backend=backend, expect=expect)


def test_calls_count_inside_and_outside_the_pieces():
    report = partitioned([calls(each, 1) for each in (torch.sigmoid, torch.tanh, torch.cos)])
    (graphs,) = report.graphs.values()
    assert report.ok and graphs["aot"].count("def ") == graphs["aot_backward"].count("def ") == 3


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"single_nodes": False}, "the backend made 2 pieces; it left cos (1) outside"),
        ({"unsupported": set()}, "made 1 piece; it did not leave sigmoid, cumsum outside"),
    ],
)
def test_a_partition_that_changed(options, text):
    assert text in only_failure(partitioned(**options), "expectation")


def test_a_piece_with_a_wrong_backward():
    def negating(graph, examples):
        return partitioning.make_boxed_func(lambda *args: [-each for each in graph(*args)])

    only_failure(partitioned(backward=negating), "gradient")


def test_pieces_that_are_compiled_late_or_never_count_once():
    def lazily(graph, examples):
        places = {torch.relu: 0}
        split = torch.fx.passes.split_module.split_module(
            graph, None, lambda node: places.get(node.target, 1)
        )
        piece = split.submod_1
        compiled = functools.cache(lambda: partitioning.compile_piece(piece, vector(), None))
        split.submod_1 = partitioning.Compiled(lambda *args: compiled()(*args))
        return lambda *args: split(*args)

    expect = [pieces(2, outside=[]), calls(torch.relu, 1), calls(torch.sin, 1)]
    report = check(lambda x: torch.relu(x).sin(), vector, modes=ONE, backend=lazily, expect=expect)
    assert report.ok and "aot" in next(iter(report.graphs.values())), report


def breaks_in_a_helper(x):
    bump(x)
    torch._dynamo.graph_break()
    return x * 2


def breaks_twice(x):
    y = breaks_in_a_helper(x.sin())
    if y.sum() > 0:
        bump(y)
    return y


@pytest.mark.parametrize(("pinned", "kind"), [(0, "crash"), (1, "expectation"), (3, "expectation")])
def test_another_number_of_graph_breaks(pinned, kind):
    report = check(breaks_twice, vector, modes=f"aot_eager-{ONE}", graph_breaks=pinned)
    message = only_failure(report, kind)
    assert not pinned or ("breaks in 2 places" in message and "test_backends.py:" in message)


def test_graph_breaks_keep_every_graph_and_check_it():
    expect = [calls(bump, 2), compiles(1)]
    report = check(breaks_twice, vector, modes=f"inductor-{ONE}", graph_breaks=2, expect=expect)
    assert report.ok and next(iter(report.graphs.values()))["post_grad"].count("def ") >= 3, report


def test_each_recompile_has_torchs_reason():
    report = check(
        recompiles.int_argument,
        recompiles.inputs,
        sizes=[3, 5, 9],
        modes="aot_eager-dynamic-v2-default",
        expect=compiles(1, modes="aot_eager"),
    )
    headline, *reasons = only_failure(report, "expectation").splitlines()
    assert headline == "compiles(1): the case was compiled 3 times" and len(reasons) == 2
    assert "on call 3 (size 5)" in reasons[0] and "3" in reasons[0].partition("): ")[2]
    assert "on call 4 (size 9)" in reasons[1]


def test_only_the_marked_dimension_is_symbolic_and_must_stay_so():
    options = {"sizes": [3, 5], "modes": "aot_eager-dynamic-v2-default"}
    report = check(recompiles.symbolic_argument, recompiles.marked, **options)
    assert report.ok and "x: f32[s0, 8]" in report.graphs[options["modes"]]["aot"]
    message = only_failure(check(recompiles.int_argument, recompiles.marked, **options), "crash")
    assert "ConstraintViolation" in message


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: check(breaks_twice, vector, graph_breaks=True), "takes a count of 0 or more"),
        (lambda: compiles(0), "1 or more"),
        (lambda: pieces(1, outside=torch.sin), "takes a list"),
    ],
)
def test_mistakes(make, text):
    with pytest.raises(DeclarationError, match=text):
        make()


def test_an_edit_that_never_runs():
    def forgetful(graph, examples):
        assert "sigmoid" in graph.code
        graph.graph.find_nodes(op="call_function", target=torch.sigmoid)[0].target = torch.tanh
        return graph.forward

    report = check(lambda x: torch.sigmoid(x), vector, modes=ONE, backend=forgetful)
    assert "did not call recompile()" in only_failure(report, "crash")


@pytest.mark.parametrize(
    "runner",
    [lambda graph: torch.fx.Interpreter(graph).run, lambda graph: functools.partial(graph.forward)],
)
def test_a_rewritten_copy_inside_an_object(runner):
    def backend(graph, examples):
        return runner(rewriting.replace_sigmoid(copy.deepcopy(graph), rewriting.own_sigmoid))

    expect = rewriting.replaced_by(rewriting.own_sigmoid)
    report = check(lambda x: torch.sigmoid(x), vector, modes=ONE, backend=backend, expect=expect)
    assert report.ok, report


def test_a_part_that_is_compiled_again_must_meet_the_counts():
    def program(fixed, x):
        fixed = fixed.cos()
        torch._dynamo.graph_break()
        return fixed, torch.sigmoid(x)

    def only_dynamic(graph, examples):
        is_lost = any(torch.is_tensor(each) and each.shape[0] == 1 for each in examples)
        return graph if is_lost else rewriting.replace_sigmoid(graph, rewriting.own_sigmoid)

    options = {"sizes": [5, 1], "modes": "dynamic-v2-default", "graph_breaks": 1}
    expect = calls(torch.sigmoid, 0)
    report = check(
        program,
        lambda n: (torch.ones(3), torch.ones(n)),
        backend=only_dynamic,
        expect=expect,
        **options,
    )
    assert "compiled on call 3 (size 1)" in only_failure(report, "expectation")


def test_with_graph_breaks_a_kernels_own_compile_is_not_the_cases():
    helper = torch.compile(lambda x: torch.sigmoid(x), backend="aot_eager")
    inner = op("inner(Tensor x) -> Tensor", fake=rewriting.like)(lambda x: helper(x))

    def program(x):
        x = inner(x)
        torch._dynamo.graph_break()
        return x + 1

    expect = [calls(torch.sigmoid, 0), compiles(1)]
    report = check(program, vector, modes=ONE, backend="aot_eager", graph_breaks=1, expect=expect)
    assert report.ok, report
