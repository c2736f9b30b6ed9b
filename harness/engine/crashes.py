"""Findings for exceptions: short for the case's own, with a traceback for torch's."""

import re
from dataclasses import replace

from harness._torch.compiler import compiler_errors
from harness.engine.play import PlayError
from harness.engine.scenario import MOST_CALLS, Scenario
from harness.model.consensus import FindingError
from harness.model.errors import show_frames
from harness.model.findings import DIED, EAGER_RAISED, NO_CXX_COMPILER, NOT_REFUSED, Finding
from harness.runners.confirm import NOTHING_COMPILED
from harness.system.origins import Origin, frames_of

_MESSAGE_LINES = 20
_FRAMES = 6
# Advice that torch appends to every compiler error.
_BOILERPLATE = ("Set TORCHDYNAMO_VERBOSE=1", "Developer debug context", "For more details about")
_NO_COMPILER = Finding(
    "crash",
    NO_CXX_COMPILER,
    "No working C++ compiler was found, and Inductor needs one to build CPU kernels.",
    [
        "Install g++ or clang++, or set CXX to its path.",
        'The aot_eager modes run without one: pytest -k aot_eager, or modes="aot_eager".',
    ],
    at_fault="setup",
)
_NO_TOOLKIT = Finding(
    "crash",
    "no_cuda_toolkit",
    "No CUDA toolkit was found, and AOTInductor needs its headers to build for a GPU.",
    ["Install one, or set CUDA_HOME to its folder. The other modes need none."],
    at_fault="setup",
)
_HINTS = [
    (
        "no autograd formula was registered",
        "An input or parameter requires grad, so torch also traces the backward pass. For a "
        'forward-only op, use requires_grad_(False), torch.no_grad() or modes="inference".',
    ),
    (
        r"fake tensor|fake impl|wrong number of dimensions|expected size \d+==",
        "Tracing calls a custom op's fake kernel (`fake=` of `op`, or register_fake). Check that "
        "there is one, and that it gives the real kernel's shapes, dtypes and strides.",
    ),
]


def eager_crash(stop: PlayError, scenario: Scenario) -> Finding:

    size = scenario.inputs_label(stop.call)
    context = (f" at {size}" if size else "") + (
        " under inference mode" if scenario.inference else ""
    )
    context = (
        f" on call {stop.call + 1}" if _is_in_sequence(scenario, stop.call) else ""
    ) + context
    where = {
        "constructor": "building the module",
        "factory": f"its inputs factory{context}",
        "state": "its state= function",
        "harness": f"run in eager{context}, it",
        "forward": f"run in eager{context}, it",
        "backward": f"run in eager{context}, its backward pass",
    }[stop.phase]
    first, *rest = _lines(stop.error)
    rest += show_frames(frames_of(stop.error, Origin.TORCH)[-_FRAMES:])
    said = f"{where} raised {first}"
    headline = f"The case is at fault, not the compiler: {said}"
    code = stop.error.finding.code if isinstance(stop.error, FindingError) else EAGER_RAISED
    return Finding("crash", code, headline, rest, at_fault="case", observed=said)


def is_refusal(stop: PlayError) -> bool:
    """Returns whether the function has raised, and not only for want of an eager kernel."""
    return stop.phase == "forward" and not isinstance(
        stop.error, NotImplementedError | FindingError
    )


def not_refused(error: Exception, label: str = "") -> Finding:
    first, *rest = _lines(error)
    headline = f"The compiled code returns a result{label}, though eager raises {first}"
    rest += show_frames(frames_of(error, Origin.TORCH)[-_FRAMES:])
    return Finding("output", NOT_REFUSED, headline, rest, subject=type(error).__name__)


def compiled_crash(stop: PlayError, scenario: Scenario) -> Finding:
    if isinstance(stop.error, FindingError):
        found = stop.error.finding
        return replace(found, headline=found.headline + scenario.label(stop.call), call=stop.call)

    if compiler_errors.lacks_compiler(stop.error):
        return _NO_COMPILER
    if compiler_errors.lacks_cuda_toolkit(stop.error):
        return _NO_TOOLKIT
    if compiler_errors.found_no_frames(stop.error):
        return NOTHING_COMPILED
    error = compiler_errors.unwrapped(stop.error)
    where = (" in its backward pass" if stop.phase == "backward" else "") + scenario.label(
        stop.call
    )
    first, *rest = _lines(error)
    rest += [hint for sign, hint in _HINTS if re.search(sign, str(error))]
    code, headline = "graph_break", f"torch.compile cannot trace the case as one graph{where}"
    if compiler_errors.is_graph_break(error):
        rest.append('If the graph is meant to break there, give the case graph_breaks="any".')
    else:
        code, headline = "raised", f"The compiled function raised{where}, though eager runs"
        if stop.phase == "factory" and stop.call:
            headline = f"The inputs raised after call {stop.call}, only when that was compiled"
        rest += ["Traceback (innermost frames):", *show_frames(frames_of(error)[-_FRAMES:])]
    raised = Finding("crash", code, f"{headline}: {first}", rest, observed=first, call=stop.call)
    return replace(raised, subject=type(stop.error).__name__)


def _is_in_sequence(scenario: Scenario, call: int) -> bool:
    step = scenario.steps.get(max(call - 1, 0))
    return step is not None and step.place is not None


def cell_death(how: str) -> Finding:
    headline, last = f"The process that ran this mode {how}", MOST_CALLS - 1
    return Finding("crash", DIED, headline, subject="Error", observed=how, call=last)


def _lines(error: BaseException) -> list[str]:
    lines = [
        line
        for line in f"{type(error).__name__}: {error}".removesuffix(": ").splitlines()
        if line.strip() and not line.strip().startswith(_BOILERPLATE)
    ]
    if len(lines) > _MESSAGE_LINES:
        half = _MESSAGE_LINES // 2
        return [*lines[:half], f"({len(lines) - 2 * half} lines left out)", *lines[-half:]]
    return lines
