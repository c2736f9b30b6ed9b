"""Runs code that may corrupt memory in a copy of this process."""

from __future__ import annotations

import faulthandler
import functools
import gc
import multiprocessing
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pickle import dumps, loads
from typing import NoReturn, TypeVar

import torch

from harness._torch.compiler.settings import CONFIGS, configured
from harness._torch.isolation import isolated

_T = TypeVar("_T")
_is_copy = False


@dataclass(frozen=True)
class Died:
    how: str  # "was killed by SIGSEGV"


def can_fork() -> bool:
    """A GPU's context, and autograd's threads for it, do not survive a fork."""
    return sys.platform == "linux" and not torch.accelerator.is_available()


def apart(task: Callable[[], _T], patience: int = 600) -> _T | Died:
    """The task's result, which must pickle. Where `can_fork` is false, it runs in this process."""
    if not can_fork():
        return task()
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
        if not receiver.poll(patience):
            return Died(f"did not finish in {patience} seconds")
        with suppress(EOFError, OSError):
            raised, value = loads(receiver.recv_bytes())
            if raised:
                raise RuntimeError(f"A copy of the process failed:\n{value}")
            result: _T = value
            return result
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        child = 0
        return Died(
            f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited ({code})"
        )
    finally:
        receiver.close()
        if child:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _serve(task: Callable[[], object], sender: Connection) -> NoReturn:
    global _is_copy
    try:
        _is_copy = True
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


@functools.cache
def warm_up(backend: str) -> None:
    """The compiler's first use takes seconds, which each copy would otherwise pay again."""
    if can_fork() and not _is_copy:
        with isolated(), configured(True, 1, {}, {}), suppress(Exception):
            torch.compile(lambda x: x + 1, backend=backend, dynamic=True)(torch.ones(2))
