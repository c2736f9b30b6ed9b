"""What the shrinker removes, and what it keeps."""

import ctypes
import re
from dataclasses import replace

import pytest
import torch
from planting import bump

from harness import op
from harness.api.options import parse_options
from harness.checks.cell_run import run_cell
from harness.diagnose import minimal
from harness.diagnose.reproducer.python_syntax import UnportableError
from harness.diagnose.reproducer.source import Source
from harness.diagnose.shrinking.shrinker import Shrinker
from harness.runners.runner import Suspect
from harness.runners.torch_compile import AOT_EAGER

pytestmark = pytest.mark.usefixtures("shrinking")


def spoils(op, when=lambda *tensors: True):
    """A backend that adds one to the results of a graph that has the op."""

    def backend(graph, examples):
        def run(*args):
            results = graph(*args)
            tensors = [each for each in args if torch.is_tensor(each)]
            return (
                [each + 1 for each in results]
                if f".{op}" in graph.code and when(*tensors)
                else results
            )

        return run

    return backend


def cell_of(function, inputs, backend, modes="static-v2-default", simpler=AOT_EAGER):
    (spec,) = parse_options(inputs, {"backend": backend, "modes": modes}, extra=())
    (cell,) = spec.cells(function, "function").values()
    return replace(cell, runner=replace(cell.runner, simpler=simpler))  # Kernels take seconds.


def shrunk(*args, seconds=600, **options):
    cell = cell_of(*args, **options)
    return Shrinker(cell, run_cell(cell).miscompiles[0], seconds).shrink()


def source(*args, **options):
    return shrunk(*args, **options).small.program.source()


def chain(x, y):
    for _ in range(2):
        x = (x @ y).sin() + 1
    return (x.erf() * 2).view(-1, 24).cos()


def matrices():
    return torch.randn(6, 48), torch.randn(48, 48)


def test_ops_sizes_and_data_go():
    found = shrunk(chain, matrices, spoils("erf"))
    assert found.small.program.function_source() == "def fn(x):\n    return x.erf()"
    assert "x = torch.randn(2, 3)" in found.small.program.source()
    assert not found.is_cut_short and not found.small.program.private_values


def test_sizes_in_the_code_follow_those_of_the_inputs():
    def heads(x):
        return x.view(7, 12, 32).erf().reshape(7, 384)

    backend = spoils("view", lambda x: x.dim() == 2)
    text = source(heads, lambda: torch.randn(7, 384), backend)
    assert ".view(" in text and max(map(int, re.findall(r"\b\d+\b", text))) <= 16, text


@pytest.mark.parametrize(
    ("inputs", "when", "kept"),
    [
        (
            lambda: (torch.randn(9, 8)[1:], torch.randn(8)),
            lambda *x: x[0].storage_offset(),
            "memory[",
        ),
        (lambda: (torch.randn(8, 8).T, torch.randn(8)), lambda *x: x[0].stride(1) > 1, ".permute("),
        (
            lambda: (torch.randn(8, 16)[:, ::2], torch.randn(8)),
            lambda *x: x[0].stride(1) == 2,
            "as_strided",
        ),
        (
            lambda: torch.randn(2, 8).unbind(),
            lambda *x: len(x) == 2 and len({each.untyped_storage() for each in x}) == 1,
            "y = memory[",
        ),
    ],
    ids=["offset", "permutation", "gaps", "aliasing"],
)
def test_it_keeps_the_layout_that_the_failure_needs(inputs, when, kept):
    assert kept in source(lambda x, y: (x.erf() + y).cos(), inputs, spoils("erf", when))


def test_a_layout_that_is_not_needed_goes():
    text = source(lambda x: x.erf(), lambda: torch.randn(9, 16)[1:, ::2], spoils("erf"))
    assert "memory" not in text and "torch.randn(" in text


def test_it_keeps_dynamic_sizes_an_op_and_its_write():
    def function(x, y):
        bump(x)
        return (x.view(x.size(0) * 2, -1).sum() + y).cos()

    def backend(graph, examples):
        if not any(isinstance(each, torch.SymInt) for each in examples):
            return graph
        return lambda *args: graph(*(x.clone() if torch.is_tensor(x) else x for x in args))

    small = shrunk(
        function, lambda: (torch.ones(6, 8), torch.ones(3)), backend, "dynamic-v2-default"
    ).small
    assert small.program.like.mode.dynamic and small.finding.kind == "mutation"
    assert re.fullmatch(
        r"def fn\(x\):\n +torch\.ops\.\S*bump\S*\(x\)", small.program.function_source()
    )


def test_it_keeps_an_earlier_call():
    def stale(graph):
        first = []
        return lambda *args: (first or first.append(graph(*args)) or first)[0]

    def inputs():
        yield torch.randn(5)
        yield torch.randn(5)

    small = shrunk(lambda x: x.sin().erf(), inputs, lambda graph, examples: stale(graph)).small
    assert small.finding.call == 1 and small.program.source().count("yield") == 2


def test_it_keeps_the_backward_pass():
    def backend(graph, examples):
        def run(*args):
            results = graph(*args)
            return [2 * x - x.detach() for x in results] if ".erf" in graph.code else results

        return run

    def inputs():
        return torch.randn(6, 48, requires_grad=True), torch.randn(48, 48)

    small = shrunk(chain, inputs, backend).small
    assert small.finding.kind == "gradient" and ".requires_grad_()" in small.program.source()
    assert small.program.function_source() == "def fn(x):\n    return x.erf()"


