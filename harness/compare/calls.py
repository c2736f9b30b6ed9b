"""Everything that differs between an eager call and a compiled one."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from harness.compare.layout import aliasing_differences, label, metadata_differences
from harness.compare.memory import equal, slabs, unequal
from harness.compare.snapshot import AS_PASSED, Call, Plain, Undefined, View, whole_elements
from harness.compare.tolerance import Tolerance, largest
from harness.compare.values import differing, has_arithmetic, list_elements, rounding_hint, widened
from harness.model.findings import Finding
from harness.model.report import count

# The codes of findings that others tell apart. ROUNDING is VALUES, but small enough to be that.
VALUES, ROUNDING, OUTSIDE_VIEW = "values", "rounding", "outside_view"


def compare_calls(
    eager: Call, compiled: Call, tolerance: Tolerance, undefined: Undefined | None = None
) -> list[Finding]:
    return _Comparison(eager, compiled, tolerance, undefined or Undefined(), label).run()


def place_of(finding: Finding) -> tuple[str, bool]:
    """The memory that a finding is about: a value's own, or that around it."""
    return finding.subject, finding.code == OUTSIDE_VIEW


def compare_backward(
    eager: Call, compiled: Call, tolerance: Tolerance, forward: list[Finding]
) -> list[Finding]:
    """Compares the gradients, and finds what only the backward pass made different."""
    if not (eager.backward and compiled.backward):
        return []
    gradients, old = eager.backward.outputs, set(map(place_of, forward))
    # The largest of all, since a gradient that is zero on paper holds the others' rounding noise.
    left = eager.backward.after
    views = [view for path in gradients if (view := left.view(path)) and has_arithmetic(view.dtype)]
    scale = max((largest(left.values(view)) for view in views), default=0.0)
    tolerance = replace(tolerance, gradient_scales=dict.fromkeys(gradients, scale))

    def later(path: str, call: Call) -> str:
        return f"`{path}`" if path in gradients else f"After the backward pass, `{path}`"

    found = _Comparison(eager.backward, compiled.backward, tolerance, Undefined(), later).run()
    return [
        replace(each, kind="gradient")
        for each in found
        if each.kind != "aliasing" and place_of(each) not in old
    ]


