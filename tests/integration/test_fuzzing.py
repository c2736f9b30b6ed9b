"""Fuzzing runs, from the outside."""

import os
import random
import signal
import subprocess
import sys

import faults_in_torch
import pytest
import torch
from functorch.compile import make_boxed_func, nop
from torch._dynamo.backends.common import aot_autograd

from harness import DeclarationError, fuzz
from harness.diagnose.catalogue import entries
from harness.diagnose.reproducer.confirming import Reproducer
from harness.fuzzing import worker
from harness.fuzzing.board import Board
from harness.fuzzing.drawing_programs import batch, programs
from harness.fuzzing.program_trial import ProgramTrial
from harness.fuzzing.shrinking import shrink
from harness.fuzzing.steering import Aiming, Steering, plan
from harness.fuzzing.syntax import LATER_CALLS, Expr, Input, OpCall, Program
from harness.fuzzing.vocabulary import VIEWS
from harness.model.modes import Mode
from harness.results.journal import Journal


@pytest.mark.parametrize(
    ("fault", "schema", "modes", "place"),
    [
        ("dropped_write_back", None, "inductor", "reinplace_inplaceable_ops"),
        ("buffer_still_in_use", "(Tensor(a!) x) -> ()", "inductor", "reinplace_inplaceable_ops"),
        ("list_element_skipped", "(Tensor(a!)[] xs) -> ()", "aot_eager", "functionalization"),
    ],
)
def test_a_fault_planted_in_torch_is_found_and_shrunk(
    monkeypatch, tmp_path, fault, schema, modes, place
):
    getattr(faults_in_torch, fault)(monkeypatch)
    monkeypatch.setattr(worker, "reproduce", lambda *_: Reproducer("", "The fault is only here."))
    board = Board(Journal.create(tmp_path))
    target = fuzz(schema, modes=f"{modes}-static-v2-default")
    run = worker.Worker("only", [target], board, tmp_path / "out", 0, False)

    def stop_at_the_first():
        run.most_programs = 0 if board.findings() else 200

    run.on_progress = stop_at_the_first
    run.run()
    (found,) = board.findings()
    assert found.place == place and found.statements <= 2 and not found.looks_like


def test_known_bugs_are_steered_round_narrowly():
    def trial(layout, mode):
        call = OpCall("(Tensor(a!) a) -> ()", (Expr("x0", (VIEWS[0],)),))
        return ProgramTrial(
            fuzz(), Program((Input("x0", (4,), layout),), (call,), ()), Mode.parse(mode)
        )

    steering, v2 = Steering(["slice_of_offset_input"]), "aot_eager-static-v2-default"
    assert steering.bugs_in(trial("offset", v2)) == ["slice_of_offset_input"]
    assert not steering.detour(trial("offset", v2)).mode.v2
    assert not steering.bugs_in(trial("plain", v2))
    assert not Steering([]).bugs_in(trial("offset", v2))
    on_all = OpCall("(Tensor(a!) a) -> ()", (Expr("x0", ()),))
    whole = Program((Input("x0", (4,), "plain"),), (on_all,), ())
    plain = ProgramTrial(fuzz(), whole, Mode.parse("inductor-static-v2-default"))
    assert not Steering([each.name for each in entries()]).bugs_in(plain)


def test_a_sought_bug_draws_a_program_to_its_mode_but_not_for_ever():
    call = OpCall("(Tensor(a!) a) -> ()", (Expr("x0", (VIEWS[0],)),))
    program = Program((Input("x0", (4,), "offset"),), (call,), ())
    trial = ProgramTrial(fuzz(), program, Mode.parse("aot_eager-static-v1-default"))
    others = Steering([x.name for x in entries() if x.name != "slice_of_offset_input"])
    aiming = Aiming()
    modes = [aiming.aimed(trial, others).mode for _ in range(20)]
    assert modes[0].v2 and modes[-1] == trial.mode


TARGET = """
from harness import fuzz

lossy = fuzz("(Tensor(a!) x) -> ()", backend=BACKEND, modes="static-v2-default", programs=4)
"""


# A run's time passes with its programs, so that each machine runs the same ones.
CLOCK = """
from harness.fuzzing.board import Board

def pytest_configure(config):
    patch = pytest.MonkeyPatch()
    patch.setattr(Board, "elapsed", lambda board: 5 * board.tally()["ran"])
    config.add_cleanup(patch.undo)
"""


