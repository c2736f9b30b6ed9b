"""The precision in which float32 matrix products really run, and the switches for it."""

import functools
from contextlib import suppress
from typing import Any

import torch

_TF32 = 2.0**-10
# torch has an older and a newer set of switches. Each older one sets some of the newer.
_OLDER = (
    *("float32_matmul_precision", "cudnn_allow_tf32", "cublas_allow_fp16_accumulation"),
    *(f"cublas_allow_{each}_reduced_precision_reduction" for each in ("fp16", "bf16")),
)
_NEWER = [("generic", "all")]
_NEWER += [(one, op) for one in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")]


def read_settings() -> dict[Any, Any]:
    """Every switch for TF32 and other reduced precision."""
    found: dict[Any, Any] = {}
    for name in _OLDER:
        with suppress(RuntimeError):  # It refuses once a newer switch contradicts it.
            found[name] = getattr(torch._C, f"_get_{name}")()
    if read := getattr(torch._C, "_get_fp32_precision_getter", None):
        found |= {key: read(*key) for key in _NEWER}
    return found


def write_settings(values: dict[Any, Any]) -> None:
    for key, value in values.items():
        if read_settings().get(key) == value:
            continue
        if isinstance(key, str):
            getattr(torch._C, f"_set_{key}")(*value if isinstance(value, tuple) else [value])
        else:
            vars(torch._C)["_set_fp32_precision_setter"](*key, value)


def product_step(device: torch.device, is_convolution: bool) -> float:
    """The rounding step of a float32 product's operands, if they are cut short; else 0."""
    if device.type == "cpu":
        return _measured(_setting("mkldnn", is_convolution), is_convolution)
    # Not measured: cuBLAS and Triton each decide for themselves whether to use what is allowed.
    return _TF32 * (_setting("cuda", is_convolution) not in ("ieee", "none"))


def _setting(backend: str, is_convolution: bool) -> str:
    if read := getattr(torch._C, "_get_fp32_precision_getter", None):
        return str(read(backend, "conv" if is_convolution else "matmul"))
    if is_convolution:
        return "tf32" if backend == "cuda" and torch.backends.cudnn.allow_tf32 else "ieee"
    return "ieee" if torch.get_float32_matmul_precision() == "highest" else "tf32"


@functools.cache
def _measured(setting: str, is_convolution: bool) -> float:
    """Most CPUs ignore the setting."""
    if setting in ("ieee", "none"):
        return 0.0
    values = torch.rand(128, 128, generator=torch.Generator(), dtype=torch.float32, device="cpu")
    one = torch.eye(128, dtype=torch.float32, device="cpu")
    if is_convolution:
        same = torch.conv2d(values.view(2, 128, 8, 8), one.view(128, 128, 1, 1)).view(128, 128)
    else:
        same = values @ one
    return 2 * float((same - values).abs().max())
