"""Writes that a while_loop's condition makes to an input are lost.

The input is also written before the loop. In grad mode, and in older versions, torch refuses the
program.
"""

import torch
from measured import on_the_cpu

from harness import case, known_bug

URL = "https://github.com/pytorch/pytorch/issues/195327"
BUGS = [
    known_bug(URL, kinds=["output", "mutation"], modes="inductor-inference", torch=">=2.13,<2.16"),
    known_bug("torch refuses a write in a loop", kinds="crash", modes="inference", torch="<2.13"),
]
MARKS = {"stages": ["codegen"], "traced": "while_loop", "features": ["input_is_written"]}


def inputs():
    return torch.zeros(2), torch.tensor(0)


@case(inputs=inputs, modes="inference", known_bug=on_the_cpu(*BUGS), golden=False)
def bug(state, start):
    def goes_on(index):
        state.add_(1)
        return index < 2

    state.add_(100)
    torch.while_loop(goes_on, lambda index: (index + 1,), (start,))
    return state.clone()


@case(inputs=inputs, modes="inference", golden=False)
def workaround(state, start):
    """Carry the value through the loop, and write it once afterwards."""
    carried = start, state + 101
    _, total = torch.while_loop(lambda at, _: at < 2, lambda at, x: (at + 1, x + 1), carried)
    return state.copy_(total).clone()
