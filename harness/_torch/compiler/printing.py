"""Prints a live graph as torch's logs do."""

from __future__ import annotations

import torch
from torch.fx.graph import CodeGen

from harness._torch.patches import Patch
from harness._torch.triton.graphs import with_kernel_names
from harness.graphs.parse import strip_colour


def graph_text(module: torch.fx.GraphModule) -> str:
    # A joint graph's own code generator unpacks its arguments, which is not part of the graph.
    with Patch.GRAPH_CODE.replace(CodeGen(), on=module.graph):
        text = module.print_readable(False, include_stride=True, include_device=True)
    return with_kernel_names(strip_colour(text))
