"""Switches off what torch does in each compile only for its logs, or for nothing."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch._dynamo.guards
import torch._dynamo.utils
import torch._functorch.config
from torch._decomp.decompositions_for_rng import PhiloxState

# Each writes every setting into a record of metrics.
_DUMPS = (
    "_get_dynamo_config_for_logging",
    "_scrubbed_inductor_config_for_logging",
    "_compiler_config_for_logging",
    "_functorch_config_for_logging",
)


@contextmanager
def without_bookkeeping() -> Iterator[None]:
    """A name that this torch lacks only costs its time."""
    with ExitStack() as stack:
        # It flushes the CPU's cache, to time the guards.
        replacements: list[tuple[object, str, object]] = [
            (torch._dynamo.guards, "profile_guard_manager", lambda *_: 0.0)
        ]
        if not os.environ.get("TORCH_TRACE"):
            replacements += [(torch._dynamo.utils, name, lambda: None) for name in _DUMPS]
        if reset := getattr(PhiloxState, "reset", None):
            replacements.append((PhiloxState, "reset", _only_if_used(reset)))
        for owner, name, replacement in replacements:
            if hasattr(owner, name):
                stack.enter_context(mock.patch.object(owner, name, replacement))
        yield


def _only_if_used(reset: Callable[[object], None]) -> Callable[[object], None]:
    """Each compile makes twelve fake tensors for a random state that only this setting reads."""
    return lambda state: reset(state) if torch._functorch.config.functionalize_rng_ops else None
