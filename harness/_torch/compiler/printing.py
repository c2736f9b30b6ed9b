"""Prints a live graph as torch's logs do, but with Triton kernels by name and not by number."""

import re
from typing import Any

import torch
from torch.fx.graph import CodeGen

from harness._torch.compiler.node_notes import notes_on
from harness._torch.distributed.collectives import with_group_names
from harness._torch.patches import Patch
from harness.graphs.notes import with_notes
from harness.graphs.parse import STRING, strip_colour

_NUMBERS = re.compile(rf"#.*|{STRING}|kernel_idx = (\d+), constant_args_idx = (\d+)(.*)")
_CLONED = re.compile(r"tensors_to_clone = \[(.*?)\]")
# Only a launch's first, functional form says what it writes. torch may use a number again, so this
# is keyed by the identity of the launch's constants, which it keeps alive.
_WRITTEN: dict[int, tuple[object, str]] = {}


def graph_text(module: torch.fx.GraphModule) -> str:
    """The graph as it would be logged, with the notes on it."""
    return with_notes(with_stable_names(as_logged(module)), notes_on(module))


def as_logged(module: torch.fx.GraphModule) -> str:
    # A joint graph's own code generator unpacks its arguments, which is not part of the graph.
    with Patch.GRAPH_CODE.replace(CodeGen(), on=module.graph):
        text = module.print_readable(False, include_stride=True, include_device=True)
    return strip_colour(text)


def with_stable_names(text: str) -> str:
    return with_group_names(_with_kernel_names(text))


def _with_kernel_names(text: str) -> str:
    def named(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0]
        from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table as table

        given, rest = table.get_constant_args(int(match[2])), match[3]
        if cloned := _CLONED.search(rest):
            names = ", ".join(sorted(cloned[1].split(", ")))
            _WRITTEN.setdefault(id(given), (given, f", writes = [{names}]"))
            rest = rest.replace(cloned[0], f"tensors_to_clone = [{names}]")
        name = kernel_name(table.get_kernel(int(match[1])))
        constants = {key: _plain(each) for key, each in given.items()}
        listed = f", constants = {constants!r}" if constants else ""
        _, written = _WRITTEN.get(id(given), (None, ""))
        return f"kernel = {name!r}{written}{listed}{rest}"

    return _NUMBERS.sub(named, text) if "kernel_idx" in text else text


def _plain(value: Any) -> object:
    value = getattr(value, "value", value)  # A constexpr.
    return kernel_name(value) or (value if isinstance(value, int | float | None) else str(value))


def kernel_name(kernel: object) -> str:
    """The name of a Triton kernel; empty for anything else."""
    if not type(kernel).__module__.startswith("triton.runtime"):
        return ""
    while hasattr(kernel, "fn"):  # Past autotune, heuristics and jit.
        kernel = kernel.fn
    return str(getattr(kernel, "__name__", ""))
