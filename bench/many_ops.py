"""Times an eager audit of a library of small ops, from its tests, on two workers.

    python bench/many_ops.py [OPS]

The ops are of five kinds. Each has a reference and is called at three sizes, and three of the five
have a backward formula.
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LIBRARY = """
import torch
import torch.nn.functional as F

def norm(x, w, eps):
    return (x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * w).to(x.dtype)

def add_into(out, x):
    out.add_(x)

def rows(n):
    return torch.randn(n, 48)

# The schema, the kernel, its formula and its arguments.
KINDS = [
    ("(Tensor x) -> Tensor", torch.tanh, lambda g, x: g * (1 - x.tanh() ** 2), lambda n: [rows(n)]),
    (
        "(Tensor x) -> Tensor",
        lambda x: x.softmax(-1),
        lambda g, x: (y := x.softmax(-1)) * (g - (g * y).sum(-1, keepdim=True)),
        lambda n: [rows(n)],
    ),
    (
        "(Tensor x, Tensor y) -> Tensor",
        lambda x, y: (x * y.expand_as(x)).to(x.dtype),
        lambda g, x, y: (g * y, g * x),
        lambda n: [rows(n), rows(n)],
    ),
    (
        "(Tensor x, Tensor w, float eps) -> Tensor",
        lambda x, w, eps: norm(x, w.expand_as(x), eps),
        None,
        lambda n: [rows(n), torch.randn(48), 1e-6],
    ),
    ("(Tensor(a!) out, Tensor x) -> ()", add_into, None, lambda n: [rows(n), rows(n)]),
]

def define(number):
    schema, kernel, formula, inputs = KINDS[number % len(KINDS)]
    writes = ["out"] * ("!" in schema)
    dense = kernel if writes else lambda *args: kernel(*args).contiguous()
    op = torch.library.custom_op(f"many::op{number}", dense, mutates_args=writes, schema=schema)
    op.register_fake(lambda x, *others: None if writes else x.new_empty(x.shape))
    if formula:
        op.register_autograd(
            lambda ctx, g: formula(g, *ctx.saved_tensors),
            setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
        )
    return op, kernel, inputs

OPS = [define(number) for number in range(COUNT)]
"""
CONFTEST = """
from many import OPS

def pytest_harness_references():
    return {op: kernel for op, kernel, _ in OPS}
"""
TESTS = """
import pytest
from many import OPS

@pytest.mark.parametrize("number", range(len(OPS)))
def test_op(number):
    op, _, inputs = OPS[number]
    for size in (1, 4, 7):
        op(*inputs(size))
"""

if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 200
    with tempfile.TemporaryDirectory() as folder:
        files = {
            "many": LIBRARY.replace("COUNT", str(count)),
            "conftest": CONFTEST,
            "test_ops": TESTS,
        }
        for name, text in files.items():
            Path(folder, f"{name}.py").write_text(text)
        start, flags = (
            time.monotonic(),
            ["-q", "-n2", "--harness-audit=many", "--harness-modes=eager"],
        )
        done = subprocess.run([sys.executable, "-m", "pytest", *flags], cwd=folder)
    seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) / count
    print(f"{count} ops took {time.monotonic() - start:.0f} s, and {seconds:.2f} CPU-seconds each.")
    sys.exit(done.returncode)