def test_a_timed_run_shows_its_progress_and_ends_in_time(project):
    project.write("conftest.py", CLOCK, prelude="import pytest\n")
    project.write("cases/aimed.py", TARGET.replace("BACKEND", '"eager"'))
    result = project.run("--harness-fuzz=30", "--harness-fuzz-seed=1")
    assert result.ret == pytest.ExitCode.OK
    result.stdout.fnmatch_lines(["*= fuzzing =*", "* s: * programs (12 a minute), 0 findings"])
    result.stdout.fnmatch_lines(["*15 s: 3 programs (12 a minute), *", "*= fuzzing =*"])


@pytest.mark.slow
def test_a_timed_run_of_the_users_backend(project, monkeypatch):
    project.write("conftest.py", CLOCK, prelude="import pytest\n")
    monkeypatch.delenv("CI", raising=False)  # Where Hypothesis has no database.
    project.write("cases/aimed.py", TARGET.replace("BACKEND", "loses_writes"))
    result = project.run("-n2", "--harness-fuzz=60", "--harness-fuzz-out=my findings")
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(
        [
            "my findings/backend_wrong_values_*: wrong values",
            "  stage: backend; *; 1 statement; *",
            "* s: * programs (* a minute), *",
            "* failed, of which * repeat a finding.",
            "The same programs again: --harness-fuzz-seed=*",
        ]
    )
    folders = sorted((project.root / "my findings").glob("backend_wrong_values_*"))
    assert 1 <= len(folders) <= 2
    assert list((project.root / ".hypothesis").rglob("examples/*/*"))

    script = subprocess.run([sys.executable, folders[0] / "repro.py"], capture_output=True)
    assert script.returncode == 1 and b"AssertionError" in script.stderr
    project.write("cases/found.py", (folders[0] / "case.py").read_text(), prelude="")
    project.run("cases/found.py").assert_outcomes(failed=1)


def test_a_saved_failure_is_tried_first_and_forgotten_once_it_passes(monkeypatch, tmp_path):
    from hypothesis.database import InMemoryExampleDatabase

    monkeypatch.setattr(worker, "reproduce", lambda *_: Reproducer("", ""))
    database, target = InMemoryExampleDatabase(), fuzz(modes="aot_eager-static-v2-default")
    call = OpCall("(Tensor(a!)[] a) -> ()", ((Expr("x0"), Expr("x1")),))
    program = Program((Input("x0", (4,)), Input("x1", (4,))), (call,), ())
    saved = worker._saved(ProgramTrial(target, program, Mode.parse("aot_eager-static-v2-default")))
    for value in (b"from another release", saved):
        database.save(worker._key(target), value)

    def findings(name):
        (tmp_path / name).mkdir()
        board = Board(Journal.create(tmp_path / name))
        options = {"most_programs": 1, "database": database}
        worker.Worker("only", [target], board, tmp_path, 0, False, **options).run()
        return board.findings()

    with monkeypatch.context() as planted:
        faults_in_torch.list_element_skipped(planted)
        assert len(findings("with the fault")) == 1
    assert not findings("without it")
    assert list(database.fetch(worker._key(target))) == [b"from another release"]


DEADLY = """
import os, signal

def deadly(graph, examples):
    if not os.path.exists("killed"):
        open("killed", "w").close()
        os.kill(os.getppid(), signal.SIGKILL)  # The worker, of which this is a copy.
        os._exit(1)
    if not os.path.exists("told"):
        open("told", "w").close()
        open("went on", "w").close()
    return graph
"""


@pytest.mark.timeout(300)
@pytest.mark.slow
def test_a_dead_worker_is_replaced_and_ctrl_c_leaves_the_findings(project):
    project.write("cases/aimed.py", DEADLY + TARGET.replace("BACKEND", "deadly"))
    os.mkfifo(project.root / "went on")
    command = [sys.executable, "-m", "pytest", "-n1", "--harness-fuzz=600"]
    default = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(
        command,
        cwd=project.root,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=default,  # A shell's background job ignores it.
    ) as run:
        (project.root / "went on").read_bytes()  # A pipe: this returns when the backend writes.
        os.killpg(run.pid, signal.SIGINT)
        output = run.communicate()[0]
    (kept,) = (project.root / "fuzz-findings").glob("worker_died_*/case.py")
    assert "op0(" in kept.read_text() and f"{kept.parent.name}: the worker died" in output
    assert run.returncode == pytest.ExitCode.INTERRUPTED


