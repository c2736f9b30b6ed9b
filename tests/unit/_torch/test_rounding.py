"""The table of how ops round, and the estimate of their noise, hold for what `op_db` calls."""

import itertools

import pytest
import torch

from harness._torch.ops.dispatching import EveryOp, dispatched, tensors_in
from harness._torch.ops.rounding import BY_NAME, Rounding, rounding_of
from harness.compare.estimate import Estimator
from harness.compare.nudging import Nudging
from harness.model.raising import UserCodeError, users_code

aten = torch.ops.aten
EXACT = Rounding.MOVES, Rounding.SELECTS


def run_under(around, dtype):
    """Calls each entry on its first samples, and returns how many calls ended."""
    from torch.testing._internal.common_methods_invocations import op_db  # It takes seconds.

    ended = 0
    for entry in op_db:
        if dtype in entry.supported_dtypes("cpu") and "empty" not in entry.name:
            samples = entry.sample_inputs_func(entry, "cpu", dtype, False)
            for sample in itertools.islice(samples, 3):
                try:
                    with EveryOp(around), users_code():
                        # Some noise for each op to carry.
                        noisy = sample.transform(
                            lambda x: x * 1 if is_dense(x) and x.dtype == dtype else x
                        )
                        entry.op(noisy.input, *noisy.args, **noisy.kwargs)
                    ended += 1
                except UserCodeError:
                    pass
    return ended


def is_dense(value):
    return torch.is_tensor(value) and value.layout == torch.strided


@pytest.mark.slow
def test_an_op_that_is_listed_as_exact_gives_the_same_in_float64():
    seen, inexact = set(), set()

    def compare(call):
        is_listed = rounding_of(call) in EXACT and not (call.facts.is_view or call.facts.allocates)
        if not is_listed or call.written:
            return call.run(call.args, call.kwargs)
        result = call.run(call.args, call.kwargs)
        wide = call.run(*call.changed(lambda x: x.double() if x.dtype == torch.float32 else x))
        seen.add(call.facts.name)
        # A constant among the arguments is rounded once, by each side alike.
        constants = [x for x in call.named.values() if isinstance(x, float)]
        for one, other in zip(tensors_in(result), tensors_in(wide), strict=True):
            if one.dtype == torch.float32:
                is_same = (one.double() == other) | one.isnan()
                is_same |= torch.isin(one, torch.tensor(constants)) | (one.abs() > 1e38)
                inexact.update([] if is_same.all() else [call.facts.name])
        return result

    run_under(compare, torch.float32)
    # The first is exact in any dtype, though the next number is another in each.
    assert inexact == {"nextafter"} and len(seen) > 70


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64])
@pytest.mark.slow
def test_the_estimate_stops_no_op(dtype):
    plain = run_under(lambda call: call.run(call.args, call.kwargs), dtype)
    assert run_under(Estimator(), dtype) == plain > 500


@pytest.mark.slow
def test_a_rerun_that_moves_nothing_stops_no_op():
    plain = run_under(lambda call: call.run(call.args, call.kwargs), torch.bfloat16)
    assert run_under(Nudging(0, is_idle=True), torch.bfloat16) == plain


def test_each_name_is_an_op():
    others = {"convert_element_type", "flex_attention", "flex_attention_backward"}
    newer = {"_fused_rms_norm_backward", "_scaled_grouped_mm"}
    unknown = {x for x in BY_NAME if not (hasattr(aten, x) or hasattr(aten, f"{x}_"))}
    assert unknown - newer == others


@pytest.mark.parametrize(
    ("op", "kind"),
    [
        (aten.istft.default, Rounding.ROUNDS),
        (aten.upsample_bilinear2d.default, Rounding.ROUNDS),
        (aten.transpose_copy.int, Rounding.MOVES),
        (aten.addmm.out, Rounding.MULTIPLIES),
        (aten._foreach_clamp_min_.Scalar, Rounding.SELECTS),
    ],
)
def test_the_kind_is_not_read_off_a_part_of_the_name(op, kind):
    assert rounding_of(dispatched(op)) is kind
