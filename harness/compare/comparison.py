"""Everything that differs between an eager call and a compiled one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from harness.compare.constants import few_steps
from harness.compare.elements import ROUNDING, UNREPEATABLE, Difference, Elements
from harness.compare.layout import aliasing_differences, label, metadata_differences
from harness.compare.memory import equal, slabs, unequal
from harness.compare.reruns import Reruns
from harness.compare.snapshot import AS_PASSED, Call, Plain, View, whole_elements
from harness.compare.tolerance import Tolerance, largest
from harness.compare.values import differing, has_arithmetic, is_inexact, list_elements, widened
from harness.model.findings import Finding
from harness.model.report import count
from harness.model.unchecked import Unchecked

# The codes of findings that others tell apart.
OUTSIDE_VIEW, FLAG, NOT_MADE, UNWAITED = "outside_view", "flag", "not_made", "unwaited"
ORDER = "order"
_NOTHING = "nothing"


@dataclass
class Comparison:
    """One call on both sides. With no `reruns`, a value that needs them is found `IN_DOUBT`."""

    eager: Call
    compiled: Call
    tolerance: Tolerance
    reruns: Reruns | None = None
    label: Callable[[str, Call], str] = label
    settled: Sequence[tuple[str, bool]] = ()  # The places that the forward pass has left different.
    found: list[Finding] = field(default_factory=list)
    unchecked: list[Unchecked] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def run(self) -> "Comparison":
        expected, actual = self.eager.after.leaves, self.compiled.after.leaves
        unlike: list[str] = []  # Below a container that differs, more would be noise.
        for path in {**expected, **actual}:
            one, other = expected.get(path, _NOTHING), actual.get(path, _NOTHING)
            if (path, False) in self.settled:
                continue
            if isinstance(one, View) and isinstance(other, View):
                self._tensor(path, one, other)
            elif path in self.eager.hidden or path in self.compiled.hidden:
                if isinstance(one, View):
                    self._add(path, NOT_MADE, "is made by a kernel in eager, and not when compiled")
            elif path.endswith(AS_PASSED):
                side = "in eager" if path in expected else "when compiled"
                text = f"is moved to other memory only {side}"
                self._add(path.removesuffix(AS_PASSED), "moved", text)
            elif not path.startswith(tuple(unlike)) and self._differs(path, one, other):
                unlike += [f"{path}[", f"{path}."]
        for path in sorted(self.compiled.unwaited - self.eager.unwaited):
            self._add(path, UNWAITED, "is not waited for: a collective may still be writing to it")
        self._orders()
        self._flags()
        self._outside_views()
        self.found += aliasing_differences(self.eager, self.compiled)
        return self

    def _add(self, path: str, code: str, text: str, kind: str = "", **more: Any) -> None:
        call = self.eager if path in self.eager.after.leaves else self.compiled
        kind = kind or ("output" if path in call.outputs else "mutation")
        headline = f"{self.label(path, call)} {text}"
        self.found.append(Finding(kind, code, headline, subject=path, **more))

    def _differs(self, path: str, one: View | Plain, other: View | Plain) -> bool:
        """Compares two Python values, and adds a finding if they differ."""
        eager, compiled = self.eager, self.compiled
        was = eager.plain_before.get(path, _NOTHING), compiled.plain_before.get(path, _NOTHING)
        source = eager.passed_on.get(path)
        is_passed_on = source is not None and source == compiled.passed_on.get(path)
        if (type(one) is type(other) and one == other) or was == (one, other) or is_passed_on:
            return False
        if path in eager.captured and self.reruns and path in self.reruns.unrepeatable(eager):
            self.unchecked.append(Unchecked("state", f"`{path}` differs between runs of eager."))
            return False
        code, details = "other_object", []
        numbers = eager.after.numbers(path), compiled.after.numbers(path)
        if type(one) is type(other) and numbers[0] is not None and numbers[1] is not None:
            # A Python float most often comes from `.item()` of a float32.
            dtype = torch.int64 if isinstance(one, int) else torch.float32
            values = Elements(
                path, numbers[0], numbers[1], None, eager, self.reruns, self.unchecked, dtype
            )
            if (difference := values.judge(self.tolerance)) is None:
                return False
            code = difference.code
            details = difference.details[-1:] * (code in (UNREPEATABLE, ROUNDING))
        text = f"is {_describe(one)} in eager, {_describe(other)} compiled"
        self._add(path, code, text, details=details)
        return True

    def _orders(self) -> None:
        for path, one in self.eager.after.orders.items():
            other = self.compiled.after.orders.get(path, one)
            is_compared = (path, False) not in self.settled and path not in self.eager.hidden
            if one != other and sorted(one) == sorted(other) and is_compared:
                details = [f"eager: {', '.join(one)}", f"compiled: {', '.join(other)}"]
                self._add(path, ORDER, "has its keys in another order", details=details)

    def _flags(self) -> None:
        for path, one in self.eager.flags.items():
            other = self.compiled.flags.get(path, one)
            if one.requires_grad != other.requires_grad:
                side = "in eager" if one.requires_grad else "when compiled"
                kind = "gradient" if one.requires_grad else "metadata"
                self._add(path, FLAG, f"requires grad only {side}", kind, observed="requires_grad")
            if one.is_inference != other.is_inference:
                side = "in eager" if one.is_inference else "when compiled"
                text = f"is an inference tensor only {side}"
                self._add(path, FLAG, text, "metadata", observed="is_inference()")

    def _tensor(self, path: str, one: View, other: View) -> None:
        for part, was, now in metadata_differences(one, other):
            if part == "shape" and self._rounding_decides_shape(path):
                text = f"Rounding decides the shape of `{path}`, so it was not compared."
                self.unchecked.append(Unchecked("noise", text))
            elif part != "strides" or path not in self.eager.hidden:
                text = f"has {part} {was} in eager, {now} compiled"
                self._add(path, part, text, "metadata", observed=str(now))
        if not one.fits(self.eager.after.storage(one)):
            return  # Its storage was freed on purpose, as FSDP does.
        if not other.fits(self.compiled.after.storage(other)):
            text = "reaches past the end of its storage when compiled"
            self._add(path, "overrun", text, "metadata")
        elif (one.shape, one.dtype) == (other.shape, other.dtype) and not one.is_empty:
            self._note_all_nan(path, one, other)
            if difference := self._elements(path, one, other):
                self._add(
                    path,
                    difference.code,
                    difference.text,
                    details=difference.details,
                    **difference.more,
                )

    def _rounding_decides_shape(self, path: str) -> bool:
        if self.reruns is None or path in self.reruns.unrepeatable(self.eager):
            return False
        spreads = (noise.spreads.get(path) for noise in self.reruns.stages(self.eager))
        return any(spread and spread.changes_shape for spread in spreads)

    def _note_all_nan(self, path: str, one: View, other: View) -> None:
        if not is_inexact(one.dtype):
            return
        sides = [self.eager.after.values(one), self.compiled.after.values(other)]
        if not all(map(_is_all_nan, sides)):
            return
        if (before := self.eager.numbers_before(path)) is None or not _is_all_nan(before):
            text = f"`{path}` is all NaN on both sides, so agreeing shows nothing."
            self.unchecked.append(Unchecked("all_nan", text))

    def _elements(self, path: str, one: View, other: View) -> Difference | None:
        eager_bytes, compiled_bytes = self.eager.after.bytes(one), self.compiled.after.bytes(other)
        same_signs = (one.conjugated, one.negated) == (other.conjugated, other.negated)
        if same_signs and equal(eager_bytes, compiled_bytes):
            return None
        start = self.eager.start(path)
        start_bytes = self.eager.before.bytes(start) if start else None
        skipped, open_to_nan = self.eager.undefined.elements(path, one)
        if is_bytes := not has_arithmetic(one.dtype):
            eager, compiled, before = eager_bytes, compiled_bytes, start_bytes
            skipped = None if skipped is None else skipped[..., None]
        else:
            eager, compiled = self.eager.after.values(one), self.compiled.after.values(other)
            before = self.eager.numbers_before(path)
        if open_to_nan is not None and not is_bytes:
            open_to_nan &= ~widened(compiled).isfinite() if eager.is_floating_point() else True
            skipped = open_to_nan if skipped is None else skipped | open_to_nan
        if (overflowed := self.eager.overflowed.get(path)) is not None:
            # Where eager has no answer, an infinity is as good.
            overflowed = overflowed | (widened(eager).isnan() & widened(compiled).isinf())
            skipped = overflowed if skipped is None else skipped | overflowed
        unlike, written = "", None
        if start_bytes is not None:
            own_start = start_bytes
            if self.compiled.before is not self.eager.before and (own := self.compiled.start(path)):
                own_start = self.compiled.before.bytes(own)
                written = unequal(start_bytes, eager_bytes) | unequal(own_start, compiled_bytes)
                written = written.any(-1, keepdim=is_bytes)
            unlike = _unlike_writes((start_bytes, eager_bytes), (own_start, compiled_bytes))
        context = self.eager, self.reruns, self.unchecked, eager.dtype
        elements = Elements(path, eager, compiled, before, *context, skipped, is_bytes, written)
        difference = elements.judge(self.tolerance, unlike)
        if (
            difference is None
            and eager.is_floating_point()
            and _flips_a_zero(eager, compiled, skipped)
        ):
            self.notes.append(f"`{path}` has a zero whose sign differs from eager's.")
        return difference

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
        starts = [_start_of(call, path) for call in (self.eager, self.compiled)]
        if self.compiled.before is not self.eager.before and {*map(len, starts)} == {len(eager)}:
            # What a sequence carries may differ by the rounding of earlier calls.
            mask &= unequal(starts[0], eager) | unequal(starts[1], compiled)
        for each in covering.values():
            if each.fits(mask):
                each.bytes_in(mask).fill_(False)
        if path in self.eager.undefined.uninitialised:
            mask &= ~self.eager.undefined.uninitialised[path]
        if not mask.any():
            return
        whole = has_arithmetic(view.dtype) and len(eager) % view.dtype.itemsize == 0
        dtype = view.dtype if whole else torch.uint8
        mask = mask.view(-1, dtype.itemsize).any(-1)
        memories = [eager, compiled, *starts[: len(starts[0]) == len(eager)]]
        one, two, *before = (whole_elements(each, dtype) for each in memories)
        details = list_elements("storage", mask, one, two, before[0] if before else None)
        details.append(
            f"{path} has shape {list(view.shape)}, strides {list(view.strides)} "
            f"and offset {view.offset} in this storage"
        )
        elements = count(int(mask.count_nonzero()), "element")
        text = f"its storage differs outside its view, in {elements}"
        headline = f"{self.label(path, self.eager)}: {text}"
        self.found.append(Finding("mutation", OUTSIDE_VIEW, headline, details, subject=path))


def strays(eager: Call, compiled: Call) -> int:
    """Counts the elements of wide floats that differ by more than a few of their own steps."""
    total = 0
    for path, view in eager.after.views.items():
        if view.dtype in (torch.float32, torch.float64) and (other := compiled.after.view(path)):
            one, two = eager.after.numbers(path), compiled.after.numbers(path)
            is_alike = (view.shape, view.dtype) == (other.shape, other.dtype)
            if is_alike and one is not None and two is not None and not equal(one, two):
                total += int(differing(one, two, *few_steps(view.dtype)).count_nonzero())
    return total


def _start_of(call: Call, path: str) -> torch.Tensor:
    """The storage of an argument before the call. It is empty if that was not kept."""
    view = call.before.view(path)
    return call.before.storage(view) if view else torch.empty(0, device="cpu")


def place_of(finding: Finding) -> tuple[str, bool]:
    """The memory that a finding is about: a value's own, or that around it."""
    return finding.subject, finding.code == OUTSIDE_VIEW


