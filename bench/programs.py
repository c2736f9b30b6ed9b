"""The benchmark's eight programs, in plain torch, so that both runners can take them."""

import torch

library = torch.library.Library("bench", "FRAGMENT")


def custom_op(schema, fake=lambda *args: None):
    def register(kernel):
        name = kernel.__name__
        library.define(name + schema)
        library.impl(name, kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(f"bench::{name}", fake, lib=library)
        return getattr(torch.ops.bench, name)

    return register


def add_to_both(left, addends, right, step, bias):
    sums = addends[0] + step, addends[1] + bias
    for target, amount in zip((left, right), sums, strict=True):
        if target is not None:
            target.add_(amount)
    return sums


ARGUMENTS = "(Tensor(a!) left, Tensor[] addends, Tensor(b!) right, SymInt step, Tensor bias)"


@custom_op(f"{ARGUMENTS} -> ()")
def shift(*arguments):
    add_to_both(*arguments)


@custom_op(f"{ARGUMENTS.replace('!)', '!)?')} -> ()")
def shift_optional(*arguments):
    add_to_both(*arguments)


@custom_op(
    f"{ARGUMENTS} -> (Tensor, Tensor)",
    fake=lambda *arguments: (torch.empty_like(arguments[4]), torch.empty_like(arguments[4])),
)
def shift_and_sum(*arguments):
    return add_to_both(*arguments)


@custom_op("(Tensor(a!) first, Tensor(b!) second) -> ()")
def sine_pair(first, second):
    first.sin_()
    second.sin_()


@custom_op("(Tensor(a!) first, Tensor(b!)[] rest) -> ()")
def sine_head(first, rest):
    first.sin_()
    rest[0].sin_()


@custom_op("(Tensor source, SymInt[] sizes, int dim, Tensor(a!)[] targets) -> ()")
def broadcast(source, sizes, dim, targets):
    for target in targets:
        target.copy_(source)


PROGRAMS = []


def program(inputs):
    def register(function):
        PROGRAMS.append((function, inputs))
        return function

    return register


def vectors(count):
    return tuple(torch.randn(3) for _ in range(count))


def shift_inputs():
    return torch.randn(3), vectors(2), *vectors(2)


@program(shift_inputs)
def no_return(left, addends, right, bias):
    shift(left, addends, right, 2, bias)


@program(shift_inputs)
def two_returns(left, addends, right, bias):
    return shift_and_sum(left, addends, right, 2, bias)


@program(lambda: (None, *shift_inputs()[1:]))
def absent_argument(left, addends, right, bias):
    shift_optional(left, addends, right, 2, bias)


@program(lambda: vectors(2))
def read_after_write(x, y):
    sine_pair(x, y)
    return x + y


@program(lambda: vectors(1))
def two_views(x):
    sine_pair(x[0], x[1])


@program(lambda: vectors(1))
def views_returned(x):
    first, second = x[0], x[1]
    sine_pair(first, second)
    return first, second, x


@program(lambda: vectors(3))
def views_in_list(x, y, z):
    sine_head(x[0], [z[0], y])


@program(lambda: (torch.randn(3), list(vectors(2))))
def list_of_targets(source, targets):
    broadcast(source, [2, 3], 0, targets)
