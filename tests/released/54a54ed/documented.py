"""Uses each name, option, flag and report key that the docs of 54a54ed add to those of b989ef3.

Run it with pytest.
"""

import dataclasses
import importlib.util
import json
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from hypothesis import HealthCheck, given, settings
from torch._higher_order_ops.auto_functionalize import auto_functionalized, auto_functionalized_v2

from harness import audit, calls, check, known_bug, op
from harness.runners import register
from harness.runners.torch_compile import AOT_EAGER
from harness.strategies import programs, schemas

AOT = "aot_eager-static-v2-default"
ONE = {"modes": AOT, "blame": False}
LATER_CALLS = ["floats", "transposed", "strided", "padded", "offset", "overlap"]
VARIANTS = [
    *("transposed", "channels_last", "strided", "padded", "offset", "pieces", "sizes"),
    *("inner_sizes", "empty", "ranks", "dtypes", "optional", "autocast", "vmap"),
]
FORMULA = ["derivative", "shared_cotangent", "retain_graph", "cotangent_layouts", "mark_dirty"]


@op("(Tensor(a!) x) -> ()")
def bump(x):
    x.add_(1)


class WrongSquare(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(context, grad):
        return grad * context.saved_tensors[0]


def vector():
    return torch.arange(1.0, 5.0)


def leaf():
    return vector().requires_grad_()


def sine(x):
    return x.sin()


def codes(report):
    return {each.code for each in report.unchecked}


def kinds(report):
    return {each.kind for each in report.failures}


def test_the_sets_of_modes():
    def modes(chosen, **options):  # It fails in eager, so nothing is compiled.
        return set(check(lambda x: x.view(3), vector, modes=chosen, **options).modes)

    assert len(modes("standard")) == 16
    assert modes("quick") == {
        *("inductor-static-v2-default", "inductor-static-v1-default"),
        *("inductor-dynamic-v1-inference", "aot_eager-static-v2-inference"),
    }
    production = {
        *("stock-default", "stock-inference", "restart-default", "restart-inference"),
        *("export-static", "export-dynamic", "aoti-static", "aoti-dynamic"),
    }
    assert modes("production") == modes(["stock", "restart", "export", "aoti"]) == production
    own = {f"own-{version}-{grad}" for version in ("v1", "v2") for grad in ("default", "inference")}
    assert modes("own", compile=torch.compile) == modes("standard", compile=torch.compile) == own


def test_options_of_a_sequence():
    total, results = torch.zeros(4), []

    def steps(rows, dtype):
        x = torch.ones(rows, 4, dtype=dtype)
        for _ in range(2):
            results.append((yield {"x": x, "weight": torch.eye(4)}))

    def step(x, weight):
        bump(x)
        total.add_(1)
        return x @ weight

    report = check(
        step,
        inputs=steps,
        sizes=[{"rows": 2}],
        params=[pytest.param({"dtype": torch.float32}, id="single")],
        autocast=torch.bfloat16,
        state=lambda: {"total": [total]},
        functorch_config={"cse": False},
        graph_breaks=range(2),
        sharing=False,
        expect=[
            calls(bump, (1, None), at="aot", modes="aot_eager"),
            calls(auto_functionalized, range(1, 3), modes="aot_eager"),
            calls(auto_functionalized_v2, 1, modes="aot_eager"),
        ],
        known_bug=known_bug("unmeasured", kinds="output", device="cpu", strict=False),
        **ONE,
    )
    assert report.ok and list(report.graphs) == [f"single-{AOT}"], report
    assert {each.dtype for each in results} == {torch.bfloat16} and not total.any()


def test_a_reference():
    report = check(sine, vector, reference=torch.cos, **ONE)
    assert [(each.mode, each.kind) for each in report.failures] == [("eager", "reference")]
    mark = known_bug("why", kinds="reference")
    assert check(sine, vector, reference=torch.cos, known_bug=mark, **ONE).known

    def reference(self, x):
        return self.weight @ x + self.bias

    report = check(torch.nn.Linear(4, 2), vector, reference=reference, graph_breaks="any", **ONE)
    assert report.ok and "aot_backward" in report.graphs[AOT], report


def test_what_was_not_checked():
    report = check(lambda x: (-x).sqrt(), vector, unchecked="list", **ONE)
    (entry,) = [each for each in report.unchecked if each.code == "all_nan"]
    assert report.ok and entry.sentence and list(entry.modes) == [AOT]
    assert kinds(check(lambda x: (-x).sqrt(), vector, unchecked="fail", **ONE)) == {"unchecked"}
    report = check(sine, leaf, modes="aot_eager-static-v2-inference")
    assert report.ok and "gradient" in codes(report)

    def square(x):
        return WrongSquare.apply(x)

    assert "derivative" in codes(check(square, leaf, **ONE))
    report = check(square, leaf, unsupported=["derivative", "cotangent_layouts"], **ONE)
    assert report.ok and "derivative" not in codes(report)


def test_stock_restart_and_export():
    options = {"backend": "aot_eager", "unsupported": LATER_CALLS, "strict": True}
    report = check(sine, vector, modes=["stock-default", "restart-default"], **options)
    assert report.ok and not report.torch_faults and len(report.modes) == 2, report
    assert "not_run" not in codes(report)
    report = check(sine, leaf, modes="export-static")
    assert report.ok and "export" in report.graphs["export-static"], report


def test_your_own_compile():
    def serve(function):
        options = {"guard_filter_fn": lambda guards: [False] * len(guards)}
        return torch.compile(function, backend=lambda graph, _, **options: graph, options=options)

    def requests():
        yield vector(), None
        yield vector(), vector()

    def add_extra(x, extra):
        return x * 2 if extra is None else x * 2 + extra

    report = check(add_extra, requests, compile=serve, modes="v2-default", blame=False)
    assert [(each.mode, each.kind) for each in report.failures] == [("own-v2-default", "output")]


def test_ranks():
    def summed(x):
        assert x.shape == (dist.get_world_size(),)
        return collectives.all_reduce(x, "sum", dist.group.WORLD).relu()

    report = check(
        summed,
        inputs=lambda rank: torch.full((2,), rank + 1.0),
        ranks=2,
        rank_timeout=120,
        expect=calls(dist.all_reduce, 1, modes="aot_eager"),
        **ONE,
    )
    assert report.ok and "not_run" not in codes(report), report


def test_audits():
    left_out = [*VARIANTS, "backward"]
    options = {"reference": lambda x: bump(x), "unchecked": "fail", "functorch_config": {}}
    report = audit("documented::bump", vector, unsupported=left_out, **options, **ONE)
    assert report.ok and report.variants, report
    assert kinds(audit(WrongSquare, leaf, unsupported=VARIANTS, **ONE)) == {"contract"}
    report = audit(WrongSquare.apply, leaf, unsupported=[*VARIANTS, *FORMULA], **ONE)
    assert report.ok, report
    report = audit(sine, vector, unsupported=left_out, reference=torch.cos, graph_breaks=0, **ONE)
    assert kinds(report) == {"reference"}


def test_runners():
    changes = {"axes": ["shapes", "grad"], "simpler": AOT_EAGER, "suspect": None}
    backend = "aot_eager_decomp_partition"
    register(dataclasses.replace(AOT_EAGER, name="partitioned", backend=backend, **changes))
    report = check(sine, vector, modes="partitioned-static-default")
    assert report.ok and report.modes == ["partitioned-static-default"], report
    assert len(check(lambda x: x.view(3), vector, modes="v2").modes) == 8

    used = set()

    class Overriding(type(AOT_EAGER)):
        def wrap(self, *args, **kwargs):
            used.add("wrap")
            return super().wrap(*args, **kwargs)

        def source(self, *args, **kwargs):
            return super().source(*args, **kwargs)

    fields = {each.name: getattr(AOT_EAGER, each.name) for each in dataclasses.fields(AOT_EAGER)}
    register(Overriding(**fields | changes | {"name": "overriding"}))
    assert check(sine, vector, modes="overriding-static-default").ok and used
    assert callable(AOT_EAGER.source)


@settings(max_examples=2, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    schemas(functionalizable=None),
    programs(schemas=["(Tensor! x) -> ()"], max_statements=2, gradients=True),
)
def test_strategies(schema, program):
    assert schema and program.source
    program.function(*program.inputs())


def test_tritons_target(monkeypatch):
    if not importlib.util.find_spec("triton"):  # It is optional.
        return
    import triton
    import triton.language as tl

    @triton.jit
    def fill(x):
        tl.store(x, 7.0)

    @op("(Tensor(a!) x) -> ()")
    def launch(x):
        fill[(1,)](x)

    monkeypatch.setenv("HARNESS_TRITON_TARGET", "sm_80")
    report = check(lambda x: launch(x), vector, **ONE)
    assert report.ok, report


def run(folder, module, *arguments, stdin="", **variables):
    command = [sys.executable, "-m", module, *arguments]
    options = {"cwd": folder, "env": os.environ | variables, "input": stdin}
    done = subprocess.run(command, capture_output=True, text=True, **options)
    return done.returncode, done.stdout + done.stderr


CASES = """
import pytest
import torch
from harness import case, fuzz

@pytest.fixture
def width():
    return 3

@case(inputs=lambda dtype: torch.ones(3, dtype=dtype),
      params={"dtype": [pytest.param(torch.float32, id="single", marks=pytest.mark.timeout(600))]})
def filed(x):
    return x.sin()

@case(inputs=lambda width: -torch.ones(width), modes="aot_eager-static-v2-default", golden=False)
def all_nan(x):
    return x.sqrt()

@case(inputs=lambda: (torch.ones(4), torch.ones(4)), backend="aot_eager", modes="stock-default",
      unsupported=["noncontiguous", "offset"], unchecked="list", golden=False)
def varied(x, y):
    x.add_(1)
    return x * y

fuzzed = fuzz(
    ["(Tensor! x) -> ()"], programs=1, seed=1, gradients=True, modes="v2-default",
    compile=lambda function: torch.compile(function, backend="aot_eager"), functorch_config={},
)
"""
LIBRARY = """
import torch

class Round(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.round())
    backward = staticmethod(lambda context, grad: grad)

@torch.library.custom_op("otherlib::pack", mutates_args=["out"])
def pack(out: torch.Tensor) -> None:
    out.add_(1)
"""
TESTS = """
import mylib
import torch

def test_library():
    mylib.Round.apply(torch.ones(2, requires_grad=True)).sum().backward()
    mylib.pack(torch.ones(2))

def test_compiled():
    compiled = torch.compile(lambda x: x.exp(), backend="aot_eager")
    for _ in range(3):
        compiled(torch.ones(2))
"""


def test_flags_settings_and_report_keys(tmp_path):
    source = tmp_path / "cases" / "ops.py"
    source.parent.mkdir()
    source.write_text(CASES)
    (tmp_path / "mylib.py").write_text(LIBRARY)
    (tmp_path / "test_own.py").write_text(TESTS)
    (tmp_path / "pytest.ini").write_text(
        "[pytest]\n"
        "addopts = --strict-config --harness-no-blame --harness-report=r.json\n"
        "harness_modes = aot_eager-static-default,stock-default,own-v2-default\n"
        "harness_audit_calls = 0\n"
        "harness_audit_unsupported =\n"
        "  otherlib::pack out:strided ranks\n"
        "  mylib.Round derivative\n"
    )

    def cells_of(data, name):
        return {each["mode"]: each for each in data["cells"] if f"::{name}[" in each["id"]}

    twin = "aot_eager-static-v1-default"
    flags = ["--harness-watch-goldens", "--harness-watch-calls=1", "--harness-watch-layouts=0"]
    flags += ["--harness-watch-memory=64", "--harness-audit=mylib", "--harness-audit=otherlib"]
    status, output = run(tmp_path, "pytest", *flags, EXPECTTEST_ACCEPT="1")
    assert status == 0 and "Round" in output and "otherlib::pack" in output, output
    assert list(tmp_path.glob("goldens/@watch/**/*.golden"))
    assert (tmp_path / "goldens/ops/filed-single.golden").exists()
    data = json.loads((tmp_path / "r.json").read_text())
    assert data["update"] and data["unchecked"]["all_nan"] == 1
    assert (data["watch"]["calls"], data["watch"]["calls_checked"]) == (3, 1)
    served = {mode: each["served_by"] for mode, each in cells_of(data, "filed").items()}
    assert (served[AOT], served[twin]) == ("", AOT)
    gap = cells_of(data, "all_nan")[AOT]
    assert gap["outcome"] == "passed" and gap["unchecked"][0]["code"] == "all_nan"
    assert gap["unchecked"][0]["sentence"]
    varied = cells_of(data, "varied")["stock-default"]
    faults = varied["torch_faults"]  # torch 2.13 has one, where `y` comes to overlap `x`.
    assert varied["outcome"] == "passed"
    assert all(set(each) >= {"mode", "kind", "message", "blame"} for each in faults)

    source.write_text(CASES.replace("x.sin()", "x.tanh()"))
    flags = ["--harness-modes=aot_eager-static-default,stock-default,own", "-k", "not fuzzed"]
    flags += ["--harness-no-sharing", "--harness-unchecked=fail", "--harness-strict"]
    status, output = run(tmp_path, "pytest", "--harness-watch", "--harness-report=r.md", *flags)
    assert status == 1 and "filed" in (tmp_path / "r.md").read_text(encoding="utf-8"), output
    data = json.loads((tmp_path / "r.json").read_text())
    assert data["watch"]["calls_checked"] == 3
    assert cells_of(data, "filed")[twin]["served_by"] == ""
    assert cells_of(data, "all_nan")[AOT]["outcome"] == "unchecked"
    assert bool(cells_of(data, "varied")["stock-default"]["failures"]) == bool(faults)
    assert all(set(x) >= {"case", "mode", "diff"} for y in data["groups"] for x in y["members"])
    diff = data["diffs"][cells_of(data, "filed")[AOT]["diffs"][0]]
    assert len(diff["places"]) == len(diff["edits"])
    place = diff["places"][0][0]
    assert set(place) >= {"module", "file", "line", "code"} and "x.tanh()" in place["code"]


PROGRAM = """
import sys
import torch

@torch.compile(backend="aot_eager", dynamic=False)
def step(x):
    x = x.sin()
    torch._dynamo.graph_break()
    return x.cos()

assert sys.argv[1:] == ["--own", "flag"]
for size in (2, 2, 3):
    step(torch.ones(size, requires_grad=True)).sum().backward()
"""
SERVER = """
import torch

def step(x, extra):
    return x * 2 if extra is None else x * 2 + extra

options = {"guard_filter_fn": lambda guards: [False] * len(guards)}
compiled = torch.compile(step, backend=lambda graph, _, **options: graph, options=options)
compiled(torch.ones(3), None)
compiled(torch.ones(3), torch.ones(3))
"""


def watch(folder, *arguments, **variables):
    status, output = run(folder, "harness", "watch", "--report", "r.json", *arguments, **variables)
    return status, output, json.loads((folder / "r.json").read_text())


def test_the_watch_command_and_traces(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    flags = ["--calls", "all", "--layouts", "all", "--update-goldens", "--name", "named", "-v"]
    trace = {"TORCH_TRACE": str(tmp_path / "trace")}
    status, output, data = watch(tmp_path, *flags, "train.py", "--own", "flag", **trace)
    assert status == 0 and (tmp_path / "goldens/@watch/named.golden").exists(), output
    counts = data["watch"]
    assert (counts["graphs"], counts["graphs_checked"]) == (4, 4)
    assert (counts["calls"], counts["calls_checked"]) == (6, 6)
    assert counts["backward_passes_checked"] and counts["graph_breaks"] and counts["recompiles"]
    assert counts["copies"] == counts["problems"] == []
    assert {(each["mode"], each["outcome"]) for each in data["cells"]} == {("watch", "passed")}

    flags = ["--goldens", "--name", "named", "--memory", "0", "--unchecked", "fail", "--no-blame"]
    status, output, data = watch(tmp_path, *flags, "-m", "train", "--own", "flag")
    assert status == 1 and data["unchecked"]["memory"], output
    assert {each["outcome"] for each in data["cells"]} == {"unchecked", "passed"}

    (log,) = (tmp_path / "trace").iterdir()
    assert run(tmp_path, "harness", "diff", "trace", "-", stdin=log.read_text())[0] == 0
    assert run(tmp_path, "harness", "diff", str(log), "train.py")[0] == 2


def test_a_watched_command_with_a_finding(tmp_path):
    (tmp_path / "serve.py").write_text(SERVER)
    status, output, data = watch(tmp_path, "--repro", "scripts", sys.executable, "serve.py")
    assert status == data["exit_status"] == 1, output
    (failure,) = [each for cell in data["cells"] for each in cell["failures"]]
    assert (failure["kind"], failure["blame"]["stage"]) == ("output", "guards")


FORMAT_1 = """\
# torch-op-harness golden, format 1
# recorded with torch 2.11, 2.13

== aot: static-v2
def sine(x: f32[3][1]):
    t0: f32[3][1] = aten.sin(x)
    return (t0,)

== end
"""


def test_commands_that_edit_goldens(tmp_path):
    usual, named = tmp_path / "goldens" / "sine.golden", tmp_path / "named.golden"
    usual.parent.mkdir()
    for each in (usual, named):
        each.write_text(FORMAT_1)
    assert run(tmp_path, "harness", "migrate")[0] == 0
    assert "(in format 1)" in usual.read_text() and named.read_text() == FORMAT_1
    assert run(tmp_path, "harness", "migrate", named.name)[0] == 0
    assert named.read_text() == usual.read_text()
    assert run(tmp_path, "harness", "drop-versions", "--before", "2.13", named.name)[0] == 0
    assert "2.11" in usual.read_text() and "2.11" not in named.read_text()
