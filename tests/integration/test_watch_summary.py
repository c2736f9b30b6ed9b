"""The summary of a watch says what was checked, and `--require` and `--baseline` act on that."""

import codecs

import pytest
import torch
from planting import planted
from test_watch_commands import PLAIN, report
from test_watch_commands import watch as command
from watching import failures, kinds, text, watcher

from harness.results.baseline import Baseline, BaselineError


@pytest.fixture
def watch(tmp_path):
    (tmp_path / "watches").mkdir()
    return watcher(tmp_path / "watches")


class Model(torch.nn.Module):
    def forward(self, x):
        x = x.sin().cos().tan()
        torch._dynamo.graph_break()
        return x.repeat(self.times).exp().log()


def sample(x):
    return x.argmax()


def serve(times):
    model = Model()
    model.times = times
    torch.compile(model, backend="eager")(torch.ones(4))
    torch.compile(sample, backend="eager")(torch.ones(4))


def test_it_names_the_functions_largest_first(watch):
    with watch() as run:
        serve(1)
    rows = [(x["name"], x["ops"], x["checked"]) for x in run.summary()["functions"]]
    assert rows == [("Model.forward", 3, True), ("Model.forward", 3, True), ("sample", 1, True)]
    assert text(run).endswith("did what eager does, in Model.forward and sample.")


def test_its_last_line_claims_nothing_of_what_was_left_out(watch):
    with watch(memory=1) as run:
        serve(1 << 16)
    last = text(run).splitlines()[-1]
    assert last.startswith("Not checked: a part of Model.forward, with 43% of all ops. ")
    assert not run.failed


@pytest.mark.parametrize(
    ("times", "pattern", "said"),
    [
        (1, "Model.forward", ""),
        (1, "test_watch_summary.M*", ""),
        (1 << 16, "sample", ""),
        (1 << 16, "*.forward", "a graph that fits it was not checked"),
        (1, "odel.forward", "seen: test_watch_summary.Model.forward"),
    ],
)
def test_a_required_function(watch, times, pattern, said):
    with watch(memory=1, required=["sam*", pattern]) as run:
        serve(times)
    assert run.failed == bool(said) and said in text(run)
    assert ("did what eager does" in text(run)) != bool(said)


def test_one_whose_compile_raised_is_left_out(watch):
    with watch(required=["sample"]) as run:
        torch.compile(sample, backend="eager")(torch.ones(4))
        with torch._dynamo.config.patch(suppress_errors=True):
            torch.compile(sample, backend=lambda *_: 1 / 0)(torch.ones(4))
    assert run.failed and "Its compile raised" in text(run)


def two(x):
    first, second = x + 1, x * 2
    return first, second


def test_a_baseline_hides_no_new_finding_in_the_same_graph(watch, tmp_path):
    (file := tmp_path / "baseline").write_text("test_watch_summary.two: output, first\n")
    backend = planted(lambda args, outputs: [outputs[0] + 1, outputs[1] + (args[0] > 1)])
    for values, found in (([1.0], []), ([1.0, 2.0], ["output"])):
        with watch(baseline=str(file)) as run:
            for each in values:
                torch.compile(two, backend=backend)(torch.tensor([each]))
        assert kinds(run) == found and len(run.accepted) == 1
        assert "did what eager does" not in text(run)
    assert [each.subject for each in failures(run)[0].findings] == ["second"]


def test_a_baseline_keeps_its_comments_however_it_was_saved(tmp_path):
    lines = ["# Why:  see the tracker.", "b: output, x", "", "# Soon.", "  a: output,  y "]
    (file := tmp_path / "baseline").write_bytes(codecs.BOM_UTF8 + "\r\n".join(lines).encode())
    assert list(Baseline.read(file).entries) == ["b: output, x", "a: output, y"]
    Baseline.read(file).write(file, ["c: output, z", "b: output, x"])
    assert file.read_text().splitlines()[1:] == [*lines[:2], "c: output, z", "# Soon."]


@pytest.mark.parametrize(
    ("contents", "said"),
    [(b"a: b\n<<<<<<< HEAD\n", "baseline:2 is neither"), ("a: b".encode("utf-16"), "as UTF-8")],
)
def test_a_damaged_baseline_is_refused(tmp_path, contents, said):
    (file := tmp_path / "baseline").write_bytes(contents)
    with pytest.raises(BaselineError, match=said):
        Baseline.read(file)


@pytest.mark.slow
def test_a_team_turns_the_watch_on_before_all_is_mended(project):
    project.write(
        "main.py", "run(wrong if sys.argv[1:] else 'eager'); sys.exit(len(sys.argv) > 2)", PLAIN
    )
    flags, file = ["--baseline=known.txt", "--report=r.json"], project.root / "known.txt"
    assert "does not exist" in command(project, *flags, "main.py").stderr
    cut = command(project, *flags, "--update-baseline", "main.py", "wrong", "and fails")
    assert "cut short: the program ended with status 1" in cut.stderr and not file.exists()
    assert command(project, *flags, "--update-baseline", "main.py", "wrong").returncode == 0
    assert file.read_text().splitlines()[1:] == ["__main__.double: output, output[0]"]
    assert command(project, *flags, "main.py", "wrong").returncode == 0
    assert len(report(project)["watch"]["accepted"]) == 1
    mended = command(project, *flags, "main.py")
    assert not mended.returncode and "no longer show in this run:\n  __main__.dou" in mended.stderr


def test_a_process_that_ends_in_a_check_is_no_sign_of_a_pass(project):
    source = """
        run()
        if not os.fork():
            torch.compile(torch.sin, backend=lambda *_: lambda x: os._exit(0))(torch.ones(1))
        os.wait()
    """
    project.write("main.py", source, PLAIN)
    done = command(project, "--require=double", "main.py")
    assert done.returncode == 1 and "is required" not in done.stderr
    assert "cut short: a process ended during a check" in done.stderr.splitlines()[-1]


@pytest.mark.slow
def test_both_under_pytest(project):
    project.write("test_it.py", "def test_wrong(): run(wrong)", PLAIN)
    flags = ["--harness-watch-require=double", "--harness-baseline=known.txt"]
    assert project.run(*flags, "--harness-update-baseline").ret == 0
    assert project.run(*flags).ret == 0
    assert project.run(*flags, "--harness-watch-require=triple").ret == 1
    assert project.run(flags[1]).ret == pytest.ExitCode.USAGE_ERROR
