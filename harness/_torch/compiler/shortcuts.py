"""Skips what torch does in each compile only for its logs."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch._functorch.config

from harness._torch.patches import Patch

_DUMPS = Patch.DYNAMO_DUMP, Patch.INDUCTOR_DUMP, Patch.COMPILER_DUMP, Patch.FUNCTORCH_DUMP


@contextmanager
def without_bookkeeping() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(Patch.GUARD_PROFILE.replace(lambda *_: 0.0))  # It flushes CPU caches.
        stack.enter_context(Patch.PHILOX.wrap(_only_if_used))
        for dump in () if os.environ.get("TORCH_TRACE") else _DUMPS:
            stack.enter_context(dump.replace(lambda: None))
        yield


def _only_if_used(reset: Callable[[object], None], state: object) -> None:
    """Skips twelve fake tensors for a random state that only this setting reads."""
    if torch._functorch.config.functionalize_rng_ops:
        reset(state)
