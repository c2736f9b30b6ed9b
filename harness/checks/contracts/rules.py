"""The rules of an op's contract, as the codes of findings."""

from collections.abc import Iterable

from harness._torch.triton.bounds import Overrun
from harness.capture.frozen_call import FrozenCall
from harness.graphs.canonical import display_op_name
from harness.model.findings import Finding
from harness.model.unchecked import Unchecked

UNDECLARED_WRITE = "undeclared_write"
STRAY_WRITE = "stray_write"  # Outside an argument.
RESHAPE = "reshape"  # Of an argument, or a change of its memory.
UNDECLARED_ALIAS = "undeclared_alias"
NO_FAKE = "no_fake"  # Or none that works.
FAKE_REFUSES = "fake_refuses"  # On purpose.
FAKE_LIES = "fake_lies"
LAYOUT = "layout"  # Other values for another layout.
GARBAGE = "garbage"  # Uninitialised memory in a result.
TAIL = "tail"  # Elements that it skips at some sizes.
NAN = "nan"  # From numbers, where a wider dtype gives a number.
MISREAD = "misread"  # An argument's bytes, as another dtype.
LARGE_OFFSET = "large_offset"
DEATH = "death"
REFERENCE = "reference"
NO_FORMULA = "no_formula"
BACKWARD_RAISES = "backward_raises"
MISFIT = "misfit"  # A gradient's shape or dtype.
MISSING = "missing_cotangent"
NEEDS = "needs_input_grad"
# These are also the words with which `unsupported=` leaves the check out.
DERIVATIVE = "derivative"
COTANGENT = "cotangent_layouts"
INCOMING = "shared_cotangent"  # The formula overwrites it.
SAVED = "retain_graph"  # The formula overwrites what the forward has left.
UNMARKED_WRITE = "mark_dirty"
VMAP = "vmap"
STRAY_READ = "stray_read"  # Outside an argument.
RACE = "race"
DECLARABLE = (DERIVATIVE, COTANGENT, INCOMING, SAVED, UNMARKED_WRITE, VMAP, STRAY_READ, RACE)

# Even eager cannot safely make such a call.
OUT_OF_BOUNDS = {STRAY_WRITE, DEATH}
# Code that runs the op, or trusts its declaration, may write past a buffer.
CORRUPTING = {*OUT_OF_BOUNDS, RESHAPE, FAKE_LIES}


def breach(
    call: FrozenCall, rule: str, subject: str, what: str, remedy: str, *more: str
) -> Finding:
    """A finding against the op. `subject` is an argument or return; `what` follows its name."""
    headline, lines = f"{call.name} {what}", [*more, f"call: {call}"]
    return Finding("contract", rule, headline, lines, remedy, "op", subject, op=call.name)


def triton_overrun(overrun: Overrun) -> Finding:
    kernel, verb, where = (
        overrun.kernel,
        *(("stores", "store") if overrun.writes else ("loads", "load")),
    )
    headline = f"The Triton kernel {kernel} {verb} outside the memory of its arguments"
    remedy = (
        f"Mask the {where}, follow the strides, and compute offsets in tl.int64. Compiled code "
        "may give the kernel a copy that holds only the view."
    )
    code = STRAY_WRITE if overrun.writes else STRAY_READ
    return Finding("contract", code, headline, [overrun.place], remedy, "op", op=kernel)


def distinct(breaches: Iterable[Finding]) -> list[Finding]:
    """Each fault once, as the first call shows it."""
    first: dict[object, Finding] = {}
    for each in breaches:
        first.setdefault(each.identity, each)
    return list(first.values())


def not_examined(op: str, why: object) -> Unchecked:
    text = f"The contract of {display_op_name(op)} was not checked in some calls: {why}."
    return Unchecked("contract", text)


def only_as_called(op: str, why: str) -> Unchecked:
    text = f"The contract of {display_op_name(op)} was checked only as far as its real calls show"
    return Unchecked("contract", f"{text}: {why[:1].lower()}{why[1:]}.")
