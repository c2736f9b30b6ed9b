"""Features of a program that concern its later calls, its state and its settings."""

import itertools

import torch

from harness._torch.ops.definitions import has_backward_formula
from harness.compare.overlap import overlap
from harness.diagnose.tracing import Trace, shares


def float_argument_changes(trace: Trace) -> bool:
    return any(each != trace.floats[0] for each in trace.floats)


def written_inputs_overlap_only_in_a_later_call(trace: Trace) -> bool:
    were_apart = not any(itertools.starmap(shares, itertools.combinations(trace.first_inputs, 2)))
    pairs = itertools.permutations(trace.inputs, 2)
    return were_apart and any(overlap(one, other) and trace.is_written(one) for one, other in pairs)


def input_of_one_element_is_written(trace: Trace) -> bool:
    return any(each.numel() == 1 and trace.is_written(each) for each in trace.inputs)


def constant_is_written(trace: Trace) -> bool:
    return any(map(trace.is_written, trace.constants))


def op_has_a_backward_formula(trace: Trace) -> bool:
    return any(has_backward_formula(step.op) for step in trace.calls)


def draws_under_a_memory_budget(trace: Trace) -> bool:
    draws = any(torch.Tag.nondeterministic_seeded in step.op.tags for step in trace.steps)
    return draws and "activation_memory_budget" in trace.configs["functorch"]


def tensor_is_resized(trace: Trace) -> bool:
    return bool(trace.starting("resize_"))