def compare_backward(forward: Comparison) -> Comparison | None:
    """Compares the gradients, and finds what only the backward pass made different."""
    eager, compiled, tolerance = (
        forward.eager.backward,
        forward.compiled.backward,
        forward.tolerance,
    )
    if not (eager and compiled):
        return None
    if tolerance != Tolerance():
        # The largest of all, since a gradient that is zero on paper holds the others' noise.
        values = (eager.after.numbers(path) for path in eager.outputs if eager.after.view(path))
        scale = max((largest(each) for each in values if each is not None), default=0.0)
        tolerance = replace(tolerance, gradient_scales=dict.fromkeys(eager.outputs, scale))

    def later(path: str, call: Call) -> str:
        return f"`{path}`" if path in call.outputs else f"After the backward pass, `{path}`"

    settled = [*map(place_of, forward.found), *((path, False) for path in _untouched(forward))]
    done = Comparison(eager, compiled, tolerance, forward.reruns, later, settled).run()
    done.found = [replace(each, kind="gradient") for each in done.found if each.kind != "aliasing"]
    return done


def _untouched(forward: Comparison) -> Iterator[str]:
    """The values that each side's backward pass has left as its forward pass did."""

    def is_same(call: Call, path: str) -> bool:
        assert call.backward
        one, other = call.after.leaves.get(path), call.backward.after.leaves.get(path)
        if not (isinstance(one, View) and isinstance(other, View)):
            return one == other
        is_alike = replace(one, storage=0) == replace(other, storage=0)
        return is_alike and equal(call.after.storage(one), call.backward.after.storage(other))

    for path in {**forward.eager.after.leaves, **forward.compiled.after.leaves}:
        if is_same(forward.eager, path) and is_same(forward.compiled, path):
            yield path


