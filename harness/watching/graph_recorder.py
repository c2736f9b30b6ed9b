"""Records the graphs that a test or a script compiles, for its golden."""

import re
from contextlib import ExitStack
from typing import Any

import torch

from harness._torch.compiler.capture import capturing
from harness._torch.compiler.frames import Frame
from harness._torch.compiler.settings import torch_version, without_caches
from harness.graphs.compilation import Compilation


class GraphRecorder:
    """It turns torch's caches of graphs off, since a hit logs nothing."""

    def __init__(self, from_scratch: bool = False) -> None:
        if from_scratch:
            torch.compiler.reset()
        self._compilations: list[Compilation] = []
        with ExitStack() as stack:
            stack.enter_context(without_caches())
            self._capture = stack.enter_context(capturing(allows_breaks=True, may_rewrite=True))
            self._contexts = stack.pop_all()

    def add(self, frame: Frame) -> None:
        made = self._capture.of_compile(frame.compile_id)
        if made and not any(made is each for each in self._compilations):
            # A line's number would change the golden with each edit above it.
            name = re.sub(r"^torch_dynamo_(resume_in_.*?)(_at_\d+)+$", r"\1", frame.code.co_name)
            made.function = name if name.isidentifier() else "function"
            self._compilations.append(made)

    def finish(self, test: str) -> dict[str, Any]:
        self._contexts.close()
        return {
            "test": test,
            "torch": str(torch_version()),
            "device": "cuda" if "]cuda:" in self._capture.log else "cpu",
            "compilations": [each.to_dict() for each in self._compilations],
        }
