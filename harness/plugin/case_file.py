"""Imports the files under `cases/`, whatever they are called."""

import hashlib
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

import pytest

from harness.graphs.placeholders import MODULE_SUFFIX
from harness.model.errors import DeclarationError, display_path
from harness.system.heap import not_collecting
from torch_op_harness_plugin.discovery import imported_modules

# No pool of compilers, and no threads that spin, in each worker. The number of threads stays,
# since Inductor generates other code for one.
_SHARING_CORES = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_WAIT_POLICY": "PASSIVE"}


class CaseFile(pytest.Module):
    """A module under `cases/`, which may have a plain name such as `views.py` or `random.py`."""

    def _getobj(self) -> ModuleType:
        __tracebackhide__ = True
        if (self.path.parent / "__init__.py").exists():
            module: ModuleType = super()._getobj()  # type: ignore[no-untyped-call]
            return module
        return _import(self.path)

    def collect(self) -> Iterable[pytest.Item | pytest.Collector]:
        __tracebackhide__ = True
        if hasattr(self.config, "workerinput") and "torch" not in sys.modules:
            for name, value in _SHARING_CORES.items():
                os.environ.setdefault(name, value)
        try:
            with not_collecting():
                return super().collect()
        except DeclarationError as error:
            raise self.CollectError(str(error)) from None


def _import(path: Path) -> ModuleType:
    __tracebackhide__ = True
    # At the end of the path, so that neighbours can be imported but shadow nothing.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    _check_neighbours(path)
    if _origin(path.stem) == path.resolve():
        # A neighbour that imports it gets the same module, and registers its ops once.
        if path.stem not in sys.modules:
            pytest.register_assert_rewrite(path.stem)
        return importlib.import_module(path.stem)
    digits = int(hashlib.sha256(bytes(path)).hexdigest(), 16) % 10**12
    name = re.sub(r"\W", "_", f"{path.stem}{MODULE_SUFFIX}{digits:012}")
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _check_neighbours(path: Path) -> None:
    """Refuses an `import common` that would give another folder's module of that name."""
    for name in imported_modules(path):
        neighbour = path.with_name(f"{name}.py").resolve()
        found = _origin(name) if neighbour.is_file() else None
        # A case file may well be named after the library that it tests.
        if found and found != neighbour and "cases" in found.parts:
            raise DeclarationError(
                f"{display_path(path)} imports {name!r}, which is {display_path(found)} and not "
                "its neighbour. Rename one of the two, or give the folders an __init__.py and "
                "use relative imports."
            )


def _origin(name: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(name) if name.isidentifier() else None
    except ValueError:
        return None
    return Path(spec.origin).resolve() if spec and spec.origin else None
