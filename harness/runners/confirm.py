"""Confirms from the graphs that a mode took effect, so that nothing passes under a false label."""

import re
from collections.abc import Iterator, Sequence

import torch

from harness._torch.compiler.settings import V2_SETTING
from harness._torch.ops.library import always_takes_v2, find_op
from harness.graphs.canonical import stable_op_name
from harness.graphs.compilation import Compilation
from harness.graphs.placeholders import user_name
from harness.graphs.types import has_symbols
from harness.model.findings import Finding
from harness.model.modes import Mode
from harness.model.unchecked import Unchecked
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
        if not all(stage in each.logs or each.is_cached for each in compiled):
            headline = f"{runner.name} logged no {stage} graph on torch {torch.__version__}"
            details = [f"It is read from TORCH_LOGS={stage}_graphs, which may have moved."]
            return Finding("crash", "lost_log", headline, details, at_fault="setup", subject=stage)
    return None


def ineffective_settings(
    compiled: Sequence[Compilation], settings: Settings, runner: Runner
) -> Iterator[Finding]:
    if not runner.is_automatic:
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
        is_excused = summary.is_marked_dynamic or summary.has_nested
        if any(has_symbols(item.type) for item in inputs) and not is_excused:
            yield _ineffective(SHAPES, "static", "the graph's inputs have symbolic sizes")
        return
    arguments = [item for item in inputs if item.name.startswith("L_")]
    used = {_letters(user_name(item.name, summary.order) or "") for item in arguments}
    if used & set(map(_letters, summary.resizable)) and not first.made_symbols:
        advice = 'If that is intended, give the case modes="static".'
        yield _ineffective(SHAPES, "dynamic", "every size was static from the start", advice)


def _wrapped_ops(compiled: Sequence[Compilation], version: str) -> set[str]:
    return {
        node.op
        for compilation in compiled
        for graph in compilation.graphs("aot")
        for node in graph.all_nodes()
        if node.wrapper == _WRAPPERS[version] and not node.op.startswith("higher_order.")
    }


def _is_exempt(name: str) -> bool:
    return bool((op := find_op(name)) and always_takes_v2(op))


def other_version(compiled: Sequence[Compilation], mode: Mode) -> str:
    """What shows that the graphs use only the other auto-functionalization, if anything."""
    asked, other = mode.functionalization, "v1" if mode.v2 else "v2"
    strays = [name for name in _wrapped_ops(compiled, other) if not _is_exempt(name)]
    if not asked or not strays or _wrapped_ops(compiled, asked):
        return ""
    return f"the graph calls {stable_op_name(min(strays))} through {_WRAPPERS[other]}"


def _functionalization(compiled: Sequence[Compilation], settings: Settings) -> Iterator[Finding]:
    if not (evidence := other_version(compiled, settings.mode)):
        return
    asked, other = settings.mode.functionalization, "v1" if settings.mode.v2 else "v2"
    if V2_SETTING in settings.configs["inductor"]:
        cause = f"The case's inductor_config sets {V2_SETTING}."
    else:
        cause = f"Something, such as the backend's config_patches, overrides {V2_SETTING}."
    advice = f'If that is intended, give the case modes="{other}".'
    yield _ineffective("functionalization", asked, evidence, cause, advice)


def _cuda_graphs(compiled: Sequence[Compilation]) -> Iterator[Finding]:
    if not all("post_grad" in each.logs or each.is_cached for each in compiled):
        yield _ineffective("no_inductor", "cuda_graphs", "the backend does not use Inductor")
    elif any(each.counters["cudagraph_skips"] for each in compiled):
        why = "It does so if a graph writes an ordinary input; TORCH_LOGS=perf_hints says why."
        yield _ineffective("cudagraph_skips", "cuda_graphs", "Inductor skipped them", why)
    elif not any(each.cuda_graph_replays for each in compiled):
        why = "Graph partitioning leaves out what it cannot record; TORCH_LOGS=cudagraphs says why."
        yield _ineffective("no_recording", "cuda_graphs", "no CUDA graph was recorded", why)


def notes_on_shapes(compiled: Sequence[Compilation], settings: Settings) -> Iterator[str]:
    if (times := len({each.call for each in compiled})) > 1:
        yield f"The case was compiled {times} times; `compiles(1)` would say why."
    if settings.mode.dynamic and settings.inputs.is_marked_dynamic:
        yield "An input is marked dynamic, so only the marked dimensions start out symbolic."


def overridden_by_torch(compiled: Sequence[Compilation], mode: Mode) -> Iterator[Unchecked]:
    inputs = traced.inputs if (traced := compiled[0].traced("export")) else []
    if mode.dynamic and not any(has_symbols(item.type) for item in inputs):
        why = "the program fixes them all, or they are 0 or 1"
        yield Unchecked("mode", f"No size is symbolic in the dynamic modes: {why}.")
    if mode.functionalization == "v1":
        for name in sorted(filter(_is_exempt, _wrapped_ops(compiled, "v2"))):
            why = "torch uses v2 for an op tagged `out` or `inplace`, whatever the setting"
            yield Unchecked("mode", f"v1 did not apply to {stable_op_name(name)}: {why}.")


def _letters(path: str) -> str:
    return re.sub(r"[\W_]", "", path)
