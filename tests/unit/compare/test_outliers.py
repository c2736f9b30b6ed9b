"""A rare flip is rounding only where the reruns have such flips too."""

import pytest
import torch

from harness.compare.constants import RERUNS
from harness.compare.noise import Spread


@pytest.mark.parametrize(
    ("flips", "wrong", "size", "is_rounding"),
    [(5, 2, 1, True), (0, 1, 1, False), (5, 50, 1, False), (5, 1, 9, False)],
    ids=["sound", "no rerun flips", "too many", "too far"],
)
def test_elements_that_no_rerun_has_moved(flips, wrong, size, is_rounding):
    eager, spread = torch.ones(1000), Spread()
    for number in range(RERUNS[-1]):
        rerun = eager + 1e-7 * (1 + number % 2)
        rerun[number * flips :][:flips] = 0
        spread.add(eager, rerun, None)
    compiled = eager.clone()
    compiled[-wrong:] -= size
    excess = spread.excess(eager, compiled, compiled != eager)
    assert excess.mask.sum() == wrong and spread.has_such_outliers(excess) == is_rounding