@dataclass
class _Comparison:
    eager: Call
    compiled: Call
    tolerance: Tolerance
    undefined: Undefined
    label: Callable[[str, Call], str]
    found: list[Finding] = field(default_factory=list)

    def run(self) -> list[Finding]:
        expected, actual = self.eager.after.leaves, self.compiled.after.leaves
        unlike: list[str] = []  # Below a container that differs, more would be noise.
        for path in {**expected, **actual}:
            one, other = expected.get(path, "nothing"), actual.get(path, "nothing")
            if isinstance(one, View) and isinstance(other, View):
                self._tensor(path, one, other)
            elif path.endswith(AS_PASSED):
                side = "in eager" if path in expected else "when compiled"
                text = f"is moved to other memory only {side}"
                self._add(path.removesuffix(AS_PASSED), "moved", text)
            elif not self._same(path, one, other) and not path.startswith(tuple(unlike)):
                text = f"is {_describe(one)} in eager, {_describe(other)} compiled"
                self._add(path, "other_object", text)
                unlike += [f"{path}[", f"{path}."]
        self._outside_views()
        return [*self.found, *aliasing_differences(self.eager, self.compiled)]

    def _add(self, path: str, code: str, text: str, kind: str = "", **more: Any) -> None:
        call = self.eager if path in self.eager.after.leaves else self.compiled
        kind = kind or ("output" if path in call.outputs else "mutation")
        headline = f"{self.label(path, call)} {text}"
        self.found.append(Finding(kind, code, headline, subject=path, **more))

    def _same(self, path: str, one: View | Plain, other: View | Plain) -> bool:
        for kind, dtype in ((float, torch.float64), (complex, torch.complex128)):
            if isinstance(one, kind) and isinstance(other, kind):
                pair = torch.tensor([one, other], dtype=dtype)
                # A Python float most often comes from `.item()` of a float32.
                bounds = self.tolerance.bounds(path, torch.zeros((), dtype=torch.float32))
                return not differing(pair[0], pair[1], *bounds)
        return type(one) is type(other) and one == other

    def _tensor(self, path: str, one: View, other: View) -> None:
        for part, was, now in metadata_differences(one, other):
            text = f"has {part} {was} in eager, {now} compiled"
            self._add(path, part, text, "metadata", observed=str(now))
        if not one.fits(self.eager.after.storage(one)):
            return  # Its storage was freed on purpose, as FSDP does.
        if not other.fits(self.compiled.after.storage(other)):
            text = "reaches past the end of its storage when compiled"
            self._add(path, "overrun", text, "metadata")
        elif (one.shape, one.dtype) == (other.shape, other.dtype) and not one.is_empty:
            self._elements(path, one, other)

    def _elements(self, path: str, one: View, other: View) -> None:
        eager_bytes, compiled_bytes = self.eager.after.bytes(one), self.compiled.after.bytes(other)
        same_signs = (one.conjugated, one.negated) == (other.conjugated, other.negated)
        if same_signs and equal(eager_bytes, compiled_bytes):
            return
        start = self._start(path, one)
        start_bytes = self.eager.before.bytes(start) if start else None
        if has_arithmetic(one.dtype):
            eager, compiled = self.eager.after.values(one), self.compiled.after.values(other)
            before = self.eager.before.values(start) if start else None
        else:
            eager, compiled, before = eager_bytes, compiled_bytes, start_bytes

        rtol, atol = self.tolerance.bounds(path, eager)
        reason = f" (rtol {rtol:.2g}, atol {atol:.2g})" if rtol or atol else ""
        if start_bytes is not None and not self.tolerance.named(path):
            unlike = _unlike_writes(start_bytes, eager_bytes, compiled_bytes)
            if unlike:
                rtol, atol, reason = 0, 0, f"; {unlike}"

        mask = differing(eager, compiled, rtol, atol)
        for masks in (self.undefined.uninitialised, self.undefined.open_to_nan):
            if path in masks:
                garbage = one.bytes_in(masks[path])
                garbage = garbage if garbage.shape == mask.shape else garbage.any(-1)
                if masks is self.undefined.open_to_nan and eager.is_floating_point():
                    garbage = garbage & ~widened(compiled).isfinite()
                mask &= ~garbage
        if number := int(mask.count_nonzero()):
            text = f"differs in {number} of {count(mask.numel(), 'element')}{reason}"
            details = list_elements(path, mask, eager, compiled, before)
            hint = rounding_hint(eager, compiled, rtol, atol)
            code = ROUNDING if hint else VALUES
            self._add(path, code, text, details=details + hint, bounds=(rtol, atol))

    def _start(self, path: str, view: View) -> View | None:
        """The argument as it was passed, if it can be compared element by element."""
        start = self.eager.before.view(path)
        fits = start and start.fits(self.eager.before.storage(start))
        is_alike = start and (start.shape, start.dtype) == (view.shape, view.dtype)
        return start if fits and is_alike else None

    def _outside_views(self) -> None:
        """Compares, exactly, the bytes behind the arguments that no argument covers."""
        sharing: dict[int, dict[str, View]] = {}
        for path, view in self.eager.after.views.items():
            if path in self.eager.in_place and path in self.compiled.in_place:
                sharing.setdefault(view.storage, {})[path] = view
        for views in sharing.values():
            path, view = next(iter(views.items()))
            if other := self.compiled.after.view(path):
                self._storage(path, view, other, views)

    def _storage(self, path: str, view: View, other: View, covering: dict[str, View]) -> None:
        eager, compiled = self.eager.after.storage(view), self.compiled.after.storage(other)
        if view.offset != other.offset and not view.is_empty:
            text = f"has storage offset {view.offset} in eager, {other.offset} compiled"
            self._add(path, "offset", text, "metadata")
        if len(eager) != len(compiled):
            text = f"has a storage of {len(eager)} bytes in eager, {len(compiled)} compiled"
            self._add(path, "storage_size", text, "metadata")
            return
        if equal(eager, compiled):
            return
        mask = unequal(eager, compiled)
        for each in covering.values():
            if each.fits(mask):
                each.bytes_in(mask).fill_(False)
        if path in self.undefined.uninitialised:
            mask &= ~self.undefined.uninitialised[path]
        if not mask.any():
            return
        whole = has_arithmetic(view.dtype) and len(eager) % view.dtype.itemsize == 0
        dtype = view.dtype if whole else torch.uint8
        mask = mask.view(-1, dtype.itemsize).any(-1)
        memories = [eager, compiled]
        start = self.eager.before.view(path)
        if start and len(self.eager.before.storage(start)) == len(eager):
            memories.append(self.eager.before.storage(start))
        details = list_elements("storage", mask, *(whole_elements(m, dtype) for m in memories))
        details.append(
            f"{path} has shape {list(view.shape)}, strides {list(view.strides)} "
            f"and offset {view.offset} in this storage"
        )
        elements = count(int(mask.count_nonzero()), "element")
        text = f"its storage differs outside its view, in {elements}"
        headline = f"{self.label(path, self.eager)}: {text}"
        self.found.append(Finding("mutation", OUTSIDE_VIEW, headline, details, subject=path))


def _unlike_writes(start: torch.Tensor, eager: torch.Tensor, compiled: torch.Tensor) -> str:
    """Says how the writes differ, if no element is changed by both. That is never rounding."""
    eager_writes = compiled_writes = False
    for slab in slabs(start[..., 0]):
        one, other = ((each[slab] != start[slab]).any(-1) for each in (eager, compiled))
        if (one & other).any():
            return ""
        eager_writes |= bool(one.any())
        compiled_writes |= bool(other.any())
    if not eager_writes:
        return "eager does not write to it"
    if not compiled_writes:
        return "the compiled code does not write to it"
    return "the compiled code writes to other elements than eager"


def _describe(leaf: View | Plain) -> str:
    return f"a {list(leaf.shape)} tensor" if isinstance(leaf, View) else str(leaf)
