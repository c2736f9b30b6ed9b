"""Keeps a function that is run again to the calls for which Dynamo's trace vouches."""

import gc
import sys
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from harness._torch.compiler.traced_code import (
    TracedCode,
    set_compiling_flag,
    sets_backward_hooks,
    starts_a_compile,
)
from harness.capture.python_state import PythonState, name_of_code, with_inner_codes
from harness.system.origins import Origin, origin_of_file
from harness.watching.refusals import CannotCheckError

_ASKS, _ASKS_DYNAMO = "is_compiling", "is_dynamo_compiling"


class UntracedCallError(BaseException):
    """The function was stopped before a call of what the message names."""


class TracedPath:
    """What one graph's function may call. Dynamo breaks a graph at any effect that it lacks."""

    def __init__(self, traced: TracedCode) -> None:
        self.traced = traced
        self.codes = {each for code in traced.codes for each in with_inner_codes(code)}
        self.builtins: set[str] | None = None  # Those of the first run. No trace lists them.

    def follows(self, code: types.CodeType) -> bool:
        return code in self.codes


class PathGuard:
    """Sees each call of one run before it begins. It also answers `is_compiling` as Dynamo did."""

    def __init__(self, path: TracedPath, state: PythonState, has_threads: bool) -> None:
        self._path, self._state, self._has_threads = path, state, has_threads
        self._thread, self._builtins = threading.get_ident(), set[str]()
        self._free: object = None  # Until this frame returns, nothing is looked at.
        self._code: types.CodeType | None = None
        self._own: types.FrameType | None = None  # The function's, while it runs.
        self._has_seen_all = False
        self._asking: tuple[types.FrameType, Callable[[], None]] | None = None

    @contextmanager
    def following(self, code: types.CodeType) -> Iterator[None]:
        """Follows the first call of this code."""
        self._code = code
        gc.callbacks.append(self._collecting)
        sys.setprofile(self._see)
        try:
            yield
        finally:
            sys.setprofile(None)
            gc.callbacks.remove(self._collecting)
            self._answered()
            self._own = self._free = None
        if not self._has_seen_all:
            raise CannotCheckError("tracing", "its calls could not be followed")
        if self._path.builtins is None:
            self._path.builtins = self._builtins

    def _collecting(self, phase: str, _: object) -> None:
        """A collection runs the finalizers of any of the program's objects."""
        if threading.get_ident() == self._thread:
            if phase == "start" and self._free is None:
                self._free = gc
            elif phase == "stop" and self._free is gc:
                self._free = None

    def _see(self, frame: types.FrameType, event: str, value: Any) -> None:
        if self._own is None:
            if event == "call" and frame.f_code is self._code:
                self._own, self._code = frame, None
        elif event == "return":
            if frame is self._own:
                self._own, self._has_seen_all = None, self._free is None
            if frame is self._free:
                self._free = None
            if self._asking and frame is self._asking[0]:
                self._answered()
        elif self._free is None:
            if event == "call":
                self._see_function(frame)
            elif event == "c_call" and frame.f_code in self._path.codes:
                self._see_builtin(value)

    def _see_builtin(self, function: Any) -> None:
        name, allowed = function.__qualname__, self._path.builtins
        if function.__name__ in self._path.traced.logging_functions:
            raise CannotCheckError("tracing", f"it calls `{name}`, which Dynamo sets aside")
        if allowed is not None and name not in allowed:
            raise UntracedCallError(f"`{name}`")
        self._builtins.add(name)

    def _see_function(self, frame: types.FrameType) -> None:
        code, origin = frame.f_code, origin_of_file(frame.f_code.co_filename)
        if code.co_name in self._path.traced.logging_functions:
            raise CannotCheckError("tracing", f"it calls `{code.co_name}`, which Dynamo sets aside")
        if origin is Origin.HARNESS or code.co_name == "__del__":
            # Not the one that would end the pause, which is itself made in a callback.
            self._free = None if code is self._collecting.__code__ else frame
        elif origin is Origin.TORCH:
            self._see_torchs(frame)
        elif not origin.is_under_test:
            return
        elif code not in self._path.codes:
            if not _is_formula(frame):
                raise UntracedCallError(name_of_code(code))
            self._free = frame
        elif code not in self._state.codes:  # As after an import inside the function.
            if set(code.co_freevars) - {"__class__"}:
                why = f"the variables of {name_of_code(code)} could not be saved"
                raise CannotCheckError("tracing", why)
            self._state.add_globals(code, frame.f_globals)

    def _see_torchs(self, frame: types.FrameType) -> None:
        code, caller = frame.f_code, frame.f_back
        if starts_a_compile(code):
            raise CannotCheckError("tracing", "in eager it would compile something")
        if sets_backward_hooks(code):  # No result shows them.
            raise UntracedCallError("a module's backward hook")
        if code.co_name not in (_ASKS, _ASKS_DYNAMO) or self._asking:
            return
        while caller and origin_of_file(caller.f_code.co_filename) is Origin.PYTHON:
            caller = caller.f_back  # Past `deprecated`.
        if not (caller and caller.f_code in self._path.codes):
            return
        if code.co_name == _ASKS and not self._has_threads:
            self._asking = frame, set_compiling_flag()
        elif origin_of_file(caller.f_code.co_filename).is_under_test:  # torch may go either way.
            threads = ", and other threads would see the answer" * (code.co_name == _ASKS)
            raise CannotCheckError("tracing", f"it asks `{code.co_name}`{threads}")

    def _answered(self) -> None:
        if self._asking:
            self._asking[1]()
            self._asking = None


def _is_formula(frame: types.FrameType) -> bool:
    """Returns whether autograd calls it, for a tangent. Dynamo traces no such method."""
    return bool(frame.f_back and frame.f_back.f_code.co_name == "apply_jvp")
