"""Cases, audits, the watch and the fuzzer share one path, on which no failure ends as a pass."""

import json
import os
import signal
import subprocess
import sys
import uuid

import pytest
import torch
from auditing import audited, faults, gaps, in_eager
from planting import GUESSES, bump, check, vector

import harness
import harness.variants
from harness import op
from harness.auditing.programs import programs_for

SOUND = """
    from harness import fuzz

    @op("mylib::double(Tensor x) -> Tensor", fake=torch.empty_like)
    def double(x):
        return x * 2

    def backend(graph, examples):
        return graph

    a_case = case(inputs=vector, backend=backend, modes="static-v2-default", golden=False)(
        lambda x: bump(x)
    )
    a_fuzz = fuzz(programs=3, backend=backend, modes="static-v2-default")

    def test_op():
        double(torch.ones(2))

    def test_compiled():
        torch.compile(lambda x: bump(x), backend=backend)(torch.ones(2))
        print("the program has run to its end")
"""
WAYS_IN = {
    "case": ["-k", "a_case"],
    "audit": ["-k", "test_op", "--harness-audit=mylib"],
    "watch": ["-k", "test_compiled", "--harness-watch", "-s"],
    "fuzz": ["-k", "a_fuzz"],
}


@pytest.fixture
def ways(project, monkeypatch):
    """A project with a test for each way in. Its ops' names are new, since they stay registered."""
    from harness.auditing.auditing import Auditor
    from harness.diagnose.reproducer.confirming import Reproducer

    monkeypatch.setattr(Auditor, "_compile", lambda *args: None)
    monkeypatch.setattr("harness.fuzzing.worker.reproduce", lambda *_: Reproducer("", ""))
    monkeypatch.setattr("harness.fuzzing.worker.compile_a_program", lambda: None)

    def run(way, *edits):
        library = f"lib{uuid.uuid4().hex[:8]}"
        project.write("cases/ways.py", SOUND.replace("mylib", library))
        for edit in edits:
            project.edit("cases/ways.py", *edit)
        flags = [each.replace("mylib", library) for each in WAYS_IN[way]]
        reports = [f"--harness-report=r.{suffix}" for suffix in ("json", "md", "html")]
        result = project.run(*flags, *reports)
        return result, json.loads((project.root / "r.json").read_text())

    return run


def messages(report, way):
    mode = "backend-static-v2-default" if way == "case" else way
    cells = [each for each in report["cells"] if each["mode"] == mode]
    return "\n".join(failure["message"] for cell in cells for failure in cell["failures"])


@pytest.mark.parametrize("way", WAYS_IN)
def test_an_exception_in_the_comparison_fails_each_way_in(ways, monkeypatch, way):
    def planted(self):
        raise KeyError("planted")

    result, report = ways(way)
    assert result.ret == report["exit_status"] == 0 and not report["groups"]
    monkeypatch.setattr("harness.checks.judge._Judging.compare", planted)
    result, report = ways(way)
    assert result.ret == report["exit_status"] == 1
    for text in (result.stdout.str(), messages(report, way)):
        assert "Internal error of the harness: KeyError: 'planted'" in text
        assert 'raise KeyError("planted")' in text
    assert way != "watch" or "has run to its end" in result.stdout.str()


@pytest.mark.parametrize("way", WAYS_IN)
def test_a_planted_fault_of_each_way_in_reaches_every_report(ways, project, way):
    said, edit = "argument `x", ("    return graph\n", "    return loses_writes(graph, examples)\n")
    if way == "audit":
        said, edit = "writes to `x`", ("x * 2", "x.mul_(2).clone()")
    result, report = ways(way, edit)
    assert result.ret == report["exit_status"] == 1 and report["groups"][0]["severity"] == "wrong"
    assert said in messages(report, way)
    assert all(said in (project.root / name).read_text() for name in ("r.md", "r.html"))


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["0", "2"])
def test_an_audit_that_is_killed_has_printed_and_saved_what_it_found(project, workers):
    source = """
        import os, time

        @op("mylib::a_wrong(Tensor x) -> Tensor", fake=torch.empty_like)
        def a_wrong(x):
            return x.mul_(2).clone()

        @op("mylib::b_slow(Tensor x) -> Tensor", fake=torch.empty_like)
        def b_slow(x):
            time.sleep(0 if "PYTEST_CURRENT_TEST" in os.environ else 500)
            return x * 2

        def test_ops():
            a_wrong(torch.ones(2)), b_slow(torch.ones(2))
    """
    project.write("test_ops.py", source)
    flags = ["-n", workers, "--harness-audit=mylib", "--harness-report=r.json"]
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-m", "pytest", *flags], **options) as run:
        try:
            assert any("writes to `x`" in line for line in run.stdout)
        finally:
            os.killpg(run.pid, signal.SIGKILL)
    report = json.loads((project.root / "r.json").read_text())
    assert report["exit_status"] == 2 and "writes to `x`" in messages(report, "audit")


