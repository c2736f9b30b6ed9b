"""Tells a private name that torch has moved from any other error."""

import sys
import traceback
from pathlib import Path

from harness.system.namesakes import OWN_FOLDER

_PRIVATE = OWN_FOLDER / "_torch"
_HELPERS = ("/importlib/__init__.py", "/contextlib.py", "/_config_module.py", "/torch/__init__.py")


class UnsupportedTorchError(RuntimeError):
    def __init__(self, lacks: str) -> None:
        version = getattr(sys.modules.get("torch"), "__version__", "")
        super().__init__(
            f"The harness cannot work on torch {version}, where a private name has moved: {lacks}\n"
            "  Nothing was tested. Upgrade torch-op-harness, or use an older torch."
        )


def causes(error: BaseException) -> list[BaseException]:
    """The error and those that it wraps or follows, outermost first."""
    found: list[BaseException] = []
    cause: BaseException | None = error
    while cause and cause not in found:
        found.append(cause)
        cause = getattr(cause, "inner_exception", None) or cause.__cause__ or cause.__context__
    return found


def unsupported(error: BaseException) -> UnsupportedTorchError | None:
    """Finds a moved name behind the compiler's wrappers too, where the harness's hooks run."""
    for cause in causes(error):
        if isinstance(cause, UnsupportedTorchError):
            return cause
        if lacks := _lacking(cause):
            return UnsupportedTorchError(lacks)
    return None


def raise_if_moved(error: BaseException) -> None:
    if moved := unsupported(error):
        raise moved from None


def _lacking(error: BaseException) -> str:
    if not isinstance(error, ImportError | AttributeError):
        return ""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith("<frozen") and not frame.filename.endswith(_HELPERS)
    ]
    # The user's own code runs under these frames too, but then it has the last one.
    if not frames or _PRIVATE not in Path(frames[-1].filename).parents or "torch" not in str(error):
        return ""
    return f"{error} (needed in harness/_torch/{Path(frames[-1].filename).relative_to(_PRIVATE)})"
