"""Tells a collective by its name, whichever of torch's many forms it has."""

import re

_HOMES = re.compile(r"_?c10d(_functional\w*)?|_dtensor")
_KINDS = {
    "reduce_scatter": "reducescatter",
    "all_reduce": "allreduce",
    "all_gather": "allgather",
    "all_to_all": "alltoall",
    **{name: name for name in ("broadcast", "barrier", "gather", "scatter", "reduce")},
}


def kind_of(function: str) -> str:
    """Such as "all_gather" for `all_gather_into_tensor`; empty if the name has none."""
    letters = function.replace("_", "")
    return next((kind for kind, word in _KINDS.items() if word in letters), "")


def collective_of(op: str) -> str:
    """The kind of an op that is written `namespace.name`; empty if it is no collective."""
    namespace, _, rest = op.partition(".")
    return kind_of(rest.partition(".")[0]) if _HOMES.fullmatch(namespace) else ""
