"""What generated kernels compute. This text is copied into findings, so it uses only torch."""

import zlib

import torch


def tensors_in(value: object) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def plain(value: object) -> object:
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.tolist() if isinstance(value, torch.Tensor) else value


def fill(target: torch.Tensor, arguments: object, place: int) -> torch.Tensor:
    """Fills in distinct whole numbers that change with any element of the arguments."""
    start = 3 + 1000 * place + zlib.crc32(repr(plain(arguments)).encode()) % 50000
    return target.copy_(torch.arange(start, start + target.numel()).view(target.shape))


def write(targets: object, arguments: object) -> None:
    """Fills the targets twice, so that it shows if one shares memory with what is read."""
    for place, target in enumerate(tensors_in(targets) * 2):
        fill(target, arguments, place)


def blank(arguments: object) -> torch.Tensor:
    tensors = tensors_in(arguments)
    return tensors[0].new_empty(tensors[0].shape) if tensors else torch.empty(3)
