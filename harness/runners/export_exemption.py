"""The differences from eager that an exported program has by design."""

from harness.compare.comparison import FLAG
from harness.compare.snapshot import Call
from harness.model.findings import Finding
from harness.model.unchecked import Unchecked


def export_exemption(finding: Finding, eager: Call, compiled: Call) -> Unchecked | None:
    """Returns the entry that takes the finding's place, if the difference is by design."""
    path, why = finding.subject, ""
    if path not in eager.outputs:
        is_python = not (eager.after.view(path) and compiled.after.view(path))
        if finding.code == "moved" or (is_python and finding.kind == "mutation"):
            why = "runs no Python"
    elif finding.code in ("strides", FLAG):
        why = "lays out its results as it likes"
    elif finding.code == "sharing":
        expected, actual = (_sharing_with(path, each) for each in (eager, compiled))
        if actual < expected and actual <= eager.outputs:
            why = "may return a copy for a view"
    if not why:
        return None
    return Unchecked("notion", f"An exported program {why}: {finding.headline}.", subject=path)


def _sharing_with(path: str, call: Call) -> set[str]:
    own = call.after.view(path)
    return {name for name, each in call.after.views.items() if own and each.storage == own.storage}
