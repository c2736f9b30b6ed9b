"""Regression and golden-graph tests for PyTorch custom ops under `torch.compile`."""

from importlib import import_module
from typing import TYPE_CHECKING

from harness.system.namesakes import SharedPath

__path__ = SharedPath(__path__)

if TYPE_CHECKING:
    from harness.api.case import case as case
    from harness.api.check import check as check
    from harness.api.known_bug import known_bug as known_bug
    from harness.api.op import op as op
    from harness.auditing.one_op import audit as audit
    from harness.checks.expectations.compiles import compiles as compiles
    from harness.checks.expectations.graph_calls import calls as calls
    from harness.checks.expectations.graph_calls import pieces as pieces
    from harness.checks.expectations.no_copies import no_copies as no_copies
    from harness.checks.expectations.pass_counts import counter as counter
    from harness.checks.expectations.pass_counts import matches as matches
    from harness.fuzzing.fuzz_target import fuzz as fuzz
    from harness.model.errors import DeclarationError as DeclarationError
    from harness.model.findings import Blame as Blame
    from harness.model.findings import Failure as Failure
    from harness.model.report import AuditReport as AuditReport
    from harness.model.report import Report as Report
    from harness.model.unchecked import Unchecked as Unchecked

# Names load on first use, so that importing this package does not import torch.
_HOMES = {
    **{name: f"api.{name}" for name in ("case", "check", "known_bug", "op")},
    **{name: f"checks.expectations.{name}" for name in ("compiles", "no_copies")},
    **dict.fromkeys(["calls", "pieces"], "checks.expectations.graph_calls"),
    **dict.fromkeys(["counter", "matches"], "checks.expectations.pass_counts"),
    **dict.fromkeys(["Blame", "Failure"], "model.findings"),
    **dict.fromkeys(["AuditReport", "Report"], "model.report"),
    "DeclarationError": "model.errors",
    "Unchecked": "model.unchecked",
    "audit": "auditing.one_op",
    "fuzz": "fuzzing.fuzz_target",
}

if not TYPE_CHECKING:  # A visible __getattr__ would hide users' typos from their type checker.
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'harness' has no attribute {name!r}")
        try:
            with import_module("harness.system.heap").not_collecting():
                return getattr(import_module(f"harness.{_HOMES[name]}"), name)
        except (ImportError, AttributeError) as error:
            import_module("harness.model.moved_names").raise_if_moved(error)
            raise


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
