"""What must stay the same while a failing program is made smaller."""

import re

from harness.model.findings import Finding
from harness.results.fuzz_record import Symptom

_FAMILIES = {"output": "wrong values", "mutation": "wrong values"}


def symptom_of(finding: Finding) -> Symptom:
    if finding.kind != "crash":
        return Symptom(_FAMILIES.get(finding.kind, f"wrong {finding.kind}"))
    words = re.sub(r"\S*[\d=]\S*|[(\[].*", " ", finding.observed).split()
    return Symptom("crash", " ".join(words)[:80])
