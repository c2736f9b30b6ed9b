"""The journal gives back what was added, or says that it is not whole."""

import pytest

from harness.model.findings import Finding
from harness.results.journal import Journal
from harness.results.record import Record


def test_the_last_of_a_key_stands_and_another_process_sees_it(tmp_path):
    reader, writer = Journal.create(tmp_path), Journal(tmp_path)
    record = Record.of_finding("naïve\n\udc80", "watch", Finding("crash", "code", "a headline"))
    writer.add(record)
    assert reader.records(Record) == [record]
    record.reason = "later"
    writer.add(record)
    assert reader.records(Record) == reader.problems("watch") == [record] and reader.is_whole()


@pytest.mark.parametrize("lines", ['["topic", "ke', '["topic", "ke["topic", "key", 1]\n'])
def test_a_line_that_was_cut_short_is_a_loss(tmp_path, lines):
    journal = Journal.create(tmp_path)
    journal.note("topic", "first", 0)
    journal.add_lines(lines)
    assert journal.notes("topic") == {"first": 0}
    assert [each.findings[0].code for each in journal.problems("audit")] == ["lost_results"]


def test_a_folder_that_has_been_cleared_is_a_loss(tmp_path):
    journal = Journal.create(tmp_path)
    for file in list(tmp_path.iterdir()):
        file.unlink()
    journal.note("topic", "key", 0)
    assert not journal.is_whole() and not list(tmp_path.iterdir())
