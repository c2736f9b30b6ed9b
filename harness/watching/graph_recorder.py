"""Records the graphs that a test or a script compiles, for its golden."""

import copy
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from harness._torch.compiler.capture import capturing
from harness._torch.compiler.settings import torch_version, without_caches
from harness._torch.compiler.traced_graph import Frame
from harness.graphs.compilation import Compilation
from harness.results.graph_record import COMPILATIONS
from harness.results.journal import Journal
from harness.watching.internal_errors import reporting_internal_errors


class GraphRecorder:
    """Saves each compile's graphs in the journal. Caches are off, since a hit logs nothing."""

    def __init__(self, journal: Journal, test: str, from_scratch: bool = False) -> None:
        if from_scratch:
            torch.compiler.reset()
        self._journal, self._test, self._name = journal, test, uuid.uuid4().hex
        self._compilations: list[Compilation] = []
        self._saved: dict[str, object] = {}
        with ExitStack() as stack:
            self._uncached = stack.enter_context(ExitStack())
            self._uncached.enter_context(without_caches())
            self._capture = stack.enter_context(capturing(allows_breaks=True, may_rewrite=True))
            self._capture.after_backward = self._after_backward
            self._contexts = stack.pop_all()

    @contextmanager
    def with_caches(self) -> Iterator[None]:
        self._uncached.close()
        try:
            yield
        finally:
            self._uncached.enter_context(without_caches())

    def add(self, frame: Frame) -> None:
        made = self._capture.of_compile(frame.compile_id)
        if made and not any(made is each for each in self._compilations):
            # A line's number would change the golden with each edit above it.
            name = re.sub(r"^torch_dynamo_(resume_in_.*?)(_at_\d+)+$", r"\1", frame.code.co_name)
            made.function = name if name.isidentifier() else "function"
            self._compilations.append(made)
            self._save()

    def _after_backward(self) -> None:
        with reporting_internal_errors(self._journal):
            self._save()

    def _save(self) -> None:
        """Saves what has changed. A worker that is killed would never save it at its exit."""
        common = {"test": self._test, "torch": str(torch_version())}
        for index, each in enumerate(self._compilations):
            key, graphs = f"{self._name}-{os.getpid()} {index}", each.to_dict()
            if self._saved.get(key) != graphs:
                self._saved[key] = copy.deepcopy(graphs)
                device = "cuda" if "]cuda:" in self._capture.log else "cpu"
                self._journal.note(
                    COMPILATIONS, key, {**common, "device": device, "graphs": graphs}
                )

    def finish(self) -> None:
        self._contexts.close()
        self._save()
