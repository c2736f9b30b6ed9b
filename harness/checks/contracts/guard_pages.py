"""Runs a call on memory that ends at a page which may not be touched, so a stray read kills it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from harness._torch.ops.dispatching import Dispatched, EveryOp
from harness._torch.tensors import fill_with_zeros, is_plain, storage_bytes
from harness.capture.frozen_args import GUARD_BYTE
from harness.capture.frozen_call import FrozenCall, argument_of
from harness.checks.contracts import rules
from harness.checks.contracts.rules import breach
from harness.compare.reruns import unrepeatable
from harness.compare.snapshot import Call
from harness.model.findings import Finding
from harness.model.raising import UserCodeError
from harness.subjects.eager_op_call import Forward, random_cotangents
from harness.system.mappings import (
    GUARD_BYTES,
    HAS_GUARD_PAGES,
    UNTOUCHABLE,
    WRITABLE,
    guarded_memory,
)

# What is guarded besides the arguments.
OWN, INCOMING = "a tensor that it has made", "the incoming gradient"
_ALLOCATING = ("zeros", "zeros_like", "new_zeros", "full", "full_like", "clone", "_to_copy")
_ALIGNMENT, _MOST_ALLOCATIONS = 64, 32
_REMEDY = (
    "Mask the last block, and check each argument's dtype and sizes. What lies there differs from "
    "run to run, and may not be mapped."
)


@dataclass(frozen=True)
class GuardPages:
    is_at_start: bool = False  # Whether each storage begins at a guard, and does not end at one.
    protection: int = UNTOUCHABLE
    only: Collection[str] | None = None  # The paths that are guarded, if not all.

    def run(self, call: FrozenCall) -> list[Finding]:
        """Runs the call and its backward pass. Raises UserCodeError."""
        try:
            return _Run(self, call, 1).findings()
        except UserCodeError:  # It may refuse unaligned memory, or resize what it has made.
            paths = [*call.views, INCOMING] if self.only is None else set(self.only) - {OWN}
            return _Run(replace(self, only=paths), call, _ALIGNMENT).findings()

    def breach(self, call: FrozenCall, path: str, writes: bool) -> Finding:
        side = "before the start" if self.is_at_start else "past the end"
        is_argument = path in call.views
        what = f"{'writes' if writes else 'reads'} {side} of {f'`{path}`' if is_argument else path}"
        rule, subject = rules.STRAY_WRITE if writes else rules.STRAY_READ, argument_of(path)
        evidence = "With a guard page there, its process is killed."
        return breach(call, rule, subject if is_argument else "", what, _REMEDY, evidence)


@dataclass
class _Run:
    pages: GuardPages
    call: FrozenCall
    alignment: int
    _slack: list[torch.Tensor] = field(default_factory=list)  # Behind what it has made.

    def findings(self) -> list[Finding]:
        call, storages = self.call, {}
        for storage in {view.storage for view in call.views.values()}:
            paths = [path for path, view in call.views.items() if view.storage == storage]
            storages[storage] = self._copy(call.memory.storages[storage], paths, self.alignment)[0]
        mode = EveryOp(self._around, fill_with_zeros)
        forward = Forward.of(call, mode, values=call.tensors_in(storages))
        if forward.roots:
            cotangents = random_cotangents(forward.roots).items()
            forward.backward(
                {p: self._moved(x, INCOMING, self.alignment)[0] for p, x in cotangents}
            )
        if all((each == GUARD_BYTE).all() for each in self._slack):
            return []
        return [breach(call, rules.STRAY_WRITE, "", f"writes past the end of {OWN}", _REMEDY)]

    def _copy(
        self, data: torch.Tensor, paths: Collection[str], alignment: int
    ) -> tuple[torch.UntypedStorage, torch.Tensor]:
        """Returns a guarded copy of the bytes, and those that alignment leaves before the guard."""
        size, only = len(data), self.pages.only
        if not size:
            return data.clone().untyped_storage(), data
        is_guarded = only is None or any(each in only for each in paths)
        memory, end = guarded_memory(size, self.pages.protection if is_guarded else WRITABLE)
        room = -(-size // alignment) * alignment
        start = GUARD_BYTES if self.pages.is_at_start else end - room
        with torch.inference_mode(False):
            whole = torch.frombuffer(memory, dtype=torch.uint8, count=room, offset=start)
            own = torch.frombuffer(memory, dtype=torch.uint8, count=size, offset=start)
            return own.copy_(data).untyped_storage(), whole[size:].fill_(GUARD_BYTE)

    def _moved(self, tensor: torch.Tensor, path: str, alignment: int) -> tuple[torch.Tensor, ...]:
        storage, slack = self._copy(storage_bytes(tensor), [path], alignment)
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return tensor.new_empty(0).set_(storage, *layout), slack

    def _around(self, made: Dispatched) -> Any:
        result, only = made.run(made.args, made.kwargs), self.pages.only
        is_new = made.facts.allocates or (
            made.facts.name in _ALLOCATING and not made.facts.is_kernel
        )
        is_wanted = (only is None or OWN in only) and len(self._slack) < _MOST_ALLOCATIONS
        if not (is_new and is_wanted and is_plain(result) and result.is_cpu and result.numel()):
            return result
        result, slack = self._moved(result, OWN, _ALIGNMENT)  # As torch's allocator promises.
        self._slack.append(slack)
        return result


def has_guard_pages(call: FrozenCall) -> bool:
    return HAS_GUARD_PAGES and call.device == "cpu"


def reads_margins(call: FrozenCall) -> list[Finding]:
    """Finds a stray read that changes a result, which needs no guard pages, so works on a GPU."""

    def results(filled: Collection[int]) -> Call:
        tensors, blocks = call.guarded_tensors()
        for storage, each in blocks.items():
            for margin in (each.block[: each.margin], each.block[-each.margin :]):
                margin.fill_(0xFF if storage in filled else 0)  # As a float, that is NaN.
        return Forward.of(call, values=tensors).record(call.mutated)

    plain = results([])
    for storage, path in {x.storage: path for path, x in reversed(call.views.items())}.items():
        if any(unrepeatable(plain, results([storage]))) and not any(
            unrepeatable(plain, results([]))
        ):
            evidence = "Its results change with what the memory around that storage holds."
            what = f"reads outside the memory of `{path}`"
            return [breach(call, rules.STRAY_READ, argument_of(path), what, _REMEDY, evidence)]
    return []
