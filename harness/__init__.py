"""Regression and golden-graph tests for PyTorch custom ops under `torch.compile`."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from harness.api.case import case
    from harness.api.check import check
    from harness.api.known_bug import known_bug
    from harness.api.op import op
    from harness.auditing.auditing import audit
    from harness.checks.expectations import calls, compiles, counter, matches, no_copies, pieces
    from harness.fuzzing.target import fuzz
    from harness.model.errors import DeclarationError
    from harness.model.report import AuditReport, Blame, Failure, Report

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
    "Blame": "model.report",
    "DeclarationError": "model.errors",
    "Failure": "model.report",
    "Report": "model.report",
    "audit": "auditing.auditing",
    "calls": "checks.expectations",
    "case": "api.case",
    "check": "api.check",
    "compiles": "checks.expectations",
    "counter": "checks.expectations",
    "fuzz": "fuzzing.target",
    "known_bug": "api.known_bug",
    "matches": "checks.expectations",
    "no_copies": "checks.expectations",
    "op": "api.op",
    "pieces": "checks.expectations",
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
