"""Features of a program that concern its views, copies and built-in ops."""

import itertools

from harness._torch.ops.library import schema_of
from harness.compare.overlap import has_gaps, overlap, repeats
from harness.diagnose.tracing import Trace, is_part, read_and_written, shares


def input_is_written(trace: Trace) -> bool:
    return any(map(trace.is_written, trace.inputs))


def written_inputs_overlap(trace: Trace) -> bool:
    return any(overlap(one, other) for one, other in trace.written_siblings())


def written_inputs_share_a_storage(trace: Trace) -> bool:
    return any(not overlap(one, other) for one, other in trace.written_siblings())


def written_inputs_have_two_dtypes(trace: Trace) -> bool:
    return any(a.dtype != b.dtype and overlap(a, b) for a, b in trace.written_siblings())


def two_results_are_copies_of_one_value(trace: Trace) -> bool:
    return any(
        not trace.holders(source) or trace.is_written(source)
        for one, other in itertools.combinations(trace.outputs, 2)
        for source in [one, *trace.original(one)]
        if not shares(one, other) and shares(source, other, *trace.original(other))
    )


def input_plus_zero_is_returned(trace: Trace) -> bool:
    copies = trace.idle_copies("add", "mul")
    return any(trace.holders(source) and trace.is_returned(copy) for _, copy, source in copies)


def input_plus_zero_is_kept_while_the_input_is_written(trace: Trace) -> bool:
    copies = trace.idle_copies("add", "mul")
    return any(trace.is_overwritten_input(source, index) for index, _, source in copies)


def slice_with_gaps_times_one_is_returned(trace: Trace) -> bool:
    copies = trace.idle_copies("add", "mul")
    return any(has_gaps(source) and trace.is_returned(copy) for _, copy, source in copies)


def input_is_copied_into_another_and_then_written(trace: Trace) -> bool:
    copies = [each for each in trace.copies_into() if trace.holders(each[2])]
    return any(trace.is_overwritten_input(source, index + 1) for index, source, _ in copies)


def result_is_copied_into_an_input_and_returned(trace: Trace) -> bool:
    return any(trace.holders(to) and trace.is_returned(of) for _, of, to in trace.copies_into())


def part_of_an_input_is_overwritten_from_a_moved_copy_of_it(trace: Trace) -> bool:
    return any(
        is_part(to) and shares(to, moved.read[0]) and trace.derives_from(read, moved.results[0])
        for _, moved in trace.named("roll", "flip")
        for read, to in read_and_written(step for step in trace.steps if step.name)
    )


def one_tensor_that_is_not_contiguous_is_concatenated(trace: Trace) -> bool:
    return any(len(s.read) == 1 and not s.read[0].is_contiguous() for _, s in trace.named("cat"))


def part_of_a_temporary_that_is_not_contiguous_is_returned(trace: Trace) -> bool:
    parts = (each for each in trace.outputs if is_part(each) and not trace.holders(each))
    made = (each for step in trace.steps if not step.is_view for each in step.results)
    permuted = [each for each in made if not each.is_contiguous()]
    return any(not x.is_contiguous() and (x.dim() > 1 or shares(x, *permuted)) for x in parts)


def write_goes_through_an_expanded_view(trace: Trace) -> bool:
    return any(map(repeats, trace.writes()))


def write_goes_through_overlapping_windows(trace: Trace) -> bool:
    # A trace has no empty tensors, so for those any later write counts.
    return any(
        trace.is_written(step.results[0], index)
        if step.results
        else any(schema_of(each.op).mutated for each in trace.steps[index:])
        for index, step in enumerate(trace.steps)
        if step.name == "unfold" and step.arguments["step"] < step.arguments["size"]
    )


def write_goes_through_as_strided_of_a_view(trace: Trace) -> bool:
    return any(
        trace.is_written(step.results[0], index) and shares(step.read[0], other.read[0])
        for index, step in trace.named("as_strided")
        for other in trace.steps
        if other.is_view and other is not step
    )


def as_strided_reads_a_temporary_with_gaps(trace: Trace) -> bool:
    read = (step.read[0] for _, step in trace.named("as_strided", "as_strided_copy"))
    return any(has_gaps(each) and not trace.holders(each) for each in read)


def as_strided_reads_a_written_input_with_gaps(trace: Trace) -> bool:
    read = (step.read[0] for _, step in trace.named("as_strided", "as_strided_copy"))
    return any(has_gaps(each) and trace.is_overwritten_input(each) for each in read)


def builtin_op_writes_part_of_a_dtype_view(trace: Trace) -> bool:
    written = [each for step in trace.steps if step.name for each in step.written]
    viewed = [view.read[0] for view in trace.dtype_views()]
    return any(shares(w, whole) and w.numel() < whole.numel() for whole in viewed for w in written)


def dtype_view_of_an_input_is_read_before_a_write(trace: Trace) -> bool:
    return any(
        tensor.dtype != whole.dtype and trace.is_written(whole, index + 1)
        for index, step in enumerate(trace.steps)
        if step.name and not step.is_view
        for tensor in step.read
        for whole in trace.holders(tensor)
    )


def dtype_view_is_updated_by_index(trace: Trace) -> bool:
    written = [each for step in trace.starting("index_") for each in step.written]
    return any(shares(view.results[0], *written) for view in trace.dtype_views())


def result_is_updated_by_index_through_a_transposed_view(trace: Trace) -> bool:
    written = (t for step in trace.starting("index_") for t in step.written if not trace.holders(t))
    return any(not each.is_contiguous() and trace.is_returned(each) for each in written)


def tensor_is_updated_by_index_from_a_copy_of_it(trace: Trace) -> bool:
    pairs = read_and_written(trace.starting("index_"))
    return any(shares(written, *trace.original(read)) for read, written in pairs)


def expanded_tensor_is_updated_by_index(trace: Trace) -> bool:
    updates = trace.named("index_add", "index_copy", "index_put", "index_fill")
    return any(repeats(step.read[0]) for _, step in updates)


def input_of_an_index_op_is_overwritten_later(trace: Trace) -> bool:
    updates = trace.named("index_put", "index_add", "index_copy")
    return any(trace.is_overwritten_input(step.read[0], index) for index, step in updates)


def scatter_input_is_overwritten_later(trace: Trace) -> bool:
    return any(
        trace.holders(step.read[0]) and overlap(step.read[0], written)
        for index, step in trace.named("_scatter")
        for later in trace.steps[index:]
        if not shares(step.results[0], *later.read)
        for written in later.written
    )


def foreach_op_reads_a_value_computed_from_its_target(trace: Trace) -> bool:
    return any(trace.derives_from(*pair) for pair in read_and_written(trace.starting("_foreach")))


def index_op_on_a_temporary_with_gaps_is_returned(trace: Trace) -> bool:
    return any(
        has_gaps(step.read[0]) and not trace.holders(step.read[0]) and trace.is_returned(result)
        for _, step in trace.named("index_put", "index_add", "index_copy")
        for result in step.results
    )


def scatter_reads_a_written_input_with_gaps(trace: Trace) -> bool:
    read = (step.read[0] for _, step in trace.named("_scatter"))
    return any(has_gaps(each) and trace.is_overwritten_input(each) for each in read)


def copy_of_a_view_of_a_copy_of_an_input_is_returned(trace: Trace) -> bool:
    return any(
        trace.is_returned(copy) and any(map(trace.holders, trace.original(source)))
        for _, copy, source in trace.idle_copies()
    )
