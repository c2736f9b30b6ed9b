"""The catalogue of torch's bugs, against the cases that it is made from."""

import dataclasses
import zlib

import catalogue
import pytest

from harness.api.case import REGISTRY
from harness.api.check import judge_cell


def test_the_page_and_the_data_are_not_stale():
    for path, text in catalogue.generated().items():
        assert path.read_text(encoding="utf-8") == text, "Run ./nox -s catalogue"


def marked_if_slow(module):
    """Together they take minutes, so CI runs a third, chosen by name."""
    is_slow = any(bug.modes in ("aoti", "restart-default") for bug in module.BUGS)
    is_slow |= bool(zlib.crc32(module.__name__.encode()) % 3)
    return pytest.param(module, id=module.__name__, marks=[pytest.mark.slow] * is_slow)


@pytest.mark.parametrize("module", list(map(marked_if_slow, catalogue.modules())))
def test_without_its_mark_a_bug_still_fails_and_looks_like_itself(module):
    (spec,) = next(case.specs for case in vars(module)[REGISTRY] if case.target is module.bug)
    marked = [modes for bug, modes in spec.known_bugs if bug.device != "cuda"]
    if not marked:
        pytest.skip("This torch does not have the bug.")
    mode = marked[0][-1]
    unmarked = dataclasses.replace(spec, known_bugs=[])
    result = judge_cell(unmarked.cells(module.bug, "bug")[mode], None)
    text = "\n".join(map(str, result.failures))
    assert f"This looks like a known torch bug, {module.__name__}:" in text, (text, result.notes)
    assert text.count("This looks like") <= 2, text