def _is_all_nan(values: torch.Tensor) -> bool:
    first = values[(0,) * values.dim()].item()
    return first != first and all(widened(values[slab]).isnan().all() for slab in slabs(values))


def _flips_a_zero(
    eager: torch.Tensor, compiled: torch.Tensor, skipped: torch.Tensor | None
) -> bool:
    for slab in slabs(eager):
        one, other = widened(eager[slab]), widened(compiled[slab])
        flipped = (one == 0) & (other == 0) & (one.signbit() != other.signbit())
        if (flipped if skipped is None else flipped & ~skipped[slab]).any():
            return True
    return False


def _unlike_writes(*sides: tuple[torch.Tensor, torch.Tensor]) -> str:
    """Says how the writes differ, if no element is changed by both. That is never rounding.

    A side is its bytes before the call and after it. Eager's comes first.
    """
    eager_writes = compiled_writes = False
    for slab in slabs(sides[0][0][..., 0]):
        one, other = (_changed(start[slab], end[slab]) for start, end in sides)
        if (one & other).any():
            return ""
        eager_writes |= bool(one.any())
        compiled_writes |= bool(other.any())
    if not eager_writes:
        return "eager does not write to it"
    if not compiled_writes:
        return "the compiled code does not write to it"
    return "the compiled code writes to other elements than eager"


def _changed(start: torch.Tensor, end: torch.Tensor) -> torch.Tensor:
    """Which elements' bytes differ. They are compared as words, which is several times as fast."""
    word = {2: torch.int16, 4: torch.int32, 8: torch.int64}.get(start.shape[-1], torch.uint8)
    return (start.view(word) != end.view(word)).any(-1)


def _describe(leaf: View | Plain) -> str:
    return f"a {list(leaf.shape)} tensor" if isinstance(leaf, View) else str(leaf)
