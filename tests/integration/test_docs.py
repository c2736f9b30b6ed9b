"""The examples in the README and the docs run."""

import re
from pathlib import Path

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


def test_the_examples_of_fuzzing(project):
    project.write(
        "test_fuzz_examples.py", "\n".join(blocks("docs/fuzzing.md", "python")), prelude=""
    )
    project.run().assert_outcomes(passed=2)
