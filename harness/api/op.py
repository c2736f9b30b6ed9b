"""`op`: a Python function as a custom op."""

import functools
import inspect
import itertools
import keyword
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness._torch.ops import library
from harness.graphs.canonical import NAMESPACE_SUFFIX
from harness.model.errors import DeclarationError, Location, points_at_user, user_location

_Function = Callable[..., Any]
_NAME = re.compile(r"\s*(?:(\w+)::)?([\w.]+)?\s*(\(.*)", re.DOTALL | re.ASCII)
_EXAMPLE = '@op("(Tensor(a!) out, Tensor x) -> ()")'


@points_at_user
def op(schema: str, fake: _Function | None = None) -> Callable[[_Function], library.Op]:
    """Registers the decorated function as a custom op, and replaces it by the op.

    The op is named `<file>::<function>` unless `schema` starts with a name. `fake` is the fake
    kernel, which an op that returns nothing does not need.
    """
    parts = _NAME.fullmatch(schema) if isinstance(schema, str) else None
    if not parts:
        raise DeclarationError(f"op takes a schema, as in {_EXAMPLE}; got {schema!r}.")
    namespace, given_name, signature = parts.groups()
    parsed = _parse(signature)
    if fake is not None:
        _check_fit(fake, parsed, "The fake kernel")
    elif parsed.returns_nothing:
        fake = _nothing
    location = user_location()

    @points_at_user
    def register(kernel: _Function) -> library.Op:
        _check_fit(kernel, parsed, "The function")
        name = given_name or getattr(kernel, "__name__", "")
        if not re.fullmatch(r"[A-Za-z_][\w.]*", name, re.ASCII):
            raise DeclarationError(
                f"An op cannot be called {name!r}. Start the schema with an ASCII name: "
                f'"my_op{signature}".'
            )
        if namespace and not library.is_free(namespace, name):
            raise DeclarationError(
                f"{namespace}::{name} is taken. A case can call an op that exists without `op`."
            )
        try:
            return library.register(
                namespace or _free_namespace(location, name),
                name,
                signature,
                _with_defaults(kernel, parsed),
                _with_defaults(fake, parsed) if fake else None,
            )
        except ValueError as error:
            raise DeclarationError(f"torch refuses the op {name!r}: {error}") from None

    return register


def _nothing(*args: object, **kwargs: object) -> None:
    return None


def _parse(signature: str) -> library.Schema:
    try:
        schema = library.parse_schema(f"op{signature}")
    except ValueError as error:
        raise DeclarationError(f"The schema does not parse: {error}") from None
    names = [argument.name for argument in schema.arguments]
    for name in names:
        if names.count(name) > 1:
            raise DeclarationError(f"The schema has two arguments named {name!r}.")
    return schema


def _check_fit(function: _Function, schema: library.Schema, role: str) -> None:
    if not callable(function):
        raise DeclarationError(f"{role} must be callable; got {function!r}.")
    try:
        signature = inspect.signature(function)
    except ValueError:
        return  # A built-in that does not tell.
    positional = [argument.name for argument in schema.arguments if not argument.keyword_only]
    keywords = {argument.name: None for argument in schema.arguments if argument.keyword_only}
    listed = ", ".join([*positional, *(["*", *keywords] if keywords else [])])
    misfit = f"{role} takes {signature}, which does not fit the schema's ({listed})"
    try:
        bound = signature.bind(*positional, **keywords)
    except TypeError as error:
        raise DeclarationError(f"{misfit}: {error}.") from None
    for parameter, argument in bound.arguments.items():
        if isinstance(argument, str) and parameter != argument and parameter in positional:
            raise DeclarationError(f"{misfit}: {parameter!r} would receive {argument!r}.")


def _with_defaults(function: _Function, schema: library.Schema) -> _Function:
    """The dispatcher leaves out arguments that equal their default; this puts them back."""
    positional = [argument.default for argument in schema.arguments if not argument.keyword_only]
    keywords = {item.name: item.default for item in schema.arguments if item.keyword_only}

    @functools.wraps(function)
    def complete(*args: object, **kwargs: object) -> Any:
        return function(*args, *positional[len(args) :], **{**keywords, **kwargs})

    return complete


def _free_namespace(location: Location, name: str) -> str:
    key = location.file, location.line, name
    chosen = library.CHOSEN_NAMESPACES.get(key)
    if not (chosen and library.is_free(chosen, name)):
        chosen = library.CHOSEN_NAMESPACES[key] = _first_free(Path(location.file).stem, name)
    return chosen


def _first_free(file_stem: str, name: str) -> str:
    base = re.sub(r"\W", "_", file_stem, flags=re.ASCII).strip("_")
    if not base.isidentifier() or keyword.iskeyword(base):
        base = f"ops_{base}".rstrip("_")
    numbered = (f"{base}{NAMESPACE_SUFFIX}{number}" for number in itertools.count(2))
    return next(each for each in itertools.chain([base], numbered) if library.is_free(each, name))
