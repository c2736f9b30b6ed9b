"""Faults to plant in torch, for the fuzzer to find. Each takes pytest's monkeypatch."""

import torch
from torch._higher_order_ops import auto_functionalize
from torch._inductor.fx_passes import post_grad


def around_reinplacing(monkeypatch, before=lambda graph: None, after=lambda graph: None):
    right = post_grad.reinplace_inplaceable_ops

    def wrong(*args, **kwargs):
        before(args[-1])
        right(*args, **kwargs)
        after(args[-1])

    monkeypatch.setattr(post_grad, "reinplace_inplaceable_ops", wrong)


def dropped_write_back(monkeypatch):
    def drop(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)[-1:]:
            node.replace_all_uses_with(node.args[1])
            graph.erase_node(node)

    around_reinplacing(monkeypatch, before=drop)


def buffer_still_in_use(monkeypatch):
    def copy_nothing(graph):
        for node in graph.nodes:
            if "only_clone_these_tensors" in node.meta:
                node.meta["only_clone_these_tensors"] = []

    around_reinplacing(monkeypatch, after=copy_nothing)


def list_element_skipped(monkeypatch):
    def skipping(right):
        def spare_last(value):
            is_tensors = isinstance(value, list) and len(value) > 1 and torch.is_tensor(value[-1])
            return [*value[:-1], value[-1].clone()] if is_tensors else value

        def wrong(mode, op, args, kwargs):
            with mode:
                args = tuple(map(spare_last, args))
            return right(mode, op, args, kwargs)

        return wrong

    for name in ("do_auto_functionalize", "do_auto_functionalize_v2"):
        monkeypatch.setattr(auto_functionalize, name, skipping(getattr(auto_functionalize, name)))
