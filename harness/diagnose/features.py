"""What a program does, in the terms by which the catalogue knows torch's bugs."""

from __future__ import annotations

import itertools
import keyword
from collections.abc import Callable, Iterator

import torch

from harness._torch.ops.library import schema_of
from harness.compare.leaves import address
from harness.compare.overlap import has_gaps, overlap, repeats
from harness.diagnose.tracing import Trace


def _is_part(tensor: torch.Tensor) -> bool:
    return tensor.nbytes < tensor.untyped_storage().nbytes()


def _names(trace: Trace) -> Iterator[set[str]]:
    return ({each.name for each in schema_of(step.op).arguments} for step in trace.calls)


def _has_computed_offset(trace: Trace, tensor: torch.Tensor) -> bool:
    """Whether with symbolic sizes its offset is more than a constant or one symbol."""
    if not tensor.storage_offset() or any(each.is_set_to(tensor) for each in trace.inputs):
        return False
    views = [
        step for step in trace.steps if step.is_view and address(step.read[0]) == address(tensor)
    ]
    from_the_end = any(step.arguments.get("index", 0) < 0 or "split" in step.name for step in views)
    return from_the_end or len(views) > 1 or any(step.read[0].dim() > 2 for step in views)


FEATURES: dict[str, Callable[[Trace], bool]] = {
    "an op writes overlapping arguments": lambda trace: any(
        overlap(one, other)
        for step in trace.steps
        if not step.name
        for one, other in itertools.combinations(step.written, 2)
    ),
    "an op writes a view of an input": lambda trace: any(
        True for _ in trace.views_written_by_ops()
    ),
    "an op writes a later part of an input": lambda trace: any(
        view.data_ptr() > whole.data_ptr() for view, whole in trace.views_written_by_ops()
    ),
    "an op writes at an offset computed from sizes": lambda trace: any(
        _has_computed_offset(trace, tensor) for tensor in trace.op_writes
    ),
    "an op writes a view of an offset input": lambda trace: any(
        whole.storage_offset() > 0 for _, whole in trace.views_written_by_ops()
    ),
    "an op writes through a dtype view": lambda trace: any(
        view.dtype != whole.dtype for view, whole in trace.views_written_by_ops()
    ),
    # After a write, an input's new value is a temporary too.
    "an op writes part of a temporary": lambda trace: any(
        _is_part(tensor)
        and not any(each.is_set_to(tensor) for each in trace.inputs)
        and (
            not trace.holders(tensor)
            or any(address(tensor) in map(address, each.written) for each in trace.steps[:index])
        )
        for index, step in enumerate(trace.steps)
        if not step.name
        for tensor in step.written
    ),
    "an op writes a clone of an offset input": lambda trace: any(
        source.storage_offset() > 0 and bool(trace.holders(source))
        for tensor in trace.op_writes
        for source in trace.original(tensor)
    ),
    "an op reads a clone of what it writes": lambda trace: any(
        overlap(source, written)
        for step in trace.steps
        if not step.name
        for tensor, written in itertools.product(step.read, step.written)
        for source in trace.original(tensor)
    ),
    "an op reads what an earlier one wrote": lambda trace: any(
        overlap(tensor, written)
        for earlier, later in itertools.combinations(trace.steps, 2)
        if not (earlier.name or later.name)
        for tensor, written in itertools.product(later.read, earlier.written)
    ),
    "a copy of what an op wrote is returned": lambda trace: any(
        trace.is_returned(copy)
        and bool(trace.holders(source))
        and address(source) == address(written)
        for index, copy, source in trace.idle_copies()
        for step in trace.steps[:index]
        for written in step.written
        # These are the writes that Inductor does in place.
        if not step.name or step.name.startswith(("index_", "_foreach")) or _is_part(written)
    ),
    "two results are copies of one value": lambda trace: any(
        address(one) != address(other)
        and any(
            not trace.holders(source) or trace.is_written(source)
            for source in [one, *trace.original(one)]
            if address(source) in map(address, [other, *trace.original(other)])
        )
        for one, other in itertools.combinations(trace.outputs, 2)
    ),
    "an input plus zero is returned": lambda trace: any(
        trace.steps[index].name in ("add", "mul")
        and bool(trace.holders(source))
        and trace.is_returned(copy)
        for index, copy, source in trace.idle_copies()
    ),
    "an input plus zero is kept while the input is written": lambda trace: any(
        trace.steps[index].name in ("add", "mul")
        and bool(trace.holders(source))
        and trace.is_written(source, index)
        for index, _, source in trace.idle_copies()
    ),
    "an op reads what it writes through another argument": lambda trace: any(
        overlap(*pair)
        for step in trace.calls
        for pair in itertools.product(step.read, step.written)
    ),
    "an argument is named by a Python keyword": lambda trace: any(
        keyword.iskeyword(name) for names in _names(trace) for name in names
    ),
    "arguments are named input and self": lambda trace: any(
        {"input", "self"} <= names for names in _names(trace)
    ),
    "an argument named self can only be passed by name": lambda trace: any(
        each.name == "self" and (each.keyword_only or each.has_default or earlier.has_default)
        for step in trace.calls
        for arguments in [schema_of(step.op).arguments]
        for earlier, each in zip([*arguments[:1], *arguments], arguments, strict=False)
    ),
    "an op with a result is given nothing to write": lambda trace: any(
        bool(schema_of(step.op).mutated)
        and not schema_of(step.op).returns_nothing
        and not step.written
        for step in trace.calls
    ),
    "a write goes through as_strided of a view": lambda trace: any(
        trace.is_written(step.results[0], index)
        and any(
            each.is_view and address(each.read[0]) == address(step.read[0])
            for each in trace.steps
            if each is not step
        )
        for index, step in trace.named("as_strided")
    ),
    "a dtype view is updated by index": lambda trace: any(
        step.name.startswith("index_") and address(written) == address(view.results[0])
        for view in trace.dtype_views()
        for step in trace.steps
        for written in step.written
    ),
    "one tensor that is not contiguous is concatenated": lambda trace: any(
        len(step.read) == 1 and not step.read[0].is_contiguous() for _, step in trace.named("cat")
    ),
    "an op writes a dtype view of a computed value": lambda trace: any(
        address(written) == address(view.read[0])
        and (
            not trace.holders(written)
            or any(address(written) in map(address, each.written) for each in trace.steps[:index])
        )
        for view in trace.dtype_views()
        for index, step in enumerate(trace.steps)
        if not step.name
        for written in step.written
    ),
    "a built-in op writes part of a dtype view": lambda trace: any(
        address(written) == address(view.read[0]) and written.numel() < view.read[0].numel()
        for view in trace.dtype_views()
        for step in trace.steps
        if step.name
        for written in step.written
    ),
    "a scalar input is read before an op writes it": lambda trace: any(
        not tensor.dim()
        and bool(trace.holders(tensor))
        and address(tensor) in map(address, later.written)
        for step, later in itertools.combinations(trace.steps, 2)
        if step.name and not step.is_view and not later.name
        for tensor in step.read
    ),
    # A trace has no empty tensors, so for those any later write counts.
    "a write goes through overlapping windows": lambda trace: any(
        trace.is_written(step.results[0], index)
        if step.results
        else any(schema_of(each.op).mutated for each in trace.steps[index:])
        for index, step in enumerate(trace.steps)
        if step.name == "unfold" and step.arguments["step"] < step.arguments["size"]
    ),
    "an op writes a copy of an input that is written too": lambda trace: any(
        bool(trace.holders(source)) and trace.is_written(source)
        for tensor in trace.op_writes
        for source in trace.original(tensor)
    ),
    "an op writes a reshaped input with gaps": lambda trace: any(
        has_gaps(whole) and view.dim() != whole.dim() and view.numel() == whole.numel()
        for view, whole in trace.views_written_by_ops()
    ),
    "a result is updated by index through a transposed view": lambda trace: any(
        step.name.startswith("index_")
        and not written.is_contiguous()
        and trace.is_returned(written)
        and not trace.holders(written)
        for step in trace.steps
        for written in step.written
    ),
    "part of a temporary that is not contiguous is returned": lambda trace: any(
        _is_part(tensor)
        and not trace.holders(tensor)
        and tensor.dim() > 1
        and not tensor.is_contiguous()
        for tensor in trace.outputs
    ),
    "part of an input is overwritten from a moved copy of it": lambda trace: any(
        _is_part(written)
        and address(written) == address(moved.read[0])
        and trace.derives_from(source, moved.results[0])
        for _, moved in trace.named("roll", "flip")
        for step in trace.steps
        if step.name
        for source, written in itertools.product(step.read, step.written)
    ),
    "a tensor is updated by index from a copy of it": lambda trace: any(
        step.name.startswith("index_") and address(source) == address(written)
        for step in trace.steps
        for tensor, written in itertools.product(step.read, step.written)
        for source in trace.original(tensor)
    ),
    "an op writes part of a temporary through view(dtype)": lambda trace: any(
        "dtype" in view.arguments
        and _is_part(written)
        and not trace.holders(written)
        and address(written) == address(view.read[0])
        for _, view in trace.named("view")
        for written in trace.op_writes
    ),
    "an op writes an input that was filled from an offset one": lambda trace: any(
        source.storage_offset() > 0
        and bool(trace.holders(source))
        and address(step.written[0]) in map(address, trace.op_writes)
        for _, step in trace.named("copy_")
        for source in step.read
    ),
    "an op writes overlapping arguments of two dtypes": lambda trace: any(
        one.dtype != other.dtype and overlap(one, other)
        for step in trace.calls
        for one, other in itertools.combinations(step.written, 2)
    ),
    "the input of an index op is overwritten later": lambda trace: any(
        bool(trace.holders(step.read[0])) and trace.is_written(step.read[0], index)
        for index, step in trace.named("index_put", "index_add", "index_copy")
    ),
    "an op writes an offset input and a view": lambda trace: any(
        any(each.storage_offset() and each.is_set_to(one) for each in trace.inputs)
        and not any(each.is_set_to(other) for each in trace.inputs)
        for step in trace.calls
        for one, other in itertools.permutations(step.written, 2)
    ),
    "a slice with gaps, times one, is returned": lambda trace: any(
        trace.steps[index].name in ("add", "mul") and has_gaps(source) and trace.is_returned(copy)
        for index, copy, source in trace.idle_copies()
    ),
    "written inputs have two dtypes": lambda trace: any(
        one.dtype != other.dtype and overlap(one, other) for one, other in trace.written_siblings()
    ),
    "written inputs share a storage": lambda trace: any(
        not overlap(*pair) for pair in trace.written_siblings()
    ),
    "written inputs overlap": lambda trace: any(
        overlap(*pair) for pair in trace.written_siblings()
    ),
    "an input is written": lambda trace: any(map(trace.is_written, trace.inputs)),
    "a gradient needs an input that is written later": lambda trace: (
        any(each.requires_grad for each in trace.inputs)
        and any(
            bool(trace.holders(tensor)) and trace.is_written(tensor, index + 1)
            for index, step in enumerate(trace.steps)
            for tensor in step.read
        )
    ),
    "a write goes through an expanded view": lambda trace: any(map(repeats, trace.writes())),
    "an expanded tensor is updated by index": lambda trace: any(
        repeats(step.read[0])
        for _, step in trace.named("index_add", "index_copy", "index_put", "index_fill")
    ),
    "a foreach op reads a value computed from its target": lambda trace: any(
        trace.derives_from(source, target)
        for step in trace.steps
        if step.name.startswith("_foreach")
        for source, target in itertools.product(step.read, step.written)
    ),
    "a dtype view of an input is read before a write": lambda trace: any(
        tensor.dtype != whole.dtype and trace.is_written(whole, index + 1)
        for index, step in enumerate(trace.steps)
        if step.name and not step.is_view
        for tensor in step.read
        for whole in trace.holders(tensor)
    ),
    "an input is copied into another and then written": lambda trace: any(
        bool(trace.holders(step.written[0]) and trace.holders(source))
        and trace.is_written(source, index + 1)
        for index, step in trace.named("copy_")
        for source in step.read
    ),
    "a result is copied into an input and returned": lambda trace: any(
        bool(trace.holders(step.written[0])) and address(source) in map(address, trace.outputs)
        for _, step in trace.named("copy_")
        for source in step.read
    ),
    "a scatter's input is overwritten later": lambda trace: any(
        bool(trace.holders(step.read[0])) and overlap(step.read[0], written)
        for index, step in trace.named("_scatter")
        for later in trace.steps[index:]
        if address(step.results[0]) not in map(address, later.read)
        for written in later.written
    ),
    "as_strided reads a temporary with gaps": lambda trace: any(
        has_gaps(step.read[0]) and not trace.holders(step.read[0])
        for _, step in trace.named("as_strided", "as_strided_copy")
    ),
    "as_strided reads a written input with gaps": lambda trace: any(
        has_gaps(step.read[0])
        and bool(trace.holders(step.read[0]))
        and trace.is_written(step.read[0])
        for _, step in trace.named("as_strided", "as_strided_copy")
    ),
}
