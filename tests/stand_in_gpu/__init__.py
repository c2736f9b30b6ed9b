"""A stand-in for a GPU: `pytest -p stand_in_gpu --harness-device cuda` on a CPU build of torch.

Its tensors are on `cuda:0`. They have no `.numpy()`, and an op refuses to mix them with the CPU's.
`poison()` makes every later call fail, as a device-side assert does. The harness finds that it
cannot fork. Inductor has no code for the device, so its graphs are replayed.
"""

import ctypes
from pathlib import Path

import torch
from torch.utils.cpp_extension import load

from harness._torch import devices
from harness._torch.compiler import replays
from harness.system import gpus

_source = Path(__file__).with_name("device.cpp")
_library = ctypes.CDLL(load("stand_in_gpu", [str(_source)], is_python_module=False))
_library.is_poisoned.restype = ctypes.c_bool
poison = _library.poison


def _synchronize(device=None):
    if _library.is_poisoned():
        raise RuntimeError("CUDA error: device-side assert triggered")


def _get_rng_state(device=None):
    _synchronize()
    return torch.zeros(1, dtype=torch.uint8, device="cpu")  # Its ops draw from the CPU's generator.


vars(torch.cuda).update(
    _lazy_init=lambda: None,
    is_initialized=lambda: True,
    is_current_stream_capturing=lambda: False,
    current_device=lambda: 0,
    set_device=lambda index: None,
    get_device_name=lambda device=None: "stand-in",
    get_rng_state=_get_rng_state,
    set_rng_state=lambda state, device=None: _synchronize(),
    synchronize=_synchronize,
)
gpus.free_memory = lambda: [1 << 20]
devices.why_unavailable = lambda device: ""
devices.can_fork = lambda: False
replays._launches_triton_on_cpu = lambda module: True
torch.serialization.register_package(
    0,
    lambda storage: "cuda:0" if storage.device.type == "cuda" else None,
    lambda storage, tag: (
        torch.empty(0, dtype=torch.uint8).set_(storage).cuda().untyped_storage()
        if tag.startswith("cuda")
        else None
    ),
)
