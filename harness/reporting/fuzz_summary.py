"""The progress and the result of a fuzzing run, as text."""

from pathlib import Path

from harness.fuzzing.board import BUG, UNCONFIRMED, UNSHRUNK, Board
from harness.model.errors import display_path
from harness.model.findings import Finding
from harness.model.modes import FUZZ
from harness.model.report import count
from harness.results.fuzz_record import FuzzRecord
from harness.results.record import Record


def progress(board: Board) -> str:
    ran, seconds = board.tally()["ran"], board.elapsed()
    rate = 60 * ran / max(seconds, 1)
    return (
        f"{seconds:.0f} s: {count(ran, 'program')} ({rate:.0f} a minute), "
        f"{count(len(board.findings()), 'finding')}"
    )


def summary(board: Board, out: Path) -> list[str]:
    tally = board.tally()
    lines = [line for found in board.findings() for line in _lines_for(found)]
    lines.append(progress(board))
    lines.append(
        f"{tally['generated code']} of them went through code generation. {tally['failed']} "
        f"failed, of which {tally['repeats']} repeat a finding."
    )
    if tally["not judged"]:
        lines.append(f"In {tally['not judged']}, the mode did not take effect on the program.")
    if tally["only screened"]:
        lines.append(f"{tally['only screened']} failed only op by op, and not under torch.compile.")
    lines += _unexplained(board, out).values()
    if steered := tally["excluded"] + tally["moved"]:
        bugs = [(key.removeprefix(BUG), n) for key, n in tally.most_common() if key.startswith(BUG)]
        lines.append(
            f"Known bugs stood in the way of {steered} of the {tally['generated']} programs that "
            f"were generated: {tally['excluded']} ({tally['excluded'] / tally['generated']:.0%}) "
            f"were excluded, and {tally['moved']} ran in another mode."
        )
        lines.append("  " + ", ".join(f"{name} ({number})" for name, number in bugs))
    return lines


def save_unexplained(board: Board, out: Path, case: str) -> None:
    """Has the failures that became no finding reach the reports."""
    for code, line in _unexplained(board, out).items():
        found = Finding("crash", code, line, subject=case)
        board.journal.add(Record.of_finding(f"{case}, {code}", FUZZ, found))


def _unexplained(board: Board, out: Path) -> dict[str, str]:
    """Returns a line for each kind of failure that became no finding, by the tally's key."""
    tally = board.tally()
    kinds = {
        UNSHRUNK: "could not be shrunk before the run ended",
        UNCONFIRMED: "did not happen again in a process of its own",
    }
    return {
        key: f"{count(tally[key], 'failure')} {what}: see {display_path(out / key)}."
        for key, what in kinds.items()
        if tally[key]
    }


def _lines_for(found: FuzzRecord) -> list[str]:
    lines = [
        f"{display_path(Path(found.folder))}: {found.symptom}",
        f"  stage: {found.place}; modes: {found.where}; {count(found.statements, 'statement')}; "
        f"found after {found.seconds:.0f} s",
    ]
    lines += [f"  has: {', '.join(found.traits)}"] if found.traits else []
    lines += [f"  looks like: {', '.join(found.looks_like)}"] if found.looks_like else []
    return lines + ([f"  {found.reason}"] if found.reason else [])
