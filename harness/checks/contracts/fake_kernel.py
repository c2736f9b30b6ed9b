"""What the fake kernel promises, against what the real one returns."""

import traceback
from collections.abc import Iterator

import torch

from harness._torch.ops import running
from harness._torch.ops.interception import Args, Kwargs
from harness._torch.ops.running import Promised, Size, Unknown
from harness._torch.pytree import leaves_by_path
from harness.capture.frozen_call import FrozenCall
from harness.checks.contracts import rules
from harness.checks.contracts.rules import breach
from harness.model.errors import first_line, show_frames
from harness.model.findings import Finding
from harness.model.raising import UserCodeError, users_code
from harness.model.report import count
from harness.system.origins import Origin, frames_of

_REGISTER = "torch.library.register_fake, or `fake=` of `op`"
_REMEDIES = {
    "shape": "Give the fake kernel the real one's shapes, or the other way round. For a size that "
    "depends on the data, use torch.library.get_ctx().new_dynamic_size().",
    "strides": "Give both the same strides. `torch.empty_like(x)` keeps those of x, while "
    "`x.new_empty(x.shape)` is contiguous.",
}


def fake_breaches(call: FrozenCall, real: object) -> Iterator[Finding]:
    args, kwargs = call.bind(call.tensors())
    return fake_breaches_on(call, args, kwargs, real)


def fake_breaches_on(
    call: FrozenCall, args: Args, kwargs: Kwargs, real: object
) -> Iterator[Finding]:
    try:
        with users_code():
            fake = running.run_fake(call.overload, args, kwargs)
    except UserCodeError as stop:
        yield _raised(call, stop.error)
        return
    promised, returned = (_results(each) for each in (fake, real))
    if promised.keys() != returned.keys():
        headline = (
            f"returns {count(len(returned), 'value')} ({_names(returned)}), but its fake kernel "
            f"returns {len(promised)} ({_names(promised)})"
        )
        yield breach(call, rules.FAKE_LIES, "count", headline, "Return the same values from both.")
        return
    for path, value in returned.items():
        for what, in_real, in_fake in _disagreements(promised[path], value):
            yield breach(
                call,
                rules.FAKE_LIES,
                f"{path} {what}",
                f"returns `{path}` with {what} {in_real}, but its fake kernel says {in_fake}",
                _REMEDIES.get(what, f"Give the fake kernel's result the real one's {what}."),
            )


def _results(result: object) -> dict[str, object]:
    return {path: x for path, x in leaves_by_path(result, "output").items() if x is not None}


def _names(results: dict[str, object]) -> str:
    return ", ".join(f"`{path}`" for path in results) or "none"


def _disagreements(fake: object, real: object) -> Iterator[tuple[str, object, object]]:
    if isinstance(fake, Promised) and isinstance(real, torch.Tensor):
        yield from _of_tensor(fake, real)
    elif isinstance(fake, Promised) or isinstance(real, torch.Tensor):
        yield "type", type(real).__name__, "Tensor" if isinstance(fake, Promised) else repr(fake)
    # The compiler takes a plain number for a constant.
    elif isinstance(real, int | float) and not isinstance(fake, Unknown) and fake != real:
        yield "value", real, fake


def _of_tensor(fake: Promised, real: torch.Tensor) -> Iterator[tuple[str, object, object]]:
    if fake.dtype != real.dtype:
        yield "dtype", real.dtype, fake.dtype
    if fake.device.type != real.device.type:
        yield "device", real.device, fake.device
    if real.is_nested:
        return
    pairs = list(zip(fake.shape, real.shape, strict=False))
    unknown = {size: actual for size, actual in pairs if getattr(size, "is_Symbol", False)}

    def differs(size: Size, actual: int) -> bool:
        value = size if isinstance(size, int) else size.subs(unknown)
        return bool(getattr(value, "is_number", True) and value != actual)

    if len(fake.shape) != real.dim() or any(differs(*pair) for pair in pairs):
        yield "shape", list(real.shape), list(fake.shape)
    elif fake.strides is not None and real.layout == torch.strided and real.numel():
        # The stride of a dimension of size 1 reaches no element.
        steps = zip(fake.strides, real.stride(), real.shape, strict=True)
        if any(size > 1 and differs(step, actual) for step, actual, size in steps):
            yield "strides", list(real.stride()), list(fake.strides)


def _raised(call: FrozenCall, error: Exception) -> Finding:
    said = first_line(error)
    frames = traceback.extract_tb(error.__traceback__)
    where = show_frames(frames_of(error, Origin.TORCH)[-1:])
    if "multiple values for argument 'self'" in said:
        headline = "is passed `self` by name, which torch's fake tensors cannot take"
        return breach(call, "self_by_name", "self", headline, "Rename the argument in the schema.")
    if not running.has_own_fake(call.overload):
        traced = where and not running.is_unsupported_by_fakes(error)
        details = [f"Tracing the real kernel in its place raises {said}", *where] if traced else []
        remedy = f"Register one that returns empty tensors like the real results: {_REGISTER}."
        return breach(call, rules.NO_FAKE, "", "has no fake kernel", remedy, *details)
    remedy = "Let the fake kernel take every call that the real one takes, and read no data."
    if isinstance(error, TypeError) and "missing" in said:
        remedy = "Give the fake kernel the schema's defaults: torch leaves out what equals them."
    on_purpose = isinstance(error, AssertionError) or frames[-1].name.startswith("_check")
    rule = rules.FAKE_REFUSES if on_purpose else rules.NO_FAKE
    headline = f"has a fake kernel that raises where the real one runs: {said}"
    return breach(call, rule, "", headline, remedy, *where)
