"""Checks entries of torch's own op_db and module_db under Inductor, to count false alarms.

    python bench/torch_databases.py [--every N] [--part K/N] [NAME ...]

It takes every Nth entry, and of each the sample with the most elements, in float32 and bfloat16.
"""

import argparse
import collections
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves

from harness import check

DTYPES = torch.float32, torch.bfloat16


def size(values):
    return sum(each.numel() for each in tree_leaves(values) if isinstance(each, torch.Tensor))


def largest(samples, values_of):
    sizes = [size(values_of(each)) for each in samples]
    return sizes.index(max(sizes))


def op_case(entry, dtype):
    if dtype not in entry.supported_dtypes("cpu"):
        return None
    trains = entry.supports_autograd and dtype in entry.supported_backward_dtypes("cpu")
    trains &= dtype.is_floating_point

    def samples():
        return list(entry.sample_inputs("cpu", dtype, requires_grad=trains, set_seed=False))

    index = largest(samples(), lambda each: (each.input, each.args, each.kwargs))

    def inputs():
        sample = samples()[index]
        return sample.input, sample.args, sample.kwargs

    return (lambda first, args, kwargs: entry.op(first, *args, **kwargs)), inputs


def module_case(entry, dtype):
    def samples():
        return entry.module_inputs_func(entry, "cpu", dtype, requires_grad=True, training=True)

    index = largest(samples(), lambda each: each.forward_input.args)
    made = samples()[index].constructor_input
    module = entry.module_cls(*made.args, **made.kwargs).to(dtype)

    def inputs():
        given = samples()[index].forward_input
        return given.args, given.kwargs

    return (lambda args, kwargs: module(*args, **kwargs)), inputs


def outcome(make, entry, dtype):
    try:
        torch.manual_seed(0)
        if (case := make(entry, dtype)) is None:
            return "not supported", ""
    except Exception as error:
        return "not supported", repr(error)[:100]
    report = check(*case, modes="inductor-static-v2-default", blame=False)
    findings = [each for failure in report.failures for each in failure.findings]
    if any(not each.is_verdict or each.code == "graph_break" for each in findings):
        return "not one graph, or eager raises", str(report).partition("\n")[0]
    if findings:
        return "FAILED", str(report)
    return ("passed, with something unchecked", str(report)) if report.unchecked else ("passed", "")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--every", type=int, default=4)
    parser.add_argument("--part", default="1/1")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    entries = [(op_case, each, each.full_name) for each in op_db]
    entries += [(module_case, each, each.name) for each in module_db]
    part, parts = map(int, arguments.part.split("/"))
    chosen = [each for each in entries if each[2] in arguments.names]
    counts = collections.Counter()
    for make, entry, name in chosen or entries[:: arguments.every][part - 1 :: parts]:
        for dtype in DTYPES:
            word, text = outcome(make, entry, dtype)
            counts[word] += 1
            print(f"{name} {dtype}: {word}. {text}", flush=True)
    print(dict(counts))
