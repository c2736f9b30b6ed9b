"""Messages for exceptions: short for the case's own, with a traceback for torch's."""

from __future__ import annotations

import re

from harness._torch.compiler import crashes
from harness.model.errors import show_frames
from harness.model.report import NO_COMPILER, finding
from harness.system.origins import Origin, frames_of

_MESSAGE_LINES = 20
_FRAMES = 6
# Advice that torch appends to every compiler error.
_BOILERPLATE = ("Set TORCHDYNAMO_VERBOSE=1", "Developer debug context", "For more details about")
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


def eager_crash(error: BaseException, where: str) -> str:
    first, *rest = _lines(error)
    return finding(
        f"The case is at fault, not the compiler: {where} raised {first}",
        [*rest, *show_frames(frames_of(error, Origin.TORCH)[-_FRAMES:])],
    )


def compiled_crash(error: BaseException, call: str) -> str:
    if crashes.lacks_compiler(error):
        return NO_COMPILER
    error = crashes.unwrapped(error)
    first, *rest = _lines(error)
    rest += [hint for sign, hint in _HINTS if re.search(sign, str(error))]
    if crashes.is_graph_break(error):
        return finding(f"torch.compile cannot trace the case as one graph{call}: {first}", rest)
    return finding(
        f"The compiled function raised{call}, though eager runs: {first}",
        [*rest, "Traceback (innermost frames):", *show_frames(frames_of(error)[-_FRAMES:])],
    )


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
