"""`harness watch`: runs a program as it is, and reports on its compiled calls."""

import argparse
import os
import shlex
import shutil
import signal
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from harness.cli.supervising import supervising
from harness.goldens.updating import record_goldens
from harness.goldens.watch_goldens import golden_file
from harness.model.unchecked import POLICIES
from harness.model.watch_options import WatchOptions, number_or_all
from harness.reporting.data import report_data
from harness.reporting.report_files import why_unwritable, write_reports
from harness.reporting.watch_lines import sections
from harness.reporting.watched_run import WatchedRun, variables_for_children
from harness.results.baseline import Baseline, BaselineError
from harness.results.journal import Journal
from harness.system.files import unused_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    default, add = WatchOptions(), parser.add_argument
    add("--report", metavar="FILE", action="append", default=[], help="a .html, .json or .md file")
    text = "check only the first N calls of each graph, or all (default: 3, then 8, 16, 32...)"
    add("--calls", metavar="N", type=number_or_all, default=argparse.SUPPRESS, help=text)
    text = "and N later ones with new sizes, strides or aliasing (default: all)"
    add("--layouts", metavar="N", type=number_or_all, default=default.layouts, help=text)
    text = "the most that the checks may hold (default: %(default)s)"
    add("--memory", metavar="MIB", type=int, default=default.memory, help=text)
    add("--no-blame", action="store_true", help="give findings no stage and no reproducer")
    add("--repro", metavar="DIR", help="where reproducers go (default: a temporary folder)")
    add("--unchecked", choices=POLICIES, default="list", help="list it (default), or fail for it")
    text = "fail unless the functions whose qualified name fits this glob were checked"
    add("--require", metavar="PATTERN", action="append", default=[], help=text)
    add("--baseline", metavar="FILE", help="the findings that are accepted, and do not fail")
    add("--update-baseline", action="store_true", help="write this run's findings to that file")
    add("--goldens", action="store_true", help="compare the graphs with the program's golden")
    add("--update-goldens", action="store_true", help="record them")
    add("--name", help="the golden's name (default: the script's or the module's)")
    add("-v", "--verbose", action="store_true", help="cut no list short")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, with its arguments")
    add("program", nargs=argparse.REMAINDER, help="a script or a command, with its arguments")


def watch(arguments: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    command, name = _command(arguments, parser)
    name = arguments.name or name
    try:
        golden = golden_file(Path.cwd(), name)
    except ValueError as error:
        parser.error(f"--name: {error}")
    reports = [Path(each).absolute() for each in arguments.report]
    for problem in filter(None, map(why_unwritable, reports)):
        parser.error(f"--report {problem}")
    run = WatchedRun(
        arguments.unchecked == "fail",
        shlex.join(["harness", *sys.argv[1:]]),
        arguments.require,
        _baseline(arguments, parser),
    )
    reproducers = arguments.repro or unused_folder()
    baseline = str(Path(arguments.baseline).absolute()) if arguments.baseline else ""
    with (
        tempfile.TemporaryDirectory(prefix="harness-watch-", ignore_cleanup_errors=True) as folder,
        supervising(folder) as supervisor,
    ):
        journal = Journal.create(Path(folder))
        options = WatchOptions(
            folder,
            str(Path(reproducers).absolute()),
            getattr(arguments, "calls", WatchOptions.calls),
            arguments.layouts,
            arguments.memory,
            not arguments.no_blame,
            arguments.goldens or arguments.update_goldens,
            baseline,
            arguments.update_baseline,
            has_intervals="calls" not in arguments,
        )
        try:
            program = supervisor.start(command, os.environ | variables_for_children(options))
        except OSError as error:
            parser.error(f"cannot run {command[0]}: {error.strerror}")
        status = supervisor.wait(program)
        run.read(journal)
        run.ending = _ending(status)
        if options.goldens and not status:  # A program that has failed has not compiled all.
            tests = {*run.recordings, *(each.test for each in run.records)}
            update = run.judge_golden(name, tests, golden, arguments.update_goldens)
            run.accept(record_goldens([update] if update else []))
        if arguments.update_baseline:
            run.update_baseline(Path(baseline), is_whole=True)
        status = _report(run, reports, status or int(run.failed), arguments)
    if status < 0:  # The program was killed by this signal.
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return status


def _baseline(arguments: argparse.Namespace, parser: argparse.ArgumentParser) -> Baseline:
    if not arguments.baseline:
        if arguments.update_baseline:
            parser.error("--update-baseline needs --baseline FILE")
        return Baseline()
    try:
        return Baseline.read(Path(arguments.baseline), arguments.update_baseline)
    except BaselineError as error:
        parser.error(f"--baseline: {error}")


def _ending(status: int) -> str:
    if status < 0:
        return f"the program was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"the program ended with status {status}" if status else ""


def _command(
    arguments: argparse.Namespace, parser: argparse.ArgumentParser
) -> tuple[list[str], str]:
    """The command, and the name of its golden."""
    rest: list[str] = arguments.program
    if arguments.module:
        return [sys.executable, "-m", *arguments.module, *rest], arguments.module[0]
    rest = rest[rest[:1] == ["--"] :]
    if not rest:
        parser.error("name a script, a command, or with -m a module")
    is_command = not rest[0].endswith(".py") and shutil.which(rest[0])
    if not (is_command or Path(rest[0]).exists()):
        parser.error(f"there is no script or command {rest[0]!r}")
    script = Path(next((each for each in rest if each.endswith(".py")), rest[0])).absolute()
    name = (
        script.relative_to(Path.cwd()) if script.is_relative_to(Path.cwd()) else Path(script.name)
    )
    return rest if is_command else [sys.executable, *rest], name.as_posix()


def _report(
    run: WatchedRun, reports: Sequence[Path], status: int, arguments: argparse.Namespace
) -> int:
    """Standard output stays the program's alone. The verdict is the last line."""
    width, parts = shutil.get_terminal_size().columns, []
    for title, lines in sections(run, width, arguments.verbose):
        parts += [f" {title} ".center(width, "="), *lines]
    print(*parts[:-1], sep="\n", file=sys.stderr)
    if reports:
        data = report_data(run.cells(), arguments.update_goldens, status)
        written, errors = write_reports(reports, data | {"watch": run.summary()})
        print(*errors, *written, sep="\n", file=sys.stderr)
        status = status or int(bool(errors))
    print(parts[-1], file=sys.stderr)
    return status
