"""`Executor`: where a task runs. It owns deaths, time-outs and warm-up."""

import faulthandler
import functools
import gc
import multiprocessing
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pickle import dumps, loads
from typing import NoReturn, TypeVar

import torch

from harness._torch.compiler.settings import CONFIGS, configured
from harness._torch.isolation import isolated

_T = TypeVar("_T")
_Item = TypeVar("_Item")
_TIMEOUT = 600  # Seconds.


@dataclass(frozen=True)
class Died:
    how: str  # "was killed by SIGSEGV"


class Executor:
    """Runs tasks in this process, which then shares their fate."""

    isolates = False

    def run(self, task: Callable[[], _T], timeout: int = _TIMEOUT) -> _T | Died:
        """Returns the task's result, which must pickle."""
        return task()

    def map(self, task: Callable[[_Item], _T], items: Sequence[_Item]) -> Sequence[_T | Died]:
        """Runs the task on all items in one process, or if that dies, on each in its own."""
        together = self.run(lambda: [task(item) for item in items])
        if not isinstance(together, Died):
            return together
        return [self.run(functools.partial(task, item)) for item in items]

    def warm_up(self, task: Callable[..., object], *args: Hashable) -> None:
        """Does once, here, what each new process would otherwise spend seconds on."""


class ForkExecutor(Executor):
    """Runs each task in a copy of this process, for code that may corrupt memory."""

    isolates = True

    def __init__(self) -> None:
        self._warm: set[Hashable] = set()
        self._pid = os.getpid()

    def run(self, task: Callable[[], _T], timeout: int = _TIMEOUT) -> _T | Died:
        return _run_in_fork(task, timeout)

    def warm_up(self, task: Callable[..., object], *args: Hashable) -> None:
        if os.getpid() == self._pid and (task, args) not in self._warm:
            self._warm.add((task, args))
            task(*args)


@functools.cache
def safest_executor() -> Executor:
    # A GPU's context, and autograd's threads for it, do not survive a fork.
    can_fork = sys.platform == "linux" and not torch.accelerator.is_available()
    return ForkExecutor() if can_fork else Executor()


def start_compiler(with_inductor: bool) -> None:
    """A task for `warm_up`."""
    backend = "inductor" if with_inductor else "aot_eager"
    with isolated(), configured(True, 1, {}, {}), suppress(Exception):
        torch.compile(lambda x: x + 1, backend=backend, dynamic=True)(torch.ones(2))


def _run_in_fork(task: Callable[[], _T], timeout: int) -> _T | Died:
    receiver, sender = multiprocessing.Pipe(duplex=False)
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # About threads; the copy uses none.
        child = os.fork()
    if not child:
        _serve(task, sender)
    sender.close()
    try:
        if not receiver.poll(timeout):
            return Died(f"did not finish in {timeout} seconds")
        with suppress(EOFError, OSError):
            raised, value = loads(receiver.recv_bytes())
            if raised:
                raise RuntimeError(f"A copy of the process failed:\n{value}")
            result: _T = value
            return result
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        child = 0
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited ({code})"
        return Died(how)
    finally:
        receiver.close()
        if child:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _serve(task: Callable[[], object], sender: Connection) -> NoReturn:
    try:
        faulthandler.disable()
        gc.freeze()  # A collection would touch, and so copy, every page of the heap.
        # OpenMP's and Inductor's pools have lost their threads.
        torch.set_num_threads(1)
        CONFIGS["inductor"].compile_threads = 1
        try:
            answer = dumps((False, task()))
        except BaseException:
            answer = dumps((True, traceback.format_exc()))
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        sender.send_bytes(answer)
    finally:
        os._exit(0)
