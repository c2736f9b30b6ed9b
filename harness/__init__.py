"""Regression and golden-graph tests for PyTorch custom ops under `torch.compile`."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from harness.auditing.auditing import audit
    from harness.checking import check
    from harness.declare.cases import case
    from harness.declare.expectations import calls, compiles, counter, matches, no_copies, pieces
    from harness.declare.known_bugs import known_bug
    from harness.declare.ops import op
    from harness.errors import DeclarationError
    from harness.fuzzing.target import fuzz
    from harness.report import AuditReport, Blame, Failure, Report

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
    "AuditReport": "report",
    "Blame": "report",
    "DeclarationError": "errors",
    "Failure": "report",
    "Report": "report",
    "audit": "auditing.auditing",
    "calls": "declare.expectations",
    "case": "declare.cases",
    "check": "checking",
    "compiles": "declare.expectations",
    "counter": "declare.expectations",
    "fuzz": "fuzzing.target",
    "known_bug": "declare.known_bugs",
    "matches": "declare.expectations",
    "no_copies": "declare.expectations",
    "op": "declare.ops",
    "pieces": "declare.expectations",
}

if not TYPE_CHECKING:  # A visible __getattr__ would hide users' typos from their type checker.

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'harness' has no attribute {name!r}")
        try:
            with import_module("harness.heap").not_collecting():
                return getattr(import_module(f"harness.{_HOMES[name]}"), name)
        except (ImportError, AttributeError) as error:
            import_module("harness.moved").raise_if_moved(error)
            raise


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
