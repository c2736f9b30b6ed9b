"""Chooses where a task runs: here, in a fork, or in a process that is spawned for it."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar

import torch

from harness._torch import devices
from harness._torch.compiler.settings import configured
from harness._torch.isolation import isolated
from harness.execute import spawned
from harness.execute.executor import Executor
from harness.execute.forking import ForkExecutor
from harness.execute.spawning import SpawnExecutor
from harness.model.raising import UserCodeError, users_code

_stays_here = ContextVar("stays_here", default=False)


@contextmanager
def staying_in_this_process() -> Iterator[None]:
    """Has every task run here, for code that talks to other processes."""
    with ExitStack() as stack:
        stack.callback(_stays_here.reset, _stays_here.set(True))
        yield


def safest_executor() -> Executor:
    return Executor() if _stays_here.get() else isolating_executor()


@functools.cache
def isolating_executor() -> Executor:
    if devices.can_fork():
        return ForkExecutor()
    return Executor(isolates=True) if spawned.is_serving() else SpawnExecutor()


def start_compiler(with_inductor: bool) -> None:
    """Compiles something, as a task for `warm_up`. If torch cannot, each cell will say why."""
    backend = "inductor" if with_inductor else "aot_eager"
    with isolated(), configured(True, 1, {}), suppress(UserCodeError), users_code():
        torch.compile(lambda x: x + 1, backend=backend, dynamic=True)(torch.ones(2, device="cpu"))
