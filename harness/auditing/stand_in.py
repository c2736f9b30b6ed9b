"""An op with the audited one's schema that is sound by construction.

What goes wrong for it too would go wrong for any op, and so is torch's fault.
"""

import itertools
import zlib
from collections.abc import Callable
from typing import Any

import torch

from harness._torch.ops import library
from harness._torch.ops.library import Op, by_name
from harness._torch.pytree import plain_tensors, tree_map
from harness._torch.tensors import storage_bytes
from harness.capture.frozen_call import FrozenCall
from harness.checks.contracts.kernel_run import KernelRun
from harness.compare.values import has_arithmetic

_NAMESPACE = "harness_stand_in"


def stand_in_for(call: FrozenCall) -> Op:
    """Registers the stand-in. Its results have the sizes of this call's, whatever it is passed."""
    op, example = call.overload, KernelRun.of(call)
    mutated = library.schema_of(op).mutated
    # An op tagged `out` or `inplace` returns its own arguments.
    passed = {id(tensor): path for path, tensor in example.tensors.items()}

    def results(arguments: dict[str, Any], make: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        def rebuild(value: object) -> object:
            if id(value) in passed:
                return arguments[passed[id(value)]]
            if not isinstance(value, torch.Tensor):
                return value
            place = {"dtype": value.dtype, "device": value.device}
            return make(torch.empty_strided(value.shape, value.stride(), **place))  # type: ignore[arg-type]

        return tree_map(rebuild, example.result)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        arguments = by_name(op, args, kwargs)
        generator = torch.Generator().manual_seed(_digest(arguments))
        for tensor in plain_tensors([arguments.get(name) for name in mutated]):
            _scramble(tensor, generator)
        return results(arguments, lambda tensor: _scramble(tensor, generator))

    def fake(*args: Any, **kwargs: Any) -> Any:
        return results(by_name(op, args, kwargs), lambda tensor: tensor)

    names = (f"op{number}" for number in itertools.count())
    name = next(each for each in names if library.is_free(_NAMESPACE, each))
    return library.register(_NAMESPACE, name, library.signature_of(op), kernel, fake, op.tags)


def _digest(arguments: object) -> int:
    """A seed that changes with any element of the arguments, so that a wrong read shows."""
    digest = 0
    for tensor in plain_tensors(arguments):
        dense = tensor.new_empty(tensor.shape).copy_(tensor)
        digest = zlib.crc32(storage_bytes(dense).cpu().numpy().tobytes(), digest)
    return digest


def _scramble(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    target = tensor if has_arithmetic(tensor.dtype) else tensor.view(torch.uint8)
    high = 2 if tensor.dtype == torch.bool else 100
    target.copy_(torch.randint(high, target.shape, generator=generator, device="cpu"))
    return tensor
