"""torch's known bugs. catalogue.json is generated from cases/known_bugs by tools/catalogue.py."""

import fnmatch
import functools
import json
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.specifiers import SpecifierSet

from harness._torch.compiler.settings import torch_version
from harness.diagnose.features import FEATURES
from harness.diagnose.tracing import Trace
from harness.model.findings import Finding, paragraph
from harness.model.modes import Mode, matrix, select
from harness.runners import RUNNERS

FILE = Path(__file__).with_name("catalogue.json")


@dataclass(frozen=True)
class Occurrence:
    versions: str
    modes: str | list[str] | None
    kinds: list[str]

    def holds_in(self, modes: Sequence[Mode]) -> bool:
        is_of_version = torch_version() in SpecifierSet(self.versions)
        everything = [mode for runner in RUNNERS.values() for mode in runner.modes]
        return is_of_version and not {*modes}.isdisjoint(select(self.modes, matrix(), everything))


@dataclass(frozen=True)
class Entry:
    name: str
    title: str
    url: str
    workaround: str
    occurrences: list[Occurrence]
    # The marks. A failure must bear all that are given.
    stages: list[str]  # A pass or a pattern stands under its own name, or under a glob.
    features: list[str]
    code: str  # Of one of its findings.
    traced: str  # Part of Dynamo's graph.
    ops: list[str]  # Eager calls one of them,
    dtypes: list[str]  # with an operand of one of these,
    values: str  # and with one that holds `zeros`, `extremes` or `nonfinite`.
    about: str  # A regular expression for a finding's subject, or for what has changed.

    @property
    def has_pattern(self) -> bool:
        """Whether a program shows it before it has failed."""
        return bool(self.features or self.ops or self.traced)

    def is_in(self, trace: Callable[[], Trace]) -> bool:
        used = (trace().operands[each] for each in self.ops if each in trace().operands)
        has_op = not self.ops or any(
            (each & set(self.dtypes) or not self.dtypes) and self.values in ("", *each)
            for each in used
        )
        return has_op and all(FEATURES[name](trace()) for name in self.features)

    def __str__(self) -> str:
        lines = [self.url] if self.url else []
        headline = f"This looks like a known torch bug, {self.name}: {self.title}"
        return paragraph(headline, [*lines, f"workaround: {self.workaround}"])


@functools.cache
def entries() -> list[Entry]:
    return [
        Entry(**{**data, "occurrences": [Occurrence(**each) for each in data["occurrences"]]})
        for data in json.loads(FILE.read_text(encoding="utf-8"))
    ]


def look_up(
    modes: Sequence[Mode],
    stages: Collection[str],
    findings: Sequence[Finding],
    log: str,
    trace: Callable[[], Trace],
) -> list[Entry]:
    """The entries that a failure looks like.

    `stages` are the names of its stage, pass and pattern. A needless copy or a breach has "".
    """
    kinds = {_family(each.kind) for each in findings}
    return [
        entry
        for entry in entries()
        if any(fnmatch.filter(stages, each) for each in entry.stages or [""])
        and any(
            each.holds_in(modes) and kinds & set(map(_family, each.kinds))
            for each in entry.occurrences
        )
        and entry.code in ("", *(each.code for each in findings))
        and entry.traced in log
        and any(
            re.search(entry.about, x) for each in findings for x in (each.subject, *each.changed)
        )
        and entry.is_in(trace)
    ]


def _family(kind: str) -> str:
    """One kind for wrong values, since the program decides whether an argument shows them."""
    return "output" if kind == "mutation" else kind
