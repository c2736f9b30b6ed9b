"""`TracedCode`: what Dynamo has learnt of a function's Python while it made a graph of it."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
from torch.utils._device import DeviceContext
from torch.utils.hooks import BackwardHook

_LOGGING = ("reorderable_logging_functions", "ignore_logger_methods")


@dataclass(frozen=True)
class TracedCode:
    codes: frozenset[types.CodeType]  # Of the function, and of all that Dynamo went into.
    written: frozenset[type]  # The classes of the objects that it changes, and has not made.
    is_whole: bool  # False if the graph breaks.
    takes_iterator: bool
    # By name, those that Dynamo leaves out of the trace, or calls after the graph.
    logging_functions: frozenset[str]
    default_devices: tuple[Any, ...] | None  # As modes. None if there are others too.

    @classmethod
    def of(cls, output_graph: Any) -> TracedCode:
        effects, config = output_graph.side_effects, torch._dynamo.config
        tracked = ((type(x), effects.id_to_variable.get(id(x))) for x in effects.keepalive)
        kinds = AttributeMutationExisting, ValueMutationExisting
        given = [
            (kind, x) for kind, x in tracked if x is not None and isinstance(x.mutation_type, kinds)
        ]
        modes = tuple(output_graph.torch_function_mode_stack)
        logging = (each for name in _LOGGING for each in getattr(config, name, ()))
        return cls(
            frozenset(output_graph.tracing_context.traced_code),
            # A plain object stands for a global that is assigned.
            frozenset(
                dict if kind is object else kind for kind, x in given if effects.is_modified(x)
            ),
            not output_graph.compile_subgraph_reason.graph_break,
            any(issubclass(kind, Iterator) for kind, _ in given),
            frozenset(getattr(each, "__name__", "") for each in logging),
            modes if all(isinstance(each, DeviceContext) for each in modes) else None,
        )


def draws_from_python(bytecode: types.CodeType) -> bool:
    """Returns whether Dynamo's bytecode takes numbers from `random` before it calls its graph."""
    return any("gen_rand_values" in each for each in bytecode.co_names)


def starts_a_compile(code: types.CodeType) -> bool:
    """Takes code of torch's. A function that has been compiled would compile in a rerun."""
    return code is torch.compile.__code__ or code.co_name == "compile_wrapper"


def set_compiling_flag() -> Callable[[], None]:
    """Has `torch.compiler.is_compiling()` answer yes, and returns what undoes that."""
    compiler: Any = torch.compiler
    undo = ExitStack()
    if hasattr(compiler, "_is_compiling_flag"):
        undo.callback(setattr, compiler, "_is_compiling_flag", compiler._is_compiling_flag)
        compiler._is_compiling_flag = True
    else:  # In 2.16 each thread has its own.
        undo.enter_context(compiler._compile_session_context())
    return undo.close


def sets_backward_hooks(code: types.CodeType) -> bool:
    """Returns whether a module's call runs it only if the module has such hooks."""
    is_of_old_kind = code.co_name == "_maybe_warn_non_full_backward_hook"
    return is_of_old_kind or code is BackwardHook.__init__.__code__
