"""Runs the variants of values and sizes over torch's own op_db under Inductor, and lists faults.

    python bench/sweep.py [--minutes N] [--seed N] [NAME ...]

It takes the entries in a seeded order until the time is up. Each gets one dtype, drawn from those
that it supports, and the sample with the most elements.
"""

import argparse
import collections
import random
import time
import warnings

import torch
from torch_databases import op_case, op_db

from harness import check

# With how often each is drawn.
DTYPES = {torch.float32: 6, torch.float64: 1, torch.bfloat16: 1, torch.int8: 1, torch.int64: 1}
LAYOUTS = ["floats", "noncontiguous", "offset", "overlap"]


def outcome(entry, dtype):
    torch.manual_seed(0)
    try:
        case = op_case(entry, dtype)
    except Exception as error:  # torch's own samples.
        return "no sample", repr(error)[:100]
    report = check(*case, modes="stock-default", blame=False, unsupported=LAYOUTS)
    if not report.ok:
        is_verdict = all(x.is_verdict for each in report.failures for x in each.findings)
        return "FAILS" if is_verdict else "not compiled", str(report)
    faults = "\n".join(map(str, report.torch_faults))
    return ("LISTS FAULTS", faults) if faults else ("passes", "")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print("torch", torch.__version__)
    entries = [x for x in op_db if x.full_name in arguments.names or not arguments.names]
    random.Random(arguments.seed).shuffle(entries)
    counts, end = collections.Counter(), time.monotonic() + 60 * arguments.minutes
    for entry in entries:
        dtypes = {x: n for x, n in DTYPES.items() if x in entry.supported_dtypes("cpu")}
        if time.monotonic() > end:
            break
        if dtypes:
            draws = random.Random(f"{entry.full_name} {arguments.seed}")
            (dtype,) = draws.choices(list(dtypes), list(dtypes.values()))
            word, text = outcome(entry, dtype)
            counts[word] += 1
            print(f"## {entry.full_name} {dtype}: {word}. {text}", flush=True)
    print(dict(counts))
