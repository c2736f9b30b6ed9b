"""Spares a twin the copies of large arguments, and keeps it from writing to the program's."""

from __future__ import annotations

import zlib
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from harness._torch.compiler.input_uses import Use
from harness._torch.ops.dispatching import Dispatched
from harness._torch.ops.indexing import within_domain, written_offsets
from harness._torch.ops.interception import Args, Kwargs
from harness._torch.tensors import storage_bytes, version
from harness.checkpoints.recording import RecordedCall
from harness.compare.leaves import address
from harness.compare.overlap import span
from harness.compare.snapshot import whole_elements
from harness.compare.values import bits
from harness.model.watch_options import COPIES_PER_CHECK
from harness.watching.budget import Budget
from harness.watching.graph_values import plain_tensors_in
from harness.watching.refusals import CannotCheckError

# Copies show a stray write, so the smallest arguments are copied, up to this many bytes in all,
# if that takes no more than half the budget.
_COPIED = 1 << 24
# And each that is this small, since the graph does not show every write: to running means, for one.
_ALWAYS_COPIED = 1 << 16
_PAGE = 4096
WRITTEN = " (the elements that eager writes)"


class Loans:
    """The large storages of one call's arguments.

    One that is only read, or that only kernels write, is the program's own. One that generated
    code writes is copied once. The twins work on that copy, and their writes are taken back.
    """

    def __init__(self, named: Mapping[str, object], uses: dict[str, Use], budget: Budget) -> None:
        """`uses` is the graph's, by argument. A twin that finds one to be wrong corrects it."""
        spend, most = budget.spend, min(_COPIED, budget.whole // (2 * COPIES_PER_CHECK))
        self._uses, self._spend = uses, spend
        self._tensors: dict[int, Tensor] = {}  # The program's, by address.
        self._names: dict[int, list[str]] = {}
        for name, value in named.items():
            for each in plain_tensors_in({name: value}):
                self._tensors.setdefault(address(each), each.detach())
                self._names.setdefault(address(each), []).append(name)
        self.storages: dict[int, torch.UntypedStorage] = {}  # The twin's, by the program's address.
        self._copies: dict[int, int] = {}  # The program's address, by that of the copy.
        copied = 0
        for size, at in sorted(
            (x.untyped_storage().nbytes(), at) for at, x in self._tensors.items()
        ):
            use = max(uses[name] for name in self._names[at])
            if size <= _ALWAYS_COPIED or copied + size <= most or use is Use.ANY:
                copied += size
                spend(size, 0)
            elif use is Use.CODE_WRITES:
                spend(0, size)
                self.storages[at] = copy = self._tensors[at].untyped_storage().clone()
                self._copies[copy.data_ptr()] = at
            else:
                self.storages[at] = self._tensors[at].untyped_storage()
        self.shared = self.storages.keys() - self._copies.values()
        self.addresses = self.storages.keys() | self._copies.keys()
        self.nbytes = sum(each.nbytes() for each in self.storages.values())
        self._read: set[int] = set()
        self._undo: list[tuple[int, Tensor, Tensor, Tensor]] = []
        self._written: dict[int, Tensor] = {}  # Offsets, by the copy's address.
        self._marks: list[object] = []

    def guard(self, call: Dispatched) -> Dispatched:
        """Returns the call, such that to make it cannot change the program's memory."""
        if not self.addresses or call.facts.is_view:
            return call
        written = [*call.written, *call.statistics]
        for each in written:
            if (at := address(each)) in self._copies:
                args, kwargs = within_domain(call, call.args, call.kwargs)
                offsets = written_offsets(replace(call, args=args, kwargs=kwargs), each)
                memory = bits(whole_elements(storage_bytes(each), each.dtype))
                self._undo.append((at, memory, offsets, memory[offsets]))
            elif at in self._read:
                self._give_up(at)
        if not (shared := self.shared & set(map(address, call.tensors))):
            return call

        def run(args: Args, kwargs: Kwargs) -> Any:
            self._read |= shared
            for at in shared & set(map(address, written)):
                self._give_up(at)
            if call.facts.is_kernel:  # It may write more than it says.
                args, kwargs = self._on_copies(replace(call, args=args, kwargs=kwargs))
            return call.run(args, kwargs)

        return replace(call, run=run)

    def _on_copies(self, call: Dispatched) -> tuple[Args, Kwargs]:
        used = self.shared & set(map(address, call.tensors))
        self._spend(0, size := sum(self.storages[at].nbytes() for at in used))
        self._spend(0, -size)
        copies = {at: self.storages[at].clone() for at in used}

        def moved(each: Tensor) -> Tensor:
            if (storage := copies.get(address(each))) is None:
                return each
            return each.new_empty(0).set_(storage, each.storage_offset(), each.shape, each.stride())

        return call.changed(moved)

    def _give_up(self, at: int) -> None:
        self._uses |= dict.fromkeys(self._names[at], Use.ANY)
        why = f"`{self._names[at][0]}` had to be copied before it. It is for the next call"
        raise CannotCheckError("twin", why)

    @contextmanager
    def taking_back_writes(self) -> Iterator[None]:
        self._read.clear()
        try:
            yield
        finally:
            while self._undo:
                _, memory, offsets, values = self._undo.pop()
                with torch.inference_mode():  # The view may have been made in that mode.
                    memory[offsets] = values

    def note_writes(self) -> None:
        """Takes the elements that this run has written for those that are compared."""
        for copy, at in self._copies.items():
            width = self._tensors[at].element_size()
            writes = [(x.element_size(), offsets) for of, x, offsets, _ in self._undo if of == copy]
            if any(size != width for size, _ in writes):
                self._give_up(at)
            if writes:
                self._written[copy] = torch.cat([offsets for _, offsets in writes]).unique()

    def written(self, of_twin: bool) -> dict[str, Tensor]:
        """Returns those elements as they are now, in the twin's copy or in the program."""
        found = {}
        for copy, offsets in self._written.items():
            own = self._tensors[at := self._copies[copy]]
            memory = own.new_empty(0).set_(self.storages[at] if of_twin else own.untyped_storage())
            found[self._names[at][0] + WRITTEN] = bits(memory)[offsets].view(own.dtype)
        return found

    def confirm_order(
        self, compiled: Sequence[RecordedCall], eager: Sequence[RecordedCall]
    ) -> None:
        """Gives up unless both sides have read and written each shared cache in the same order.

        The twin sees such a cache only as the call has left it, so its values cannot tell.
        """
        caches = {address(x) for call in compiled for x in call.checkpoint.shared_writes}
        for at in caches & self.shared:
            users = [each for each in compiled if _spans(each.checkpoint.operands.values(), at)]
            turns = {call: [n for n, x in enumerate(eager) if x is call] for call in users}
            for index, writer in enumerate(users):
                if not (written := _spans(writer.checkpoint.shared_writes, at)):
                    continue
                if not turns[writer]:
                    self._give_up(at)
                for place, other in enumerate(users):
                    used = _spans(other.checkpoint.operands.values(), at)
                    meets = any(a < d and c < b for a, b in written for c, d in used)
                    is_earlier = (turn < turns[writer][0] for turn in turns[other])
                    if meets and any(each != (place < index) for each in is_earlier):
                        self._give_up(at)

    def versions(self, uses: Container[Use]) -> dict[int, object]:
        """Returns what changes with each write, for the shared storages that are used so."""
        return {
            at: _digest(storage_bytes(x)) if (x := self._tensors[at]).is_inference() else version(x)
            for at in self.shared
            if max(self._uses[name] for name in self._names[at]) in uses
        }

    def differ_from_copies(self) -> bool:
        """Returns whether the program's memory has changed where eager does not write."""
        for copy, at in self._copies.items():
            own = self._tensors[at]
            kept = own.new_empty(0).set_(self.storages[at])
            changed = bits(whole_elements(storage_bytes(own), own.dtype)) != bits(kept)
            if copy in self._written:
                changed[self._written[copy]] = False
            if changed.any():
                return True
        return False

    def remember(self) -> None:
        self._marks = self._digests()

    def have_changed(self) -> bool:
        """Returns whether the program has freed or updated a weight since `remember`."""
        return self._marks != self._digests()

    def _digests(self) -> list[object]:
        return [_digest(storage_bytes(self._tensors[at])) for at in self.shared]


def _spans(tensors: Iterable[Tensor], at: int) -> list[tuple[int, int]]:
    """Returns where those of the tensors begin and end that lie in that storage."""
    return [
        (each.data_ptr(), each.data_ptr() + span(each) * each.element_size())
        for each in tensors
        if address(each) == at
    ]


def _digest(memory: Tensor) -> object:
    """Sums each page in one pass, on the tensor's own device."""
    pages = memory[: len(memory) - len(memory) % _PAGE].view(torch.int64).view(-1, _PAGE // 8)
    rest = memory[len(pages) * _PAGE :]
    return [zlib.crc32(each.cpu().numpy().data) for each in (pages.sum(1), rest)]
