"""A watch in the test's own process, and what it has seen."""

import contextlib

import torch

from harness.model.watch_options import WatchOptions
from harness.reporting.watch_lines import sections
from harness.reporting.watched_run import WatchedRun
from harness.results.journal import Journal
from harness.watching.start import Watch


def watcher(tmp_path):
    @contextlib.contextmanager
    def watching(blame=False, has_problems=False, required=(), **options):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        journal = Journal.create(folder)
        options.setdefault("has_intervals", "calls" not in options)
        options = WatchOptions(str(folder), str(folder), blame=blame, **options)
        run, watch = WatchedRun(required=required), Watch(options, records_process=False)
        torch.compiler.reset()
        watch.begin()
        try:
            yield run
        finally:
            watch.end()
            torch.compiler.reset()
        run.read(journal)
        assert has_problems or not run.problems, text(run)

    return watching


def failures(run):
    return [failure for record in run.records for failure in record.failures]


def kinds(run):
    return [each.kind for each in failures(run)]


def gaps(run):
    return [each.code for _, each in run.unchecked]


def text(run):
    return "\n".join(line for _, lines in sections(run, 200, True) for line in lines)


def assert_clean(run, backward=0):
    assert not run.failed and not run.unchecked, text(run)
    assert run.summary()["backward_passes_checked"] == backward
