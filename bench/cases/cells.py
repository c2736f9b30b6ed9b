"""The programs as cases, with every check on. BENCH_COPIES declares each several times."""

import os

from programs import PROGRAMS

from harness import case

for copy in range(int(os.environ.get("BENCH_COPIES", "1"))):
    for function, inputs in PROGRAMS:
        case(inputs=inputs, name=f"{function.__name__}_{copy}")(function)
