"""Each way in which an op can break its declaration, planted."""

import ctypes

import pytest
import torch
from planting import bump, vector

from harness import check, known_bug, op

ONE = "aot_eager-static-v2-default"


def matrix():
    return (torch.arange(1.0, 13.0).reshape(3, 4),)


def contract(function, inputs=vector, modes=ONE, **options):
    report = check(function, inputs=inputs, modes=modes, blame=False, **options)
    first = report.failures[0]
    assert (first.kind, first.mode) == ("contract", "eager"), str(report)
    assert [each.kind for each in report.failures].count("contract") == 1
    assert "remedy: " in first.message
    return first.message


def calling(custom):
    return lambda *args: custom(*args)


def poke(tensor, elements, value=7.0):
    """Writes as a C++ kernel does: past torch's checks and its version counter."""
    ctypes.c_float.from_address(tensor.data_ptr() + 4 * elements).value = value


def test_an_undeclared_write_names_the_op_the_argument_and_the_remedy():
    @op("(Tensor source, Tensor out) -> ()")
    def square_into(source, out):
        out.copy_(source * source)

    message = contract(calling(square_into), lambda: (torch.randn(4), torch.zeros(4)))
    assert "square_into writes to `out`, which its schema does not declare" in message
    assert "4 elements changed, and its version counter moved" in message
    assert "`Tensor(a!) out`" in message and "`source`" not in message


@pytest.mark.parametrize("modes", [ONE, "aot_eager-static-v2-inference"])
def test_a_write_that_is_restored_shows_in_the_version_counter(modes):
    @op("(Tensor x) -> Tensor", fake=torch.empty_like)
    def borrows(x):
        result = x.neg_().clone()
        x.neg_()
        return result

    assert "bytes are the same afterwards" in contract(calling(borrows), modes=modes)


def test_a_write_that_moves_no_counter_shows_in_the_bytes():
    @op("(Tensor[] xs) -> ()")
    def raw(xs):
        poke(xs[1], 0)

    message = contract(lambda x, y: raw([x, y]), lambda: (torch.ones(2), torch.ones(2)))
    assert "writes to `xs[1]`" in message and "did not move" in message


def test_a_custom_op_and_a_later_call_are_checked_too():
    @torch.library.custom_op("contracts::late", mutates_args=[])
    def late(x: torch.Tensor, write: bool) -> None:
        if write:
            x.add_(1)

    assert "write=True" in contract(lambda x: (late(x, False), late(x, True), x + 1))


@pytest.mark.parametrize(
    ("element", "place"), [(4, "past the end"), (-1, "before the start"), (1, "in the gaps")]
)
def test_a_write_outside_the_view_harms_nothing(element, place):
    @op("(Tensor(a!) x) -> ()")
    def strays(x):
        poke(x, element)

    message = contract(calling(strays), lambda: (torch.zeros(4)[::2],), modes="static-v2-default")
    assert "writes outside the view of `x`" in message and place in message


@pytest.mark.parametrize("change", [lambda x: x.resize_(100), lambda x: x.unsqueeze_(0)])
def test_a_change_of_shape(change):
    @op("(Tensor(a!) x) -> ()")
    def reshapes(x):
        change(x)

    assert "changes the shape or the memory of `x`" in contract(calling(reshapes))


KEPT = torch.zeros(4)


@pytest.mark.parametrize(
    ("kernel", "text"),
    [
        (lambda x: (x, x + 1), "`output[0]`, which shares memory with its argument `x`"),
        (lambda x: (x + 1, x.view(4)), "`output[1]`, which shares memory with its argument `x`"),
        (lambda x: 2 * (x + 1,), "`output[1]`, which shares memory with its `output[0]`"),
        (lambda x: (KEPT.copy_(x), x + 1), "keeps and returns again"),
    ],
)
def test_an_undeclared_alias(kernel, text):
    aliases = op("aliases(Tensor x) -> (Tensor, Tensor)", fake=lambda x: (x + 1, x + 2))(kernel)
    assert text in contract(calling(aliases))


def test_a_custom_op_that_returns_its_argument():
    @torch.library.custom_op("contracts::same", mutates_args=[])
    def same(x: torch.Tensor) -> torch.Tensor:
        return x

    same.register_fake(torch.empty_like)
    assert "its schema declares no alias" in contract(calling(same))