def test_a_mode_that_does_not_take_effect_stops_the_run(project):
    pinned = 'modes="inductor-v1", inductor_config={"enable_auto_functionalized_v2": True}'
    project.write(
        "cases/aimed.py", f'from harness import fuzz\nx = fuzz("(Tensor! x) -> ()", {pinned})'
    )
    result = project.run()
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["Fuzzing stopped, *v1 did not take effect*"])


@pytest.mark.parametrize("variable", ["TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"])
@pytest.mark.slow
def test_a_run_in_which_nothing_is_compiled_is_no_pass(project, monkeypatch, variable):
    monkeypatch.setenv(variable, "1")
    project.write("cases/any.py", "from harness import fuzz\nfour = fuzz(programs=4)")
    result = project.pytester.runpytest_subprocess()
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["Fuzzing stopped, since nothing could be judged: *"])
    result.stdout.no_fnmatch_line("*went through code generation*")


def test_only_programs_that_inductor_made_code_for_count_as_such(project):
    project.write("cases/aimed.py", TARGET.replace("BACKEND", '"eager"'))
    result = project.run("-rP")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["0 of them went through code generation*"])


def test_mistakes(project):
    with pytest.raises(DeclarationError, match="fuzz takes no tolerance="):
        fuzz(tolerance=1)
    with pytest.raises(DeclarationError, match="no mode runs Inductor"):
        fuzz(modes="aot_eager", inductor_config={"post_grad_custom_post_pass": print})
    project.run("--harness-fuzz=0").stderr.fnmatch_lines(["*takes seconds above 0*"])
    (project.root / "file").touch()
    result = project.run("--harness-fuzz=1", "--harness-fuzz-out=file/below")
    result.stderr.fnmatch_lines(["*Findings cannot be written to*"])


@pytest.mark.slow
def test_a_failure_that_needs_earlier_programs_is_kept_and_fails(project):
    stale = "SEEN = {}\n\ndef caching(graph, examples):\n    return SEEN.setdefault('any', graph)\n"
    project.write("cases/aimed.py", stale + TARGET.replace("BACKEND", "caching"))
    result = project.run()
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*did not happen again in a process of its own*"])
    assert list((project.root / "fuzz-findings/unconfirmed").glob("*.py"))


def test_only_production_modes_draw_later_calls_and_their_runners():
    statement = OpCall("(Tensor(a!) a) -> ()", (Expr("x0"),))
    program = Program((Input("x0", (4,)),), (statement,), ())

    def trials(**options):
        return [plan(fuzz(**options), program, random.Random(seed)) for seed in range(150)]

    assert not any(each.program.later for each in trials())
    drawn = trials(modes=["standard", "production"])
    assert {each.mode.runner for each in drawn} >= {
        "inductor",
        "stock",
        "restart",
        "export",
        "aoti",
    }
    assert {each.program.later for each in drawn} == {"", *LATER_CALLS}


def test_a_fault_in_a_later_call_is_found_and_keeps_that_call_when_shrunk():
    def loses_larger_writes(function):
        compiled, first = torch.compile(function, backend="aot_eager"), {}
        return lambda x: compiled(x if len(x) == first.setdefault("size", len(x)) else x.clone())

    target = fuzz(compile=loses_larger_writes, modes="v2-default")
    statement = OpCall("(Tensor(a!) a) -> ()", (Expr("x0"),))
    program = Program((Input("x0", (4,)),), (statement,), (), later="larger")

    def fails(program):
        return bool(ProgramTrial(target, program, target.modes[0]).outcome_here().findings)

    assert fails(program) and not fails(program.but(later="the same tensors"))
    assert shrink(program, fails).later == "larger"


@pytest.mark.parametrize("factor", [1, 2])
def test_a_fault_in_the_backward_pass_alone_is_found(factor):
    def scales(graph, _):
        return make_boxed_func(lambda *args: [x if x is None else x * factor for x in graph(*args)])

    backend = aot_autograd(fw_compiler=nop, bw_compiler=scales)
    target = fuzz(gradients=True, backend=backend, modes="static-v2-default")
    drawn = batch(programs(max_statements=1, overlapping=False, gradients=True), "seed")[:4]
    outcomes = [ProgramTrial(target, each, target.modes[0]).outcome_here() for each in drawn]
    assert any(each.findings for each in outcomes) == (factor != 1)
