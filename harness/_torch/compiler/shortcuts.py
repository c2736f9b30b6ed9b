"""Skips what torch does in each compile only for its logs, or again in each process."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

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


def remembered_probe(probe: Callable[[Any, str], bool], isa: Any, code: str) -> bool:
    """Probes a vector instruction set once. Each process would start another Python for it."""
    from torch._inductor.cpu_vec_isa import _get_isa_dry_compile_fingerprint
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    # It names the compiler's version, the flags and torch's version.
    fingerprint = _get_isa_dry_compile_fingerprint(isa.build_arch_flags())
    digest = hashlib.sha256((fingerprint + code).encode()).hexdigest()
    mark = Path(cache_dir(), f"harness-probed-{digest[:32]}")
    if passed := mark.exists() or probe(isa, code):
        with suppress(OSError):
            mark.touch()
    return passed
