"""What a run shows when much has changed, and what it does on a torch that it does not know."""

import json
import os
import subprocess
import sys

import pytest
import torch
from torch._logging._internal import log_registry

from harness import check, known_bug
from harness.cli.main import main
from harness.goldens.table import Golden
from harness.goldens.text import format_golden, parse_golden
from harness.model.modes import matrix
from harness.model.moved_names import UnsupportedTorchError

CASES = """
@op("(Tensor(a!) x) -> ()")
def bump_twice(x):
    x.add_(2)

for size in range(2, 12):
    case(inputs=lambda size=size: torch.ones(size), modes=ONE, name=f"size{size}")(
        lambda x: x.sin()
    )

@case(inputs=vector, modes=ONE)
def fused(x):
    bump_twice(x)
    return x.sin()

@case(inputs=lambda: torch.ones(256), modes=ONE)
def cache(x):
    return (x + 1).sin()
"""
FAILING = """
@case(inputs=vector, backend=loses_writes, modes="static-v2-default", golden=False)
def wrong(x): bump(x)

@case(inputs=vector, modes=ONE, golden=False, expect=calls(bump, 2, modes="aot_eager"))
def unmet(x): bump(x)

@case(inputs=vector, modes=ONE, golden=False, known_bug=known_bug("old bug", kinds="mutation"))
def mended(x): bump(x)
"""


def titles(result):
    summary = result.stdout.str().partition(" changes by cause ")[2]
    return [line[4:] for line in summary.splitlines() if line[2:5] == ". ["]


def test_a_run_and_an_update_show_causes_worst_first(either):
    either.write("cases/ops.py", CASES)
    either.run_serially("--update-goldens")
    either.edit("cases/ops.py", ".sin()", ".cos()")
    either.edit("cases/ops.py", "    bump_twice(x)", "    bump(x); bump(x)")
    either.edit("cases/ops.py", "(x + 1)", "(x.clone() + 1)")
    either.write("cases/failing.py", FAILING)
    expected = [
        "[wrong] wrong mutation: 1 cell in 1 case",
        "[expectation] calls(failing::bump, 2) does not hold: 1 cell in 1 case",
        "[cost] new copy: `aten.clone` of 1,024 bytes: 1 graph in 1 case",
        "[cost] lost fusion: `ops.bump_twice`: 1 graph in 1 case",
        "[change] `aten.sin` became `aten.cos`: 10 graphs in 10 cases",
        "[fixed] a known bug is gone: old bug: 1 cell in 1 case",
    ]
    result = either.run("--harness-report=out/r.json")
    result.assert_outcomes(failed=15)
    assert titles(result) == expected
    assert result.stdout.str().count("--- golden") == 3
    result.stdout.fnmatch_lines(["10 cells of 10 cases change alike.", "12 graphs changed. *"])

    data = json.loads((either.root / "out/r.json").read_text())
    grouped = [(m["case"], m["mode"], m["diff"]) for g in data["groups"] for m in g["members"]]
    listed = [(c["case"], c["mode"], each) for c in data["cells"] for each in c["diffs"] or [None]]
    assert sorted(grouped) == sorted(listed) and data["exit_status"] == 1
    (writes,) = [each for cell in data["cells"] for each in cell["writes"]]
    assert (writes["eager"], writes["compiled"], writes["differ"]) == ("1111", "0000", "1111")

    assert titles(either.run_serially("--update-goldens")) == expected
    assert not titles(either.run_serially("cases/ops.py"))


@pytest.mark.parametrize("name", ["report.txt", "file/report.html"])
def test_a_bad_report_path_is_refused_before_the_run(project, name):
    project.write("file", "", prelude="")
    result = project.run(f"--harness-report={name}")
    assert result.ret == pytest.ExitCode.USAGE_ERROR and "--harness-report" in result.stderr.str()


MODE = matrix()[0]
HISTORY = {(2, 8): "oldest", (2, 11): "middle", (2, 16): "newest"}


def versioned():
    golden = Golden()
    for version, text in HISTORY.items():
        golden.record(MODE, version, {"aot": f"def {text}():"})
        golden.record(MODE, version, {"aot": f"def {text}_gpu():"}, "cuda")
    return golden


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        (["--before", "2.11"], range(11, 18)),
        (["--before", "2.13"], range(13, 18)),
        (["--after", "2.13"], range(8, 14)),
        (["--before", "2.12", "--after", "2.13.1"], range(12, 14)),
    ],
)
def test_dropping_versions_keeps_the_graphs_of_the_others(project, options, kept):
    text = format_golden(versioned())
    file = project.write("goldens/ops/f.golden", text, prelude="")
    source = project.write("cases/ops.py", f'GOLDEN = Expect("""\n{text}""")\n')
    assert main(["drop-versions", *options]) == 0
    golden = parse_golden(file.read_text())
    assert file.read_text() in source.read_text()
    wanted = [
        ((2, minor), device, versioned().graphs(MODE, (2, minor), device))
        for minor in kept
        for device in ("cpu", "cuda")
    ]
    assert all(golden.graphs(MODE, *key) == graphs for *key, graphs in wanted)
    assert file.read_text().count("def ") == len({graphs["aot"] for *_, graphs in wanted})


