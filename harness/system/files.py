"""Reading and writing files safely."""

from __future__ import annotations

import codecs
import hashlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

# Only the holder of a folder's lock writes this, so one that is found is a killed update's.
LOCKED_DRAFT = ".harness-draft.tmp"


def encoding_of(start: bytes) -> str:
    """Editors add a BOM, and PowerShell's `>` writes UTF-16."""
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    for encoding, high_bytes in (("utf-16-le", start[1:8:2]), ("utf-16-be", start[:8:2])):
        if high_bytes == bytes(4):
            return encoding
    return "utf-8-sig"


def decode(data: bytes) -> str:
    return data.decode(encoding_of(data))


def write_atomically(path: Path, data: bytes, draft_name: str = "") -> None:
    """Whatever happens, `path` holds either all of its old bytes or all of the new."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(draft_name or f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Waits for other updates in the folder. It leaves no file there, and ends with the process."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        except (ImportError, OSError):  # Windows and NFS cannot lock a folder.
            from filelock import FileLock

            name = f"harness-{hashlib.sha256(bytes(folder)).hexdigest()[:16]}.lock"
            stack.enter_context(FileLock(Path(tempfile.gettempdir(), name)))
        with suppress(OSError):
            (folder / LOCKED_DRAFT).unlink()
        yield
