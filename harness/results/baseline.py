"""`Baseline`: a text file of the findings that a team has accepted for now, one on each line."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from harness.model.findings import Failure, Finding
from harness.system.files import write_atomically

_HEADING = "# Findings that torch-op-harness accepts. Lines that start with # are yours, and stay."
_OF_AUDIT, COMPILED = "audit of ", ", compiled in "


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


def audit_entries(op: str, failure: Failure) -> list[str]:
    """Names each finding once for each kind of variant, so that one in a new kind is new."""
    if any(each.at_fault in ("harness", "setup") for each in failure.findings):
        return []
    entries = []
    for each in failure.findings:
        inner = each.op if each.op and each.op not in op and not failure.use else ""
        reason = each.observed if each.at_fault == "case" else ""  # Why nothing was checked.
        what = " ".join(dict.fromkeys([each.kind, each.code, inner, each.subject, reason]))
        places = [f", with {word}" for word in each.variants] or [""]
        places = [f"{COMPILED}{failure.use.partition(', ')[2]}"] if failure.use else places
        entries += [" ".join(f"{of_audit(op)}{what.strip()}{place}".split()) for place in places]
    return entries


def of_audit(op: str) -> str:
    return f"{_OF_AUDIT}{op}: "


def is_of_audit(entry: str) -> bool:
    return entry.startswith(_OF_AUDIT)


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

    @classmethod
    def update(cls, file: Path, found: Iterable[str], is_kept: Callable[[str], bool]) -> set[str]:
        """Writes what was found, and the file's other entries that are to be kept."""
        old = cls.read(file, may_be_missing=True)  # A watch and an audit may share it.
        entries = {*found, *filter(is_kept, old.entries)}
        old.write(file, entries)
        return entries

    def write(self, file: Path, entries: Iterable[str]) -> None:
        """Writes these entries. The comments of one that has gone move to the end."""
        kept = sorted(set(entries))
        lines = [line for each in kept for line in (*self.entries.get(each, ()), each)]
        loose = [x for entry, above in self.entries.items() if entry not in kept for x in above]
        text = "\n".join([_HEADING, *lines, *loose, *self.last_comments])
        write_atomically(file, f"{text}\n".encode())
