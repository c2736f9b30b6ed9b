"""A callable that is no registered op, with a schema that is read from one of its calls."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from harness._torch.autograd import FunctionClass, function_class, signature_of_apply
from harness._torch.ops.library import Argument, Schema

_Parameter = inspect.Parameter
_POSITIONAL = (_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD)


@dataclass(frozen=True)
class FunctionOp:
    target: Callable[..., Any]
    positional: Sequence[str]  # The names of the arguments that the call passed by position.
    by_keyword: Sequence[str]  # The others that it passed, or may pass.
    mutated: Sequence[str] = ()  # Those that it was seen to write.

    @classmethod
    def of(cls, target: Callable[..., Any], positional: int, keywords: Sequence[str]) -> FunctionOp:
        own = function_class(target)
        parameters = _parameters(target).values()
        named = [each.name for each in parameters if each.kind in _POSITIONAL]
        numbered = (f"args_{index}" for index in itertools.count())
        names = list(itertools.islice(itertools.chain(named, numbered), positional))
        # A formula returns one gradient for each argument of `apply`, so their number is fixed.
        optional = [] if own else [x.name for x in parameters if x.default is not x.empty]
        others = [name for name in dict.fromkeys([*keywords, *optional]) if name not in names]
        return cls(own.apply if own else target, names, others)

    @property
    def autograd_class(self) -> FunctionClass | None:
        return function_class(self.target)

    def name(self) -> str:
        return qualified_name(self.autograd_class or self.target)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self.target(*args, **kwargs)

    @property
    def schema(self) -> Schema:
        parameters = _parameters(self.target)

        def argument(name: str) -> Argument:
            parameter = parameters.get(name) or _Parameter(name, _Parameter.POSITIONAL_ONLY)
            has_default = parameter.default is not parameter.empty
            default, kind = parameter.default if has_default else None, _type_of(parameter)
            marks = name in self.by_keyword, name in self.mutated
            return Argument(name, *marks, default, kind, kind, has_default, None, frozenset())

        return Schema([argument(name) for name in (*self.positional, *self.by_keyword)], [])


def qualified_name(target: object) -> str:
    named: Any = target if hasattr(target, "__qualname__") else type(target)
    return f"{named.__module__}.{named.__qualname__.rpartition('<locals>.')[2]}"


def _parameters(target: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    if own := function_class(target):
        return signature_of_apply(own).parameters
    with suppress(TypeError, ValueError):  # A built-in may not tell.
        return inspect.signature(getattr(target, "forward", target)).parameters
    return {}


def _type_of(parameter: inspect.Parameter) -> str:
    """The type in a schema's words, as far as the annotation or the default tells it."""
    text = str(parameter.annotation)
    kinds = (each for each in ("Tensor", "float", "int", "bool") if each in text)
    is_container = any(word in text.lower() for word in ("list", "tuple", "sequence", "callable"))
    is_open = parameter.annotation is parameter.empty and parameter.default is None
    kind = "Any" if is_container else next(kinds, "Tensor" if is_open else "Any")
    is_optional = parameter.default is None or "Optional" in text or "None" in text
    return f"Optional[{kind}]" if is_optional else kind
