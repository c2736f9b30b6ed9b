"""Post-grad fusions of ops that write to an out argument."""

import functools

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized, auto_functionalized_v2
from torch._inductor.compile_fx import compile_fx
from torch._inductor.pattern_matcher import PatternMatcherPass, fwd_only, register_replacement

from harness import calls, case, matches, op


@op("(Tensor(a!) out, Tensor x, Tensor y) -> ()")
def add(out, x, y):
    torch.add(x, y, out=out)


@op("(Tensor(a!) out, Tensor x) -> ()")
def relu(out, x):
    out.copy_(x.relu())


@op("(Tensor(a!) out, Tensor x, Tensor y) -> ()")
def add_relu(out, x, y):
    out.copy_((x + y).relu())


class AddThenRelu(torch.nn.Module):
    def __init__(self, returns_sum=False):
        super().__init__()
        self.returns_sum = returns_sum

    def forward(self, x, y):
        out, out2 = torch.empty_like(x), torch.empty_like(x)
        add(out, x, y)
        relu(out2, out)
        return (out2, out) if self.returns_sum else out2


def through_v1(op, out, **arguments):
    return auto_functionalized(op, out=out, **arguments)[1]


def through_v2(op, out, **arguments):
    return auto_functionalized_v2(op, **arguments, _out_base_index=0, _all_bases=[out])[1]


def add_relu_patterns(*forms, fused=add_relu):
    """A pattern for each of the forms in which a graph may call an op that writes."""
    patterns = PatternMatcherPass()
    for call in forms:
        register(call, fused, patterns)
    return patterns


def register(call, fused, patterns):
    def pattern(out, out2, x, y):
        return call(relu, out2, x=call(add, out, x=x, y=y))

    def replacement(out, out2, x, y):
        return call(fused, out2, x=x, y=y)

    examples = [torch.empty(4, 4) for _ in range(4)]
    register_replacement(pattern, replacement, examples, fwd_only, patterns)


def inputs(rows):
    return torch.randn(rows, 8), torch.randn(rows, 8)


def fused(modes=None):
    return [
        calls(add, 1, at="before_pass", modes=modes),
        matches(1, modes=modes),
        calls(add_relu, 1, modes=modes),
        calls(add, 0, modes=modes),
        calls(relu, 0, modes=modes),
    ]


def not_fused(modes=None):
    return [matches(0, modes=modes), calls(add, 1, modes=modes), calls(add_relu, 0, modes=modes)]


V1_ONLY, BOTH = add_relu_patterns(through_v1), add_relu_patterns(through_v1, through_v2)
fusion_case = functools.partial(case, inputs=inputs, sizes=[3, 7], modes="inductor")

# A pattern written for auto_functionalized matches nothing under v2.
pattern_for_v1 = fusion_case(
    inductor_config={"post_grad_custom_post_pass": V1_ONLY.apply},
    expect=[*fused("v1"), *not_fused("v2")],
)(AddThenRelu())

patterns_for_both = fusion_case(
    inductor_config={"post_grad_custom_post_pass": BOTH.apply}, expect=fused()
)(AddThenRelu())


def fusing(graph, examples):
    patches = {"post_grad_custom_post_pass": BOTH.apply}
    return compile_fx(graph, examples, config_patches=patches)


through_a_backend = fusion_case(backend=fusing, modes="static", expect=fused())(AddThenRelu())
