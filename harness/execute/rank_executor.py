"""Runs each task on several spawned processes that have a default group."""

import atexit
import datetime
import functools
import socket
import sys
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from harness._torch import devices
from harness._torch.distributed import peers
from harness._torch.isolation import seed
from harness.execute.endings import Died
from harness.execute.spawned import Answer
from harness.execute.spawning import GoneError, Process, unsent
from harness.execute.task_pickling import Surroundings, dumps
from harness.execute.trials import outcome_of, unless_internal
from harness.model.errors import first_line
from harness.model.findings import Finding
from harness.model.outcome import Outcome, Status, attempt

_T = TypeVar("_T")
_LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
_GRACE = 3  # Seconds, for ranks that can say by themselves what has happened.


@dataclass(frozen=True)
class _RanksDied(Died):
    details: Sequence[str] = ()  # Where each rank stood.


class _GivenUpError(Exception):
    """A rank has ended without the others, which may wait for it for ever."""

    def __init__(self, outcome: Outcome[Any]) -> None:
        self.outcome = outcome


def ranks_lost(how: str, details: Sequence[str] = ()) -> Outcome[Any]:
    found = Finding("crash", "ranks_lost", how, details, subject="Error")
    return Outcome([found], ending=Status.DIED)


class RankExecutor:
    """Keeps its processes from task to task, and replaces all when one is lost."""

    def __init__(self, size: int, device: str) -> None:
        self._size, self._device = size, device
        self._processes: list[Process] = []
        self._store: Any = None
        self._holds: Hashable = None  # What the last task has left there for the next.
        atexit.register(self.close)

    def close(self) -> None:
        for each in self._processes:
            each.kill()
        for each in self._processes:
            each.end()
        self._processes, self._store, self._holds = [], None, None

    def _start(self) -> None:
        """Makes sure of processes that have this one's modules."""
        now = Surroundings.here().for_ranks({"GLOO_SOCKET_IFNAME": _LOOPBACK})
        earlier = self._processes[0].surroundings if self._processes else None
        if earlier and not (now.extends(earlier) and all(x.is_alive for x in self._processes)):
            self.close()
        if not self._processes:
            self._launch()
        if self._processes[0].surroundings != now:
            for each, ops in zip(self._processes, self._ask([now] * self._size), strict=True):
                each.ops, each.surroundings = ops, now

    def _launch(self) -> None:
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        self._store = TCPStore(
            "127.0.0.1",
            port,
            None,
            True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        variables = {"GLOO_SOCKET_IFNAME": _LOOPBACK, "OMP_WAIT_POLICY": "PASSIVE"}
        self._processes = [Process(variables) for _ in range(self._size)]
        joining = (
            functools.partial(_join, x, self._size, port, self._device) for x in range(self._size)
        )
        self._ask(list(joining))

    def run(
        self, task_for: Callable[[bool], Callable[[], Outcome[_T]]], holds: Hashable, timeout: float
    ) -> Outcome[_T]:
        """Runs a task on all ranks, and returns the first one's outcome.

        `task_for` is told whether the ranks still have what an earlier task with these `holds` left
        there. `timeout` is for how long they may all stand still.
        """
        try:
            self._start()
            try:
                task = functools.partial(attempt, task_for(self._holds is holds))
                payload = dumps(task, self._processes[0].ops)
            except Exception as error:
                return outcome_of(unsent(first_line(error)), None)
            outcome: Outcome[_T] = self._ask([payload] * self._size, timeout)[0].value
        except _GivenUpError as given_up:
            self.close()
            return unless_internal(given_up.outcome)
        except GoneError as gone:
            self.close()
            if isinstance(gone.died, _RanksDied):
                return ranks_lost(gone.died.how, gone.died.details)
            return outcome_of(gone.died, None)
        except BaseException:  # Ctrl-C, or pytest-timeout. The task is still running.
            self.close()
            raise
        self._holds = holds
        return outcome

    def _ask(self, messages: Sequence[object], timeout: float = peers.PATIENCE) -> list[Any]:
        asked = [x.begin(message) for x, message in zip(self._processes, messages, strict=True)]
        start = time.time()
        while True:
            waiting = futures.wait(asked, 0.25, futures.FIRST_EXCEPTION).not_done
            answers = [self._answer(rank, each) for rank, each in enumerate(asked) if each.done()]
            if not waiting:
                return answers
            found = peers.positions(self._store, range(self._size))
            still = time.time() - max(start, *(each.moved_at for each in found.values()))
            is_busy = any(each.is_busy for each in found.values())
            if still > (peers.PATIENCE if is_busy else timeout) + _GRACE:
                how = f"No rank has moved for {still:.0f} seconds"
                raise GoneError(_RanksDied(how, peers.where_each_stands(found)))

    def _answer(self, rank: int, asked: "futures.Future[Any]") -> Any:
        try:
            answer = self._processes[rank].answer(asked)
        except GoneError as gone:
            stood = peers.where_each_stands(peers.positions(self._store, range(self._size)))
            raise GoneError(_RanksDied(f"Rank {rank} {gone.died.how}", stood)) from None
        if not isinstance(answer, Answer):
            return answer
        if answer.unreadable:
            raise GoneError(unsent(answer.unreadable))
        if answer.poisoned_by:
            how = f"Rank {rank} was left unable to use the GPU ({answer.poisoned_by})"
            raise GoneError(_RanksDied(how))
        if answer.traceback:
            raise RuntimeError(f"Rank {rank} failed:\n{answer.traceback}")
        if answer.value.ending:
            raise _GivenUpError(answer.value)
        return answer


def _join(rank: int, size: int, port: int, device: str) -> None:
    if device != "cpu":
        devices.select_gpu(rank)
    wait = datetime.timedelta(seconds=2 * peers.PATIENCE)
    store = TCPStore("127.0.0.1", port, timeout=wait)
    backend = "gloo" if device == "cpu" else "cpu:gloo,cuda:nccl"
    torch.distributed.init_process_group(backend, None, wait, size, rank, store)
    peers.meet_through(store)
    seed(0)  # So that the tensors which modules make as they are imported start alike.


@functools.cache
def rank_executor(size: int, device: str) -> RankExecutor:
    return RankExecutor(size, device)
