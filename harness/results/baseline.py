"""`Baseline`: a text file of the findings that a team has accepted for now, one on each line."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from harness.model.findings import Finding
from harness.system.files import write_atomically

_HEADING = "# Findings that torch-op-harness accepts. Lines that start with # are yours, and stay."


class BaselineError(Exception):
    pass


def entry_of(function: str, finding: Finding) -> str:
    """Names the finding by what stays the same when lines move, or the data change."""
    if finding.kind == "contract":  # It shows in whichever function calls the op first.
        text = f"{finding.op}: contract, {finding.code} {finding.subject}"
    elif finding.module:
        what = "gradient" if finding.kind == "gradient" else "values"
        text = f"{function}: {what} in {finding.module}"
    elif finding.code == "guards":
        text = f"{function}: dropped guard {finding.observed}"
    else:
        check = "" if finding.code in ("values", "rounding", "bias", "stretch") else finding.code
        text = f"{function}: {finding.kind}, {check} {finding.subject}"
    return " ".join(text.split()).removesuffix(",")


@dataclass
class Baseline:
    entries: dict[str, list[str]] = field(default_factory=dict)  # Each with the comments above it.
    last_comments: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, file: Path, may_be_missing: bool = False) -> Baseline:
        if may_be_missing and not file.exists():
            return cls()
        try:
            lines = file.read_text("utf-8-sig").splitlines()
        except FileNotFoundError:
            raise BaselineError(
                f"{file} does not exist. An update of the baseline writes it"
            ) from None
        except (OSError, UnicodeError) as error:
            raise BaselineError(f"{file} cannot be read as UTF-8 text: {error}") from None
        baseline, comments = cls(), []
        for number, line in enumerate((" ".join(each.split()) for each in lines), 1):
            if line.startswith("#"):
                comments += [lines[number - 1].strip()] if line != _HEADING else []
            elif ": " in line:
                baseline.entries.setdefault(line, []).extend(comments)
                comments = []
            elif line:
                raise BaselineError(f"{file}:{number} is neither a finding nor a comment: {line}")
        baseline.last_comments = comments
        return baseline

    def write(self, file: Path, entries: Iterable[str]) -> None:
        """Writes these entries. The comments of one that has gone move to the end."""
        kept = sorted(set(entries))
        lines = [line for each in kept for line in (*self.entries.get(each, ()), each)]
        loose = [x for entry, above in self.entries.items() if entry not in kept for x in above]
        text = "\n".join([_HEADING, *lines, *loose, *self.last_comments])
        write_atomically(file, f"{text}\n".encode())
