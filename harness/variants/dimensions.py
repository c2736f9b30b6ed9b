"""`ranks`: tensors with one dimension more, or one fewer."""

import functools
from collections.abc import Iterator

import torch

from harness.variants.resizing import Reshape, leading_groups, reshaped
from harness.variants.variant import FOR_AUDIT, PATHS, CallArgs, Variant, VariantKind


def _make(args: CallArgs) -> Iterator[Variant]:
    for group in leading_groups(args):
        reshapes: dict[str, Reshape] = {"more": lambda tensor: torch.stack([tensor, tensor])}
        if next(iter(group.tensors.values())).dim() > 1:
            reshapes["fewer"] = lambda tensor: tensor[0].clone()
        paths, is_valid = list(group.tensors), group.is_untied and group.is_everything
        for how, reshape in reshapes.items():
            change = functools.partial(reshaped, paths, reshape, {})
            yield Variant(
                f"one dimension {how} for {PATHS}", paths, change, is_surely_valid=is_valid
            )


DIMENSIONS = VariantKind("ranks", _make, [FOR_AUDIT])
