"""Imports the files under `cases/`, whatever they are called."""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

import pytest

from harness.errors import DeclarationError


class CaseFile(pytest.Module):
    """Unlike test modules, case files have plain names such as `views.py` or `random.py`."""

    def _getobj(self) -> ModuleType:
        __tracebackhide__ = True
        if (self.path.parent / "__init__.py").exists():
            module: ModuleType = super()._getobj()  # type: ignore[no-untyped-call]
            return module
        return _import(self.path)

    def collect(self) -> Iterable[pytest.Item | pytest.Collector]:
        __tracebackhide__ = True
        try:
            return super().collect()
        except DeclarationError as error:
            raise self.CollectError(str(error)) from None


def _import(path: Path) -> ModuleType:
    __tracebackhide__ = True
    # At the end of the path, so that neighbours can be imported but shadow nothing.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    if _is_importable_by_name(path):
        # A neighbour that imports it gets the same module, and registers its ops once.
        if path.stem not in sys.modules:
            pytest.register_assert_rewrite(path.stem)
        return importlib.import_module(path.stem)
    name = f"case_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _is_importable_by_name(path: Path) -> bool:
    try:
        spec = importlib.util.find_spec(path.stem) if path.stem.isidentifier() else None
    except ValueError:
        return False
    return bool(spec and spec.origin and Path(spec.origin).resolve() == path.resolve())
