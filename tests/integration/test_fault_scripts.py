"""A fault of the op itself gets a script, whose check the mended op passes."""

import itertools
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from auditing import VARIANTS, in_eager, like, matrix, raw

from harness import audit
from harness.auditing.fault_checks import checks_for
from harness.auditing.fault_scripts import FaultScript
from harness.diagnose.minimal import Minimal

NUMBERS = itertools.count()


def twice(x: torch.Tensor) -> torch.Tensor:
    return (2 * x).contiguous()


def ignores_strides(x: torch.Tensor) -> torch.Tensor:
    return 2 * x.as_strided(x.shape, like(x).stride())


def writes(x: torch.Tensor) -> torch.Tensor:
    return x.mul_(2).clone()


def other_dtype(x: torch.Tensor) -> torch.Tensor:
    return (2 * x).double()


def skips_a_tail(x: torch.Tensor) -> torch.Tensor:
    result, size = like(x), x.shape[-1] // 4 * 4
    result[..., :size] = 2 * x[..., :size]
    return result


def thrice(x: torch.Tensor) -> torch.Tensor:
    return (3 * x).contiguous()


def dies(x: torch.Tensor) -> torch.Tensor:
    return twice(x) if x.is_contiguous() else __import__("os").abort()


def races(x: torch.Tensor) -> torch.Tensor:
    return twice(x) * bool(os.urandom(1)[0] % 2)


def overflows(x: torch.Tensor) -> torch.Tensor:
    return (twice(x) * (x.exp() / x.exp())).contiguous()


def reads_on(x: torch.Tensor) -> torch.Tensor:
    raw(x, x.numel() + 1).sum()
    return twice(x)


def wraps_round(x: torch.Tensor) -> torch.Tensor:
    return twice(x) * (x.stride(0) * (len(x) - 1) < 2**31)


def registered(kernel, backward=lambda ctx, grad: 2 * grad):
    made = torch.library.custom_op(f"scripts::op{next(NUMBERS)}", kernel, mutates_args=())
    made.register_fake(like)
    made.register_autograd(backward)
    return made


def dense_only(ctx, grad):
    return 2 * grad.as_strided(grad.shape, like(grad).stride())


FAULTS = {
    "layout": (ignores_strides, {}, ["transposed"]),
    "undeclared_write": (writes, {}, []),
    "fake_lies": (other_dtype, {}, []),
    "tail": (skips_a_tail, {}, ["inner_sizes"]),
    "reference": (thrice, {}, []),
    "death": (dies, {}, ["transposed"]),
    "race": (races, {}, []),
    "nan": (overflows, {}, ["extremes"]),
    "stray_read": (reads_on, {}, []),
    "large_offset": (wraps_round, {}, ["padded", "large_offsets"]),
    "derivative": (twice, {"backward": lambda ctx, grad: 3 * grad}, []),
    "shared_cotangent": (twice, {"backward": lambda ctx, grad: grad.mul_(2)}, []),
    "cotangent_layouts": (twice, {"backward": dense_only}, []),
}


@pytest.mark.parametrize("code", FAULTS)
def test_the_check_fails_for_the_op_and_not_for_its_mended_form(code, shrinking, monkeypatch):
    kernel, options, variants = FAULTS[code]
    scripts = []
    monkeypatch.setattr(FaultScript, "write", lambda self, _: scripts.append(self) or Minimal())
    reference = twice if code == "reference" else None
    in_eager(registered(kernel, **options), only=variants, reference=reference, blame=True)
    script = next(each for each in scripts if each.finding.code == code)
    program = script._program()
    check = next(
        x
        for x in checks_for(script.finding, script.call, script.given)
        if script._fails(program, *x)
    )
    call = replace(script.call, op=registered(twice)._opoverload)
    assert not replace(script, call=call)._fails(program, *check)


def test_the_script_stands_alone_and_holds_no_data(shrinking, tmp_path):
    others = [each for each in VARIANTS if each != "transposed"]
    report = audit(registered(ignores_strides), matrix, unsupported=others, modes="eager")
    (failure,) = report.failures
    assert failure.blame.stage == "op" and "minimal script" in failure.message, report
    script = Path(failure.blame.minimal).read_text()
    assert "torch.tensor(" not in script and "harness" not in script and "tests" not in script
    (tmp_path / "script.py").write_text(
        script.replace("as_strided(x.shape, like(x).stride())", "contiguous()")
    )
    assert subprocess.run([sys.executable, "-I", "script.py"], cwd=tmp_path).returncode == 0
