"""Uses each name, option, flag and report key that the docs of b989ef3 give. Run it with pytest."""

import dataclasses
import json
import operator
import subprocess
import sys

import pytest
import torch
from hypothesis import HealthCheck, given, settings

import harness
from harness import AuditReport, Blame, DeclarationError, Failure, Report
from harness import audit, calls, check, compiles, counter, known_bug, matches, no_copies, op, pieces
from harness.strategies import Program, op_for, programs, schemas, traits, unsupported

AOT, INDUCTOR = "aot_eager-static-v2-default", "inductor-static-v2-default"


@op("(Tensor(a!) x, float by=1.0) -> Tensor", fake=lambda x, by: torch.empty_like(x))
def advance(x, by):
    return x.add_(by).clone()


def vector(size=4, dtype=torch.float32):
    return (torch.arange(1, size + 1, dtype=dtype),)


def loses_writes(graph, examples):
    return lambda *args: graph(*[a.clone() if torch.is_tensor(a) else a for a in args])


def test_names():
    assert set(harness.__all__) >= {
        *("AuditReport", "Blame", "DeclarationError", "Failure", "Report", "audit", "calls"),
        *("case", "check", "compiles", "counter", "fuzz", "known_bug", "matches", "no_copies"),
        *("op", "pieces"),
    }
    assert all(getattr(harness, name) for name in harness.__all__)
    assert issubclass(DeclarationError, ValueError) and issubclass(AuditReport, Report)
    with pytest.raises(DeclarationError):
        check(advance, inputs=vector, modes="nothing")


def test_options_expectations_and_the_report():
    report = check(
        lambda x: advance(x),
        inputs=vector,
        sizes=[4, 6],
        params={"dtype": [torch.float32]},
        modes=["inductor-dynamic-v2-default", AOT],
        tolerance={"atol": 1e-3, 0: (1e-2, 0), "x": 1e-4, torch.int8: (0, 1)},
        inductor_config={"post_grad_custom_post_pass": lambda graph: None},
        dynamo_config={"capture_scalar_outputs": True},
        expect=[
            calls(advance, 1),
            calls("documented::advance", 1, at="before_pass", modes="v2"),
            calls(operator.add, 0, modes="aot_eager"),
            no_copies(modes="inductor"),
            compiles(1, modes="dynamic"),
            matches(0, modes="inductor"),
            counter("split_cat_pass", 0, modes="inductor"),
            counter("cudagraph_skips", 0),
        ],
        known_bug=[known_bug("old", kinds="crash", modes="v2", torch="<2.0", match="x")],
        graph_breaks=0,
        device="cpu",
        cuda_graphs=False,
        blame=False,
    )
    assert isinstance(report, Report) and report.ok and report, report
    assert report.modes == [AOT, "inductor-dynamic-v2-default"] and report.device == "cpu"
    assert report.failures == report.known == report.replayed == [] and report.not_run == {}
    assert list(report.graphs[f"float32-{AOT}"]) == ["aot"]
    assert "Forward graph" in report.logs[f"float32-{AOT}"] and isinstance(report.notes, dict)


def test_the_default_is_sixteen_modes():
    report = check(lambda x: x.view(3), vector)
    assert len(report.modes) == 16 and {AOT, INDUCTOR} <= set(report.modes)
    assert {failure.mode for failure in report.failures} == {"eager"}
    assert len(check(lambda x: x.view(3), vector, modes="v2").modes) == 8


