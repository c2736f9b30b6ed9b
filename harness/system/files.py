"""Files that several processes write at once."""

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


def claim(folder: Path, key: str) -> bool:
    """Claims the key among the processes that share the folder. True for the first that asks."""
    try:
        (folder / hashlib.sha256(key.encode(errors="replace")).hexdigest()).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def unused_folder() -> str:
    """A temporary path that other processes make only if they need it."""
    return f"{tempfile.gettempdir()}/torch-op-harness-{uuid.uuid4().hex[:8]}"


def write_atomically(path: Path, data: bytes, draft_name: str = "") -> None:
    """Writes a file that, whatever happens, holds all of its old bytes or all of the new."""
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
