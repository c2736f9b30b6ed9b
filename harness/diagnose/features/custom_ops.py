"""Features of a program that concern its custom ops."""

import itertools
import keyword

import torch

from harness._torch.ops.library import schema_of
from harness.compare.overlap import has_gaps, overlap
from harness.diagnose.tracing import Trace, is_part, read_and_written, shares


def op_writes_overlapping_arguments(trace: Trace) -> bool:
    return any(overlap(one, other) for one, other in trace.written_together())


def op_writes_overlapping_arguments_of_two_dtypes(trace: Trace) -> bool:
    return any(a.dtype != b.dtype and overlap(a, b) for a, b in trace.written_together())


def op_writes_an_offset_input_and_a_view(trace: Trace) -> bool:
    return any(
        one.storage_offset() and trace.is_input(one) and not trace.is_input(other)
        for one, other in trace.written_together()
    )


def op_writes_a_view_of_an_input(trace: Trace) -> bool:
    return any(True for _ in trace.views_written_by_ops())


def op_writes_a_later_part_of_an_input(trace: Trace) -> bool:
    return any(view.data_ptr() > whole.data_ptr() for view, whole in trace.views_written_by_ops())


def op_writes_a_view_of_an_offset_input(trace: Trace) -> bool:
    return any(whole.storage_offset() for _, whole in trace.views_written_by_ops())


def op_writes_through_a_dtype_view(trace: Trace) -> bool:
    return any(view.dtype != whole.dtype for view, whole in trace.views_written_by_ops())


def op_writes_a_reshaped_input_with_gaps(trace: Trace) -> bool:
    return any(
        has_gaps(whole) and view.dim() != whole.dim() and view.numel() == whole.numel()
        for view, whole in trace.views_written_by_ops()
    )


def op_writes_at_an_offset_computed_from_sizes(trace: Trace) -> bool:
    return any(_has_computed_offset(trace, tensor) for tensor in trace.op_writes)


def _has_computed_offset(trace: Trace, tensor: torch.Tensor) -> bool:
    """Whether with symbolic sizes its offset is more than a constant or one symbol."""
    if not tensor.storage_offset() or trace.is_input(tensor):
        return False
    views = [step for step in trace.steps if step.is_view and shares(tensor, step.read[0])]
    from_the_end = any(step.arguments.get("index", 0) < 0 or "split" in step.name for step in views)
    return from_the_end or len(views) > 1 or any(step.read[0].dim() > 2 for step in views)


def op_writes_part_of_a_temporary(trace: Trace) -> bool:
    return any(is_part(each) and not trace.is_input(each) for each in trace.computed_op_writes())


def op_writes_a_dtype_view_of_a_computed_value(trace: Trace) -> bool:
    viewed = [view.read[0] for view in trace.dtype_views()]
    return any(shares(written, *viewed) for written in trace.computed_op_writes())


def op_writes_part_of_a_temporary_through_view_dtype(trace: Trace) -> bool:
    viewed = [view.read[0] for _, view in trace.named("view") if "dtype" in view.arguments]
    return any(is_part(t) and not trace.holders(t) and shares(t, *viewed) for t in trace.op_writes)


def op_writes_a_clone_of_an_offset_input(trace: Trace) -> bool:
    return any(source.storage_offset() for source in trace.inputs_copied_for_ops())


def op_writes_a_copy_of_an_input_that_is_written_too(trace: Trace) -> bool:
    return any(map(trace.is_written, trace.inputs_copied_for_ops()))


def op_writes_an_input_that_was_filled_from_an_offset_one(trace: Trace) -> bool:
    return any(
        source.storage_offset() and trace.holders(source) and shares(target, *trace.op_writes)
        for _, source, target in trace.copies_into()
    )


def op_reads_a_clone_of_what_it_writes(trace: Trace) -> bool:
    pairs = read_and_written(trace.calls)
    return any(overlap(each, written) for read, written in pairs for each in trace.original(read))


def op_reads_what_it_writes_through_another_argument(trace: Trace) -> bool:
    return any(overlap(read, written) for read, written in read_and_written(trace.calls))


def op_reads_what_an_earlier_one_wrote(trace: Trace) -> bool:
    return any(
        overlap(read, written)
        for earlier, later in itertools.combinations(trace.calls, 2)
        for read, written in itertools.product(later.read, earlier.written)
    )


def scalar_input_is_read_before_an_op_writes_it(trace: Trace) -> bool:
    return any(
        not tensor.dim() and trace.holders(tensor) and shares(tensor, *later.written)
        for step, later in itertools.combinations(trace.steps, 2)
        if step.name and not step.is_view and not later.name
        for tensor in step.read
    )


def copy_of_what_an_op_wrote_is_returned(trace: Trace) -> bool:
    return any(
        trace.is_returned(copy) and trace.holders(source) and shares(source, written)
        for index, copy, source in trace.idle_copies()
        for step in trace.steps[:index]
        for written in step.written
        # These are the writes that Inductor does in place.
        if not step.name or step.name.startswith(("index_", "_foreach")) or is_part(written)
    )


def op_with_a_result_is_given_nothing_to_write(trace: Trace) -> bool:
    idle = (schema_of(step.op) for step in trace.calls if not step.written)
    return any(schema.mutated and not schema.returns_nothing for schema in idle)


def argument_is_named_by_a_python_keyword(trace: Trace) -> bool:
    return any(keyword.iskeyword(each.name) for listed in trace.signatures for each in listed)


def arguments_are_named_input_and_self(trace: Trace) -> bool:
    return any({"input", "self"} <= {each.name for each in listed} for listed in trace.signatures)


def argument_named_self_can_only_be_passed_by_name(trace: Trace) -> bool:
    return any(
        each.name == "self" and (each.keyword_only or each.has_default or earlier.has_default)
        for listed in trace.signatures
        for earlier, each in zip([*listed[:1], *listed], listed, strict=False)
    )
