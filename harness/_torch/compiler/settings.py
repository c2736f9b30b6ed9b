"""The compiler's settings for one mode."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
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

Configs = Mapping[str, Mapping[str, object]]  # A case's settings, by the keys of CONFIGS.

# A hit in one of these caches logs no graph and skips custom passes. Compiled kernels stay cached.
_CACHES = {"functorch": "enable_autograd_cache", "inductor": "fx_graph_cache"}
# Off in every mode: what outlives a cell, and suppressed errors, which hide a crash behind eager.
_FORCED_OFF = {
    "dynamo": (
        "automatic_dynamic_local_pgo",
        "automatic_dynamic_remote_pgo",
        "caching_precompile",
        "suppress_errors",
    ),
    "functorch": ("enable_remote_autograd_cache",),
    "inductor": ("fx_graph_remote_cache",),
}
_ONLY_FOR_SPEED = "run_gc_after_compile"  # A cell ends with a collection.


def torch_version() -> Version:
    """The release, so that nightlies and vendor builds count as the version they lead to."""
    return Version(Version(torch.__version__).base_version)


def setting_names(config: str) -> list[str]:
    return list(CONFIGS[config]._config)


def backend_names() -> list[str]:
    return torch.compiler.list_backends(exclude_tags=())


def overridden(configs: Configs, uses_caches: bool) -> list[str]:
    """The settings that a case switches on, and that its cell keeps off."""
    return [
        f"{config}_config[{name!r}]"
        for config, name in _forced_off(uses_caches)
        if configs[config].get(name)
    ]


def _forced_off(uses_caches: bool) -> list[tuple[str, str]]:
    always = [(config, name) for config, names in _FORCED_OFF.items() for name in names]
    return always if uses_caches else [*always, *_CACHES.items()]


def settings_as_code(
    v2: bool | None, configs: Configs, uses_caches: bool, expression: Callable[[object], str]
) -> Iterator[str]:
    """The statements with which a script compiles as a cell does."""
    chosen = {name: dict(each) for name, each in configs.items()}
    chosen["inductor"] = _for_mode(v2, configs["inductor"])
    # A hit in a cache would skip the passes, and go on failing after a fix.
    for config, name in () if uses_caches else _CACHES.items():
        chosen[config][name] = False
    for config, values in chosen.items():
        module = f"torch._{config}.config"
        yield from [f"import {module}"] if values else []
        yield from (f"{module}.{name} = {expression(value)}" for name, value in values.items())


def _for_mode(v2: bool | None, inductor: Mapping[str, object]) -> dict[str, object]:
    version = {} if v2 is None else {V2_SETTING: v2}
    # fallback_random makes Inductor draw the same random numbers as eager.
    settings = {**version, "fallback_random": True, **inductor}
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
    v2: bool | None, calls: int, configs: Configs, uses_caches: bool = False
) -> Iterator[None]:
    # Each call may recompile.
    limit = {"recompile_limit": max(calls, CONFIGS["dynamo"].recompile_limit)}
    inductor = _share_of_cores() | _for_mode(v2, configs.get("inductor", {}))
    with ExitStack() as stack:
        stack.enter_context(CONFIGS["inductor"].patch(inductor))
        stack.enter_context(CONFIGS["dynamo"].patch({**limit, **configs.get("dynamo", {})}))
        stack.enter_context(CONFIGS["functorch"].patch(dict(configs.get("functorch", {}))))
        stack.enter_context(_switched_off([*_forced_off(uses_caches), ("dynamo", _ONLY_FOR_SPEED)]))
        stack.enter_context(without_bookkeeping())
        torch.compiler.reset()
        yield


def without_caches() -> AbstractContextManager[None]:
    return _switched_off(each for each in _forced_off(False) if each[1] != "suppress_errors")


@contextmanager
def _switched_off(settings: Iterable[tuple[str, str]]) -> Iterator[None]:
    with ExitStack() as stack:
        for config, name in settings:
            if entry := CONFIGS[config]._config.get(name):
                # torch keeps its own copy of the settings, from which it makes its caches' keys.
                if mark_dirty := getattr(type(CONFIGS[config]), "_mark_get_dict_dirty", None):
                    mark_dirty(CONFIGS[config], name)
                    stack.callback(mark_dirty, CONFIGS[config], name)
                # A patch would lose to TORCHINDUCTOR_FX_GRAPH_CACHE=1 and to a backend's own.
                stack.enter_context(Patch.SETTING.replace(False, on=entry))
        yield


def is_compiled(function: object) -> bool:
    """Whether `torch.compile` has made it. A second `torch.compile` drops the first's options."""
    if isinstance(function, torch._dynamo.OptimizedModule):
        return True
    call = getattr(function, "_compiled_call_impl", None) or function
    is_disabled = getattr(call, "_torchdynamo_disable", False)
    return hasattr(call, "_torchdynamo_orig_callable") and not is_disabled