@pytest.mark.parametrize(
    ("fake", "text"),
    [
        (lambda x: [x.new_empty(3, 5)], "shape [3, 4], but its fake kernel says [3, 5]"),
        (lambda x: [x.new_empty(12)], "shape [3, 4], but its fake kernel says [12]"),
        (lambda x: [x.half()], "dtype torch.float32, but its fake kernel says torch.float16"),
        (lambda x: [x.new_empty(4, 3).t()], "strides [4, 1], but its fake kernel says [1, 3]"),
        (lambda x: [x + 1, x + 2], "returns 1 value (`output[0]`), but its fake kernel returns 2"),
        (lambda x: [x + x.tolist()[0][9]], "fake kernel that raises where the real one runs"),
    ],
)
def test_a_fake_kernel_that_lies(fake, text):
    lies = op("lies(Tensor x) -> Tensor[]", fake=fake)(lambda x: [x * 2])
    assert text in contract(calling(lies), matrix)


def test_a_lie_that_would_corrupt_the_heap_is_survived_and_comes_first():
    @op("(Tensor x) -> Tensor", fake=lambda x: x.new_empty(1 << 26))
    def shrinks(x):
        return x.clone()

    config = {"size_asserts": False}
    modes = "inductor-static-v2-default"
    assert "shape [4]" in contract(
        lambda x: shrinks(x).add_(1), modes=modes, inductor_config=config
    )


def test_a_missing_fake_kernel_and_one_without_the_default():
    @torch.library.custom_op("contracts::shift", mutates_args=[])
    def shift(x: torch.Tensor, amount: float = 0.5) -> torch.Tensor:
        return x + amount

    assert "contracts::shift has no fake kernel" in contract(calling(shift))
    shift.register_fake(lambda x, amount: torch.empty_like(x))
    assert "the schema's defaults" in contract(calling(shift))


@pytest.mark.parametrize(
    ("schema", "kernel", "text"),
    [
        ("(Tensor(a!) x) -> Tensor(a!)", lambda x: x.mul_(2), "`output` aliases an argument"),
        ("(Tensor(a!) x) -> Tensor[]", lambda x: [x.mul_(2) + 1], "is List[Tensor], not Tensor"),
        ("(Tensor(a!) x, int!? n=None) -> ()", lambda x, n: None, "Remove the `!` from `n`"),
        ("(Tensor(a) x) -> Tensor", lambda x: x + 1, "`x` has an alias mark"),
    ],
)
def test_a_schema_that_cannot_be_functionalized(schema, kernel, text):
    message = contract(calling(op(f"awkward{schema}", fake=kernel)(kernel)))
    assert "torch cannot functionalize" in message and text in message


def test_sound_ops_that_look_suspicious_pass():
    def fake_positives(x):
        return x.new_empty(torch.library.get_ctx().new_dynamic_size())

    positives = op("positives(Tensor x) -> Tensor", fake=fake_positives)(lambda x: x[x > 2])
    fp8 = op("fp8(Tensor x) -> Tensor")(lambda x: x.to(torch.float8_e4m3fn))
    noisy = op("noisy(Tensor x) -> Tensor", fake=torch.empty_like)(lambda x: torch.rand_like(x))
    idle = op("idle(Tensor(a!) x, Tensor y) -> ()")(lambda x, y: None)

    @op("(Tensor(a!) out, Tensor x) -> ()")
    def double_into(out, x):
        out.copy_(x * 2)

    def program(x):
        double_into(x, x)
        double_into(x[:2], x[2:])
        idle(x, x)
        return positives(x), fp8(x), noisy(x)

    config = {"capture_dynamic_output_shape_ops": True}
    report = check(program, inputs=vector, modes=ONE, dynamo_config=config, blame=False)
    assert report.ok, report


def test_the_contract_is_checked_once_for_all_modes():
    runs = []
    counted = op("counted(Tensor(a!) x) -> ()")(lambda x: runs.append(None))

    def count(modes):
        runs.clear()
        assert check(calling(counted), inputs=vector, modes=modes).ok
        return len(runs)

    per_mode = 2  # The compiled calls. Eager's are shared too.
    assert count("aot_eager-v2-default") == count(ONE) + per_mode


def test_a_broken_contract_can_be_a_known_bug():
    hidden = op("hidden(Tensor x) -> ()")(lambda x: bump(x))
    marks = [known_bug("Not declared", kinds=kind) for kind in ("contract", "mutation")]
    report = check(lambda x: (hidden(x), x + 0)[0], inputs=vector, modes=ONE, known_bug=marks)
    assert report.ok and [each.kind for each in report.known] == ["contract", "mutation"], report


def test_a_kernel_that_reads_an_attribute_of_its_argument_is_checked():
    def inputs():
        weight = torch.ones(4)
        weight.scale = 2
        return (weight,)

    scales = op("scales(Tensor w) -> ()")(lambda w: (w.mul_(w.scale), None)[1])
    assert "writes to `w`" in contract(calling(scales), inputs)
