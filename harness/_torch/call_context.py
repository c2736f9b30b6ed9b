"""What surrounds a call in a running program, and keeping the harness's work out of it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch._dynamo.utils import set_torch_function_mode_stack
from torch.utils._python_dispatch import _disable_current_modes

from harness._torch.isolation import dispatch_state_restored
from harness.system.threads import ignoring_warnings

_DEVICES = ("cpu", "cuda")


@dataclass(frozen=True)
class GradAndAutocastState:
    """The grad mode and autocast of a call."""

    grad: bool
    inference: bool
    autocast: tuple[tuple[str, bool, torch.dtype], ...]

    @classmethod
    def here(cls) -> GradAndAutocastState:
        casts = ((x, torch.is_autocast_enabled(x), torch.get_autocast_dtype(x)) for x in _DEVICES)
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), tuple(casts))

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        return next((dtype for _, is_on, dtype in self.autocast if is_on), None)

    @contextmanager
    def entered(self, caches: bool = False) -> Iterator[None]:
        """Also undoes a graph's own switches. Without `caches`, autocast keeps no cast."""
        with ExitStack() as stack:
            stack.enter_context(dispatch_state_restored())
            stack.callback(
                GradAndAutocastState.here()._set_autocast, torch.is_autocast_cache_enabled()
            )
            stack.enter_context(torch.inference_mode(self.inference))
            stack.enter_context(torch.set_grad_enabled(self.grad))
            self._set_autocast(caches)
            yield

    def _set_autocast(self, caches: bool) -> None:
        torch.set_autocast_cache_enabled(caches)
        for device, is_on, dtype in self.autocast:
            torch.set_autocast_enabled(device, is_on)
            torch.set_autocast_dtype(device, dtype)


_PLAIN = GradAndAutocastState(
    False, False, tuple((x, False, torch.get_autocast_dtype(x)) for x in _DEVICES)
)


@contextmanager
def disable_user_modes() -> Iterator[None]:
    """Hides what runs inside from the program's modes, hooks on saved tensors and warning filters.

    Dynamo's graph has the work of torch function modes in it already.
    """
    with ExitStack() as stack:
        modes = torch.overrides._get_current_function_mode_stack()
        stack.callback(set_torch_function_mode_stack, modes)
        set_torch_function_mode_stack([])
        stack.enter_context(_disable_current_modes())
        while hooks := torch._C._autograd._top_saved_tensors_default_hooks(True):
            torch._C._autograd._pop_saved_tensors_default_hooks()
            stack.callback(torch._C._autograd._push_saved_tensors_default_hooks, *hooks)
        stack.enter_context(ignoring_warnings())
        stack.enter_context(_PLAIN.entered())
        yield


def why_not_repeatable() -> str:
    """Why nothing can be run beside the program just now, if that is so."""
    if torch._C._functorch.peek_interpreter_stack() is not None:
        return "it is called under a torch.func transform"
    return ""


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def ends_recomputation(error: BaseException) -> bool:
    """Whether it is how a checkpoint stops a forward pass that has given it all it needs."""
    return isinstance(error, torch.utils.checkpoint._StopRecomputationError)


def layout_key(arguments: Sequence[object]) -> int:
    """A number that is equal for equal sizes, strides and sharing. Every call pays for it."""
    parts: list[object] = []
    first: dict[int, tuple[int, int]] = {}
    address, strided = torch._C._storage_address, torch.strided  # type: ignore[attr-defined]
    with torch._C.DisableTorchFunction():
        for index, each in enumerate(arguments):
            if isinstance(each, torch.Tensor) and each.layout is strided and not each.is_nested:
                offset = int(each.storage_offset())
                partner, start = first.setdefault(address(each), (index, offset))
                parts.append((each.shape, each.stride(), not offset, partner, offset - start))
    return hash(tuple(parts))
