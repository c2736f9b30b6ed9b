"""Runs tasks for a live program in a second Python, which can change nothing of that program's."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from harness._torch import devices
from harness._torch.compiler.caches import kernel_cache_folders
from harness.execute.endings import Died, Unsent
from harness.execute.executor import TIMEOUT
from harness.execute.spawning import Process, SpawnExecutor
from harness.model.watch_options import VARIABLE
from harness.system import confining

_T = TypeVar("_T")
_MOST_IDLE = 60  # Seconds.
# It is confined before any import can start a thread.
_START = """
import pickle, runpy, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
runpy.run_path({file!r})["confine"]({writable!r})
from harness.execute.spawned import serve
serve({idle})
"""


class ConfinedExecutor(SpawnExecutor):
    """Its process has none of the program's descriptors, and is in none of its process groups."""

    def __init__(self, writable: Sequence[str] = ()) -> None:
        super().__init__()
        self.folder = Path(tempfile.gettempdir())  # In this one it gets one of its own.
        self.while_waiting: Callable[[], None] = lambda: None
        self._writable = writable

    def run(self, task: Callable[[], _T], timeout: int = TIMEOUT) -> _T | Died:
        if why := confining.why_not_confinable():
            return Unsent(f"It needs a process of its own, and {why}")
        if not self.folder.exists():
            return Unsent("The watch has ended")
        if self._process and not Path(self._process.variables["TMPDIR"]).exists():
            self.close()
        return super().run(task, timeout)

    def rest(self) -> None:
        """Call it when a piece of work is done. An idle process must hold no memory of a GPU."""
        if devices.current_gpu() is not None:
            self.close()

    def _start(self) -> Process:
        own = Path(tempfile.mkdtemp(dir=self.folder))
        caches = kernel_cache_folders()
        (own / caches[0].name).symlink_to(caches[0])  # Inductor looks for it in TMPDIR.
        variables = {"TMPDIR": str(own), "TORCHINDUCTOR_COMPILE_THREADS": "1", VARIABLE: ""}
        # The program's threads may be spinning, or bound to all the cores.
        variables["OMP_WAIT_POLICY"] = "PASSIVE"
        writable = list(map(str, [own, *caches, *self._writable]))
        file = confining.__file__
        start = _START.format(file=file, writable=writable, idle=_MOST_IDLE)
        with (own / "printed").open("ab") as printed:
            return Process(variables, start, stderr=printed, start_new_session=True)

    def _while_waiting(self) -> None:
        self.while_waiting()
