"""`pieces`: the tensors as neighbours in one buffer."""

from collections.abc import Iterator

from harness.capture.frozen_args import Tensors
from harness.variants.placing import aligned, dense_strides, new_buffer, order_of
from harness.variants.variant import FOR_AUDIT, CallArgs, Variant, VariantKind


def _make(args: CallArgs) -> Iterator[Variant]:
    paths = [path for path in args.sample if not args.is_declared(PIECES.word, [path])]

    def moved(each: CallArgs) -> Tensors:
        return _as_pieces({path: each.tensors[path] for path in paths})

    if moved(args):
        label = "pieces of one buffer"
        yield Variant(label, paths, lambda each: each.replacing(moved(each)), keeps_values=True)


def _as_pieces(tensors: Tensors) -> Tensors:
    groups: dict[object, Tensors] = {}
    for path, tensor in tensors.items():
        groups.setdefault((tensor.dtype, tensor.device), {})[path] = tensor
    moved = {}
    for group in (group for group in groups.values() if len(group) > 1):
        rooms = {path: aligned(tensor, tensor.numel() + 1) for path, tensor in group.items()}
        buffer, offset = new_buffer(next(iter(group.values())), sum(rooms.values())), 0
        for path, tensor in group.items():
            strides = dense_strides(tensor.shape, order_of(tensor))
            moved[path] = buffer.as_strided(tensor.shape, strides, offset).copy_(tensor)
            offset += rooms[path]
    return moved


PIECES = VariantKind("pieces", _make, [FOR_AUDIT], covered_by="offset")
