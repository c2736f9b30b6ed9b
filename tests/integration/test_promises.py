"""What was written for a release, or by one, keeps working. See tests/released/."""

import hashlib
import shutil
import sys
from pathlib import Path

import pytest

from harness.goldens.text import format_golden, parse_golden

RELEASED = Path(__file__).parents[1] / "released"
# Of each release's files, which are never rewritten.
DIGESTS = {"b989ef3": "8e70031f512882f2", "54a54ed": "51ba8ccc334c37e5"}
# The number of tests in its documented.py.
DOCUMENTED = {"b989ef3": 8, "54a54ed": 15}

each_release = pytest.mark.parametrize("release", DIGESTS)
slow_after_the_first = pytest.mark.parametrize(
    "release",
    [pytest.param(each, marks=[] if each == "b989ef3" else pytest.mark.slow) for each in DIGESTS],
)


@each_release
def test_a_releases_files_are_as_they_were(release):
    files = sorted((RELEASED / release).rglob("*.*"), key=Path.as_posix)
    texts = [
        each.read_text(encoding="utf-8") for each in files if each.suffix in (".py", ".golden")
    ]
    assert hashlib.sha256("".join(texts).encode()).hexdigest()[:16] == DIGESTS[release]


@each_release
def test_its_goldens_open_whole(release):
    texts = [each.read_text(encoding="utf-8") for each in (RELEASED / release).rglob("*.golden")]
    assert len(texts) > 10 and [format_golden(parse_golden(text)) for text in texts] == texts


@slow_after_the_first
def test_its_cases_pass_against_its_goldens(project, release):
    shutil.copytree(RELEASED / release, project.root, dirs_exist_ok=True)
    sample = "default and (static and v2 or dynamic and v1)"
    result = project.pytester.runpytest_subprocess("cases", "-k", sample)
    assert result.ret == pytest.ExitCode.OK and result.parseoutcomes()["passed"] > 20


@slow_after_the_first
def test_all_that_it_documents_still_works(project, release, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p no:randomly -p no:pytest-golden")
    shutil.copy(RELEASED / release / "documented.py", project.root)
    result = project.pytester.runpytest_subprocess("documented.py")
    result.assert_outcomes(passed=DOCUMENTED[release])


@pytest.mark.parametrize("release", [x for x in DIGESTS if (RELEASED / x / "watched.py").exists()])
def test_its_watched_program_passes_against_its_golden(project, release):
    shutil.copytree(RELEASED / release, project.root, dirs_exist_ok=True)
    command = [sys.executable, "-m", "harness", "watch", "--goldens", "watched.py"]
    assert project.pytester.run(*command).ret == 0
