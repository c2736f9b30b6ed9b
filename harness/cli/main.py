"""The arguments of the `harness` command."""

import argparse
import io
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from harness.cli import watch_command
from harness.cli.diff import TROUBLE, diff
from harness.cli.golden_commands import edit_goldens
from harness.goldens.migration import migrate
from harness.goldens.table import Version
from harness.system.heap import not_collecting


def _version(text: str) -> Version:
    if not (found := re.fullmatch(r"(\d+)\.(\d+)(\.\d+)?", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a torch version such as 2.11")
    return int(found[1]), int(found[2])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="harness", description="Tools of torch-op-harness.")
    commands = parser.add_subparsers(dest="command", required=True)
    watch_command.add_arguments(
        commands.add_parser(
            "watch",
            help="check a program's own torch.compile calls",
            description="Run a program as it is, and compare its compiled calls with eager.",
            epilog="Exits as the program does. With a finding, or no call checked, 0 becomes 1.",
        )
    )
    logs = commands.add_parser(
        "diff",
        help="compare two saved graph logs",
        description="Compare two saved outputs of TORCH_LOGS=post_grad_graphs or aot_graphs, "
        "or two files or folders of TORCH_TRACE.",
        epilog="Exits with 0 if the graphs are the same, 1 if they differ, and 2 on trouble.",
    )
    logs.add_argument("old", metavar="A", help="the earlier log; - for standard input")
    logs.add_argument("new", metavar="B", help="the later log")
    logs.add_argument("-v", "--verbose", action="store_true", help="print every diff whole")
    drop = commands.add_parser(
        "drop-versions",
        help="remove torch versions from goldens",
        description="Remove the graphs that only unsupported torch versions use.",
    )
    for side in ("before", "after"):
        drop.add_argument(
            f"--{side}", metavar="X.Y", type=_version, help=f"drop the versions {side} this one"
        )
    move = commands.add_parser(
        "migrate",
        help="move goldens to the newest format",
        description="Rewrite goldens of format 1 in format 2, with all their versions and devices.",
    )
    for command in (drop, move):
        command.add_argument(
            "paths",
            metavar="PATH",
            nargs="*",
            type=Path,
            help="goldens, Python files with inline ones, or folders (default: goldens and cases)",
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if arguments.command == "watch":
            return watch_command.watch(arguments, parser)
        if arguments.command == "diff":
            with not_collecting():
                return diff(arguments.old, arguments.new, arguments.verbose)
        if arguments.command == "migrate":
            return edit_goldens(arguments.command, arguments.paths, migrate)
        oldest, newest = arguments.before, arguments.after
        if not (oldest or newest):
            parser.error("drop-versions needs --before or --after")
        if oldest and newest and oldest > newest:
            parser.error("--before is later than --after, so no version would be left")
        return edit_goldens(
            arguments.command, arguments.paths, lambda each: each.keep_versions(oldest, newest)
        )
    except MemoryError:
        print(f"harness {arguments.command}: it ran out of memory", file=sys.stderr)
        return TROUBLE
    except BrokenPipeError:  # As under `| head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return TROUBLE
