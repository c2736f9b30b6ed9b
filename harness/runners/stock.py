"""`stock`: `torch.compile(fn)` as people write it. `restart`: the same, from a warm cache."""

from dataclasses import replace
from typing import TypeVar

from harness.runners.runner import Runner, Suspect
from harness.runners.torch_compile import INDUCTOR, TorchCompile

CACHE = "cache"  # The stage.
_R = TypeVar("_R", bound=Runner)
_CACHES = Suspect(CACHE, "torch's caches", ["With the caches of graphs off, it is right."])


def _automatic(runner: _R) -> _R:
    simpler = runner.simpler and _automatic(runner.simpler)
    return replace(runner, is_automatic=True, simpler=simpler)


def stock_runners(plain: TorchCompile) -> list[TorchCompile]:
    """`stock` and `restart`, with the backend of that runner."""
    uncached = _automatic(plain)
    cached = replace(uncached, axes=["grad"], simpler=uncached, suspect=_CACHES, uses_caches=True)
    # Its graphs are those of the standard modes, less the ones that a cache has.
    cached = replace(cached, has_golden=False)
    return [
        replace(cached, name="stock", varies_calls=True),
        replace(cached, name="restart", restarts=True),
    ]


STOCK, RESTART = stock_runners(INDUCTOR)
