"""Keeps a process, and all that it starts, from changing anything outside a few folders."""

import functools
import sys
from collections.abc import Iterable
from pathlib import Path

_DEVICES = ("null", "zero", "nvidia*", "kfd", "dri", "dxg")
# Landlock refuses TCP from Linux 6.7 on, and no other kind of socket.
_SENDING = ("socket.connect", "socket.sendto", "socket.sendmsg")


@functools.cache
def why_not_confinable() -> str:
    if sys.platform != "linux":
        return "only Linux can keep a second process from writing"
    import py_landlock

    try:
        py_landlock.get_abi_version()
    except py_landlock.LandlockError:
        return "this Linux has no Landlock, which keeps a second process from writing"
    return ""


def confine(writable: Iterable[str]) -> None:
    """It cannot be undone. Call it before any thread starts."""
    from py_landlock import AccessFs, Landlock

    rules = Landlock(strict=False).allow_read("/").allow_execute("/")
    rules.add_path_rule(*writable, access=~AccessFs(0))
    devices = [each for name in _DEVICES for each in Path("/dev").glob(name)]
    # A GPU's driver names its threads through /proc.
    rules.add_path_rule("/proc", *devices, access=AccessFs.WRITE_FILE | AccessFs.IOCTL_DEV)
    rules.apply()
    sys.addaudithook(_refuse_sending)


def _refuse_sending(event: str, _: object) -> None:
    if event in _SENDING:
        raise PermissionError("this process may not use the network")
