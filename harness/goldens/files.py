"""Reading and writing files safely."""

from __future__ import annotations

import codecs
import os
import shutil
import uuid
from pathlib import Path


def decode(data: bytes) -> str:
    """Editors add a BOM, and PowerShell's `>` writes UTF-16."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_utf16 else "utf-8-sig")


def write_atomically(path: Path, data: bytes) -> None:
    """Whatever happens, `path` holds either all of its old bytes or all of the new."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
