"""Finds a kernel through which uninitialised memory reaches the results of a case."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from harness._torch.ops.dispatching import Dispatched, tensors_in
from harness._torch.ops.library import Op
from harness.checks.contracts import rules
from harness.compare.snapshot import unstable_bytes
from harness.engine.cell import Cell
from harness.engine.play import Observation
from harness.graphs.canonical import display_op_name
from harness.model.findings import Finding
from harness.subjects.eager_cell import play_with_garbage

_GARBAGE = 0x41
_REMEDY = (
    "Write every element before it is read or returned. A sum or an atomic add starts from "
    "torch.zeros, not torch.empty."
)


@dataclass
class _KernelCall:
    """The bytes of one call's tensors, with one row for each element."""

    op: Op
    given: list[torch.Tensor]
    left: list[torch.Tensor]  # Its results, and the arguments that it writes.


@dataclass
class _KernelLog:
    """Keeps the calls of kernels that the case itself makes. `edit` may change what one leaves."""

    edit: Callable[[int, list[torch.Tensor]], None] | None = None
    calls: list[_KernelCall] = field(default_factory=list)
    _is_inside: bool = False

    def __call__(self, call: Dispatched) -> Any:
        if self._is_inside or not call.facts.is_kernel:
            return call.run(call.args, call.kwargs)
        given, self._is_inside = [] if self.edit else list(map(_rows, call.tensors)), True
        try:
            result = call.run(call.args, call.kwargs)
        finally:
            self._is_inside = False
        left = [*tensors_in(result), *call.written]
        if self.edit:
            self.edit(len(self.calls), left)
        self.calls.append(_KernelCall(call.op, given, [] if self.edit else [*map(_rows, left)]))
        return result


def garbage_breaches(cell: Cell) -> Iterator[Finding]:
    """Puts each kernel's garbage alone into a clean run, and sees how far it gets."""
    clean, again, dirty = _KernelLog(), _KernelLog(), _KernelLog()
    reference = play_with_garbage(cell, 0, around=clean)
    play_with_garbage(cell, 0, reference, again)
    play_with_garbage(cell, _GARBAGE, reference, dirty)
    unwritten: dict[Op, dict[int, list[torch.Tensor]]] = {}
    computed: dict[Op, dict[int, list[torch.Tensor]]] = {}
    calls = zip(clean.calls, again.calls, dirty.calls, strict=False)
    for index, (one, twin, other) in enumerate(calls):
        if [x.shape for x in one.given + one.left] != [x.shape for x in other.given + other.left]:
            break
        if not all(map(torch.equal, one.left, twin.left)):
            break  # From here on, a difference between runs is no evidence.
        # What a kernel makes of padding that it was given is padding too.
        pairs = zip(one.given, other.given, strict=True)
        if not all(first.equal(second) or _is_raw(second).all() for first, second in pairs):
            continue
        masks = [
            (first != second).any(1) for first, second in zip(one.left, other.left, strict=True)
        ]
        # Where zeros give zeros, it has only carried padding of its own along.
        sides = zip(masks, one.left, other.left, strict=True)
        mixed = [mask & ~_is_raw(second) & (first != 0).any(1) for mask, first, second in sides]
        for found, chosen in ((unwritten, masks), (computed, mixed)):
            if any(each.any() for each in chosen):
                found.setdefault(one.op, {})[index] = chosen
    for op, masks_by_call in unwritten.items():
        name = display_op_name(op.name())
        what = ""
        if op in computed and (reached := _reached(cell, reference, dirty, computed[op])):
            what = f"computes `{next(iter(reached))}` from memory that it never wrote"
        else:
            reached = _reached(cell, reference, dirty, masks_by_call)
            if whole := [path for path, is_whole in reached.items() if is_whole]:
                what = f"leaves memory unwritten, on which all of `{whole[0]}` depends"
        if what:
            evidence = ["In eager, that result changes with what torch.empty's memory holds."]
            headline = f"{name} {what}"
            yield Finding("contract", rules.GARBAGE, headline, evidence, _REMEDY, "op", op=name)


def _reached(
    cell: Cell, reference: Observation, dirty: _KernelLog, masks: dict[int, list[torch.Tensor]]
) -> dict[str, bool]:
    """The results that change with these elements, and whether all of their own elements do."""

    def edit(index: int, left: list[torch.Tensor]) -> None:
        rows = dirty.calls[index].left if index in masks else ()
        for tensor, mask, garbage in zip(left, masks.get(index, ()), rows, strict=False):
            mixed = torch.where(mask[:, None], garbage, _rows(tensor))
            tensor.copy_(mixed.view(tensor.dtype).view(tensor.shape))

    edited = play_with_garbage(cell, 0, reference, _KernelLog(edit))
    reached: dict[str, bool] = {}
    for one, other in zip(reference.passes, edited.passes, strict=True):
        for path, mask in unstable_bytes([one.after, other.after]).items():
            view = one.after.views[path]
            is_result = path not in one.hidden and view.fits(mask)
            if is_result and (elements := view.bytes_in(mask).any(-1)).any():
                reached[path] = reached.get(path, False) or bool(elements.all())
    return reached


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor.new_empty(tensor.shape).copy_(tensor)
    return dense.view(-1).view(torch.uint8).view(tensor.numel(), -1)


def _is_raw(rows: torch.Tensor) -> torch.Tensor:
    return (rows == _GARBAGE).all(1)
