"""What was written for a release, or by one, keeps working. See tests/released/."""

import hashlib
import shutil
from pathlib import Path

import pytest

from harness.goldens.text import format_golden, parse_golden

RELEASED = Path(__file__).parents[1] / "released"
# Of each release's files, which are never rewritten.
DIGESTS = {"b989ef3": "8e70031f512882f2"}

pytestmark = pytest.mark.parametrize("release", DIGESTS)


def test_a_releases_files_are_as_they_were(release):
    files = sorted((RELEASED / release).rglob("*.*"), key=Path.as_posix)
    texts = [
        each.read_text(encoding="utf-8") for each in files if each.suffix in (".py", ".golden")
    ]
    assert hashlib.sha256("".join(texts).encode()).hexdigest()[:16] == DIGESTS[release]


def test_its_goldens_open_whole(release):
    texts = [each.read_text(encoding="utf-8") for each in (RELEASED / release).rglob("*.golden")]
    assert len(texts) > 10 and [format_golden(parse_golden(text)) for text in texts] == texts


def test_its_cases_pass_against_its_goldens(project, release):
    shutil.copytree(RELEASED / release, project.root, dirs_exist_ok=True)
    sample = "default and (static and v2 or dynamic and v1)"
    result = project.pytester.runpytest_subprocess("cases", "-k", sample)
    assert result.ret == pytest.ExitCode.OK and result.parseoutcomes()["passed"] > 20


def test_all_that_it_documents_still_works(project, release, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p no:randomly -p no:pytest-golden")
    shutil.copy(RELEASED / release / "documented.py", project.root)
    project.pytester.runpytest_subprocess("documented.py").assert_outcomes(passed=8)
