"""What the real kernel writes and what it returns, against the schema."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from harness._torch.ops.library import is_composite
from harness._torch.ops.running import run_kernel
from harness._torch.pytree import leaves_by_path
from harness._torch.tensors import is_plain, version
from harness.capture.frozen_args import GUARD_BYTE, Guarded, Tensors
from harness.capture.frozen_call import FrozenCall, argument_of
from harness.capture.function_op import FunctionOp
from harness.checks.contracts import rules
from harness.checks.contracts.rules import breach
from harness.compare.memory import unequal
from harness.model.findings import Finding
from harness.model.raising import UserCodeError, users_code
from harness.model.report import count
from harness.variants.variant import listed

# Gets the kernel's tensors, and gives a context for just its run.
UnderKernel = Callable[[Tensors], AbstractContextManager[object]]
_RETURN_A_COPY = "Return a new tensor (`.clone()`), or nothing and let the caller use its own."


@dataclass
class KernelRun:
    """One run of the real kernel, on guarded copies."""

    call: FrozenCall
    tensors: Tensors
    blocks: dict[int, Guarded]
    bumped: set[str]
    result: Any

    @classmethod
    def of(cls, call: FrozenCall, under: UnderKernel = nullcontext) -> KernelRun:
        tensors, blocks = call.guarded_tensors()
        versions = {path: version(tensor) for path, tensor in tensors.items()}
        args, kwargs = call.bind(tensors)
        with call.autocasting(), under(tensors), torch.no_grad(), users_code():
            op = call.op
            result = (
                op(*args, **kwargs) if isinstance(op, FunctionOp) else run_kernel(op, args, kwargs)
            )
        bumped = {path for path, tensor in tensors.items() if version(tensor) != versions[path]}
        return cls(call, tensors, blocks, bumped, result)

    @property
    def returned(self) -> Tensors:
        return tensors_returned(self.result)


def reshaping(call: FrozenCall, path: str, what: str) -> Finding:
    return breach(
        call,
        rules.RESHAPE,
        argument_of(path),
        f"changes the shape or the memory of `{path}`: {what}",
        "A schema cannot declare that. Have the caller pass a tensor of the final shape, or "
        "return a new one.",
    )


def write_breaches(run: KernelRun) -> Iterator[Finding]:
    call = run.call
    reshaped = set()
    for path, view in call.views.items():
        tensor = run.tensors[path]
        moved = not view.is_empty and not run.blocks[view.storage].holds(tensor.data_ptr())
        if moved or (tensor.shape, tensor.stride()) != (view.shape, view.strides):
            reshaped.add(view.storage)
            now = f"shape {list(tensor.shape)} and strides {list(tensor.stride())}"
            yield reshaping(call, path, "it now lies elsewhere" if moved else f"it now has {now}")
    for storage in run.blocks.keys() - reshaped:
        yield from _writes_to_storage(run, storage)


def _writes_to_storage(run: KernelRun, storage: int) -> Iterator[Finding]:
    call, guarded = run.call, run.blocks[storage]
    views = {path: view for path, view in call.views.items() if view.storage == storage}
    original = call.memory.storages[storage]
    mutated = [path for path in call.mutated if path in views]
    changed = unequal(guarded.inside, original)
    for path in mutated:
        views[path].bytes_in(changed).fill_(False)
    for path in (path for path in views if path not in mutated):
        written = int(views[path].bytes_in(changed).any(-1).count_nonzero())
        if written or path in run.bumped:
            moved = "moved" if path in run.bumped else "did not move, so autograd misses it too"
            yield undeclared_write(call, path, written, f", and its version counter {moved}")
    for view in views.values():
        view.bytes_in(changed).fill_(False)
    margins = guarded.block[: guarded.margin], guarded.block[-guarded.margin :]
    places = {
        "before the start of its storage": int((margins[0] != GUARD_BYTE).sum()),
        "in the gaps of its view or beside it": int(changed.count_nonzero()),
        "past the end of its storage": int((margins[1] != GUARD_BYTE).sum()),
    }
    if found := [f"{count(size, 'byte')} {where}" for where, size in places.items() if size]:
        paths = mutated or list(views)
        yield breach(
            call,
            rules.STRAY_WRITE,
            argument_of(paths[0]),
            f"writes outside the view of {listed(paths)}",
            "Follow the argument's sizes and strides, or refuse those that the kernel cannot "
            "handle, as with TORCH_CHECK(x.is_contiguous()).",
            f"It changed {', and '.join(found)}.",
        )


def undeclared_write(call: FrozenCall, path: str, written: int, and_also: str = "") -> Finding:
    name = argument_of(path)
    remedy = f'Declare it, as `Tensor(a!) {name}` or mutates_args=["{name}"], or work on a copy.'
    if not written:
        evidence = (
            "Its bytes are the same afterwards, but its version counter moved: the kernel writes "
            "in place and restores it, or writes equal values. A later backward() that needs it "
            "raises, and compiled code may read it in between."
        )
    else:
        evidence = (
            f"{count(written, 'element')} changed{and_also}. Compiled "
            "code may drop or reorder the write."
        )
    headline = f"writes to `{path}`, which its schema does not declare as mutated"
    return breach(call, rules.UNDECLARED_WRITE, name, headline, remedy, evidence)


def alias_breaches(run: KernelRun) -> Iterator[Finding]:
    if may_alias(run.call) or not run.returned:
        return
    # The first result is still held, so fresh memory cannot have its address.
    kept = {tensor.untyped_storage().data_ptr() for tensor in _again(run.call).values()}
    yield from shared_results(
        run.call, run.returned, functools.partial(_argument_behind, run), kept
    )


def may_alias(call: FrozenCall) -> bool:
    # The compiler sees through a composite op, so it knows what such an op returns.
    return is_composite(call.overload) or any(item.aliased for item in call.schema.returns)


def shared_results(
    call: FrozenCall,
    returned: Tensors,
    argument_behind: Callable[[torch.Tensor], str | None],
    kept: Container[int],
) -> Iterator[Finding]:
    """`kept` are the addresses of the storages that another call has returned."""
    owners: dict[int, str] = {}
    for path, tensor in returned.items():
        address = tensor.untyped_storage().data_ptr()
        if argument := argument_behind(tensor):
            what = f"which shares memory with its argument `{argument}`"
        elif owners.setdefault(address, path) != path:
            what = f"which shares memory with its `{owners[address]}`"
        elif address in kept:
            what = "which lies in memory that it keeps and returns again on the next call"
        else:
            continue
        yield breach(
            call,
            rules.UNDECLARED_ALIAS,
            path,
            f"returns `{path}`, {what}; its schema declares no alias",
            _RETURN_A_COPY,
            "Compiled code takes the result for its own, and may overwrite or reuse it.",
        )


def tensors_returned(result: object) -> Tensors:
    return {
        path: value
        for path, value in leaves_by_path(result, "output").items()
        if isinstance(value, torch.Tensor) and is_plain(value) and value.numel()
    }


def returns_argument(call: FrozenCall) -> Finding:
    """The breach of a `torch.library.custom_op`, which raises where other ops return an alias."""
    headline = "returns an argument, its view, or one tensor twice; its schema declares no alias"
    return breach(call, rules.UNDECLARED_ALIAS, "output", headline, _RETURN_A_COPY)


def _again(call: FrozenCall) -> Tensors:
    try:
        return KernelRun.of(call).returned
    except UserCodeError:
        return {}  # A kernel with state may not take the same call twice.


def _argument_behind(run: KernelRun, tensor: torch.Tensor) -> str | None:
    address = tensor.data_ptr()
    sharing = [p for p, view in run.call.views.items() if run.blocks[view.storage].holds(address)]
    return min(sharing, key=lambda path: abs(run.tensors[path].data_ptr() - address), default=None)
