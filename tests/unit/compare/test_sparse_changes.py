"""The short cut for large tensors in which little differs gives what the long way gives."""

import pytest
import torch

from harness.compare import values
from harness.compare.noise import Drift


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64, torch.int64])
def test_it_changes_no_result(dtype, monkeypatch):
    torch.manual_seed(0)
    before = torch.zeros(512, 256, dtype=dtype).t()
    eager, other = before.clone(), before.clone()
    eager[3] = (torch.randn(512) * 100).to(dtype)
    other[3], other[9, 9] = eager[3] * 1.1, 5
    if dtype != torch.int64:
        eager[4, :2], other[4, 1:3] = torch.nan, torch.nan

    def results():
        drift = Drift.of(eager, other, before)
        return values.differing(eager, other, 1e-3, 0).nonzero().tolist(), drift.distance

    assert values.few_unequal(eager, other)
    short = results()
    monkeypatch.setattr(values, "_LARGE", 1 << 30)
    assert short[0] == results()[0] and short[1] == pytest.approx(results()[1]) and short[1]
