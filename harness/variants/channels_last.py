"""`channels_last`: a tensor of images in that memory format."""

import torch

from harness.variants.variant import FOR_AUDIT, VariantKind

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def _channels_last(tensor: torch.Tensor) -> torch.Tensor | None:
    memory_format = _FORMATS.get(tensor.dim())
    if memory_format is None or tensor.is_contiguous(memory_format=memory_format):
        return None
    return tensor.contiguous(memory_format=memory_format)


CHANNELS_LAST = VariantKind.of_tensors(
    "channels_last", _channels_last, keeps_values=True, used_by=[FOR_AUDIT], covered_by="transposed"
)
