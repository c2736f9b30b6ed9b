"""The Markdown report fits GitHub's limit, and keeps users' text as text."""

import re

from harness.model.findings import Failure, Finding
from harness.model.modes import matrix
from harness.model.unchecked import Unchecked
from harness.reporting.data import report_data
from harness.reporting.markdown import render
from harness.results.record import Record

MODE = matrix()[0]


def rendered(*findings, case="case"):
    cells = [
        Record(f"{case}{at}", str(MODE), [Failure.of([each], MODE)], outcome=each.kind)
        for at, each in enumerate(findings)
    ]
    cells[0].unchecked = [Unchecked("all_nan", "?")]
    return render(report_data(cells, False, 1))


def test_the_worst_cause_is_first_and_kept_when_the_rest_do_not_fit():
    details = ["ü" * 300] * 99
    lesser = (Finding("expectation", "a", "?", details, subject=str(n)) for n in range(500))
    text = rendered(*lesser, Finding("mutation", "values", "`cache` differs"))
    assert len(text.encode()) < 65_536 and "lesser causes did not fit" in text
    assert text.index("### 1. wrong") < text.index("`cache` differs") < text.index("### 2. expec")
    assert "- results that are all NaN: 1 cell\n  - ` " in text[-200:]


def test_users_text_stays_inside_code():
    evil = "@everyone <img src=x> [a](b) ` ``\n```\n# evil"
    text = rendered(Finding("expectation", "a", evil, subject=evil), case=evil)
    no_blocks = re.sub(r"(?ms)^(`{3,})\w+\n.*?^\1$", "", text)
    outside = re.sub(r"(?<!`)(`+)(?!`).+?(?<!`)\1(?!`)", "", no_blocks)
    assert "@everyone" in text and not re.search(r"@|<img|\[a\]|evil|`", outside)
