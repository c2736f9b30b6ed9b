"""A failure in a deep model comes out as a few lines that can be posted."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import deep_model
import pytest
import torch
from planting import bumped, loses_writes, vector
from watching import failures, text, watcher

from harness import check

pytestmark = pytest.mark.usefixtures("shrinking")
INDUCTOR = "inductor-static-v2-default"


def run_alone(source, folder):
    (folder / "script.py").write_text(source)
    command = [sys.executable, "-I", "script.py"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def assert_holds_nothing_private(blame, model):
    files = list(Path(blame.minimal).parent.iterdir())
    assert sorted(each.name for each in files) == ["case.py", "minimal.py", "report.md"]
    weights = {f"{x:.6f}"[:-1] for each in model.parameters() for x in each.flatten()[:50].tolist()}
    for source in (each.read_text() for each in files):
        assert not any(word in source for word in (*weights, *map(str, deep_model.TOKENS)))
        assert str(Path(__file__).parents[1]) not in source and sys.prefix not in source
    assert not re.search(r"torch\.(tensor|load)\(|sys\.path", Path(blame.minimal).read_text())


@pytest.mark.slow
def test_a_wrong_pattern_in_the_middle_of_a_model(tmp_path, project):
    model, config = deep_model.Model(), {"post_grad_custom_post_pass": deep_model.PATTERNS.apply}
    report = check(model, deep_model.tokens, modes=INDUCTOR, inductor_config=config)
    (failure,) = report.failures
    assert (failure.blame.stage, failure.blame.module) == ("pass", "layers.6"), report
    assert "Of its patterns, `searched` does that." in failure.message
    assert re.search(r"def fn\(\w+\):\n +return \w+\.erf\(\)\n", failure.message), report
    assert_holds_nothing_private(failure.blame, model)

    script = Path(failure.blame.minimal)
    assert len(script.read_text().splitlines()) <= 60
    assert run_alone(script.read_text().replace("tanh", "erf"), tmp_path).returncode == 0

    said = script.with_name("report.md").read_text()
    errors = dict(re.findall(r"\| (eager|compiled) \| (\S+) \|", said))
    assert float(errors["eager"]) < 1e-6 and float(errors["compiled"]) > 1e-2
    assert torch.__version__ in said and "your post-grad pass" in said and "def fn(" in said

    (project.root / "cases").mkdir()
    shutil.copy(script.with_name("case.py"), project.root / "cases" / "found.py")
    result = project.run()
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*[[]output[]] `output` differs*"])


@pytest.mark.slow
@pytest.mark.parametrize("is_over_budget", [False, True])
def test_a_watch_keeps_a_pass_that_picks_its_node_by_position(tmp_path, is_over_budget):
    model = deep_model.Model()
    if is_over_budget:
        model.embed = torch.nn.Embedding(1 << 20, 12).requires_grad_(False)
        model.layers[4].down = deep_model.Packed()
    options = {"post_grad_custom_post_pass": deep_model.ScalesOneNorm(5)}
    with watcher(tmp_path)(blame=True, memory=64 if is_over_budget else 1024) as run:
        torch.compile(model, options=options)(*deep_model.tokens())
    (failure,) = failures(run)
    blame = failure.blame
    assert (blame.stage, blame.culprit, blame.module) == ("pass", "ScalesOneNorm", "layers.5"), (
        text(run)
    )
    assert "for _ in range(6):" in failure.message
    assert "ScalesOneNorm(index=5)" in Path(blame.minimal).read_text()
    assert_holds_nothing_private(blame, model)
    assert ("The whole could not be run again" in failure.message) == is_over_budget
    assert bool(blame.reproducer) != is_over_budget


def test_a_small_case_has_both_scripts(tmp_path):
    report = check(bumped, vector, backend=loses_writes, modes="static-v2-default")
    blame = report.failures[0].blame
    assert blame.reproducer and blame.minimal and blame.minimal != blame.reproducer, report
    done = run_alone(Path(blame.minimal).read_text(), tmp_path)
    assert done.returncode and "AssertionError" in done.stderr


def test_a_bad_limit_is_named(monkeypatch):
    monkeypatch.setenv("TORCH_OP_HARNESS_SHRINK_SECONDS", "a minute")
    with pytest.raises(Exception, match="SHRINK_SECONDS takes a whole number of seconds"):
        check(bumped, vector, backend=loses_writes, modes="static-v2-default")
