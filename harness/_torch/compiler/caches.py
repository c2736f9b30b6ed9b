"""torch's caches of compiled graphs: where they lie, and what is looked up in them."""

import os
import re
import sys
import tempfile
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from harness._torch.patches import Patch
from harness.graphs.compilation import AOT_CACHE, FX_CACHE, Lookup

# An address in this process. A kernel that reads it in another is left with a wild pointer.
KERNEL_VARIABLE = "_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"


def is_generated(module_name: str) -> bool:
    """Whether Inductor has made the module. It names them by their key in its cache."""
    return any(re.fullmatch(r"c[a-z2-7]{51}", part) for part in module_name.split("."))


@contextmanager
def caching_in(folder: str) -> Iterator[None]:
    """Keeps graphs in the folder, or in a new one. Compiled kernels stay in the shared cache."""
    with ExitStack() as stack:
        root = Path(folder or stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(Patch.FX_FOLDER.replace(lambda: str(root / "fxgraph")))
        stack.enter_context(Patch.AOT_FOLDER.replace(lambda: str(root / "aotautograd")))
        yield


@contextmanager
def watching_lookups(see: Callable[[Lookup], None]) -> Iterator[None]:
    def preparing(prepare: Any, *args: Any, **kwargs: Any) -> Any:
        key, facts = prepare(*args, **kwargs)
        if key is None:
            see(Lookup(FX_CACHE, "bypass", facts.get("cache_bypass_reason", "")))
        return key, facts

    def loading(load: Any, key: str, parts: list[str], *args: Any, **kwargs: Any) -> Any:
        graph, facts = load(key, parts, *args, **kwargs)
        see(Lookup(FX_CACHE, "miss" if graph is None else "hit", key=key, parts=parts))
        return graph, facts

    def keying(make_key: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            key, parts = make_key(*args, **kwargs)
        except Exception as error:
            see(Lookup(AOT_CACHE, "bypass", str(error)))
            raise
        see(Lookup(AOT_CACHE, "keyed", key=key, parts=parts))
        return key, parts

    with Patch.FX_KEY.wrap(preparing), Patch.FX_LOOKUP.wrap(loading), Patch.AOT_KEY.wrap(keying):
        yield


def aot_cache_hits() -> int:
    return torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"]


def hashes_source(graph_pass: Any) -> bool:
    """Whether the pass has a `uuid()` that is seen to read a file or a function's source."""
    from torch._inductor.custom_graph_pass import get_hash_for_files

    entered: set[str] = set()

    def profile(frame: types.FrameType, event: str, function: Any) -> None:
        entered.add(function.__name__ if event == "c_call" else frame.f_code.co_name)

    if not hasattr(graph_pass, "uuid"):
        return False
    get_hash_for_files.cache_clear()
    earlier = sys.getprofile()
    sys.setprofile(profile)
    try:
        graph_pass.uuid()
    finally:
        sys.setprofile(earlier)
    return bool(entered & {"open", "getsourcelines"})


def key_tag() -> str:
    return str(getattr(torch.compiler.config, "cache_key_tag", ""))


def kernel_cache_folders() -> list[Path]:
    """Returns where Inductor, Triton and extensions keep their builds; Inductor's default first."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    home = Path(os.environ.get("TRITON_HOME", "~")).expanduser()
    folders = [
        Path(default_cache_dir()),
        Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR", default_cache_dir())),
        Path(os.environ.get("TRITON_CACHE_DIR", home / ".triton" / "cache")),
        Path(os.environ.get("TORCH_EXTENSIONS_DIR", "~/.cache/torch_extensions")).expanduser(),
    ]
    for each in folders[: 3 if "triton" in sys.modules else 2]:
        with suppress(OSError):
            each.mkdir(parents=True, exist_ok=True)
    return [each.absolute() for each in folders if each is folders[0] or each.is_dir()]
