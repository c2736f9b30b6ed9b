"""The main loop of a process that `SpawnExecutor` has started."""

import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from dataclasses import dataclass
from typing import IO, Any

from harness._torch import devices
from harness._torch.ops.op_pickling import own_op_names
from harness.execute.task_pickling import Surroundings, loads
from harness.model.errors import first_line
from harness.system.heap import not_collecting
from harness.system.processes import end_with_parent

_serving = threading.Event()


@dataclass(frozen=True)
class Answer:
    value: Any = None
    traceback: str = ""  # Of an exception that the task let out.
    unreadable: str = ""  # Why the task could not be rebuilt here.
    poisoned_by: str = ""


def is_serving() -> bool:
    return _serving.is_set()


def serve(most_idle: float | None = None) -> None:
    """Answers until the parent is gone, or has asked nothing for so many seconds."""
    _serving.set()
    end_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends it.
    # The answers go to another descriptor, so that nothing a kernel prints gets among them.
    requests, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    messages: queue.Queue[object] = queue.Queue()
    threading.Thread(target=_listen, args=(requests, messages), daemon=True).start()
    while True:
        try:
            message = messages.get(timeout=most_idle)
        except queue.Empty:
            os._exit(0)
        if isinstance(message, Surroundings):
            with not_collecting():
                message.enter()
            answer: object = own_op_names()
        elif callable(message):  # It needs none of the parent's modules.
            answer = message()
        else:
            assert isinstance(message, bytes)
            answer = _answer(message)
        answers.write(pickle.dumps(answer))
        answers.flush()


def _listen(requests: IO[bytes], messages: queue.Queue[object]) -> None:
    try:
        while True:
            messages.put(pickle.load(requests))
    finally:
        os._exit(0)  # The parent is gone, and a task that hangs must not outlive it.


def _answer(payload: bytes) -> Answer:
    try:
        task = loads(payload)
    except Exception as error:
        return Answer(unreadable=first_line(error))
    try:
        answer = Answer(task())
    except BaseException:
        answer = Answer(traceback=traceback.format_exc())
    return Answer(poisoned_by=fault) if (fault := devices.sticky_error()) else answer
