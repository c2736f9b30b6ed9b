"""Runs generated source so that tracebacks, Dynamo and reproducers can read it again."""

from __future__ import annotations

import hashlib
import linecache
from collections.abc import Mapping
from typing import Any


def run_source(source: str, stem: str, names: Mapping[str, object]) -> dict[str, Any]:
    """Returns the globals that it leaves. Ops that it declares get the namespace `stem`."""
    file = f"generated_{hashlib.sha256(source.encode()).hexdigest()[:12]}/{stem}.py"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    scope: dict[str, Any] = {**names, "__name__": f"generated_{stem}"}
    exec(compile(source, file, "exec"), scope)
    return scope
