"""Triton kernels on the CPU, with planted faults."""

import pytest
import torch
from auditing import in_eager
from planting import check, only_failure

from harness import calls, op

triton = pytest.importorskip("triton", reason="These tests need `pip install triton`.")
tl = triton.language
libdevice = pytest.importorskip("triton.language.extra.libdevice")
tanh = libdevice.tanh
launches = pytest.importorskip("launches")

AOT, INDUCTOR = "aot_eager-static-v2-default", "inductor-static-v2-default"


def rows():
    return launches.rows(20)


@triton.jit
def unmasked_kernel(y, BLOCK: tl.constexpr):
    tl.store(y + tl.arange(0, BLOCK), 7.0)


@triton.jit
def rounding_kernel(y, BLOCK: tl.constexpr):
    at = y + tl.arange(0, BLOCK)
    tl.store(at, tl.load(at).to(tl.bfloat16).to(tl.float32))


def test_a_kernel_that_writes_an_undeclared_argument():
    @op("(Tensor(a!) y, Tensor x) -> ()")
    def swapped(y, x):
        launches.launch_add(launches.add_kernel, x, y)

    @torch.library.triton_op("test_triton::undeclared", mutates_args=[])
    def undeclared(y: torch.Tensor, x: torch.Tensor) -> None:
        launches.launch_add(torch.library.wrap_triton(launches.add_kernel), x, y)

    for faulty in (swapped, undeclared):
        report = check(lambda y, x, faulty=faulty: faulty(y[0], x), rows, modes=AOT)
        assert report.failures[0].kind == "contract", report
        assert "writes to `x`, which its schema does not declare" in report.failures[0].message


def test_a_kernel_that_writes_past_its_view():
    @op("(Tensor(a!) y) -> ()")
    def unmasked(y):
        unmasked_kernel[(1,)](y, BLOCK=32)

    report = check(lambda y, x: unmasked(y[0]), rows, modes=INDUCTOR)
    assert "writes outside the view of `y`" in only_failure(report, "contract")


def test_a_raw_kernel_that_writes_past_its_view():
    def program(y, x):
        unmasked_kernel[(1,)](y[1, :5], BLOCK=8)

    report = check(program, rows, modes=AOT)
    assert [failure.kind for failure in report.failures] == ["contract", "mutation"]
    assert "unmasked_kernel stores outside the memory of its arguments" in str(report)


