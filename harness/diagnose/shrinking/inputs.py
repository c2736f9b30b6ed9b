"""`TensorInput`: how one tensor of a program's call is made, as data and as source."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch

from harness._torch.tensors import storage_bytes
from harness.compare.snapshot import whole_elements
from harness.compare.values import has_arithmetic
from harness.diagnose.reproducer.literals import MOST_ELEMENTS, numbers_literal

LEAF, COMPUTED = "leaf", "computed"
DATA = "DATA"  # The global that holds values which are too many for a literal.
# How values are made. The fields are the sizes, those as a tuple, and the dtype and device.
NORMAL, UNIFORM = "torch.randn({0}{2})", "torch.rand({0}{2})"
ONES, ZEROS = "torch.ones({0}{2})", "torch.zeros({0}{2})"
_INTEGERS = "torch.randint({low}, {high}, {{1}}{{2}})"
_SPRINKLED = NORMAL + ".masked_fill(torch.rand({1}) < 0.5, %s)"
_LARGE = 1e4


@dataclass(frozen=True, eq=False)
class TensorInput:
    dtype: torch.dtype
    shape: tuple[int, ...]  # Of one with its own memory, in the order of that memory.
    device: str = "cpu"
    fill: str = ZEROS
    data: torch.Tensor | None = field(default=None, repr=False)  # Flat. It replaces the fill
    at: int = 0  # from this element on.
    is_private: bool = False  # Whether the data come from the user's.
    order: tuple[int, ...] = ()  # The permutation that is applied last, if any.
    # For a view, the name of the flat input in whose memory it lies.
    base: str = ""
    is_recast: bool = False  # Whether that has another dtype.
    strides: tuple[int, ...] = ()
    offset: int = 0
    grad: str = ""
    is_parameter: bool = False
    is_numpy: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor, has_data: bool, is_private: bool) -> TensorInput:
        """Describes the tensor's values, in memory of their own with no gaps."""
        by_stride = _by_stride(tensor)
        if tensor.is_contiguous() or not tensor.permute(by_stride).is_contiguous():
            by_stride = list(range(tensor.dim()))
        dense = tensor.detach().permute(by_stride)
        order = tuple(map(by_stride.index, range(tensor.dim())))
        made = cls(tensor.dtype, tuple(dense.shape), tensor.device.type, **_traits(tensor))  # type: ignore[arg-type]
        made = replace(made, order=order if list(order) != sorted(order) else ())
        if not (has_data and tensor.numel()):
            return replace(made, fill=next(made.fills()))
        data = dense.resolve_conj().resolve_neg().to("cpu", copy=True).reshape(-1)
        return replace(made, data=data, is_private=is_private)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def sizes(self) -> tuple[int, ...]:
        """Its shape, as the program sees it."""
        return tuple(self.shape[each] for each in self.order) or self.shape

    @property
    def reach(self) -> int:
        """The bytes of its base that a view needs."""
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return (self.offset + max(last + 1, 0)) * self.dtype.itemsize

    def fills(self) -> Iterator[str]:
        """Yields made-up values that may do what its data do, the plainest first."""
        data = self.data
        if self.dtype.is_floating_point or self.dtype.is_complex:
            yield from (NORMAL, UNIFORM)
            if data is not None and self.dtype.is_floating_point and self.dtype.itemsize > 1:
                yield from _like(data.double())
        else:
            yield _INTEGERS.format(low=0, high=2)
            if data is not None and self.dtype != torch.bool:
                # Powers of two, since the largest value itself may be a token of the user's.
                low, high = (_power_of_two(int(each)) for each in data.long().aminmax())
                if (min(low, 0), max(high, 2)) != (0, 2):
                    yield _INTEGERS.format(low=min(low, 0), high=max(high, 2))
                if self.numel > 1 and len(data.unique()) == self.numel == self.shape[0]:
                    yield "torch.randperm({0}{2})"
        yield from (ONES, ZEROS)

    def filled(self, fill: str) -> TensorInput:
        return replace(self, fill=fill, data=None, at=0, is_private=False)

    def resized(self, sizes: Mapping[int, int]) -> TensorInput:
        new = replace(self, shape=tuple(sizes.get(each, each) for each in self.shape))
        if self.base and self.strides == _dense_strides(self.shape) and self.numel:
            offset = -(-self.offset * new.numel // self.numel)
            return replace(new, strides=_dense_strides(new.shape), offset=offset)
        return new.with_data_of(self)

    def with_data_of(self, old: TensorInput) -> TensorInput:
        if old.data is None:
            return self
        if len(old.data) == old.numel:
            corner = old.data.view(old.shape)[tuple(map(slice, self.shape))]
            return replace(self, data=corner.reshape(-1))
        data = old.data[: self.numel]
        return replace(self, data=data, at=min(old.at, self.numel - len(data)))

    def source(self, name: str, key: str, names_device: bool, is_wide: bool) -> Iterator[str]:
        """Yields the statements that make it. Large data are read from `DATA[key]`."""
        if self.base:
            text = self._view(is_wide)
        else:
            *first, text = self._values(name, key, names_device)
            yield from first
            text += ".double()" if is_wide and self.dtype.is_floating_point else ""
            text += ".cdouble()" if is_wide and self.dtype.is_complex else ""
            text += f".permute{self.order}" if self.order else ""
        if self.is_parameter:
            frozen = "" if self.grad else ", requires_grad=False"
            text = f"torch.nn.Parameter({text}{frozen})"
        elif self.grad:
            text += ".requires_grad_()" + (".clone()" if self.grad == COMPUTED else "")
        text += ".numpy()" if self.is_numpy else ""
        if text != name:
            yield f"{name} = {text}"

    def _view(self, is_wide: bool) -> str:
        flat = self.base + (f".view({self.dtype})" if self.is_recast and not is_wide else "")
        if self.strides != _dense_strides(self.shape) or not self.numel:
            return f"{flat}.as_strided({self.shape}, {self.strides}, {self.offset})"
        piece = f"{flat}[{self.offset or ''}:{self.offset + self.numel}]"
        return piece if len(self.shape) == 1 else f"{piece}.view({_listed(self.shape)})"

    def _values(self, name: str, key: str, names_device: bool) -> list[str]:
        """The last is an expression."""
        is_narrow = self.dtype.is_floating_point and self.dtype.itemsize == 1  # No op makes it.
        is_default = self.dtype == (
            torch.int64 if self.fill.startswith(("torch.randint", "torch.randp")) else torch.float32
        )
        device = f", device={self.device!r}" if names_device else ""
        options = ("" if is_narrow or is_default else f", dtype={self.dtype}") + device
        made = self.fill.format(_listed(self.shape), self.shape, options)
        made += f".to({self.dtype})" if is_narrow else ""
        if self.data is None:
            return [made]
        is_whole = len(self.data) == self.numel
        data = self.data.view(self.shape) if is_whole else self.data
        if len(self.data) > MOST_ELEMENTS:
            values = f"{DATA}[{key!r}].view({tuple(data.shape)}).to({self.device!r}, copy=True)"
        else:
            dtype = "" if self.dtype in (torch.float32, torch.int64) else f", dtype={self.dtype}"
            values = f"torch.tensor({numbers_literal(data)}{dtype}{device})"
        if is_whole:
            return [values]
        piece = f"{name}.view(-1)[{self.at}:{self.at + len(self.data)}]"
        return [f"{name} = {made}", f"{piece} = {values}", name]


def inputs_of(named: Mapping[str, torch.Tensor]) -> dict[str, TensorInput]:
    """Describes a real call's tensors, with their offsets, their gaps and what they share."""
    by_storage: dict[object, list[str]] = {}
    for name, tensor in named.items():
        by_storage.setdefault(tensor.untyped_storage(), []).append(name)
    found: dict[str, TensorInput] = {}
    for first, *others in by_storage.values():
        tensor = named[first]
        dense = tensor.permute(_by_stride(tensor))
        is_whole = dense.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
        is_number = has_arithmetic(tensor.dtype)
        if (is_whole and is_number and not others) or not tensor.numel():
            found |= {x: TensorInput.of(named[x], True, True) for x in (first, *others)}
            continue
        base, dtype = f"{first}_memory", tensor.dtype if is_number else torch.uint8
        found[base] = TensorInput.of(whole_elements(storage_bytes(tensor), dtype), True, True)
        for name in (first, *others):
            each = named[name]
            found[name] = TensorInput(
                each.dtype,
                tuple(each.shape),
                each.device.type,
                base=base,
                is_recast=each.dtype != dtype,
                strides=each.stride(),
                offset=int(each.storage_offset()),
                **_traits(each),  # type: ignore[arg-type]
            )
    return found


def _by_stride(tensor: torch.Tensor) -> list[int]:
    strides = tensor.stride()
    return sorted(range(len(strides)), key=lambda each: -strides[each])


def _traits(tensor: torch.Tensor) -> dict[str, object]:
    grad = (LEAF if tensor.is_leaf else COMPUTED) if tensor.requires_grad else ""
    return {"grad": grad, "is_parameter": isinstance(tensor, torch.nn.Parameter)}


def _like(values: torch.Tensor) -> Iterator[str]:
    """Yields fills with what is remarkable in the values: their size, zeros, NaN or infinity."""
    finite = values[values.isfinite()]
    marks = {"nan": values.isnan(), "inf": values.isposinf(), "-inf": values.isneginf()}
    yield from (_SPRINKLED % f"float('{word}')" for word, each in marks.items() if each.any())
    largest = float(finite[finite.abs().argmax()]) if len(finite) else 0
    size = 10.0 ** math.floor(math.log10(abs(largest))) if largest else 1
    if size != 1:
        yield f"({UNIFORM if bool((finite >= 0).all()) else NORMAL} * {size:g})"
    if size >= _LARGE:
        yield _SPRINKLED % f"{math.copysign(size, largest):g}"
    if bool((finite == 0).any()):
        yield _SPRINKLED % "0"


def _power_of_two(number: int) -> int:
    return (1 << abs(number).bit_length() >> 1) * (-1 if number < 0 else 1)


def _dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[at + 1 :]) for at in range(len(shape)))


def _listed(shape: tuple[int, ...]) -> str:
    return ", ".join(map(str, shape)) or "()"
