"""Follows running Python code: the variables that it uses, and the line that it is at."""

import inspect
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from harness._torch.ops.library import Op
from harness.capture.captured import Variable
from harness.capture.restoring import Undo
from harness.compare.leaves import walk
from harness.system.origins import origin_of_file

NO_STATE = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type)


@dataclass
class WatchedVariable:
    """A variable that a function has used in this run."""

    variable: Variable
    contents: dict[str, object]  # By path, when it was last looked at.
    undo: Undo  # Of its binding and its containers.
    ops: set[Op] = field(default_factory=set)  # Whose kernels use it.
    changes: bool = False  # At each call.
    undo_to_second_call: Undo | None = None  # Until that call has come to it.

    @classmethod
    def of(cls, variable: Variable) -> "WatchedVariable":
        contents, undo = dict(walk(variable.get(), "")), Undo()
        undo.save_binding(variable)
        for value in contents.values():
            undo.save_container(value)
        return cls(variable, contents, undo)

    def changed(self) -> tuple[dict[str, object], list[str]]:
        """Its contents now, and the paths at which they differ from the last look."""
        was, now = self.contents, dict(walk(self.variable.get(), ""))
        return now, [
            path for path in {*now, *was} if now.get(path, self) is not was.get(path, self)
        ]

    def meet_again(self) -> None:
        """Code that is not followed may set it for one call's length, before it is first seen."""
        if self.undo_to_second_call and self.changed()[1]:
            self.undo = self.undo_to_second_call
        self.undo_to_second_call = None

    def restore(self) -> None:
        self.undo.close()


@contextmanager
def profiling(function: Callable[[types.FrameType, str, object], None] | None) -> Iterator[None]:
    earlier = sys.getprofile()
    sys.setprofile(function)
    try:
        yield
    finally:
        sys.setprofile(earlier)


def users_line() -> str:
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        if origin_of_file(frame.f_code.co_filename).is_under_test:
            return f"used at {Path(frame.f_code.co_filename).name}:{line}"
    return "used by torch"
