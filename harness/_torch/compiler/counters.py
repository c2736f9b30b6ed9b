"""Inductor's counters, which are global to the process."""

from __future__ import annotations

import functools
import re
import sys
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch
from torch._dynamo.utils import counters

_INCREMENT = re.compile(r"""counters\[[^\]]+\]\[\s*["']([\w.]+)["']\s*\]\s*\+?=[^=]""")


def inductor_counters() -> Counter[str]:
    return Counter(counters["inductor"])


@functools.cache
def torch_counter_names() -> set[str]:
    """torch keeps no list of them, and reading one that does not exist gives zero."""
    written = _names_in((Path(torch.__file__).parent / "_inductor").rglob("*.py"))
    return written | set(optional_passes())


def other_counter_names() -> set[str]:
    """Those that the user's loaded code counts."""
    return _names_in(
        Path(str(file))
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] not in ("torch", "sympy", *sys.stdlib_module_names)
        and str(file := getattr(module, "__dict__", {}).get("__file__")).endswith(".py")
    )


def _names_in(files: Iterable[Path]) -> set[str]:
    names: set[str] = set()
    for file in files:
        with suppress(OSError):
            names.update(_INCREMENT.findall(file.read_text(encoding="utf-8", errors="replace")))
    return names


def optional_passes() -> dict[str, str]:
    """By name, which is also that of its counter, the setting that switches a pass on."""
    from torch._inductor.fx_passes import group_batch_fusion, split_cat

    before = [*split_cat.PRE_GRAD_PATTERNS, *group_batch_fusion.PRE_GRAD_FUSIONS]
    after = [*split_cat.POST_GRAD_PATTERNS, *group_batch_fusion.POST_GRAD_FUSIONS]
    return {
        **dict.fromkeys(before, "pre_grad_fusion_options"),
        **dict.fromkeys(after, "post_grad_fusion_options"),
    }


def is_empty_pass(name: str) -> bool:
    """Whether torch takes the option, but has no pattern behind it."""
    from torch._inductor.fx_passes import split_cat

    matcher = {**split_cat.PRE_GRAD_PATTERNS, **split_cat.POST_GRAD_PATTERNS}.get(name)
    return matcher is not None and not matcher.patterns
