"""Has Dynamo trace a function anew for a call that is going on, and runs none of it.

That gives a graph for code that was loaded, and one that fits a call whose guards were dropped.
"""

from __future__ import annotations

import dis
import itertools
import random
import re
import threading
import types
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._dynamo import convert_frame
from torch._dynamo.hooks import Hooks
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import _disable_current_modes

from harness._torch.compiler.frame_calls import call_with, parameters_of
from harness._torch.compiler.traced_code import draws_from_python
from harness._torch.compiler.traced_graph import Backend, Frame, TracedGraph
from harness._torch.patches import Patch
from harness.model.raising import UserCodeError, users_code

MOST_TRACES = 8
_Variables = Mapping[str, object]
_IDS = itertools.count(1_000_000)  # So that the program's own frames keep their numbers.
# The second size that it sees makes a graph for all sizes.
_SETTINGS = {"automatic_dynamic_shapes": True, "suppress_errors": False}


class CannotTraceError(Exception):
    """The message follows "since"."""


class _Reached(BaseException):
    """Ends the new bytecode where it calls its graph. Its `args` are the graph's."""


@dataclass(frozen=True, eq=False)
class Retraced:
    graph: TracedGraph
    bytecode: types.CodeType
    guards: Any


class Retracer:
    def __init__(
        self,
        frame: Frame,
        scope: dict[str, Any],
        backend: Backend | None,
        options: Mapping[str, object],
    ) -> None:
        self._frame, self._scope, self._backend = frame, scope, (backend, options)
        # Dynamo keeps what it has learnt of a function's sizes under its name.
        number = next(_IDS)
        self._code = frame.code.replace(co_name=f"{frame.code.co_name} {number}")
        self._state = {"_id": number}
        self._traces: list[Retraced] = []
        self._attempts = 0

    def find(self, variables: _Variables) -> Retraced | None:
        """Returns an earlier trace whose guards hold."""
        own = self._own(variables)
        return next((each for each in self._traces if each.guards.check(own)), None)

    def trace(self, variables: _Variables, running: types.CodeType) -> Retraced:
        """`running` is the bytecode that has made the call."""
        found = self._attempt(variables, may_break=True)
        assert found
        if _after_graph(found.bytecode) != _after_graph(running):
            why = "traced for this call, the function returns or changes other Python values"
            raise CannotTraceError(why)
        self._traces.append(found)
        return found

    def trace_whole(self, variables: _Variables) -> TracedGraph | None:
        """Returns None if the function is no longer one graph."""
        found = self._attempt(variables, may_break=False)
        return found.graph if found else None

    def _attempt(self, variables: _Variables, may_break: bool) -> Retraced | None:
        if self._attempts == MOST_TRACES:
            raise CannotTraceError(f"the function has been traced {MOST_TRACES} times")
        self._attempts, start = self._attempts + 1, random.getstate()
        with convert_frame.compile_lock, _disable_current_modes(), _uncounted(), _unrewound():
            try:
                found = self._trace(self._own(variables), is_whole=True)
            except CannotTraceError:
                if not may_break:
                    return None
                found = self._trace(self._own(variables), is_whole=False)
        if draws_from_python(found.bytecode):
            random.setstate(start)  # Dynamo has drawn examples.
            raise CannotTraceError("the function draws from Python's generator")
        return found

    def _trace(self, variables: dict[str, object], is_whole: bool) -> Retraced:
        graphs = []

        def backend(given: torch.fx.GraphModule, _: object) -> Any:
            output = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output
            graphs.append(TracedGraph.of(replace(self._frame), given, *self._backend, output))
            return _stop

        builtins = self._scope.get("__builtins__", __builtins__)
        frame: Any = types.SimpleNamespace(
            f_code=self._code,
            f_globals=self._scope,
            f_locals=variables,
            f_builtins=builtins if isinstance(builtins, dict) else vars(builtins),
            f_lineno=self._code.co_firstlineno,
            f_lasti=-1,
            closure=self._closure(variables),
        )
        home = torch._dynamo.config.__name__
        settings = {name: x for (owner, name), x in self._frame.settings.items() if owner == home}
        convert = convert_frame.convert_frame_assert(backend, is_whole)
        try:
            with torch._dynamo.config.patch(settings | _SETTINGS), users_code():
                made = convert(frame, None, Hooks(), self._state).guarded_code  # type: ignore[arg-type]
        except UserCodeError as error:
            raise CannotTraceError(f"tracing the function for it raises {error}") from None
        if not (made and graphs):
            raise CannotTraceError("traced for this call, the function has no graph")
        return Retraced(graphs[-1], made.code, made.guard_manager)

    def arguments(self, traced: Retraced, variables: _Variables) -> Sequence[object]:
        """Returns what the new graph gets in this call. Up to there, the bytecode only reads."""
        own = self._own(variables)
        try:
            call_with(
                types.FunctionType(traced.bytecode, self._scope, closure=self._closure(own)), own
            )
        except _Reached as reached:
            return reached.args
        raise AssertionError("Dynamo's bytecode has not called its graph")

    def _own(self, variables: _Variables) -> dict[str, object]:
        """Returns the arguments and free variables. Bytecode may have deleted an unused one."""
        names = *parameters_of(self._code), *self._code.co_freevars
        return {name: variables.get(name) for name in names}

    def _closure(self, variables: _Variables) -> tuple[types.CellType, ...]:
        return tuple(types.CellType(variables[name]) for name in self._code.co_freevars)


def _stop(*args: object) -> None:
    raise _Reached(*args)


@contextmanager
def _uncounted() -> Iterator[None]:
    """A program's tests may count its compiles."""
    saved = {name: each.copy() for name, each in counters.items()}
    try:
        yield
    finally:
        counters.clear()
        counters.update(saved)


@contextmanager
def _unrewound() -> Iterator[None]:
    """Dynamo sets the generators back after a trace, and other threads' numbers would repeat."""
    thread = threading.get_ident()

    def unless_here(rewind: Any, *args: Any, **kwargs: Any) -> None:
        if threading.get_ident() != thread:
            rewind(*args, **kwargs)

    with ExitStack() as stack:
        for each in (Patch.REWIND, Patch.REWIND_GPU, Patch.REWIND_PYTHON):
            stack.enter_context(each.wrap(unless_here))
        yield


def _after_graph(bytecode: types.CodeType) -> list[tuple[str, str]]:
    """Returns what the bytecode does with its graph's results, less Dynamo's own numbers."""
    steps = [x for x in dis.get_instructions(bytecode) if x.opname not in ("EXTENDED_ARG", "NOP")]
    start = next((at for at, x in enumerate(steps) if "graph_out" in str(x.argval)), len(steps))
    return [
        (x.opname, re.sub(r"(?<=_)\d+| at 0x\w+", "", "" if "JUMP" in x.opname else repr(x.argval)))
        for x in steps[start:]
        if "LOAD" in x.opname or "STORE" in x.opname or "BUILD" in x.opname
    ]
