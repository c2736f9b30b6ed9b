"""Keeps the harness's own exceptions from the watched program, and fails the run with them."""

from collections.abc import Iterator
from contextlib import contextmanager

from harness.model.modes import WATCH
from harness.model.raising import InternalError, internal_finding
from harness.results.journal import Journal
from harness.results.record import Record


@contextmanager
def reporting_internal_errors(journal: Journal) -> Iterator[None]:
    try:
        yield
    except (Exception, InternalError) as error:
        journal.add(Record.of_finding("the harness", WATCH, internal_finding(error)))
