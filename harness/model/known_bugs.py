"""A failure that a case expects."""

from dataclasses import dataclass

from packaging.specifiers import SpecifierSet

from harness.model.findings import Finding
from harness.model.modes import Selector


@dataclass(frozen=True)
class KnownBug:
    reason: str
    kinds: tuple[str, ...]
    modes: Selector | None
    versions: SpecifierSet
    match: str  # The user's own test of the message.
    device: str | None = None
    strict: bool = True  # Whether the cell fails if the bug does not show.

    def covers(self, finding: Finding) -> bool:
        return finding.kind in self.kinds and self.match in str(finding)
