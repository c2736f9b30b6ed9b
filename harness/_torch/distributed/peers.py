"""Lets the ranks of a cell meet, and see where the others stand.

They meet through a store, never through a collective, so a meeting works whatever state the case
has left the group in.
"""

from __future__ import annotations

import pickle
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from harness.model.errors import Location
from harness.system.origins import origin_of_file

_T = TypeVar("_T")

PATIENCE = 600  # Seconds, for a rank that compiles or has not begun.
_BEAT = 0.5  # Seconds.
# Functions that may take minutes: compiling, importing, and running a reproducer.
_SLOW = {"_compile", "compile_fx", "compile_fx_inner", "_find_and_load", "_communicate", "_export"}


class RanksLostError(BaseException):
    """A rank has not come. It ends the cell, and no `except` of a case stops it."""


@dataclass(frozen=True)
class Position:
    """What a rank says of itself twice a second."""

    place: str = "has not begun"
    is_busy: bool = True
    moved_at: float = 0  # By the wall clock. A rank that holds the GIL says nothing new.


def _position_key(rank: int) -> str:
    return f"harness/position/{rank}"


def positions(store: Any, ranks: Sequence[int]) -> dict[int, Position]:
    keys = {rank: _position_key(rank) for rank in ranks}
    return {
        rank: pickle.loads(store.get(key)) if store.check([key]) else Position()
        for rank, key in keys.items()
    }


def where_each_stands(found: dict[int, Position]) -> list[str]:
    return [f"rank {rank} {each.place}" for rank, each in found.items()]


class Peers:
    def __init__(self, ranks: Sequence[int], timeout: float, names_groups: bool) -> None:
        self.ranks, self.rank = list(ranks), torch.distributed.get_rank()
        self.timeout, self.names_groups = timeout, names_groups
        self.doing = ""  # The collective that it last issued, or why it waits.
        self._store: Any = (
            _own_store[0] if _own_store else torch.distributed.distributed_c10d._get_default_store()
        )
        _cells[tuple(ranks)] += 1
        self._prefix = f"harness/{self.ranks}/{_cells[tuple(ranks)]}"
        self._meeting = 0
        self._turns = Counter[tuple[int, ...]]()  # Since the last meeting, by group.
        self._posted: list[tuple[int, str]] = []

    def meet(self, value: _T, topic: str) -> list[_T]:
        self._post("all", (topic, value))
        keys = [self._key("all", rank) for rank in self.ranks]
        self._wait(
            lambda: [r for r, key in zip(self.ranks, keys, strict=True) if not self._has(key)]
        )
        topics, values = zip(*(pickle.loads(self._store.get(key)) for key in keys), strict=True)
        if len(set(topics)) > 1:
            raise RanksLostError(f"The ranks took different ways through the harness: {topics}")
        while self._posted[0][0] < self._meeting:  # Whoever has come to this one has read those.
            self._store.delete_key(self._posted.pop(0)[1])
        self._meeting += 1
        self._turns.clear()
        self.doing = ""
        return list(values)

    def take_turn(self, members: Sequence[int], collective: str) -> dict[int, str]:
        """What each member issues next in this group; empty if it has gone on to a meeting."""
        self._turns[tuple(members)] += 1
        name, said = f"{members}/{self._turns[tuple(members)]}", dict[int, str]()
        self._post(name, collective)

        def missing() -> list[int]:
            for rank in (each for each in members if each not in said):
                has_left = self._has(self._key("all", rank))  # Asked first, since it comes later.
                if self._has(key := self._key(name, rank)):
                    said[rank] = pickle.loads(self._store.get(key))
                elif has_left:
                    said[rank] = ""
            return [each for each in members if each not in said]

        self.doing = f"is at {collective}"
        self._wait(missing)
        self.doing = f"has issued {collective}"
        return said

    def _key(self, name: str, rank: int) -> str:
        return f"{self._prefix}/{self._meeting}/{name}/{rank}"

    def _has(self, key: str) -> bool:
        return bool(self._store.check([key]))

    def _post(self, name: str, value: object) -> None:
        self._posted.append((self._meeting, key := self._key(name, self.rank)))
        self._store.set(key, pickle.dumps(value))

    def _wait(self, missing: Callable[[], list[int]]) -> None:
        start = quiet_since = looked = time.monotonic()
        while late := missing():
            now = time.monotonic()
            time.sleep(min(0.0002 + (now - start) / 20, 0.02))
            if now - looked < _BEAT:
                continue
            looked, found = now, positions(self._store, self.ranks)
            if any(found[each].is_busy for each in self.ranks if each != self.rank):
                quiet_since = now
            if now - quiet_since > self.timeout or now - start > max(PATIENCE, self.timeout):
                who = f"rank{'s' if late[1:] else ''} {', '.join(map(str, late))}"
                headline = f"Rank {self.rank} waited {now - start:.0f} seconds for {who}"
                raise RanksLostError(headline, *where_each_stands(found))

    def report_position(self, thread: int, stop: threading.Event) -> None:
        last, since = None, time.time()
        while True:
            frames = list(traceback.walk_stack(sys._current_frames().get(thread)))
            mark = self._meeting, self._turns.total(), [(id(x), x.f_lasti) for x, _ in frames]
            last, since = mark, since if mark == last else time.time()
            is_busy = any(frame.f_code.co_name in _SLOW for frame, _ in frames)
            position = Position(self._place(frames), is_busy, since)
            del frames
            self._post_position(position)
            if stop.wait(_BEAT):
                return self._post_position(Position("is between two cells"))

    def _post_position(self, position: Position) -> None:
        with suppress(RuntimeError):  # The store has gone with the run.
            self._store.set(_position_key(self.rank), pickle.dumps(position))

    def _place(self, frames: Sequence[tuple[Any, int]]) -> str:
        if any(frame.f_code is Peers.meet.__code__ for frame, _ in frames):
            return "has finished its calls, and waits for the others"
        own = (
            f"in {frame.f_code.co_name}, at {Location(frame.f_code.co_filename, line)}"
            for frame, line in frames
            if origin_of_file(frame.f_code.co_filename).is_under_test
            and not frame.f_code.co_filename.startswith("<")
        )
        return f"{self.doing or 'has issued no collective'}, {next(own, 'outside the case')}"


_cells = Counter[tuple[int, ...]]()
_current: list[Peers] = []
_own_store: list[Any] = []


def meet_through(store: Any) -> None:
    """Has the ranks use the very store that their launcher reads. A group's prefixes its keys."""
    _own_store[:] = [store]


@contextmanager
def joined(ranks: Sequence[int], timeout: float, names_groups: bool) -> Iterator[Peers]:
    peers, stop = Peers(ranks, timeout, names_groups), threading.Event()
    beating = threading.Thread(target=peers.report_position, args=(threading.get_ident(), stop))
    beating.daemon = True
    _current.append(peers)
    beating.start()
    try:
        yield peers
    finally:
        _current.pop()
        stop.set()
        beating.join()


def current() -> Peers | None:
    return _current[-1] if _current else None


def world_size() -> int:
    """Of the default group; 0 if there is none."""
    group = torch.distributed
    return group.get_world_size() if group.is_available() and group.is_initialized() else 0
