"""Confirms from the graphs that a mode took effect, so that nothing passes under a false label."""

import re
from collections.abc import Iterator, Sequence

import torch

from harness._torch.compiler.settings import V2_SETTING
from harness._torch.ops.library import always_takes_v2, find_op
from harness.graphs.canonical import stable_op_name
from harness.graphs.compilation import Compilation
from harness.graphs.inputs import user_name
from harness.graphs.types import has_symbols
from harness.model.findings import Finding
from harness.runners.runner import Runner, Settings

# The codes of what one program can bring about by itself, on a machine where others are tested.
NO_GRAPH, SHAPES = "no_graph", "shapes"

_WRAPPERS = {"v1": "auto_functionalized", "v2": "auto_functionalized_v2"}
NOTHING_COMPILED = Finding(
    "crash",
    NO_GRAPH,
    "torch.compile captured no graph, so nothing was tested",
    [
        "Either the case does nothing with a tensor, or compiling is switched off",
        "(TORCHDYNAMO_DISABLE, TORCH_COMPILE_DISABLE, torch.compiler.disable, set_stance).",
    ],
    at_fault="setup",
)


def missing_graphs(compiled: Sequence[Compilation], runner: Runner) -> Finding | None:
    if not compiled:
        return NOTHING_COMPILED
    if any(each.is_stale for each in compiled):
        headline = "The backend edited the graph but did not call recompile(), so the old one ran"
        return Finding("crash", "stale_graph", headline, at_fault="setup")
    for stage in runner.stages:
        if not all(stage in compilation.logs for compilation in compiled):
            headline = f"{runner.name} logged no {stage} graph on torch {torch.__version__}"
            details = [f"It is read from TORCH_LOGS={stage}_graphs, which may have moved."]
            return Finding("crash", "lost_log", headline, details, at_fault="setup", subject=stage)
    return None


def ineffective_settings(compiled: Sequence[Compilation], settings: Settings) -> Iterator[Finding]:
    yield from _shapes(compiled[0], settings)
    yield from _functionalization(compiled, settings)
    if settings.cuda_graphs:
        yield from _cuda_graphs(compiled)


def _ineffective(code: str, word: str, evidence: str, *details: str) -> Finding:
    headline = f"{word} did not take effect: {evidence}"
    return Finding("expectation", code, headline, details, at_fault="setup", observed=word)


def _shapes(first: Compilation, settings: Settings) -> Iterator[Finding]:
    inputs, summary = first.graphs("dynamo")[0].inputs, settings.inputs
    if not settings.mode.dynamic:
        if any(has_symbols(item.type) for item in inputs) and not summary.is_marked_dynamic:
            yield _ineffective(SHAPES, "static", "the graph's inputs have symbolic sizes")
        return
    arguments = [item for item in inputs if item.name.startswith("L_")]
    used = {_letters(user_name(item.name, summary.order) or "") for item in arguments}
    if used & set(map(_letters, summary.resizable)) and not first.made_symbols:
        advice = 'If that is intended, give the case modes="static".'
        yield _ineffective(SHAPES, "dynamic", "every size was static from the start", advice)


def _functionalization(compiled: Sequence[Compilation], settings: Settings) -> Iterator[Finding]:
    wrapped: dict[str, set[str]] = {"v1": set(), "v2": set()}
    for graph in (graph for each in compiled for graph in each.graphs("aot")):
        for node in graph.all_nodes():
            for version, wrapper in _WRAPPERS.items():
                if node.wrapper == wrapper and not node.op.startswith("higher_order."):
                    wrapped[version].add(node.op)
    asked, other = settings.mode.functionalization, "v1" if settings.mode.v2 else "v2"
    if not asked or wrapped[asked] or not wrapped[other]:
        return
    name = min(wrapped[other])
    if (op := find_op(name)) and always_takes_v2(op):
        cause = "torch uses v2 for an op tagged `out` or `inplace`, whatever the setting."
    elif V2_SETTING in settings.inductor_config:
        cause = f"The case's inductor_config sets {V2_SETTING}."
    else:
        cause = f"Something, such as the backend's config_patches, overrides {V2_SETTING}."
    evidence = f"the graph calls {stable_op_name(name)} through {_WRAPPERS[other]}"
    advice = f'If that is intended, give the case modes="{other}".'
    yield _ineffective("functionalization", asked, evidence, cause, advice)


def _cuda_graphs(compiled: Sequence[Compilation]) -> Iterator[Finding]:
    if not all("post_grad" in each.logs for each in compiled):
        yield _ineffective("no_inductor", "cuda_graphs", "the backend does not use Inductor")
    elif any(each.counters["cudagraph_skips"] for each in compiled):
        why = "It does so if a graph writes an ordinary input; TORCH_LOGS=perf_hints says why."
        yield _ineffective("cudagraph_skips", "cuda_graphs", "Inductor skipped them", why)


def notes_on_shapes(compiled: Sequence[Compilation], settings: Settings) -> Iterator[str]:
    if (times := len({each.call for each in compiled})) > 1:
        yield f"The case was compiled {times} times; `compiles(1)` would say why."
    if settings.mode.dynamic and settings.inputs.is_marked_dynamic:
        yield "An input is marked dynamic, so only the marked dimensions start out symbolic."
    inputs = compiled[0].graphs("dynamo")[0].inputs
    if settings.mode.dynamic and not any(has_symbols(item.type) for item in inputs):
        yield "No size is symbolic here: the program fixes them all, or they are 0 or 1."


def _letters(path: str) -> str:
    return re.sub(r"[\W_]", "", path)