def test_a_backend_graph_breaks_and_pieces():
    def broken(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    expect = pieces(0, outside=[torch.sin, torch.cos], modes="static")
    report = check(broken, vector, backend="eager", modes="static-v2", graph_breaks=1, expect=expect)
    assert report.ok and report.modes == ["eager-static-v2-default", "eager-static-v2-inference"]


def test_a_failure_its_blame_and_a_known_bug():
    options = {"backend": loses_writes, "modes": "static-v2-default"}
    report = check(lambda x: advance(x), vector, **options)
    (failure,) = report.failures
    assert not report and isinstance(failure, Failure) and isinstance(failure.blame, Blame)
    assert (failure.mode, failure.kind) == ("loses_writes-static-v2-default", "mutation")
    assert "`x` differs" in failure.message and failure.message in str(report)
    blame = failure.blame
    assert (blame.stage, blame.culprit, tuple(blame.looks_like)) == ("backend", "", ())
    assert blame.reproducer.endswith(".py") and json.dumps(dataclasses.asdict(failure))
    mark = known_bug("why", kinds=["mutation"], match="`x`")
    marked = check(lambda x: advance(x), vector, known_bug=mark, **options)
    assert marked.ok and [each.kind for each in marked.known] == ["mutation"]


def test_audit():
    left_out = {"x": ["noncontiguous", "offset", "pieces", "sizes", "ranks"]}
    report = audit(advance, inputs=vector, unsupported=left_out, strict=True, modes=AOT)
    assert isinstance(report, AuditReport) and report.ok and not report.torch_faults, report
    assert "the plain call" in report.variants and "strided `x`" in report.skipped


@settings(max_examples=2, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(schemas(functionalizable=True), programs(None, max_statements=2, overlapping=False))
def test_strategies(schema, program):
    assert op_for(schema) and not unsupported(schema) and isinstance(program, Program)
    assert "def program" in program.source and "overlapping arguments" not in traits(program)
    program.function(*program.inputs())


PROJECT = """
import torch
from expecttest import Expect
from harness import case, fuzz, op

@op("mylib::bump(Tensor(a!) x) -> ()")
def bump(x):
    x.add_(1)

def loses_writes(graph, examples):
    return lambda x: graph(x.clone())

ONE = {"inputs": lambda: torch.ones(2), "modes": "aot_eager-static-v2-default"}
case(name="filed", golden=True, **ONE)(lambda x: x.sin())
inline = case(golden=Expect(""), **ONE)(torch.nn.ReLU)

@case(inputs=ONE["inputs"], backend=loses_writes, modes="static-v2-default", golden=False)
def wrong(x):
    bump(x)

fuzzed = fuzz(
    ["(Tensor! x) -> ()"], programs=1, seed=1, modes="static-v2", backend="eager",
    inductor_config={}, dynamo_config={},
)
"""


def run(folder, module, *arguments):
    command = [sys.executable, "-m", module, *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_flags_commands_and_the_json_report(tmp_path):
    source = tmp_path / "cases" / "ops.py"
    source.parent.mkdir()
    source.write_text(PROJECT)
    flags = ["--harness-device=cpu", "--harness-shard=1/1", "--harness-no-blame"]
    flags += ["--harness-audit=mylib", "--harness-audit-strict", "-o", "harness_audit_calls=0"]
    flags += ["-o", "harness_audit_unsupported=mylib::* ranks"]
    flags += ["-o", "harness_gpu_mib_per_worker=1", "--strict-config", "--harness-logs=old"]
    status, output = run(tmp_path, "pytest", "--update-goldens", *flags)
    assert status == 1 and "1 failed, 3 passed" in output and "mylib::bump" in output, output
    assert "== aot" in source.read_text() and (tmp_path / "goldens/ops/filed.golden").exists()

    source.write_text(source.read_text().replace("x.sin()", "x.cos()"))
    flags = ["--harness-report=r.json", "--harness-report=r.html", "--harness-repro=scripts"]
    status, output = run(tmp_path, "pytest", "-k", "not fuzzed", "--harness-logs=new", *flags)
    assert status == 1 and list(tmp_path.glob("scripts/**/*.py")), output
    assert (tmp_path / "r.html").read_text().lower().startswith("<!doctype html>")
    data = json.loads((tmp_path / "r.json").read_text())
    assert (data["format"], data["update"], data["exit_status"]) == (1, False, 1)
    assert data["torch"] and data["devices"] == ["cpu"]
    assert [group["severity"] for group in data["groups"]] == ["wrong", "change"]
    for group in data["groups"]:
        assert set(group) >= {"title", "also", "bytes", "members", "example"}
        assert set(group["example"]) >= {"case", "mode", "diff"} and group["members"]
    assert [cell["outcome"] for cell in data["cells"]] == ["golden", "passed", "mutation"]
    wrong = data["cells"][-1]
    assert set(wrong) >= {"id", "case", "mode", "reason", "rerun", "diffs"}
    assert set(wrong["failures"][0]) >= {"mode", "kind", "message"}
    assert set(wrong["failures"][0]["blame"]) >= {"stage", "culprit", "looks_like", "reproducer"}
    assert set(wrong["writes"][0]) >= {
        *("argument", "dtype", "elements", "per_box", "start", "view", "eager", "compiled"),
        "differ",
    }
    assert set(data["diffs"][0]) >= {"stage", "before", "after", "edits"}

    old, new = (f"{side}/cases/ops/filed/{AOT}.log" for side in ("old", "new"))
    assert run(tmp_path, "harness", "diff", old, old)[0] == 0
    assert run(tmp_path, "harness", "diff", "-v", old, new)[0] == 1
    assert run(tmp_path, "harness", "drop-versions", "--before", "2.8", "--after", "9.0")[0] == 0

    flags = ["--harness-fuzz=1", "--harness-fuzz-out=out", "--harness-fuzz-known"]
    status, output = run(tmp_path, "pytest", "--collect-only", "--harness-fuzz-seed=7", *flags)
    assert status == 0 and "--harness-fuzz-seed=7" in output and (tmp_path / "out").is_dir()
