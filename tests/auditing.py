"""Short audits, for tests of one check."""

import ctypes
from unittest import mock

import torch

from harness import audit

ONE = "aot_eager-static-v2-default"
VARIANTS = (
    *("transposed", "strided", "padded", "offset", "pieces", "channels_last"),
    *("sizes", "inner_sizes", "empty", "ranks", "dtypes", "optional", "autocast"),
)


def matrix():
    return (torch.randn(3, 4),)


def audited(target, inputs=matrix, modes=ONE, only=VARIANTS, eager_only=False, **options):
    """An audit in one mode, with `only` these variants. Both save seconds."""
    from harness.auditing.auditing import Auditor
    from harness.auditing.eager_audit import EagerAudit

    trials, compiles = EagerAudit._undeclared, Auditor._compile

    def chosen(eager, args):
        return [each for each in trials(eager, args) if each.word in only]

    with (
        mock.patch.object(EagerAudit, "_undeclared", chosen),
        mock.patch.object(Auditor, "_compile", lambda *args: eager_only or compiles(*args)),
    ):
        return audit(target, inputs=inputs, modes=modes, **{"blame": False, **options})


def in_eager(target, inputs=matrix, only=(), **options):
    return audited(target, inputs, only=only, eager_only=True, **options)


def faults(report):
    assert not report.ok, report
    return "\n".join(failure.message for failure in report.failures)


def codes(report):
    return {each.code for failure in report.failures for each in failure.findings}


def gaps(report):
    return "\n".join(map(str, report.unchecked))


def flat(tensor):
    """The memory that a kernel which assumes contiguous float32 works on."""
    floats = (ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr())
    return torch.frombuffer(floats, dtype=torch.float32)
