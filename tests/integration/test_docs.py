"""The examples in the README and the docs run."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import torch_op_harness_plugin
from harness.api.options import CaseOptions

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)


def test_the_readmes_example_and_its_golden(project):
    project.write("cases/views.py", blocks("README.md", "python")[0], prelude="")
    project.run("--update-goldens").assert_outcomes(passed=16)
    page = (ROOT / "docs/goldens.md").read_text(encoding="utf-8")
    sample = re.search(r"(?m)^== post_grad: static-v2\n(.+\n)+", page)[0]
    assert sample in project.goldens()["views/two_views.golden"].decode()


def test_the_inline_example(project):
    start = blocks("README.md", "python")[0].partition("@case")[0]
    source = project.write("cases/views.py", blocks("docs/goldens.md", "python")[0], prelude=start)
    project.run("--update-goldens").assert_outcomes(passed=2)
    assert "views.sine_pair(as_strided_" in source.read_text()


def test_the_examples_of_cases(project):
    project.write("cases/examples.py", "\n".join(blocks("docs/cases.md", "python")), prelude="")
    result = project.run("--update-goldens", "-k", "static and default")
    result.assert_outcomes(passed=11, xfailed=1)


def test_the_examples_of_production(project):
    project.write("cases/ships.py", "\n".join(blocks("docs/production.md", "python")), prelude="")
    result = project.run("--update-goldens", "--harness-modes=export-static,own-v2-default")
    result.assert_outcomes(passed=1, failed=1, deselected=26)
    result.stdout.fnmatch_lines(["*`output` differs*on call 2"])


def test_the_example_of_an_audit(project):
    example = blocks("docs/audit.md", "python")[0]
    quick = example.replace(
        "torch.randn(3, 4)))", 'torch.randn(3, 4)), modes="aot_eager-static-v2")'
    )
    project.write("test_audit_example.py", quick, prelude="")
    project.run().assert_outcomes(passed=1)


def test_the_page_for_pass_authors(project):
    project.write("cases/fuse.py", "\n".join(blocks("docs/passes.md", "python")), prelude="")
    project.run("--update-goldens").assert_outcomes(passed=10)
    project.edit("cases/fuse.py", 'modes="inductor-v2"', 'modes="inductor"')
    result = project.run("-k", "add_then_relu and static and v1 and default")
    result.assert_outcomes(failed=1)
    page = (ROOT / "docs/passes.md").read_text(encoding="utf-8")
    assert re.search(r"(?m)^\[expectation\].*\n.*", page)[0] in result.stdout.str()


@pytest.mark.slow
def test_the_examples_of_fuzzing(project):
    project.write(
        "test_fuzz_examples.py", "\n".join(blocks("docs/fuzzing.md", "python")), prelude=""
    )
    project.run().assert_outcomes(passed=2)


def test_the_example_of_a_watch(project):
    project.write("serve.py", blocks("docs/watch.md", "python")[0], prelude="")
    command = [sys.executable, "-m", "harness", "watch", "serve.py"]
    done = subprocess.run(command, cwd=project.root, capture_output=True, text=True)
    page = (ROOT / "docs/watch.md").read_text(encoding="utf-8")
    assert done.returncode == 1 and re.search(r"(?m)^\[output\].*\n.*\n.*", page)[0] in done.stderr


def test_the_example_of_ranks(project):
    project.write("cases/parallel.py", blocks("docs/ranks.md", "python")[0], prelude="")
    project.run("--update-goldens", "-k", "default").assert_outcomes(passed=1)


def pytest_commands(page):
    lines = blocks(page, "sh")[0].splitlines()
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("pytest")]
    return [[word for word in each[1:] if word not in ("-n", "auto")] for each in commands]


def test_the_commands_for_ci_and_for_an_upgrade(project):
    source = "double = case(inputs=vector, modes=[ONE, 'export-static'])(lambda x: x * 2)"
    project.write("cases/plain.py", source)
    assert [project.run(*each).ret for each in pytest_commands("docs/ci.md")] == [0, 0]
    assert "the run passed" in (project.root / "harness.md").read_text()
    project.edit("cases/plain.py", "x * 2", "x.clone() * 2")
    assert [project.run(*each).ret for each in pytest_commands("docs/upgrading.md")] == [1, 0]
    assert "new copy" in (project.root / "report.html").read_text()


def test_the_reference_has_every_option_and_flag():
    page = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    flags = [f"--harness-{usage.split()[0]}" for usage in torch_op_harness_plugin._FLAGS]
    assert [x for x in (*CaseOptions.__annotations__, *flags) if f"`{x}" not in page] == []


def test_every_link_leads_to_a_page_and_a_heading():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8")) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", x).replace(" ", "-").lower() for x in headings]
            assert anchor in anchors, (page, file, anchor)


def test_the_example_of_a_variant(monkeypatch):
    import harness.variants

    monkeypatch.setattr(harness.variants, "VARIANT_KINDS", {})
    exec(blocks("docs/development.md", "python")[-1], {})
    assert list(harness.variants.VARIANT_KINDS) == ["negated"]
