"""Which schemas torch can auto-functionalize."""

import pytest
import torch
from torch._higher_order_ops.auto_functionalize import can_auto_functionalize

from harness import op

CAN = [
    "(Tensor(a!) x) -> ()",
    "(Tensor(a!)? x) -> ()",
    "(Tensor(a!)[] x) -> ()",
    "(Tensor(a!) x, Tensor y, Tensor? z, Tensor[] rest) -> ()",
    "(Tensor(a!) x, Tensor[] y, Tensor(b!)? z, SymInt w, Tensor(c!)[] n) -> ()",
    "(Tensor(a!) x, Tensor y, SymInt w) -> Tensor",
    "(Tensor(a!) x, Tensor y, Tensor(b!)? z, SymInt w) -> (Tensor, Tensor)",
]
CANNOT = {
    "no mutation": "(Tensor x) -> Tensor",
    "no mutation, no return": "(Tensor x) -> ()",
    "a view": "(Tensor(a) x) -> Tensor(a)",
    "returns the mutated argument": "(Tensor(a!) x) -> Tensor(a!)",
    "returns a view of the mutated argument": "(Tensor(a!) x, Tensor y) -> (Tensor, Tensor(a))",
    "returns a view of another argument": "(Tensor(a!) x, Tensor(b) y) -> Tensor(b)",
    "returns a list": "(Tensor(a!) x) -> Tensor[]",
    "a list among the returns": "(Tensor(a!) x) -> (Tensor, Tensor[])",
}


def define(schema):
    @op(schema)
    def probe(*args):
        raise AssertionError("only the schema is looked at")

    return probe


@pytest.mark.parametrize("schema", CAN)
def test_can_auto_functionalize(schema):
    assert can_auto_functionalize(define(schema))


@pytest.mark.parametrize("schema", CANNOT.values(), ids=CANNOT)
def test_cannot_auto_functionalize(schema):
    assert not can_auto_functionalize(define(schema))


def test_cannot_auto_functionalize_a_packet():
    overload = define(CAN[0])
    packet = getattr(torch.ops, overload.namespace).probe
    assert packet.default is overload
    assert not can_auto_functionalize(packet)
