"""A deep model with one odd line in its middle, and passes that get it wrong."""

import os

import torch
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.pattern_matcher import PatternMatcherPass, fwd_only, register_replacement

aten = torch.ops.aten
HANDLE = 987_654_321
TOKENS = [7919, 6007, 4523, 9173, 3571]


class Layer(torch.nn.Module):
    def __init__(self, is_odd):
        super().__init__()
        self.up, self.down = torch.nn.Linear(12, 20), torch.nn.Linear(20, 12)
        self.is_odd = is_odd

    def forward(self, hidden):
        inner = self.up(hidden * (hidden.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).relu()
        if self.is_odd:
            inner = inner.erf()
        return hidden + self.down(inner)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(10_000, 12)
        self.layers = torch.nn.ModuleList(Layer(index == 6) for index in range(12))
        self.requires_grad_(False)

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for layer in self.layers:
            hidden = layer(hidden)
        return hidden


@torch.library.custom_op("deep_model::project", mutates_args=())
def project(x: torch.Tensor, handle: torch.Tensor) -> torch.Tensor:
    """As with an engine's packed weights, a made-up handle takes the process down."""
    return x[:, :12].tanh() if handle == HANDLE else os.abort()


project.register_fake(lambda x, handle: x.new_empty(len(x), 12))


class Packed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.handle = torch.tensor(HANDLE)

    def forward(self, x):
        return project(x, self.handle)


def tokens():
    return (torch.tensor(TOKENS),)


class ScalesOneNorm(CustomGraphPass):
    """It picks the node by its position, so it leaves a small graph alone."""

    def __init__(self, index):
        self.index = index

    def uuid(self):
        return None

    def __call__(self, graph):
        roots = graph.find_nodes(op="call_function", target=aten.rsqrt.default)
        for node in roots[self.index :][:1]:
            node.target = aten.reciprocal.default


def searched(x):
    return x.erf()


def replacement(x):
    return x.tanh()


PATTERNS = PatternMatcherPass()
for example in [torch.empty(2, 3)]:
    register_replacement(searched, replacement, [example], fwd_only, PATTERNS)