def test_an_exception_in_a_hook_around_the_users_op_is_not_the_ops(monkeypatch):
    def fused(graph, examples):
        return lambda x: [each.bfloat16() for each in graph(x.float())]

    def run():
        inputs = lambda: torch.randn(256).bfloat16()  # noqa: E731
        return check(
            lambda x: (x * 1.1 + 0.3) * 1.7, inputs, backend=fused, modes="static-v2-default"
        )

    assert run().ok
    monkeypatch.setattr("harness.compare.nudging.nudge", lambda *_, **__: 1 / 0)
    assert "Internal error of the harness: ZeroDivisionError" in str(run())


@pytest.mark.parametrize(
    "target",
    [
        "harness.auditing.tails._with_last",
        "harness.checks.contracts.formula_rules.unstable_bytes",
        "harness.checks.contracts.slopes.flat",
    ],
)
def test_no_check_of_an_audit_is_dropped_for_an_exception_of_ours(monkeypatch, target):
    def run():
        return in_eager(torch.sin, lambda: torch.randn(5, 4, requires_grad=True), only=["sizes"])

    assert run().ok
    monkeypatch.setattr(target, lambda *_: 1 / 0)
    assert "Internal error of the harness: ZeroDivisionError" in faults(run())


def test_an_exception_in_blame_comes_beside_the_failure(monkeypatch):
    monkeypatch.setattr("harness.diagnose.blame.Locator.locate", lambda self: 1 / 0)
    wrong = lambda graph, _: lambda x: [graph(x)[0] + 1]  # noqa: E731
    report = check(lambda x: x * 2, vector, backend=wrong, modes="static-v2-default", blame=True)
    assert [each.kind for each in report.failures] == ["output", "crash"]
    assert "ZeroDivisionError" in report.failures[1].message


def test_an_audit_keeps_its_faults_when_another_mode_refuses_the_program():
    def counts_compiles(x):
        if torch.compiler.is_exporting():
            raise RuntimeError("not for export")
        return x + torch.compiler.is_compiling()

    report = audited(
        counts_compiles, modes=["aot_eager-static-v2-default", "export-static"], only=[]
    )
    assert "[output]" in str(report) and not report.ok
    assert "not for export" in report.skipped["the plain call, in export-static"]
    assert "cannot be exported" in gaps(report) and report.modes == ["aot_eager-static-v2-default"]


@pytest.mark.parametrize("dies", [False, True])
def test_only_a_stand_in_that_goes_wrong_makes_a_fault_torchs(monkeypatch, dies):
    from torch._higher_order_ops import auto_functionalize

    monkeypatch.setattr(auto_functionalize, "do_auto_functionalize_v2", lambda *_, **__: None)
    monkeypatch.setattr("harness.auditing.auditing.programs_for", lambda x: [next(programs_for(x))])
    if dies:
        monkeypatch.setattr("harness.auditing.compiling.stand_in_for", lambda call: os._exit(3))
    report = audited(bump, only=[])
    assert (report.ok, bool(report.torch_faults)) == (not dies, not dies)
    assert not dies or "gave no verdict (its process exited (3))" in faults(report)


def watched(project, source, *flags, **environment):
    project.write("main.py", source, "import os\nimport torch\n")
    command = [sys.executable, "-m", "harness", "watch", *flags, "main.py"]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_a_watch_whose_journal_cannot_be_written_fails(project):
    source = """
        import resource
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(3))
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
        print(torch.compile(lambda x: x * 2, backend="eager")(torch.ones(1)))
    """
    done = watched(project, source)
    assert done.returncode == 1 and done.stdout == "tensor([2.])\n"
    assert "Results were lost" in done.stderr and "did what eager does" not in done.stderr


