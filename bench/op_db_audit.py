"""Audits the entries of torch's own op_db in eager, as functions, to count false alarms.

    python bench/op_db_audit.py [--derivative] [--every N] [--dtype NAME] [NAME ...]

It takes each entry's largest sample. --derivative checks only that, which is much quicker.
Otherwise each entry is its own reference, in float64.
"""

import argparse
import collections
import warnings

import torch
from torch.utils._pytree import tree_flatten, tree_map_only
from torch_databases import op_case, op_db

from harness import audit
from harness.variants import kinds_for

FORMULA = ["cotangent_layouts", "shared_cotangent", "retain_graph", "stray_read"]


def widened(tensor):
    return tensor.to(torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True)


def passes_gradcheck(function, inputs):
    """Asks plain torch about the same sample, in float64."""
    torch.manual_seed(0)
    leaves, layout = tree_flatten(inputs())
    places = [at for at, each in enumerate(leaves) if getattr(each, "requires_grad", False)]

    def seeded(*values):
        torch.manual_seed(0)
        new = dict(zip(places, values, strict=True))
        return function(*layout.unflatten([new.get(at, x) for at, x in enumerate(leaves)]))

    wide = [leaves[at].detach().double().requires_grad_() for at in places]
    try:
        return torch.autograd.gradcheck(seeded, wide, raise_exception=False)
    except RuntimeError as error:
        print(f"gradcheck raises {error}"[:150])
        return True


def outcome(entry, dtype, is_brief):
    try:
        torch.manual_seed(0)
        case = op_case(entry, dtype)
    except Exception:
        case = None
    # Such an entry seeds and restores the generator, which hides that it draws from it.
    is_random = "wrapper_set_seed" in getattr(getattr(entry.op, "__code__", None), "co_names", ())
    if case is None or (not entry.supports_autograd if is_brief else is_random):
        return "not supported", ""
    function, inputs = case

    def reference(*args):
        wide = tree_map_only(torch.Tensor, widened, args)
        own, result = function(*args), function(*wide)
        return result.to(own.dtype) if isinstance(own, torch.Tensor) else own

    options = {"reference": reference}
    if is_brief:
        options = {"unsupported": [*(each.word for each in kinds_for("audit")), *FORMULA]}
    try:
        report = audit(function, inputs, modes="eager", blame=False, **options)
    except ValueError as error:
        return "not supported", str(error)[:100]
    findings = [each for failure in report.failures for each in failure.findings]
    if any(each.at_fault == "case" for each in findings):
        return "eager or the reference raises", ""
    if findings and is_brief and not passes_gradcheck(function, inputs):
        return "failed, as gradcheck does", ""
    if findings:
        return "FAILED", str(report)
    is_vague = any(each.code == "derivative" for each in report.unchecked)
    return "passed, with a gradient unchecked" if is_vague else "passed", ""


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--derivative", action="store_true")
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--dtype", default="float32")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    counts = collections.Counter()
    chosen = [each for each in op_db if each.full_name in arguments.names]
    for entry in chosen or op_db[:: arguments.every]:
        word, text = outcome(entry, getattr(torch, arguments.dtype), arguments.derivative)
        counts[word] += 1
        print(f"{entry.full_name}: {word}. {text}", flush=True)
    print(dict(counts))