def test_dropping_versions_names_what_it_cannot_read(project, capsys):
    assert main(["drop-versions", "--before", "2.11"]) == 2
    file = project.write("goldens/a.golden", format_golden(versioned())[:-9], prelude="")
    before = file.read_bytes()
    assert main(["drop-versions", "--before", "2.11"]) == 2 and file.read_bytes() == before
    errors = capsys.readouterr().err
    assert "No golden was found" in errors and "a.golden: it is cut short" in errors


def run_marked():
    """No mark may excuse a torch on which nothing can be tested."""
    mark = known_bug("any crash", kinds="crash")
    options = {"modes": "inductor-static-v2-default", "known_bug": mark}
    return check(lambda x: x.add_(1), inputs=lambda: torch.ones(2), **options)


@pytest.mark.parametrize(
    "name",
    [
        "torch._inductor.compile_fx._compile_fx_inner",
        "torch._dynamo.convert_frame.get_and_maybe_log_recompilation_reasons",
        "torch._dynamo.utils.count_calls",
        "torch._C._PreserveDispatchKeyGuard",
        "torch._functorch._aot_autograd.utils.make_boxed_func",
    ],
)
def test_a_private_name_that_has_moved_is_named(monkeypatch, name):
    run_marked()  # torch imports its own names first.
    monkeypatch.delattr(name)
    (failure,) = run_marked().failures
    assert "a private name has moved" in failure.message
    assert name.rpartition(".")[2] in failure.message


def test_a_log_or_a_setting_that_has_moved_is_named(monkeypatch):
    names = [each for each in log_registry.get_artifact_log_qnames() if "post_grad" not in each]
    with monkeypatch.context() as patch:
        patch.setattr(log_registry, "get_artifact_log_qnames", lambda: names)
        assert "no artifact 'post_grad_graphs'" in run_marked().failures[0].message
    monkeypatch.delitem(torch._inductor.config._config, "enable_auto_functionalized_v2")
    (failure,) = run_marked().failures
    assert "has moved" in failure.message and "enable_auto_functionalized_v2" in failure.message


def test_a_name_that_is_needed_on_import(monkeypatch):
    import harness

    for name in ("api.check", "checks.cell_run", "_torch.compiler.capture"):
        monkeypatch.delitem(sys.modules, f"harness.{name}")
    monkeypatch.delattr("torch._guards.TracingContext")
    with pytest.raises(UnsupportedTorchError, match="TracingContext"):
        harness.check  # noqa: B018


def test_a_newer_torch_runs_and_says_so(project, monkeypatch):
    monkeypatch.setattr("harness.reporting.terminal.NEWEST_TESTED_TORCH", (2, 0))
    project.write("cases/ops.py", "f = case(inputs=vector, modes=ONE, golden=False)(lambda x: -x)")
    result = project.run()
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*is newer than any that this release was tested with*"])


def test_a_real_log_and_no_torch_in_the_command(tmp_path):
    program = "import torch; torch.compile(lambda x: x.sin(), backend='aot_eager')(torch.ones(2))"
    environment = {**os.environ, "TORCH_LOGS": "aot_graphs"}
    log = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    (tmp_path / "a.log").write_bytes(log.stderr)
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    result = subprocess.run(
        [sys.executable, "-m", "harness", "diff", "a.log", "-"],
        input=log.stderr.replace(b"aten.sin", b"aten.cos"),
        cwd=tmp_path,
        capture_output=True,
    )
    assert result.returncode == 1 and b"`aten.sin` became `aten.cos`" in result.stdout


@pytest.mark.slow
def test_a_real_trace_and_a_real_log_have_the_same_graphs(tmp_path, capsys):
    program = "import torch; torch.compile(lambda x: x.sin())(torch.ones(2, requires_grad=True))"
    off = dict.fromkeys(["TORCHINDUCTOR_FX_GRAPH_CACHE", "TORCHINDUCTOR_AUTOGRAD_CACHE"], "0")
    logs = {"TORCH_LOGS": "aot_graphs,post_grad_graphs", "TORCH_TRACE": str(tmp_path / "trace")}
    with (tmp_path / "a.log").open("wb") as log:
        subprocess.run([sys.executable, "-c", program], env=os.environ | off | logs, stderr=log)
    assert main(["diff", str(tmp_path / "trace"), str(tmp_path / "a.log")]) == 0
    assert "No difference in 3 graphs." in capsys.readouterr().out
