"""Runs tasks in a second Python, for where a process cannot fork."""

import atexit
import functools
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent import futures
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from harness.execute.endings import Died, Unsent
from harness.execute.executor import TIMEOUT, Executor
from harness.execute.spawned import Answer
from harness.execute.task_pickling import Surroundings, dumps
from harness.model.errors import first_line
from harness.system.threads import OWN_THREAD

_T = TypeVar("_T")
# Not multiprocessing's spawn, which would run the user's script again.
START = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from harness.execute.spawned import serve; serve()"
)


_LOOK_EVERY = 0.1  # Seconds.


class GoneError(Exception):
    def __init__(self, died: Died, is_late: bool = False) -> None:
        self.died, self.is_late = died, is_late


class Process:
    def __init__(
        self, variables: Mapping[str, str] = {}, start: str = START, **options: Any
    ) -> None:
        options |= {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command, environment = [sys.executable, "-c", start], os.environ | dict(variables)
        launch = functools.partial(subprocess.Popen, command, env=environment, **options)
        started: futures.Future[subprocess.Popen[bytes]] = futures.Future()
        self._asked: list[futures.Future[Any]] = []
        self._lock, self._has_ended = threading.Lock(), False
        # The process ends with the thread that starts it, and the caller's may be short-lived.
        # A pool's would take no work once the program's main thread has ended.
        self._reader = threading.Thread(
            None, self._read, OWN_THREAD, (launch, started), daemon=True
        )
        self._reader.start()
        self._process = started.result()
        self._send(sys.path)
        self.variables = variables
        self.surroundings: Surroundings | None = None
        self.ops: set[str] = set()  # Those that its imports have registered.
        self.tasks = 0

    def _read(self, launch: Callable[[], Any], started: "futures.Future[Any]") -> None:
        try:
            started.set_result(process := launch())
        except Exception as error:
            started.set_exception(error)
            return
        try:
            while True:
                answer = pickle.load(process.stdout)
                self._asked.pop(0).set_result(answer)
        except Exception as error:
            with self._lock:
                self._has_ended = True
                for each in self._asked:
                    each.set_exception(error)
        process.wait()

    def _send(self, message: object) -> None:
        assert self._process.stdin
        with suppress(OSError):  # If it has died, reading will say how.
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def begin(self, message: object) -> "futures.Future[Any]":
        asked: futures.Future[Any] = futures.Future()
        with self._lock:
            if self._has_ended:
                asked.set_exception(EOFError())
            self._asked.append(asked)
        self._send(message)
        return asked

    def answer(self, asked: "futures.Future[Any]") -> Any:
        try:
            return asked.result()
        except (EOFError, pickle.UnpicklingError):
            raise GoneError(Died.with_status(self._process.wait())) from None

    def kill(self) -> None:
        self._process.kill()

    def end(self) -> None:
        self.kill()
        self._process.wait()
        self._reader.join(_LOOK_EVERY)  # What the process has started may hold its pipe.
        with suppress(OSError):
            if not self._reader.is_alive():
                self._process.__exit__(None, None, None)


class SpawnExecutor(Executor):
    """Keeps one process warm, and replaces it when it dies or its CUDA context is poisoned."""

    copies_process = False

    def __init__(self) -> None:
        super().__init__(isolates=True)
        self._process: Process | None = None
        self._owner = os.getpid()
        atexit.register(self.close)

    def close(self) -> None:
        if self._process and self._owner == os.getpid():  # A fork leaves its parent's alone.
            self._process.end()
        self._process = None

    def run(self, task: Callable[[], _T], timeout: int = TIMEOUT) -> _T | Died:
        try:
            process = self._ready()
        except GoneError as gone:
            self.close()
            return unsent(f"while it imported this one's modules, that process {gone.died.how}")
        except BaseException:
            self.close()
            raise
        try:
            payload = dumps(task, process.ops)
        except Exception as error:
            return unsent(first_line(error))
        process.tasks += 1
        try:
            answer: Answer = self._ask(process, payload, timeout)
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
        if (process := self._process) and process.surroundings:
            is_own = self._owner == os.getpid() and process.is_alive
            if not (is_own and now.extends(process.surroundings)):
                self.close()
        process = self._process = self._process or self._start()
        self._owner = os.getpid()
        if process.surroundings != now:
            sent = replace(now, environment=now.environment | dict(process.variables))
            process.ops, process.surroundings = self._ask(process, sent, TIMEOUT), now
        return process

    def _ask(self, process: Process, message: object, timeout: int) -> Any:
        asked, end = process.begin(message), time.monotonic() + timeout
        while futures.wait([asked], _LOOK_EVERY).not_done:
            self._while_waiting()
            if time.monotonic() > end:
                raise GoneError(Died(f"did not finish in {timeout} seconds"), True)
        return process.answer(asked)

    def _start(self) -> Process:
        return Process()

    def _while_waiting(self) -> None:
        pass


def unsent(cause: str) -> Unsent:
    return Unsent(f"It needs a process of its own, and cannot be sent to one: {cause}")
