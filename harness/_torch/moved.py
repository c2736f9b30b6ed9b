"""Tells a private name that torch has moved from any other error."""

from __future__ import annotations

import sys
import traceback
from pathlib import Path

_PRIVATE = Path(__file__).parent
_HELPERS = (
    "/importlib/__init__.py",
    "/unittest/mock.py",
    "/contextlib.py",
    "/_config_module.py",
    "/torch/__init__.py",
)


class UnsupportedTorchError(RuntimeError):
    def __init__(self, lacks: str) -> None:
        version = getattr(sys.modules.get("torch"), "__version__", "")
        super().__init__(
            f"The harness cannot work on torch {version}, where a private name has moved: {lacks}\n"
            "  Nothing was tested. Upgrade torch-op-harness, or use an older torch."
        )


def raise_if_moved(error: BaseException) -> None:
    """Looks behind the compiler's wrappers too, since the harness's hooks run inside it."""
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause and cause not in seen:
        seen.append(cause)
        if isinstance(cause, UnsupportedTorchError):
            raise cause from None
        if lacks := _lacking(cause):
            raise UnsupportedTorchError(lacks) from None
        cause = getattr(cause, "inner_exception", None) or cause.__cause__ or cause.__context__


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
    return f"{error} (needed in harness/_torch/{Path(frames[-1].filename).name})"
