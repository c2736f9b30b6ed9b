"""Writes calls as source, and runs source so that tracebacks and Dynamo can read it."""

import hashlib
import keyword
import linecache
from collections.abc import Iterable, Mapping
from typing import Any


def call_source(function: str, args: Iterable[object], kwargs: Mapping[str, object]) -> str:
    """A call whose arguments are source already. A list or tuple of those becomes a list."""
    named = (
        f"{name}={_listed(value)}"
        if name.isidentifier() and not keyword.iskeyword(name)
        else f"**{{{name!r}: {_listed(value)}}}"
        for name, value in kwargs.items()
    )
    return f"{function}({', '.join([*map(_listed, args), *named])})"


def _listed(value: object) -> str:
    return f"[{', '.join(map(_listed, value))}]" if isinstance(value, list | tuple) else str(value)


def run_source(source: str, stem: str, names: Mapping[str, object]) -> dict[str, Any]:
    """Runs the source, and returns its globals. Ops that it declares get the namespace `stem`."""
    file = f"generated_{hashlib.sha256(source.encode()).hexdigest()[:12]}/{stem}.py"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    scope: dict[str, Any] = {**names, "__name__": f"generated_{stem}"}
    exec(compile(source, file, "exec"), scope)
    return scope