def test_it_keeps_the_blocks_around_a_statement():
    def function(x, y):
        with torch.autocast("cpu", torch.bfloat16):
            product = x @ y
        return product.float().sin()

    text = source(function, matrices, spoils("_enter_autocast"))
    assert "with torch.autocast(" in text and "_enter_autocast" not in text


def test_of_real_data_it_keeps_the_least():
    def inputs():
        x = torch.randn(100, 100)
        x[0, 1] = 12.34375
        return x

    backend = spoils("erf", lambda x: bool((x == 12.34375).any()))
    program = shrunk(lambda x: x.erf(), inputs, backend).small.program
    assert program.private_values == 1 and "torch.tensor([12.34375])" in program.source()
    assert minimal.holds_data(program) == ["It needs 1 value of your data, which it holds."]


def test_indices_are_made_up_too():
    def inputs():
        return torch.tensor([7919, 6007]), torch.randn(10_000, 4)

    backend = spoils("embedding", lambda *args: any((x > 100).any() for x in args))
    text = source(lambda ids, table: torch.nn.functional.embedding(ids, table), inputs, backend)
    assert "torch.randint(0, 4096," in text and "7919" not in text and "6007" not in text


def test_it_does_not_slip_to_another_symptom():
    def backend(graph, examples):
        if ".cos" not in graph.code:
            raise RuntimeError("another bug")
        return spoils("erf")(graph, examples)

    small = shrunk(chain, matrices, backend).small
    assert small.finding.kind == "output"
    assert set(re.findall(r"\.(\w+)\(", small.program.function_source())) == {"erf", "cos"}


def test_it_does_not_slip_to_an_earlier_stage():
    def earlier(graph, examples):
        return graph if ".cos" in graph.code else spoils("")(graph, examples)

    def backend(graph, examples):
        return (spoils("erf") if ".cos" in graph.code else earlier)(graph, examples)

    simpler = replace(AOT_EAGER, backend=earlier, stages=["dynamo"])
    text = shrunk(chain, matrices, backend, simpler=simpler).small.program.function_source()
    assert set(re.findall(r"\.(\w+)\(", text)) == {"erf", "cos"}


def test_a_small_program_of_another_stage_is_not_shown():
    cell = cell_of(chain, matrices, spoils("erf"))
    result = run_cell(cell)
    found = minimal.small_form(
        cell, result, result.miscompiles[0], known=Suspect("codegen", "", [])
    )
    assert not found.failing and "another stage" in found.problem


def test_a_fault_of_tracing_is_found_in_the_function_that_has_it():
    def odd(x):
        scaled = x * 2
        return scaled + torch.compiler.is_dynamo_compiling()

    text = source(lambda x, y: chain(odd(x), y), matrices, "eager", simpler=None)
    assert "is_dynamo_compiling()" in text and "* 2" not in text and "erf" not in text


def test_when_the_time_is_up_it_has_the_best_so_far(monkeypatch):
    def is_late(self):
        self._is_cut_short |= self._share < 1 and len(self._history) > 1
        return self._is_cut_short

    monkeypatch.setattr(Shrinker, "_is_late", is_late)
    found = shrunk(chain, matrices, spoils("erf"))
    assert found.is_cut_short and ".erf()" in found.small.program.source()
    assert not found.small.program.private_values


def test_with_no_time_no_data_are_shown():
    found = shrunk(chain, matrices, spoils("erf"), seconds=0)
    assert found.is_cut_short and not found.small


def test_a_write_to_a_dict_is_seen_in_the_argument():
    def counting(x, counts):
        y = x.sin()
        counts["steps"] += not torch.compiler.is_dynamo_compiling()
        return y

    text = source(counting, lambda: (torch.ones(3), {"steps": 0}), "eager", simpler=None)
    assert "return [{'steps': 0}]" in text and "sin" not in text


def test_a_block_in_inference_mode():
    def function(x):
        with torch.inference_mode():
            return x.sin().erf().cos()

    assert "sin" not in source(function, lambda: torch.ones(3), spoils("erf"))


@op("(Tensor(a!) x) -> ()")
def in_blocks_of_eight(x):
    ctypes.memset(x.data_ptr(), 0, -(-x.numel() // 8) * 32)


def test_no_size_is_kept_at_which_a_kernel_writes_outside():
    def function(x):
        in_blocks_of_eight(x)
        return x.erf()

    assert "(8)" in source(function, lambda: torch.ones(64), spoils("in_blocks"))


def test_a_graph_with_vmap():
    def function(x):
        return torch.vmap(torch.sin)(x.tanh()).erf()

    assert "def fn(x):\n    return x.erf()" in source(
        function, lambda: torch.ones(3), spoils("erf")
    )
    assert torch._C._functorch.peek_interpreter_stack() is None


def test_an_argument_that_the_function_assigns_to():
    def function(x, bias=None):
        if bias is None:
            bias = torch.compiler.is_dynamo_compiling()
        return x + bias

    assert "if bias is None:" in source(function, lambda: torch.ones(3), "eager", simpler=None)


class Holder:
    def __init__(self):
        self.prompt, self.checkpoint, self.scale, self.more = "my secret", "/home/me/m.pt", 2, 1


def test_of_an_object_only_what_the_code_reads_is_written():
    def text(function):
        script = Source([], {}, stands_alone=True)
        script.name(function, "fn")
        return "\n".join(script.body)

    holder = Holder()
    assert "update({'scale': 2})" in text(lambda x: x * holder.scale)
    with pytest.raises(UnportableError, match="a path of your machine"):
        text(lambda x: holder.checkpoint)