@triton.jit
def reading_kernel(y, x, n, stride, HOW: tl.constexpr, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    start = row * stride if HOW == "int32" else row.to(tl.int64) * stride
    values = tl.load(x + start + at, mask=at < (BLOCK if HOW == "load" else n))
    tl.atomic_add(y + row * n + at, values, mask=at < (BLOCK if HOW == "atomic" else n))


@pytest.mark.parametrize(
    ("how", "text"),
    [
        ("load", "loads outside the memory of its arguments\n  The first such place is just past"),
        ("atomic", "stores outside the memory of its arguments"),
        ("int32", "seen with: offsets past 2^31"),
        ("sound", ""),
    ],
)
def test_each_load_and_atomic_stays_in_its_storage(how, text):
    def copy(x):
        y = torch.zeros(x.shape)
        reading_kernel[(len(x),)](y, x, x.shape[1], x.stride(0), how, 8)
        return y

    only = ["padded", "large_offsets"]
    report = in_eager(copy, lambda: (torch.randn(4, 6),), only, unsupported="backward")
    assert report.ok == (not text) and text in str(report), report
    if how == "load":
        declared = ["backward", "stray_read"]
        assert in_eager(copy, lambda: (torch.randn(4, 6),), only, unsupported=declared).ok


def test_a_replay_is_not_called_inductor_and_still_catches_a_wrong_pass():
    report = check(launches.raw_add_on_a_view, rows, modes="static-v2-default")
    assert report.ok and report.replayed == [INDUCTOR]
    verdict, gap = str(report).splitlines()
    assert verdict == "1 mode passed, 1 only replayed, with no code from Inductor"
    assert gap.startswith("not checked [replayed]")
    assert not check(launches.opaque_add_on_a_view, rows, modes=INDUCTOR).replayed

    def swap(graph):
        for node in graph.nodes:
            if arguments := node.kwargs.get("kwargs"):
                node.update_kwarg("kwargs", {**arguments, "x": arguments["y"]})

    config = {"post_grad_custom_post_pass": swap}
    only_failure(
        check(launches.raw_add_on_a_view, rows, modes=INDUCTOR, inductor_config=config), "mutation"
    )


def test_graphs_name_the_kernel_whatever_was_compiled_before():
    first = check(launches.raw_add_on_a_view, rows, modes=INDUCTOR).graphs
    rewrite = pytest.importorskip("sigmoid_rewrite")  # Its kernel calls another, tl.sigmoid.
    assert check(lambda x: rewrite.sigmoid(x), lambda: torch.randn(9), modes=AOT).ok
    other = check(
        launches.autotuned_out_argument,
        lambda: torch.randn(9),
        modes=AOT,
        expect=calls(launches.add_kernel, 1, modes="aot_eager"),
    )
    assert (
        "It calls: " in (message := only_failure(other, "expectation"))
        and "square_kernel" in message
    )
    assert check(launches.raw_add_on_a_view, rows, modes=INDUCTOR).graphs == first
    for text in first[INDUCTOR].values():
        assert "kernel='add_kernel', writes=['y']" in " ".join(text.split()) and "_idx" not in text


def test_what_the_interpreter_gets_wrong_is_no_pass():
    @op("(Tensor(a!) y) -> ()")
    def rounds(y):
        rounding_kernel[(1,)](y, BLOCK=4)

    report = check(lambda y: rounds(y), lambda: torch.randn(4), modes=AOT)
    assert not report.ok and not report.failures and "gets bf16 wrong" in report.not_run[AOT]


def test_triton_is_left_as_it_was():
    before = triton.JITFunction.run, torch.utils._triton.has_triton
    assert check(launches.raw_add_on_a_view, rows, modes=AOT).ok
    assert before == (triton.JITFunction.run, torch.utils._triton.has_triton)


def test_pytest_marks_replays(project):
    source = "from launches import raw_add_on_a_view as raw, rows\n"
    source += 'mine = case(inputs=lambda: rows(20), modes="static-v2-default", golden=False)(raw)'
    project.write("cases/mine.py", source)
    result = project.run("-v", "--junitxml=out.xml")
    result.stdout.fnmatch_lines(
        [
            "*aot_eager*PASSED*",
            "*inductor*REPLAYED*",
            "2 cells ran on cpu.*In 1, the post-grad graph was replayed*",
        ]
    )
    assert "This is a replay" in (project.root / "out.xml").read_text()


@triton.jit
def idiom_kernel(source, target, factor, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    x = tl.load(source + at) * factor.to(tl.float32)
    tl.store(target + at, tanh(x) + libdevice.pow(x, 2.0) + libdevice.round(x))


@triton.jit
def bessel_kernel(source, target, factor, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(target + at, libdevice.j0(tl.load(source + at)))


@triton.jit
def early_return_kernel(source, target, factor, BLOCK: tl.constexpr):
    for at in range(BLOCK):
        if tl.load(source + at) > 99:
            return  # The interpreter takes this, and Triton's compiler does not.
        tl.store(target + at, factor)


def launching(kernel, seen=None):
    @op("(Tensor x) -> Tensor", fake=torch.empty_like)
    def launch(x):
        out = torch.empty_like(x)
        kernel[(1,)](x, out, 0.5, BLOCK=4)
        if seen is not None and not seen:
            seen.append(out.tolist())
        return out

    return check(lambda x: launch(x), lambda: torch.tensor([1.0, -1, 3, 5]), modes=AOT)


def test_idioms_that_the_interpreter_lacks_are_shimmed():
    report = launching(idiom_kernel, seen := [])
    x = torch.tensor([0.5, -0.5, 1.5, 2.5])
    assert report.ok and not report.unchecked and tanh is libdevice.tanh, report
    assert seen[0] == pytest.approx((x.tanh() + x**2 + torch.tensor([1, -1, 2, 3])).tolist())


def test_a_valid_kernel_that_the_interpreter_cannot_run_is_skipped_with_the_reason():
    report = launching(bessel_kernel)
    assert not report.failures and "cannot run bessel_kernel" in report.not_run[AOT]
    assert "libdevice.j0" in report.not_run[AOT]


@pytest.mark.parametrize("target", ["sm_90", "sm_80"])
def test_a_kernel_that_would_not_build_on_a_gpu_fails(monkeypatch, target):
    monkeypatch.setenv("HARNESS_TRITON_TARGET", target)
    message = only_failure(launching(early_return_kernel), "crash")
    assert f"early_return_kernel does not build for {target}" in message
