"""Prints the CPU time and peak memory of `harness diff` on logs of N graphs that all differ."""

import random
import resource
import subprocess
import sys
from pathlib import Path

OPS = ["sin", "cos", "relu", "tanh", "exp", "neg"]


def log(number, changed):
    ops = random.Random(number).choices(OPS, k=30)
    ops[15] = "sigmoid" if changed else ops[15]
    kind = f'"f32[{number + 8}, 4][4, 1]cpu"'
    lines = [f"v{n + 1}: {kind} = torch.ops.aten.{op}.default(v{n})" for n, op in enumerate(ops)]
    head = "TRACED GRAPH\n ===== AFTER POST GRAD =====\n class <lambda>(torch.nn.Module):"
    return "\n        ".join(
        [f"{head}\n    def forward(self, v0: {kind}):", *lines, "return (v30,)\n"]
    )


graphs = int(sys.argv[1])
for name, changed in (("old.log", False), ("new.log", True)):
    Path(name).write_text("".join(log(number, changed) for number in range(graphs)))
command = [sys.executable, "-m", "harness", "diff", "old.log", "new.log"]
assert f"{graphs} of {graphs}" in subprocess.run(command, capture_output=True, text=True).stdout
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
