"""Runs a program so that it gets each signal once, as if nothing stood in front of it."""

import functools
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from harness.system.processes import end_with_parent

_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGWINCH")


class Supervisor:
    def __init__(
        self, mask: set[int], on_child: Any, witness: "subprocess.Popen[bytes] | None"
    ) -> None:
        self._inherited, self._witness = (mask, on_child), witness

    def start(
        self, command: Sequence[str], environment: Mapping[str, str]
    ) -> "subprocess.Popen[bytes]":
        prepare = functools.partial(_as_unwatched, *self._inherited) if self._witness else None
        return subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=prepare)

    def wait(self, program: "subprocess.Popen[bytes]") -> int:
        while self._witness and program.poll() is None:
            number, sender = _next_signal()
            if number != signal.SIGCHLD and not self._has_reached(program, number):
                with suppress(OSError):  # One from the program itself was meant for its parent.
                    os.kill(os.getppid() if sender == program.pid else program.pid, number)
        return program.wait()

    def _has_reached(self, program: "subprocess.Popen[bytes]", number: int) -> bool:
        if not self._witness_has(number):
            return False
        # `timeout` sends one to this process, and at once another to its group.
        if number in signal.sigpending():
            signal.sigwait([number])
            self._witness_has(number)
        with suppress(ProcessLookupError):
            return os.getpgid(program.pid) == os.getpgrp()
        return True

    def _witness_has(self, number: int) -> bool:
        assert self._witness and self._witness.stdin and self._witness.stderr
        with suppress(BrokenPipeError):
            self._witness.stdin.write(bytes([number]))
        return self._witness.stderr.read(1) == b"1"


def _as_unwatched(mask: set[int], on_child: Any) -> None:
    signal.signal(signal.SIGCHLD, on_child)
    end_with_parent()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _next_signal() -> tuple[int, int]:
    """Waits for one, and returns its number and its sender, if the system tells that."""
    if sys.platform != "linux":
        return signal.sigwait(_awaited()), 0
    info = signal.sigwaitinfo(_awaited())
    return info.si_signo, info.si_pid


def _awaited() -> set[int]:
    real_time = range(signal.SIGRTMIN, signal.SIGRTMAX + 1) if sys.platform == "linux" else ()
    return {*real_time, *(getattr(signal, each) for each in (*_PASSED_ON, "SIGCHLD"))}


@contextmanager
def supervising(folder: str) -> Iterator[Supervisor]:
    """No signal that is passed on ends this process in here. If it is killed, the folder goes."""
    if sys.platform == "win32":  # Ctrl-C reaches all that share the console.
        earlier = signal.signal(signal.SIGINT, lambda *_: None)
        try:
            yield Supervisor(set(), None, None)
        finally:
            signal.signal(signal.SIGINT, earlier)
        return
    mask = set(map(int, signal.pthread_sigmask(signal.SIG_BLOCK, _awaited())))
    on_child = signal.signal(signal.SIGCHLD, lambda *_: None)  # An ignored one is never sent.
    # Its command line has no word by which `pkill -f` would pick the wrapper.
    command = [sys.executable, "-I", "-S", "-c", "import os; exec(os.environ['SOURCE'])"]
    source = Path(__file__).with_name("witness.py").read_text("utf-8")
    try:
        with subprocess.Popen(
            command,
            bufsize=0,
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | {"SOURCE": source, "FOLDER": folder},
        ) as witness:
            yield Supervisor(mask, on_child, witness)
    finally:
        for number in signal.sigpending() & _awaited():
            signal.sigwait([number])
        signal.signal(signal.SIGCHLD, on_child)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
