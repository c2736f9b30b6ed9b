"""The precision in which float32 matrix products really run."""

import functools

import torch

_TF32 = 2.0**-10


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
