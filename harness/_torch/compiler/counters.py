"""Inductor's counters, which are global to the process."""

import functools
import re
import sys
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch
from torch._dynamo.utils import counters

from harness.system.origins import origin_of_module

_INCREMENT = re.compile(r"""counters\[[^\]]+\]\[\s*["']([\w.]+)["']\s*\]\s*\+?=[^=]""")


def inductor_counters() -> Counter[str]:
    return Counter(counters["inductor"])


@functools.cache
def torch_counter_names() -> set[str]:
    """The names of torch's counters, read from its source.

    Its tables have only the optional passes, and a counter that does not exist reads as zero.
    """
    written = _names_in((Path(torch.__file__).parent / "_inductor").rglob("*.py"))
    return written | set(optional_passes())


def other_counter_names() -> set[str]:
    """The names of the counters in the user's loaded code."""
    return _names_in(
        Path(str(file))
        for name, module in list(sys.modules.items())
        if origin_of_module(name).is_under_test
        and str(file := getattr(module, "__dict__", {}).get("__file__")).endswith(".py")
    )


def _names_in(files: Iterable[Path]) -> set[str]:
    names: set[str] = set()
    for file in files:
        with suppress(OSError):
            names.update(_INCREMENT.findall(file.read_text(encoding="utf-8", errors="replace")))
    return names


def optional_passes() -> dict[str, str]:
    """The setting that switches each optional pass on, by the name of the pass and its counter."""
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
