"""Bugs that torch fixed before 2.8. They must stay fixed."""

import torch

from harness import case, op


@op("(Tensor(a!) stack) -> Tensor", fake=torch.empty_like)
def pop(stack):
    old = stack.clone()
    stack.sub_(1)
    return old


@case(inputs=lambda: torch.arange(5.0), modes="inference", golden=False)
def op_output_viewed_in_inference(stack):
    """https://github.com/pytorch/pytorch/issues/147924"""
    first = pop(stack)
    return first, pop(first[1:])


@op("(Tensor source, Tensor(a!)[]? sinks) -> ()")
def fan_out(source, sinks):
    for sink in sinks or []:
        sink.copy_(source)


@case(inputs=lambda: [torch.randn(3) for _ in range(3)], golden=False)
def optional_mutable_list(source, first, second):
    """https://github.com/pytorch/pytorch/issues/144072"""
    fan_out(source, [first, second])


@case(inputs=lambda: (torch.zeros(5), torch.arange(5.0)), golden=False)
def same_dtype_view_mutation(target, source):
    """https://github.com/pytorch/pytorch/issues/136064"""
    target.view(target.dtype).copy_(source)
