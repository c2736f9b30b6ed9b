"""What is decided about a failure does not depend on its words."""

import dataclasses
import json

import pytest

from harness.compare.elements import VALUES
from harness.goldens.judging import LOST_EDIT, MISSING
from harness.model.findings import BUG_IS_GONE, NO_CXX_COMPILER, Blame, Failure, Finding, Writes
from harness.model.modes import matrix
from harness.model.report import Report
from harness.reporting.causes import group_cells
from harness.results.record import Record

WRONG = Finding("mutation", VALUES, "`x` differs", ["x[0]"], subject="x")


def told(*findings):
    failures = [Failure.of([each], mode) for each, mode in zip(findings, matrix(), strict=False)]
    return Report(list(map(str, matrix()))).explanations(failures)


def test_one_fault_in_other_words_is_told_once():
    assert len(told(WRONG, dataclasses.replace(WRONG, headline="other", details=[]))) == 1


@pytest.mark.parametrize(
    "change", [{"subject": "y"}, {"code": "a"}, {"observed": "2"}, {"call": 1}]
)
def test_two_faults_in_the_same_words_are_both_told(change):
    assert len(told(WRONG, dataclasses.replace(WRONG, **change))) == 2


@pytest.mark.parametrize(
    ("finding", "severity", "title"),
    [
        (Finding("contract", "a", "?", at_fault="op", op="a::b"), "wrong", "a::b breaks its"),
        (Finding("crash", NO_CXX_COMPILER, "?", at_fault="setup"), "wrong", "there is no C++"),
        (Finding("expectation", "calls", "?", subject="calls(a, 1)"), "expectation", "calls(a, 1)"),
        (Finding("expectation", BUG_IS_GONE, "?", observed="why"), "fixed", "a known bug is gone"),
        (Finding("golden", LOST_EDIT, "?"), "cost", "lost fusion"),
        (Finding("golden", MISSING, "?"), "change", "no golden is recorded"),
    ],
)
def test_a_cause_needs_no_message(finding, severity, title):
    record = Record("case", str(matrix()[0]), [Failure.of([finding], matrix()[0])])
    (group,) = group_cells([dataclasses.replace(record, outcome=finding.kind)])
    assert group.severity == severity and group.title.startswith(title)


@pytest.mark.parametrize(
    ("at_fault", "mode", "is_verdict"),
    [
        ("compiler", "a", True),
        ("op", "eager", True),
        ("case", "eager", False),
        ("setup", "a", False),
    ],
)
def test_who_is_at_fault_decides_the_mode(at_fault, mode, is_verdict):
    finding = dataclasses.replace(WRONG, at_fault=at_fault)
    assert (Failure.of([finding], "a").mode, finding.is_verdict) == (mode, is_verdict)


def test_a_failure_survives_json():
    finding = dataclasses.replace(WRONG, writes=Writes("x", "float32", 1, 0, 1, *"1101"))
    failure = dataclasses.replace(Failure.of([finding], "a"), blame=Blame("pass", "b", ("c",)))
    again = Failure.from_dict(json.loads(json.dumps(dataclasses.asdict(failure))))
    assert again.identity == failure.identity and again.findings[0].writes == finding.writes
