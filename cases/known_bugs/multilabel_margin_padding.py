"""`multilabel_margin_loss` counts the labels after the -1 that ends a target.

The loss and its gradient are wrong for any target that is padded.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/185464"
BUGS = [known_bug(URL, kinds=["output", "gradient"], torch="<2.16")]
MARKS = {"stages": ["decomposition"], "traced": "multilabel_margin_loss"}


def inputs():
    return torch.randn(2, 4, requires_grad=True), torch.tensor([[0, 2, -1, -1], [1, 0, -1, -1]])


@case(inputs=inputs, known_bug=on_the_cpu(*BUGS), golden=False)
def bug(scores, labels):
    return torch.nn.functional.multilabel_margin_loss(scores, labels)


@case(inputs=inputs, modes="inductor-static-v2-default", graph_breaks="any", golden=False)
def workaround(scores, labels):
    """Keep the loss out of the graph."""
    return torch.compiler.disable(torch.nn.functional.multilabel_margin_loss)(scores * 1, labels)
