"""`torch.autograd.Function`s: their calls, their signatures, and what their formulas return."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.autograd import Function, forward_ad
from torch.autograd.function import BackwardCFunction, _SingleLevelFunction
from torch.autograd.graph import Node

from harness._torch.patches import Patch
from harness.model.raising import harness_code, run_hook

FunctionClass = type[Function]
# Gets the class, its arguments, a function that makes the call and its node. Returns the result.
AroundForward = Callable[[FunctionClass, tuple[Any, ...], Callable[[], Any], Node], Any]


@dataclass(frozen=True)
class RawGradient:
    """A gradient as a formula returns it, before autograd sums and casts it to fit."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    wanted_shape: tuple[int, ...]
    wanted_dtype: torch.dtype
    leaf: torch.Tensor | None  # The argument, if it is one.


def function_class(value: object) -> FunctionClass | None:
    """The Function that a class or its `apply` stands for."""
    if getattr(value, "__name__", "") == "apply":
        value = getattr(value, "__self__", value)
    return value if inspect.isclass(value) and issubclass(value, Function) else None


def all_function_classes(base: FunctionClass = Function) -> Iterator[FunctionClass]:
    for each in base.__subclasses__():
        yield each
        yield from all_function_classes(each)


def signature_of_apply(function: FunctionClass) -> inspect.Signature:
    signature = inspect.signature(function.forward)
    parameters = list(signature.parameters.values())
    takes_context = function.setup_context is _SingleLevelFunction.setup_context
    if takes_context and parameters and parameters[0].kind is not inspect.Parameter.VAR_POSITIONAL:
        del parameters[0]
    return signature.replace(parameters=parameters)


def has_own_vmap(function: FunctionClass) -> bool:
    return function.vmap is not Function.vmap or function.generate_vmap_rule


@contextmanager
def intercepting_functions(
    wanted: Callable[[FunctionClass], bool], around: AroundForward
) -> Iterator[None]:
    """Calls `around` in the place of each `forward`, in the grad mode of its caller.

    `apply` may be in C, and bound to a name long ago. But it makes a node just before it looks up
    `forward`, so that is replaced for this one call, and Dynamo never sees the replacement.
    """

    def made(node: Any) -> None:
        function: Any = getattr(node, "_forward_cls", None)
        if function is None or not wanted(function):
            return
        own, is_enabled = function.forward, torch.is_grad_enabled()
        if getattr(own, "__module__", None) == __name__:  # Another thread is about to call it.
            return
        skipped = int(function.setup_context is _SingleLevelFunction.setup_context)

        def forward(*args: Any) -> Any:
            patch.stop()
            proceed = torch.no_grad()(functools.partial(own, *args))
            with torch.set_grad_enabled(is_enabled):
                return run_hook(lambda run: around(function, args[skipped:], run, node), proceed)

        patch = mock.patch.object(
            function, "forward", staticmethod(torch.compiler.disable(forward))
        )
        patch.start()

    with Patch.NODE.replace(torch.compiler.disable(made)):
        yield


def watch_formulas(roots: Iterable[torch.Tensor], see: Callable[[RawGradient], None]) -> None:
    """Tells `see` of what each Python formula behind the roots returns, when it runs."""
    pending: list[Any] = [each.grad_fn for each in roots]
    seen = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
            if isinstance(node, BackwardCFunction):
                vars(node)["apply"] = functools.partial(_watched, node, see)


def _watched(node: Any, see: Callable[[RawGradient], None], *cotangents: object) -> object:
    returned = type(node).apply(node, *cotangents)
    with harness_code():
        _show_gradients(node, returned, see)
    return returned


def _show_gradients(node: Any, returned: object, see: Callable[[RawGradient], None]) -> None:
    each_one = returned if isinstance(returned, tuple) else (returned,)
    needed = [x for x, needs in zip(each_one, node.needs_input_grad, strict=False) if needs]
    edges = [(parent, index) for parent, index in node.next_functions if parent is not None]
    for gradient, (parent, index) in zip(needed, edges, strict=False):
        if isinstance(gradient, torch.Tensor) and not gradient.is_nested:
            wanted, leaf = parent._input_metadata[index], getattr(parent, "variable", None)
            see(
                RawGradient(
                    (*gradient.shape,), gradient.dtype, (*wanted.shape,), wanted.dtype, leaf
                )
            )


def tangents_of(values: Mapping[str, object]) -> dict[str, torch.Tensor]:
    """Returns the forward-mode tangents of those values that have one."""
    if forward_ad._current_level < 0:
        return {}
    tensors = {path: each for path, each in values.items() if isinstance(each, torch.Tensor)}
    with forward_ad._set_fwd_grad_enabled(True):
        found = {path: forward_ad.unpack_dual(each).tangent for path, each in tensors.items()}
    return {path: each for path, each in found.items() if each is not None}


def with_tangent(primal: Any, tangent: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(False), torch.enable_grad():
        dual: torch.Tensor = forward_ad.make_dual(primal, tangent.clone())
    return dual
