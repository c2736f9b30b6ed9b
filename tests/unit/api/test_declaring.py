"""`op`, and mistakes in declarations."""

import subprocess
import sys

import pytest
import torch
from planting import ONE, bump, bumped, vector

from harness import DeclarationError, calls, case, check, known_bug, no_copies, op

UNARY = "(Tensor(a!) x) -> ()"


class NeedsWidth(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = torch.nn.Linear(width, width)

    def forward(self, x):
        return self.linear(x)


def unary(x):
    pass


def swapped(y, x):
    pass


MISTAKES = [
    (lambda: op("(Tensr x) -> ()"), "schema does not parse"),
    (lambda: op("(Tensor x)"), "schema does not parse"),
    (lambda: op("Tensor x"), "op takes a schema"),
    (lambda: op(unary), "op takes a schema"),
    (lambda: op("(Tensor x, int x) -> ()"), "two arguments named 'x'"),
    (lambda: op("(Tensor x, int n) -> ()")(unary), r"takes \(x\), which does not fit .*\(x, n\)"),
    (lambda: op("(Tensor x, *, int n) -> ()")(swapped), "does not fit"),
    (lambda: op("(Tensor x, Tensor y) -> ()")(swapped), "'y' would receive 'x'"),
    (lambda: op("(Tensor x) -> Tensor", fake=swapped), "The fake kernel takes"),
    (lambda: op(UNARY)(lambda x: None), "cannot be called '<lambda>'"),
    (lambda: op(f"planting::bump{UNARY}")(unary), "planting::bump is taken"),
    (lambda: case(inputs=vector()), "inputs= takes a function"),
    (lambda: check(bumped, inputs=torch.ones(2)), "inputs= takes a function"),
    (lambda: case(inputs=lambda n: ()), "pass it nothing"),
    (lambda: case(inputs=vector, sizes=[2]), "pass it a size"),
    (lambda: case(inputs=vector, sizes=3), "sizes= takes a list"),
    (lambda: case(inputs=vector, sizes=[]), "sizes= takes a list"),
    (lambda: case(inputs=vector, params={"dtype": [1]})(unary), "params= has 'dtype'"),
    (lambda: case(unary), r"case\(\): too many positional"),
    (lambda: known_bug("why"), "missing a required .*'kinds'"),
    (lambda: case(inputs=vector, atol=1), "Use tolerance="),
    (lambda: case(inputs=vector, params={"dtype": []}), "params= takes"),
    (lambda: case(inputs=vector, params=[torch.half]), "params= takes"),
    (lambda: case(inputs=vector, modes="inducter"), "Did you mean 'inductor'"),
    (lambda: case(inputs=vector, modes="v1-v2"), "Use a list for 'or'"),
    (lambda: case(inputs=vector, modes=[]), "modes= takes words"),
    (lambda: case(inputs=vector, backend="eager", modes="inductor"), "Unknown mode word"),
    (lambda: case(inputs=vector, expect=no_copies(modes="v3")), "Unknown mode word 'v3'"),
    (lambda: case(inputs=vector, expect=[no_copies]), "expect= takes"),
    (lambda: case(inputs=vector, size=[2]), "Did you mean 'sizes'"),
    (lambda: case(inputs=vector, backend="inducter"), "Unknown backend"),
    (lambda: case(inputs=vector, tolerance=-1), "A tolerance is"),
    (lambda: case(inputs=vector, tolerance={0: {"tol": 1}}), "A tolerance is"),
    (lambda: case(inputs=vector, inductor_config={"size_assert": 1}), "mean 'size_asserts'"),
    (lambda: case(inputs=vector, dynamo_config={"nothing_such": 1}), "no dynamo setting"),
    (lambda: case(inputs=vector, golden="graph"), "golden= takes"),
    (lambda: case(inputs=vector, known_bug="a reason"), "known_bug= takes"),
    (lambda: case(inputs=vector)(3), "a function or an nn.Module"),
    (lambda: case(inputs=vector)(NeedsWidth), "cannot be built"),
    (lambda: check(torch.nn.LazyLinear(2), vector), "A lazy module"),
    (lambda: check(bumped, vector, golden=True), "check keeps no golden"),
    (lambda: calls("bump", 1), "calls takes an op"),
    (lambda: calls(unary, 1), "calls takes an op"),
    (lambda: calls(bump, -1), "calls takes a count"),
    (lambda: known_bug("", kinds="crash"), "needs a reason"),
    (lambda: known_bug("why", kinds="mutations"), "Did you mean 'mutation'"),
    (lambda: known_bug("why", kinds=[]), "cannot mark"),
    (lambda: known_bug("why", kinds="crash", torch="2.13"), "takes a version range"),
]


@pytest.mark.parametrize(("mistake", "expected"), MISTAKES)
def test_a_mistake_points_at_the_users_line(mistake, expected):
    with pytest.raises(DeclarationError, match=expected) as caught:
        mistake()
    assert f"test_declaring.py:{mistake.__code__.co_firstlineno}: " in str(caught.value)
    assert caught.value.__context__ is None


def test_kernels_and_fakes_get_the_schemas_defaults():
    @op(
        "(Tensor x, int n=-1, ScalarType dtype=double, *, float scale=2.0) -> Tensor",
        fake=lambda x, n, dtype, *, scale: torch.empty_like(x, dtype=dtype),
    )
    def scaled(x, n, dtype, *, scale):
        return (x * n * scale).to(dtype)

    result = scaled(torch.ones(1))
    assert (result.item(), result.dtype) == (-2.0, torch.float64)
    assert check(lambda x: scaled(x), vector, modes=f"aot_eager-{ONE}").ok


def test_an_op_that_only_mutates_is_not_run_while_tracing():
    @op(UNARY)
    def through_numpy(x):
        x.numpy()[0] = 7

    assert check(lambda x: through_numpy(x), vector, modes=f"aot_eager-{ONE}").ok


def test_a_schema_may_carry_the_name():
    made = op(f"declaring::named.out{UNARY}")(lambda x: None)
    assert made is torch.ops.declaring.named.out


def test_ops_of_one_name_stay_apart_and_print_alike():
    def make(amount):
        @op(UNARY)
        def shift(x):
            x.add_(amount)

        return shift

    first, second = make(1), make(10)
    x = torch.zeros(1)
    first(x)
    second(x)
    assert x.item() == 11
    mode = f"inductor-{ONE}"
    expect = [calls(second, 1), calls(first, 0), calls("test_declaring::shift", 1)]
    report = check(lambda x: second(x), vector, modes=mode, expect=expect)
    assert report.ok and "    test_declaring.shift(x)" in report.graphs[mode]["post_grad"]


def test_a_module_class_gets_the_params_that_it_names():
    report = check(
        NeedsWidth,
        lambda width, rows: torch.ones(rows, width),
        params=[{"width": 2, "rows": 3}, {"width": 5, "rows": 1}],
        backend="eager",
        modes=ONE,
    )
    assert report.ok and list(report.graphs) == [f"2-3-eager-{ONE}", f"5-1-eager-{ONE}"]


@pytest.mark.parametrize(
    ("factory", "size"),
    [
        (lambda shape: torch.ones(shape), (2, 3)),
        (lambda rows, columns: torch.ones(rows, columns), (2, 3)),
        (lambda *shape: torch.ones(*shape), (2, 3)),
        (lambda columns, rows: torch.ones(rows, columns), {"rows": 2, "columns": 3}),
        (lambda rows=7: torch.ones(rows, 3), 2),
    ],
)
def test_how_a_size_reaches_the_factory(factory, size):
    report = check(bumped, factory, sizes=[size], backend="eager", modes=ONE)
    assert "x: f32[2, 3]" in report.graphs[f"eager-{ONE}"]["dynamo"]


def test_importing_the_package_does_not_import_torch():
    code = "import sys, harness.plugin.session, harness.runners; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
