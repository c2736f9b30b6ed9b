"""Ops, and backends with a planted fault."""

import torch

import harness
from harness import op

ONE = "static-v2-default"
GUESSES = ["zeros", "ties", "extremes", "nonfinite", "scalars", "vector_sizes"]  # Of `stock`.
SHARED = torch.zeros(4)


@op("(Tensor(a!) x) -> ()")
def bump(x):
    x.add_(1)


@op("(Tensor(a!) out, Tensor x) -> ()")
def copy_into(out, x):
    out.copy_(x)


def bumped(x):
    bump(x)


def vector():
    return (torch.arange(1.0, 5.0),)


def planted(fault):
    """A backend that runs the graph, then `fault(tensors, outputs)`, which may return outputs."""

    def faulty(graph, examples):
        def run(*args):
            outputs = list(graph(*args))
            changed = fault([arg for arg in args if torch.is_tensor(arg)], outputs)
            return changed if isinstance(changed, list) else outputs

        return run

    return faulty


def loses_writes(graph, examples):
    return lambda *args: graph(*[arg.clone() if torch.is_tensor(arg) else arg for arg in args])


def check(*args, **options):
    """Blame takes seconds for each failure, and has tests of its own."""
    return harness.check(*args, **{"blame": False, **options})


def check_planted(function, fault, inputs=vector, modes=ONE, **options):
    return check(function, inputs=inputs, backend=planted(fault), modes=modes, **options)


def only_failure(report, kind):
    assert [failure.kind for failure in report.failures] == [kind], str(report)
    return report.failures[0].message


def failing_modes(report):
    return {failure.mode for failure in report.failures}


def whole_storage(tensor):
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
