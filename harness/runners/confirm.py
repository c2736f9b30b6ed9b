"""Confirms from the graphs that a mode took effect, so that nothing passes under a false label."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

import torch

from harness._torch.compiler.settings import V2_SETTING
from harness._torch.ops.library import always_takes_v2, find_op
from harness._torch.tensors import is_marked_dynamic
from harness.api.options import Spec
from harness.graphs.canonical import stable_op_name
from harness.graphs.compilation import Compilation
from harness.graphs.inputs import user_name
from harness.graphs.types import has_symbols
from harness.model.modes import BACKENDS, Mode
from harness.model.report import finding

_WRAPPERS = {"v1": "auto_functionalized", "v2": "auto_functionalized_v2"}
_STAGES = {"aot_eager": ["aot"], "inductor": ["aot", "post_grad"]}


def missing_graphs(compilations: Sequence[Compilation], spec: Spec, mode: Mode) -> str | None:
    if not compilations:
        return finding(
            "torch.compile captured no graph, so nothing was tested",
            [
                "Either the case does nothing with a tensor, or compiling is switched off",
                "(TORCHDYNAMO_DISABLE, TORCH_COMPILE_DISABLE, torch.compiler.disable, set_stance).",
            ],
        )
    if any(each.is_stale for each in compilations):
        return "The backend edited the graph but did not call recompile(), so the old one ran"
    if mode.backend in BACKENDS and not callable(spec.backend):
        for stage in _STAGES[mode.backend]:
            if not all(stage in compilation.logs for compilation in compilations):
                return finding(
                    f"{mode.backend} logged no {stage} graph on torch {torch.__version__}",
                    [f"The harness reads it from TORCH_LOGS={stage}_graphs, which may have moved."],
                )
    return None


def functionalization_mismatch(
    compilations: Sequence[Compilation], spec: Spec, mode: Mode
) -> str | None:
    wrapped: dict[str, set[str]] = {"v1": set(), "v2": set()}
    for graph in (graph for each in compilations for graph in each.graphs("aot")):
        for node in graph.all_nodes():
            for version, wrapper in _WRAPPERS.items():
                if node.wrapper == wrapper and not node.op.startswith("higher_order."):
                    wrapped[version].add(node.op)
    other = "v1" if mode.v2 else "v2"
    if wrapped[mode.functionalization] or not wrapped[other]:
        return None
    name = min(wrapped[other])
    if (op := find_op(name)) and always_takes_v2(op):
        cause = "torch uses v2 for an op tagged `out` or `inplace`, whatever the setting."
    elif V2_SETTING in spec.inductor_config:
        cause = f"The case's inductor_config sets {V2_SETTING}."
    else:
        cause = f"Something, such as the backend's config_patches, overrides {V2_SETTING}."
    return finding(
        f"{mode.functionalization} did not take effect: the graph calls {stable_op_name(name)} "
        f"through {_WRAPPERS[other]}",
        [cause, f'If that is intended, give the case modes="{other}".'],
    )


def skipped_cuda_graphs(compilations: Sequence[Compilation], spec: Spec, mode: Mode) -> str | None:
    if not spec.records_cuda_graphs(mode):
        return None
    if not all("post_grad" in each.logs for each in compilations):
        return "cuda_graphs did not take effect: the backend does not use Inductor"
    if not any(each.counters["cudagraph_skips"] for each in compilations):
        return None
    return finding(
        "cuda_graphs did not take effect: Inductor skipped them",
        ["It does so for a graph that writes an ordinary input; TORCH_LOGS=perf_hints says why."],
    )


class ShapeEvidence:
    """What the first call's arguments allow the graph's sizes to be."""

    def __init__(self, values: Mapping[str, object]) -> None:
        tensors = {path: item for path, item in values.items() if isinstance(item, torch.Tensor)}
        self._marked = any(map(is_marked_dynamic, tensors.values()))
        modules = tuple(
            f"{path}." for path, item in values.items() if isinstance(item, torch.nn.Module)
        )
        # torch keeps a module's tensors, parameters, and sizes 0 and 1, static.
        self._resizable = {
            _letters(path)
            for path, tensor in tensors.items()
            if not isinstance(tensor, torch.nn.Parameter)
            and not tensor.is_nested
            and any(size > 1 for size in tensor.shape)
            and not path.startswith(modules)
        }

    def mismatch(self, first: Compilation, mode: Mode, order: Sequence[str]) -> str | None:
        inputs = first.graphs("dynamo")[0].inputs
        if not mode.dynamic:
            if any(has_symbols(item.type) for item in inputs) and not self._marked:
                return "static did not take effect: the graph's inputs have symbolic sizes"
            return None
        arguments = [item for item in inputs if item.name.startswith("L_")]
        used = {_letters(user_name(item.name, order) or "") for item in arguments}
        if used & self._resizable and not first.made_symbols:
            return finding(
                "dynamic did not take effect: every size was static from the start",
                ['If that is intended, give the case modes="static".'],
            )
        return None

    def notes(self, compilations: Sequence[Compilation], mode: Mode) -> Iterator[str]:
        if (times := len({each.call for each in compilations})) > 1:
            yield f"The case was compiled {times} times; `compiles(1)` would say why."
        if mode.dynamic and self._marked:
            yield "An input is marked dynamic, so only the marked dimensions start out symbolic."
        inputs = compilations[0].graphs("dynamo")[0].inputs
        if mode.dynamic and not any(has_symbols(item.type) for item in inputs):
            yield "No size is symbolic here: the program fixes them all, or they are 0 or 1."


def _letters(path: str) -> str:
    return re.sub(r"[\W_]", "", path)
