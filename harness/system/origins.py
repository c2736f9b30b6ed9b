"""Tells whose code a file or a module is."""

import functools
import importlib.metadata
import sys
import sysconfig
import traceback
import types
from enum import Enum
from pathlib import Path

from harness.system.namesakes import OWN_FOLDER


class Origin(Enum):
    HARNESS = "this package"
    TEST_TOOL = "pytest and its plugins"
    TORCH = "torch, and the packages that it works through"
    PYTHON = "the standard library"
    INSTALLED = "any other package in site-packages"
    USER = "everything else, editable installs included"

    @property
    def is_under_test(self) -> bool:
        """Whether a case's function, kernels and data can come from here."""
        return self in (Origin.INSTALLED, Origin.USER)


_PACKAGES = {
    "harness": Origin.HARNESS,
    **dict.fromkeys(["pytest", "_pytest", "pluggy", "expecttest", "hypothesis"], Origin.TEST_TOOL),
    **dict.fromkeys(["torch", "triton", "numpy", "sympy", "mpmath"], Origin.TORCH),
    **dict.fromkeys([*sys.stdlib_module_names, "typing_extensions"], Origin.PYTHON),
}


@functools.cache
def origin_of_file(file: str) -> Origin:
    path = Path(file)
    for package, origin in _PACKAGES.items():  # These may be checkouts, as a built torch is.
        folders = getattr(sys.modules.get(package), "__path__", ())
        if any(map(path.is_relative_to, [OWN_FOLDER] if origin is Origin.HARNESS else folders)):
            return origin
    if {"site-packages", "dist-packages"} & set(path.parts):
        return Origin.INSTALLED
    is_pythons = file.startswith("<frozen") or path.is_relative_to(sysconfig.get_path("stdlib"))
    return Origin.PYTHON if is_pythons else Origin.USER


def origin_of_module(name: object) -> Origin:
    package = str(name).partition(".")[0]
    if package == OWN_FOLDER.name and (file := getattr(sys.modules.get(str(name)), "__file__", "")):
        return origin_of_file(file)  # A project may have modules of its own under this name.
    file = getattr(sys.modules.get(package), "__file__", None)
    return _PACKAGES.get(package) or origin_of_file(file or "")


def is_being_imported(module: object) -> bool:
    spec = isinstance(module, types.ModuleType) and vars(module).get("__spec__")
    return bool(getattr(spec, "_initializing", False))


def is_installed(package: str) -> bool:
    """Whether the reader of a script could install the package, so that an import is enough."""
    return origin_of_module(package) is not Origin.USER or package in _distributed()


@functools.cache
def _distributed() -> set[str]:
    return set(importlib.metadata.packages_distributions()) & set(sys.modules) - {"tests", "cases"}


def frames_of(error: BaseException, *left_out: Origin) -> list[traceback.FrameSummary]:
    """The error's traceback, less the harness's frames and those from `left_out`."""
    frames = traceback.extract_tb(error.__traceback__)
    hidden = (Origin.HARNESS, *left_out)
    return [frame for frame in frames if origin_of_file(frame.filename) not in hidden]
