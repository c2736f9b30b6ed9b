"""Runs a program so that it gets each signal once, as if nothing stood in front of it."""

import functools
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from harness.system.processes import end_with_parent

_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGWINCH")


class Supervisor:
    def __init__(self, mask: set[int], witness: "subprocess.Popen[bytes] | None") -> None:
        self._mask, self._witness = mask, witness

    def start(
        self, command: Sequence[str], environment: Mapping[str, str]
    ) -> "subprocess.Popen[bytes]":
        prepare = functools.partial(_as_unwatched, self._mask) if self._witness else None
        return subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=prepare)

    def wait(self, program: "subprocess.Popen[bytes]") -> int:
        while self._witness and program.poll() is None:
            number = signal.sigwait(_awaited())
            if number != signal.SIGCHLD and not self._has_reached(program, number):
                program.send_signal(number)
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


def _as_unwatched(mask: set[int]) -> None:
    end_with_parent()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _awaited() -> set[int]:
    return {getattr(signal, each) for each in (*_PASSED_ON, "SIGCHLD")}


@contextmanager
def supervising(folder: str) -> Iterator[Supervisor]:
    """No signal that is passed on ends this process in here. If it is killed, the folder goes."""
    if sys.platform == "win32":  # Ctrl-C reaches all that share the console.
        earlier = signal.signal(signal.SIGINT, lambda *_: None)
        try:
            yield Supervisor(set(), None)
        finally:
            signal.signal(signal.SIGINT, earlier)
        return
    mask = set(map(int, signal.pthread_sigmask(signal.SIG_BLOCK, _awaited())))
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
            yield Supervisor(mask, witness)
    finally:
        for number in signal.sigpending() & _awaited():
            signal.sigwait([number])
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