@pytest.mark.slow
def test_a_worker_that_is_killed_still_has_its_golden(project):
    source = """
        import signal

        def step(x):
            return x.cos() if "CHANGED" in os.environ else x.sin()

        if not (worker := os.fork()):
            torch.compile(step)(torch.ones(3, requires_grad=True)).sum().backward()
            os.kill(os.getpid(), signal.SIGKILL)
        os.waitpid(worker, 0)
    """
    assert watched(project, source, "--update-goldens").returncode == 0
    assert b"post_grad_backward" in project.goldens()["@watch/main.golden"]
    assert watched(project, source, "--goldens").returncode == 0
    done = watched(project, source, "--goldens", CHANGED="1")
    assert done.returncode == 1 and "cos" in done.stderr


def test_a_compile_that_raised_is_in_the_reports(project):
    source = """
        torch._dynamo.config.suppress_errors = True
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(3))
        torch.compile(lambda x: x * 2, backend=lambda *_: 1 / 0)(torch.ones(3))
    """
    done = watched(project, source, "--report=r.md", "--report=r.json", "--unchecked=fail")
    report = json.loads((project.root / "r.json").read_text())
    assert done.returncode == 1 and report["unchecked"] == {"process": 1} and report["groups"]
    assert "ZeroDivisionError" in (project.root / "r.md").read_text().partition("Not checked")[2]


NEGATED = """
from harness.variants import VariantKind, register

register(VariantKind.of_tensors("negated", lambda x: -x if x.is_floating_point() else None))
"""


def test_a_variant_from_outside_is_used_by_stock_and_by_audit(monkeypatch):
    monkeypatch.setattr(harness.variants, "VARIANT_KINDS", dict(harness.variants.VARIANT_KINDS))

    @op("(Tensor x) -> Tensor", fake=torch.empty_like)
    def size(x):
        if x.sum() < 0:
            x.abs_()  # It does not declare this write.
        return x.clone()

    def in_stock(**options):
        options["unsupported"] = ["strided", "offset", *GUESSES, *options.get("unsupported", [])]
        wrong = lambda graph, _: lambda x: [each.abs() for each in graph(x)]  # noqa: E731
        return check(lambda x: x * 2, vector, backend=wrong, modes="stock-default", **options)

    assert in_stock().ok and in_eager(size, vector, only=["negated"]).ok
    exec(NEGATED)
    assert "Only a later call with negated `x`" in str(in_stock())
    assert "seen with: negated `x`" in faults(in_eager(size, vector, only=["negated"]))
    assert in_stock(unsupported=["negated"]).ok
    assert in_eager(size, vector, only=["negated"], unsupported="negated").ok
    with pytest.raises(harness.DeclarationError, match="not taken"):
        exec(NEGATED)


def test_a_death_on_a_second_call_is_a_fault_and_not_other_values(monkeypatch):
    monkeypatch.setattr("harness.auditing.races.repeat", lambda *_: os._exit(3))
    assert "takes its process down when it is called again" in faults(in_eager(bump))


@pytest.mark.slow
@pytest.mark.parametrize("is_remote", [False, True])
def test_a_worker_that_dies_with_a_journal_of_its_own_fails_the_watch(project, is_remote):
    conftest = f"""
        import os, pytest

        @pytest.hookimpl(wrapper=True)
        def pytest_configure_node(node):
            yield
            if {is_remote} and node.gateway.id == "gw0":
                node.workerinput["harness_journal"] = "/on/another/machine"

        @pytest.hookimpl(wrapper=True)
        def pytest_runtestloop(session):
            result = yield
            if getattr(session.config, "workerinput", {{}}).get("workerid") == "gw0":
                os._exit(1)
            return result
    """
    project.write("conftest.py", conftest, "")
    source = """
        def test_compiled():
            torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    """
    project.write("test_it.py", source)
    flags = ["-n2", "--dist=each", "--max-worker-restart=0", "--harness-watch"]
    result = project.pytester.runpytest_subprocess(*flags)
    assert ("Results were lost" in result.stdout.str()) == is_remote
