"""The text of a bug report on a shrunk program. It is only ever written to a file."""

import functools
import platform
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

import torch

from harness._torch import devices
from harness._torch.compiler.capture import capturing
from harness._torch.isolation import isolated
from harness.compare.snapshot import Call
from harness.diagnose.catalogue import Entry
from harness.diagnose.shrinking.shrinker import Failing
from harness.engine.play import PlayError, play
from harness.execute.trials import Trial, run_trial
from harness.model.outcome import Outcome

_WITH_NUMBERS = ("output", "mutation", "gradient")
_PRINTED_LINES = 40
# In a traceback's quotes a folder may have spaces.
_FOLDERS = re.compile(r'(?<=")/[^"\n]*/|(?<![\w.])/(?:[^\s/"\']+/)+')


def report_text(
    small: Failing, stage: str, script: str, printed: str, known: Sequence[Entry]
) -> str:
    headline = small.finding.headline.partition("\n")[0]
    cell = small.program.cell
    versions = [
        f"torch {torch.__version__} ({torch.version.git_version})",
        f"Python {platform.python_version()}, {platform.system()} {platform.machine()}",
        devices.name_of(cell.spec.device)
        + (f" ({torch.backends.cpu.get_cpu_capability()})" if cell.spec.device == "cpu" else ""),
    ]
    lines = printed.strip().splitlines()
    if len(lines) > _PRINTED_LINES:
        lines[_PRINTED_LINES // 2 : -_PRINTED_LINES // 2] = ["..."]
    parts = [
        "### Describe the bug",
        _block("text", headline),
        f"{stage}.",
        *(f"It may be the same bug as {each.url}." for each in known if each.url),
        _block("python", script.strip()),
        "It prints what eager gives, which is what should come, and then what does come:",
        _block("text", "\n".join(lines)),
        *_against_float64(small),
        "### Versions",
        "\n".join(f"- {each}" for each in versions),
    ]
    return "\n\n".join(parts) + "\n"


def _block(language: str, text: str) -> str:
    text = text if language == "python" else _FOLDERS.sub(".../", text)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _against_float64(small: Failing) -> Iterator[str]:
    if small.finding.kind not in _WITH_NUMBERS:
        return
    yield "### Error against float64"
    if errors := run_trial(Trial(functools.partial(_errors, small))).value:
        rows = (f"| {side} | {most:.3g} | {share:.3g} |" for side, most, share in errors)
        yield "\n".join(["| | largest error | as a share of the norm |", "|---|---|---|", *rows])
    else:
        yield "There is no figure, since the program gives no such numbers in float64."


def _errors(small: Failing) -> Outcome[list[tuple[str, float, float]]]:
    program, finding = small.program, small.finding
    cell = program.cell

    def numbers(calls: Sequence[Call]) -> torch.Tensor | None:
        call = calls[finding.call]
        call = call.backward or call if finding.kind == "gradient" else call
        return call.after.numbers(finding.subject)

    with isolated(), suppress(PlayError):
        right = numbers(program.in_float64.play_eager().calls)
        eager = cell.play_eager()
        settings = cell.settings(eager.inputs)
        with capturing(True), cell.runner.configured(settings):
            wrap = functools.partial(cell.runner.wrap, settings=settings)
            compiled = play(cell.scenario, wrap, reference=eager)
        sides = {"eager": numbers(eager.calls), "compiled": numbers(compiled.calls)}
        return Outcome(
            value=[
                (side, *_distance(each, right))
                for side, each in sides.items()
                if right is not None and each is not None and each.shape == right.shape
            ]
        )
    return Outcome()


def _distance(values: torch.Tensor, right: torch.Tensor) -> tuple[float, float]:
    wide = torch.complex128 if right.is_complex() else torch.float64
    values, right = values.to(wide), right.to(wide)
    is_same = (values == right) | (values.isnan() & right.isnan())
    errors = (values - right).abs().masked_fill(is_same, 0)
    norm = right.abs().nan_to_num(0, 0, 0).norm()
    return float(errors.max()), float(errors.norm() / norm if errors.any() else 0)
