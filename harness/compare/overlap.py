"""Questions about where a tensor's elements lie."""

import torch


def repeats(tensor: torch.Tensor) -> bool:
    """Whether it is expanded, so that several elements lie in one place."""
    return any(
        size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )


def has_gaps(tensor: torch.Tensor) -> bool:
    return span(tensor) > tensor.numel()


def span(tensor: torch.Tensor) -> int:
    """The number of elements from its first to its last, gaps included."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return sum((size - 1) * step for size, step in pairs) + 1 if tensor.numel() else 0


def overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether two tensors have a byte in common. Two column blocks of one matrix do not."""
    starts = [each.data_ptr() for each in (one, other)]
    ends = [each.data_ptr() + span(each) * each.element_size() for each in (one, other)]
    if max(starts) >= min(ends):
        return False
    marks = torch.zeros(max(ends) - min(starts), dtype=torch.bool, device="cpu")

    def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
        width = tensor.element_size()
        strides = [step * width for step in tensor.stride()]
        return marks.as_strided(
            [*tensor.shape, width], [*strides, 1], tensor.data_ptr() - min(starts)
        )

    bytes_of(one).fill_(True)
    return bool(bytes_of(other).any())


def overlaps_itself(tensor: torch.Tensor) -> bool:
    places = torch.arange(span(tensor), device="cpu").as_strided(tensor.shape, tensor.stride())
    return len(places.unique()) < tensor.numel()
