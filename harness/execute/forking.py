"""Runs each task in a fork."""

import faulthandler
import gc
import multiprocessing
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from multiprocessing.connection import Connection
from pickle import dumps, loads
from typing import NoReturn, TypeVar

import torch

from harness._torch.compiler.settings import CONFIGS
from harness.execute.endings import Died
from harness.execute.executor import TIMEOUT, Executor
from harness.system.processes import end_with_parent

_T = TypeVar("_T")


class ForkExecutor(Executor):
    """Runs each task in a copy of this process, for code that may corrupt memory."""

    def __init__(self) -> None:
        super().__init__(isolates=True)
        self._warm: set[Hashable] = set()
        self._pid = os.getpid()

    def run(self, task: Callable[[], _T], timeout: int = TIMEOUT) -> _T | Died:
        with _in_fork(task, timeout) as result:
            return result()

    def beside(self, task: Callable[[], _T]) -> AbstractContextManager[Callable[[], _T | Died]]:
        return _in_fork(task, 2 * TIMEOUT, has_group=True)

    def warm_up(self, task: Callable[..., object], *args: Hashable) -> None:
        if os.getpid() == self._pid and (task, args) not in self._warm:
            self._warm.add((task, args))
            task(*args)


@contextmanager
def _in_fork(
    task: Callable[[], _T], timeout: int, has_group: bool = False
) -> Iterator[Callable[[], _T | Died]]:
    """With `has_group`, the processes that the task has started end with it."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # About threads; the copy uses none.
        child = os.fork()
    if not child:
        receiver.close()  # Or it would wait for ever to send, once the parent is gone.
        _serve(task, sender)
    sender.close()
    if has_group:
        os.setpgid(child, child)

    def wait() -> _T | Died:
        nonlocal child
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
        return Died.with_status(code)

    try:
        yield wait
    finally:
        receiver.close()
        if child:
            (os.killpg if has_group else os.kill)(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _serve(task: Callable[[], object], sender: Connection) -> NoReturn:
    try:
        end_with_parent()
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
