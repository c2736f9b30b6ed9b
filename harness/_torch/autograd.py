"""`torch.autograd.Function`s: their calls, their signatures, and what their formulas return."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo.decorators import skip
from torch.autograd import Function
from torch.autograd.function import BackwardCFunction, _SingleLevelFunction

from harness._torch.patches import Patch

FunctionClass = type[Function]
# Gets the class, its arguments and a function that makes the call, and returns the call's result.
Around = Callable[[FunctionClass, tuple[Any, ...], Callable[[], Any]], Any]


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
    wanted: Callable[[FunctionClass], bool], around: Around
) -> Iterator[None]:
    """Calls `around` in the place of each `apply`, even one that was bound to a name earlier."""
    outer = vars(_SingleLevelFunction).get("apply") or vars(torch._C._FunctionBase)["apply"]
    report = torch.compiler.disable(around)

    @skip
    def apply(function: FunctionClass, /, *args: Any, **kwargs: Any) -> Any:
        proceed = functools.partial(outer.__get__(None, function), *args, **kwargs)
        return report(function, args, proceed) if wanted(function) and not kwargs else proceed()

    with Patch.APPLY.replace(classmethod(apply)):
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
    return returned
