"""Memory that is mapped by hand: between pages that may not be touched, or with holes."""

import ctypes
import functools
import mmap
import sys
from contextlib import suppress

HAS_GUARD_PAGES = sys.platform != "win32"
UNTOUCHABLE, READABLE, WRITABLE = 0, 1, 3  # As mprotect has them.
GUARD_BYTES = 256 * mmap.PAGESIZE  # They take addresses only. A wrong index may skip a page.
_NO_RESERVE = 0x4000  # Linux's MAP_NORESERVE, which Python names from 3.13 on.


def guarded_memory(size: int, protection: int) -> tuple[mmap.mmap, int]:
    """Maps whole pages for `size` bytes between two guards. Returns where those pages end."""
    end = GUARD_BYTES + -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, end + GUARD_BYTES, flags=mmap.MAP_PRIVATE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for guard in (start, start + end):
        if _libc().mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(GUARD_BYTES), protection):
            raise OSError(ctypes.get_errno(), "mprotect failed")
    return memory, end


def sparse_memory(size: int) -> mmap.mmap:
    """Maps zeros, of which only the pages that are written take memory."""
    if sys.platform != "linux":
        raise OSError("This needs Linux.")
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    with suppress(OSError):  # A kernel that has no huge pages.
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return memory


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)
