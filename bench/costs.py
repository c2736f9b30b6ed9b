"""What each production mode and each check costs on the decoder, as shares of one cell."""

import collections
import functools
import time

import torch
import torch.distributed._functional_collectives as collectives
from models import Decoder, decoder_inputs

import harness.api.check
import harness.checks.cell_run
import harness.checks.contracts.of_case
from harness import check

DEFAULT = "inductor-static-v2-default"
spent = collections.Counter()


def timing(title, module, name):
    function = getattr(module, name)

    @functools.wraps(function)
    def timed(*args, **kwargs):
        start = time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            spent[title] += time.perf_counter() - start

    setattr(module, name, timed)


def seconds(function=Decoder, inputs=decoder_inputs, **options):
    start = time.perf_counter()
    report = check(function, inputs=inputs, **options)
    assert report.ok, report
    return time.perf_counter() - start


def row_parallel(x, weight):
    return collectives.all_reduce(x @ weight, "sum", torch.distributed.group.WORLD).relu()


def cells_on(ranks):
    inputs = lambda: (torch.randn(8, 6), torch.randn(6, 8))  # noqa: E731
    seconds(row_parallel, inputs, ranks=ranks)
    return seconds(row_parallel, inputs, ranks=ranks)


print(f"{cells_on(2) / cells_on(1):5.2f} 16 cells on two ranks, over the same on one")
seconds(modes=DEFAULT)
contracts = harness.checks.contracts.of_case
timing("contracts, with the next three", harness.api.check, "check_contracts")
timing("the search for state", contracts, "survey")
timing("uninitialised memory", contracts, "shows_garbage")
timing("reference=", contracts, "check_case_reference")
timing("comparing, with the noise", harness.checks.cell_run, "find_differences")
unit = seconds(modes=DEFAULT, reference=lambda self, *args: self(*args))
print(f"{unit:5.2f} seconds for one cell of {DEFAULT} with every check, of which:")
for title, each in list(spent.items()):
    print(f"{each / unit:5.2f} {title}")
for mode in ("stock-default", "restart-default", "export-static", "aoti-static"):
    print(f"{seconds(modes=mode) / unit:5.2f} {mode}")
