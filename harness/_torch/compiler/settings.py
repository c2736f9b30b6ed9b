"""The compiler's settings for one mode."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch._dynamo.config
import torch._functorch.config
import torch._inductor.config
from packaging.version import Version

from harness._torch.compiler.shortcuts import without_bookkeeping
from harness._torch.patches import Patch

V2_SETTING = "enable_auto_functionalized_v2"

CONFIGS: dict[str, Any] = {
    "dynamo": torch._dynamo.config,
    "functorch": torch._functorch.config,
    "inductor": torch._inductor.config,
}

# A hit in one of these caches logs no graph and skips custom passes, and suppressed errors would
# turn a crash into an eager run. Caches of compiled kernels stay on.
_FORCED_OFF = {
    "dynamo": (
        "automatic_dynamic_local_pgo",
        "automatic_dynamic_remote_pgo",
        "caching_precompile",
        "run_gc_after_compile",  # Only for speed: a cell ends with a collection.
        "suppress_errors",
    ),
    "functorch": ("enable_autograd_cache", "enable_remote_autograd_cache"),
    "inductor": ("fx_graph_cache", "fx_graph_remote_cache"),
}


def torch_version() -> Version:
    """The release, so that nightlies and vendor builds count as the version they lead to."""
    return Version(Version(torch.__version__).base_version)


def setting_names(config: str) -> list[str]:
    return list(CONFIGS[config]._config)


def backend_names() -> list[str]:
    return torch.compiler.list_backends(exclude_tags=())


def settings_as_code(
    v2: bool, inductor: Mapping[str, object], dynamo: Mapping[str, object]
) -> dict[str, object]:
    """What a script assigns, by the expression that it assigns to, to compile as a cell does."""
    # A hit in a cache would skip the passes, and go on failing after a fix.
    configs: dict[str, Mapping[str, object]] = {
        "inductor": {**_for_mode(v2, inductor), "fx_graph_cache": False},
        "functorch": {"enable_autograd_cache": False},
        "dynamo": dynamo,
    }
    return {
        f"torch._{config}.config.{name}": value
        for config, values in configs.items()
        for name, value in values.items()
    }


def _for_mode(v2: bool, inductor: Mapping[str, object]) -> dict[str, object]:
    # fallback_random makes Inductor draw the same random numbers as eager.
    settings = {V2_SETTING: v2, "fallback_random": True, **inductor}
    # On a GPU, pad_mm times each product to decide, so its graphs would differ from run to run.
    if not inductor.get("force_shape_pad", CONFIGS["inductor"].force_shape_pad):
        settings.setdefault("shape_padding", False)
    return settings


def _share_of_cores() -> dict[str, int]:
    """Inductor's pool of compilers for one of xdist's workers. By default it has every core."""
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0))
    if not workers or "TORCHINDUCTOR_COMPILE_THREADS" in os.environ:
        return {}
    share = max((os.cpu_count() or 1) // workers, 1)
    return {"compile_threads": min(share, CONFIGS["inductor"].compile_threads or share)}


@contextmanager
def configured(
    v2: bool, calls: int, inductor: Mapping[str, object], dynamo: Mapping[str, object]
) -> Iterator[None]:
    # Each call may recompile.
    dynamo = {"recompile_limit": max(calls, CONFIGS["dynamo"].recompile_limit), **dynamo}
    with ExitStack() as stack:
        stack.enter_context(CONFIGS["inductor"].patch(_share_of_cores() | _for_mode(v2, inductor)))
        stack.enter_context(CONFIGS["dynamo"].patch(dynamo))
        for config, names in _FORCED_OFF.items():
            for entry in filter(None, map(CONFIGS[config]._config.get, names)):
                # A patch would lose to TORCHINDUCTOR_FX_GRAPH_CACHE=1 and to a backend's own.
                stack.enter_context(Patch.SETTING.replace(False, on=entry))
        stack.enter_context(without_bookkeeping())
        torch.compiler.reset()
        yield
