"""Short audits, for tests of one check."""

import ctypes
import itertools
from unittest import mock

import torch

from harness import audit, op

ONE = "aot_eager-static-v2-default"
ALL, _numbers = object(), itertools.count()
VARIANTS = (
    *("transposed", "strided", "padded", "offset", "pieces", "channels_last"),
    *("sizes", "inner_sizes", "empty", "ranks", "dtypes", "optional", "autocast"),
)


def matrix():
    return (torch.randn(3, 4),)


def audited(target, inputs=matrix, modes=ONE, only=VARIANTS, **options):
    """An audit in one mode, with `only` these variants. Both save seconds."""
    from harness.auditing.variant_audit import VariantAudit

    undeclared = VariantAudit._undeclared

    def chosen(audit, args):
        return [each for each in undeclared(audit, args) if only is ALL or each.word in only]

    with mock.patch.object(VariantAudit, "_undeclared", chosen):
        return audit(target, inputs=inputs, modes=modes, **{"blame": False, **options})


def in_eager(target, inputs=matrix, only=(), **options):
    return audited(target, inputs, "eager", only, **options)


def like(x, *others):
    return x.new_empty(x.shape)


def reduced(x, *others):
    return x.new_empty(x.shape[:-1])


def made(kernel, fake=like, schema="(Tensor x) -> Tensor"):
    return op(f"variant{next(_numbers)}{schema}", fake=fake)(kernel)


def raw(tensor, elements, dtype=torch.float32, start=0):
    """The memory from a tensor's address on, as a kernel in C sees it."""
    size = dtype.itemsize
    memory = (ctypes.c_char * (elements * size)).from_address(tensor.data_ptr() + start * size)
    return torch.frombuffer(memory, dtype=dtype)


def faults(report):
    assert not report.ok, report
    return "\n".join(failure.message for failure in report.failures)


def codes(report):
    return {each.code for failure in report.failures for each in failure.findings}


def gaps(report):
    return "\n".join(map(str, report.unchecked))


def flat(tensor):
    """The memory that a kernel which assumes contiguous float32 works on."""
    return raw(tensor, tensor.numel())
