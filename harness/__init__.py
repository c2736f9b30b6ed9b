"""Regression and golden-graph tests for PyTorch custom ops under `torch.compile`."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from harness.api.case import case
    from harness.api.check import check
    from harness.api.known_bug import known_bug
    from harness.api.op import op
    from harness.auditing.auditing import audit
    from harness.checks.calls import calls
    from harness.checks.compiles import compiles
    from harness.checks.no_copies import no_copies
    from harness.checks.passes import counter, matches
    from harness.checks.pieces import pieces
    from harness.fuzzing.target import fuzz
    from harness.model.errors import DeclarationError
    from harness.model.findings import Blame, Failure
    from harness.model.report import AuditReport, Report

__all__ = [
    "AuditReport",
    "Blame",
    "DeclarationError",
    "Failure",
    "Report",
    "audit",
    "calls",
    "case",
    "check",
    "compiles",
    "counter",
    "fuzz",
    "known_bug",
    "matches",
    "no_copies",
    "op",
    "pieces",
]

# Names load on first use, so that importing this package does not import torch.
_HOMES = {
    "AuditReport": "model.report",
    "Blame": "model.findings",
    "DeclarationError": "model.errors",
    "Failure": "model.findings",
    "Report": "model.report",
    "audit": "auditing.auditing",
    "calls": "checks.calls",
    "case": "api.case",
    "check": "api.check",
    "compiles": "checks.compiles",
    "counter": "checks.passes",
    "fuzz": "fuzzing.target",
    "known_bug": "api.known_bug",
    "matches": "checks.passes",
    "no_copies": "checks.no_copies",
    "op": "api.op",
    "pieces": "checks.pieces",
}

if not TYPE_CHECKING:  # A visible __getattr__ would hide users' typos from their type checker.

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'harness' has no attribute {name!r}")
        try:
            with import_module("harness.system.heap").not_collecting():
                return getattr(import_module(f"harness.{_HOMES[name]}"), name)
        except (ImportError, AttributeError) as error:
            import_module("harness._torch.moved").raise_if_moved(error)
            raise


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
