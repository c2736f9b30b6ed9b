"""Runs tasks in a second Python, for where a process cannot fork."""

import atexit
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Mapping
from concurrent import futures
from contextlib import suppress
from typing import Any, TypeVar

from harness.execute.endings import Died, Unsent
from harness.execute.executor import TIMEOUT, Executor
from harness.execute.spawned import Answer
from harness.execute.task_pickling import Surroundings, dumps
from harness.model.errors import first_line

_T = TypeVar("_T")
# Not multiprocessing's spawn, which would run the user's script again.
_START = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from harness.execute.spawned import serve; serve()"
)


class GoneError(Exception):
    def __init__(self, died: Died, is_late: bool = False) -> None:
        self.died, self.is_late = died, is_late


class Process:
    def __init__(self, variables: Mapping[str, str] = {}) -> None:
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command, environment = [sys.executable, "-c", _START], os.environ | dict(variables)
        self._reader = futures.ThreadPoolExecutor(1)
        # The process ends with the thread that starts it, and the caller's may be short-lived.
        self._process = self._reader.submit(
            lambda: subprocess.Popen(command, env=environment, **pipes)
        ).result()
        self._send(sys.path)
        self.surroundings: Surroundings | None = None
        self.ops: set[str] = set()  # Those that its imports have registered.
        self.tasks = 0

    def _send(self, message: object) -> None:
        assert self._process.stdin
        with suppress(OSError):  # If it has died, reading will say how.
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, message: object, timeout: int) -> Any:
        return self.answer(self.begin(message), timeout)

    def begin(self, message: object) -> "futures.Future[Any]":
        assert self._process.stdout
        self._send(message)
        return self._reader.submit(pickle.load, self._process.stdout)

    def answer(self, asked: "futures.Future[Any]", timeout: int | None) -> Any:
        try:
            return asked.result(timeout)
        except futures.TimeoutError:
            raise GoneError(Died(f"did not finish in {timeout} seconds"), True) from None
        except (EOFError, pickle.UnpicklingError):
            raise GoneError(Died.with_status(self._process.wait())) from None

    def kill(self) -> None:
        self._process.kill()

    def end(self) -> None:
        self.kill()
        self._reader.shutdown()
        with suppress(OSError):
            self._process.__exit__(None, None, None)


class SpawnExecutor(Executor):
    """Keeps one process warm, and replaces it when it dies or its CUDA context is poisoned."""

    copies_process = False

    def __init__(self) -> None:
        super().__init__(isolates=True)
        self._process: Process | None = None
        atexit.register(self.close)

    def close(self) -> None:
        if self._process:
            self._process.end()
        self._process = None

    def run(self, task: Callable[[], _T], timeout: int = TIMEOUT) -> _T | Died:
        try:
            process = self._ready()
        except GoneError as gone:
            self.close()
            return unsent(f"while it imported this one's modules, that process {gone.died.how}")
        try:
            payload = dumps(task, process.ops)
        except Exception as error:
            return unsent(first_line(error))
        process.tasks += 1
        try:
            answer: Answer = process.ask(payload, timeout)
        except GoneError as gone:
            self.close()
            # An earlier task may have corrupted the heap that this one died of.
            return gone.died if gone.is_late or process.tasks == 1 else self.run(task, timeout)
        except BaseException:  # Ctrl-C, or pytest-timeout. The task is still running.
            self.close()
            raise
        if answer.poisoned_by:
            self.close()
            return Died(f"was left unable to use the GPU ({answer.poisoned_by})")
        if answer.unreadable:
            return unsent(answer.unreadable)
        if answer.traceback:
            raise RuntimeError(f"A second process failed:\n{answer.traceback}")
        result: _T = answer.value
        return result

    def _ready(self) -> Process:
        now = Surroundings.here()
        earlier = self._process and self._process.surroundings
        if earlier and not now.extends(earlier):
            self.close()
        process = self._process = self._process or Process()
        if process.surroundings != now:
            process.ops, process.surroundings = process.ask(now, TIMEOUT), now
        return process


def unsent(cause: str) -> Unsent:
    return Unsent(f"It needs a process of its own, and cannot be sent to one: {cause}")
