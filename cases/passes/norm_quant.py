"""RMSNorm followed by fp8 quantisation, fused into one kernel that skips a rounding."""

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized, auto_functionalized_v2
from torch._inductor.pattern_matcher import PatternMatcherPass, fwd_only, register_replacement

from harness import calls, case, matches, op

FP8, HIDDEN, EPSILON = torch.float8_e4m3fn, 64, 1e-6
# Unfused, the norm is rounded to bfloat16 first, which can move a value by one fp8 step.
ONE_STEP = {FP8: (0.125, 2**-9)}


def normalised(x, weight):
    wide = x.float()
    return wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPSILON) * weight


def quantised(x, scale):
    return (x.float() / scale).clamp(-448, 448).to(FP8)


@op("(Tensor(a!) out, Tensor x, Tensor weight) -> ()")
def rms_norm(out, x, weight):
    out.copy_(normalised(x, weight))


@op("(Tensor(a!) out, Tensor x, Tensor scale) -> ()")
def quantise(out, x, scale):
    out.copy_(quantised(x, scale))


@op("(Tensor(a!) out, Tensor x, Tensor weight, Tensor scale) -> ()")
def rms_norm_quantise(out, x, weight, scale):
    out.copy_(quantised(normalised(x, weight), scale))


def inputs(tokens):
    x, weight = torch.randn(tokens, HIDDEN), 1 + torch.randn(HIDDEN) / 10
    return x.bfloat16(), weight.bfloat16(), torch.tensor([0.05])


def fusion(fused=rms_norm_quantise):
    patterns = PatternMatcherPass()

    def register(call):
        def pattern(out, normed, x, weight, scale):
            return call(quantise, out, x=call(rms_norm, normed, x=x, weight=weight), scale=scale)

        def replacement(out, normed, x, weight, scale):
            return call(fused, out, x=x, weight=weight, scale=scale)

        x, weight, scale = inputs(5)
        examples = [x.to(FP8), x.clone(), x, weight, scale]
        register_replacement(pattern, replacement, examples, fwd_only, patterns)

    register(lambda op, out, **rest: auto_functionalized(op, out=out, **rest)[1])
    register(
        lambda op, out, **rest: auto_functionalized_v2(
            op, **rest, _out_base_index=0, _all_bases=[out]
        )[1]
    )
    return patterns.apply


@case(
    inputs=inputs,
    sizes=[3, 7],
    modes="inductor",
    inductor_config={"post_grad_custom_post_pass": fusion()},
    tolerance=ONE_STEP,
    expect=[matches(1), calls(rms_norm_quantise, 1), calls(rms_norm, 0), calls(quantise, 0)],
)
def norm_then_quantise(x, weight, scale):
    normed, out = torch.empty_like(x), torch.empty_like(x, dtype=FP8)
    rms_norm(normed, x, weight)
    quantise(out, normed, scale)
    return out
