"""Features of a program that has a backward pass."""

import itertools

from harness.compare.overlap import has_gaps, overlaps_itself, repeats
from harness.diagnose.tracing import Trace, shares


def _is_training(trace: Trace) -> bool:
    return any(each.requires_grad for each in trace.inputs)


def gradient_needs_an_input_that_is_written_later(trace: Trace) -> bool:
    return _is_training(trace) and any(
        trace.is_overwritten_input(tensor, index + 1)
        for index, step in enumerate(trace.steps)
        for tensor in step.read
        if not step.is_view
    )


def overlapping_windows_that_require_grad_are_returned(trace: Trace) -> bool:
    return any(x.requires_grad and not repeats(x) and overlaps_itself(x) for x in trace.outputs)


def view_of_a_written_input_with_gaps_is_returned_in_training(trace: Trace) -> bool:
    written = (each for each in trace.inputs if has_gaps(each) and trace.is_written(each))
    return _is_training(trace) and any(map(trace.is_returned, written))


def input_that_an_op_wrote_is_read_in_training(trace: Trace) -> bool:
    written = [each for each in trace.op_writes if trace.holders(each)]
    read = (each for step in trace.steps if step.name and not step.is_view for each in step.read)
    return _is_training(trace) and any(shares(each, *written) for each in read)


def piece_of_a_written_input_is_returned_in_training(trace: Trace) -> bool:
    wholes = (step.read[0] for _, step in trace.named("split", "split_with_sizes", "unbind"))
    return _is_training(trace) and any(
        trace.is_overwritten_input(each) and trace.is_returned(each) for each in wholes
    )


def results_of_two_calls_of_one_op_are_returned_in_training(trace: Trace) -> bool:
    returned = [step.op for step in trace.calls if any(map(trace.is_returned, step.results))]
    return _is_training(trace) and any(a is b for a, b in itertools.combinations(returned, 2))
