"""A pytest plugin that prints the time and the resident memory after each cell."""

import itertools
import time
from pathlib import Path

START = time.perf_counter()
CELLS = itertools.count(1)


def pytest_runtest_logfinish():
    pages = Path("/proc/self/statm").read_text().split()[1]
    print(f"\nmark {next(CELLS)} {time.perf_counter() - START} {pages}")
