"""The values that a watched graph gets and returns, by path."""

from collections.abc import Iterator, Mapping

import torch

from harness._torch.tensors import is_plain, parts_of, waited


def leaves(values: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    """Yields the values and their parts. Unlike a case, it sees no attribute of a tensor."""
    for path, value in values.items():
        if isinstance(value, list | tuple):
            yield from leaves({f"{path}[{at}]": each for at, each in enumerate(value)})
            continue
        yield path, (value := waited(value))
        if isinstance(value, torch.Tensor) and not is_plain(value):
            yield from leaves({f"{path}.{name}": each for name, each in parts_of(value).items()})


def plain_tensors_in(values: Mapping[str, object]) -> list[torch.Tensor]:
    return [x for _, x in leaves(values) if isinstance(x, torch.Tensor) and is_plain(x)]
