"""A call's arguments as they were, from which twins are made: same offsets, strides and sharing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from harness._torch.tensors import is_plain, is_wrapper, negated_view, parts_of, taken_apart, waited
from harness.compare.memory import revived
from harness.compare.snapshot import Snapshot


class CannotCheckError(BaseException):
    """Ends a twin's run. No `except` of a kernel stops it. The message follows "since"."""

    def __init__(self, code: str, why: str) -> None:
        super().__init__(why)
        self.code = code


def leaves(values: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    """What a graph gets or returns, by path. Unlike a case, it sees no attribute of a tensor."""
    for path, value in values.items():
        if isinstance(value, list | tuple):
            yield from leaves({f"{path}[{at}]": each for at, each in enumerate(value)})
            continue
        yield path, (value := waited(value))
        if isinstance(value, torch.Tensor) and not is_plain(value):
            yield from leaves({f"{path}.{name}": each for name, each in parts_of(value).items()})


def plain_tensors_in(values: Mapping[str, object]) -> list[torch.Tensor]:
    return [x for _, x in leaves(values) if isinstance(x, torch.Tensor) and is_plain(x)]


@dataclass
class _Twins:
    """One set of twins, while it is made."""

    storages: dict[int, torch.UntypedStorage] = field(default_factory=dict)
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    leaves: dict[str, torch.Tensor] = field(default_factory=dict)


_Recipe = Callable[[_Twins], Any]


class FrozenArgs:
    """It holds copies, and none of the program's tensors."""

    def __init__(self, named: Mapping[str, object]) -> None:
        self.snapshot = Snapshot.of(leaves(named))
        self._paths: dict[int, str] = {}
        self.tracked: list[str] = []  # The paths of those that require grad, each tensor once.
        self._recipes = {name: self._recipe(value, name) for name, value in named.items()}

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.snapshot.storages))

    def twins(self) -> tuple[dict[str, object], dict[str, torch.Tensor]]:
        """New arguments by name, and the leaf that takes the gradient of each tracked one."""
        made = _Twins()
        return {name: recipe(made) for name, recipe in self._recipes.items()}, made.leaves

    def _recipe(self, value: Any, path: str) -> _Recipe:
        if type(value) in (list, tuple):
            kind, items = (
                type(value),
                [self._recipe(x, f"{path}[{i}]") for i, x in enumerate(value)],
            )
            return lambda made: kind(each(made) for each in items)
        if isinstance(value, torch.ScriptObject | torch.Generator):
            raise CannotCheckError("unsafe", f"`{path}` is an object with state of its own")
        if not isinstance(value := waited(value), torch.Tensor):
            return lambda _: value
        if (first := self._paths.setdefault(id(value), path)) != path:
            return lambda made: made.tensors[first]
        self.tracked += [path] * value.requires_grad
        flags = value.is_inference(), value.requires_grad, value.is_leaf
        return functools.partial(_tensor, self._bare(value, path), path, *flags)

    def _bare(self, value: torch.Tensor, path: str) -> _Recipe:
        if is_plain(value):
            view = self.snapshot.view(path)
            if not (view and view.fits(self.snapshot.storage(view))):
                raise CannotCheckError("twin", f"the storage of `{path}` has been freed")
            return functools.partial(_view, self.snapshot, path, type(value), dict(vars(value)))
        if is_wrapper(value):
            parts, rebuild = taken_apart(value)
            inner = {name: self._part(each, f"{path}.{name}") for name, each in parts.items()}
            return lambda made: rebuild({name: each(made) for name, each in inner.items()})
        if type(value) not in (torch.Tensor, torch.nn.Parameter):
            raise CannotCheckError("twin", f"`{path}` is a {type(value).__name__}")
        copy = value.detach().clone()
        return lambda _: copy.clone()

    def _part(self, value: object, path: str) -> _Recipe:
        if not isinstance(value := waited(value), torch.Tensor):
            return lambda _: value
        if is_plain(value) and not self.snapshot.view(path):  # A cache, which is not compared.
            return lambda _: value
        if (first := self._paths.setdefault(id(value), path)) != path:
            return lambda made: made.tensors[first]
        bare = self._bare(value, path)
        return functools.partial(_tensor, bare, path, value.is_inference(), False, True)


def _view(
    snapshot: Snapshot, path: str, kind: type, attributes: Mapping[str, object], made: _Twins
) -> torch.Tensor:
    view = snapshot.view(path)
    assert view
    if view.storage not in made.storages:
        made.storages[view.storage] = revived(snapshot.storage(view), view.device).untyped_storage()
    tensor = torch.empty(0, dtype=view.dtype, device=view.device)
    tensor.set_(made.storages[view.storage], view.offset, view.shape, view.strides)
    tensor = tensor.conj() if view.conjugated else tensor
    tensor = negated_view(tensor) if view.negated else tensor
    if kind not in (torch.Tensor, torch.nn.Parameter):
        tensor = tensor.as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor


def _tensor(
    bare: _Recipe, path: str, is_inference: bool, is_tracked: bool, is_leaf: bool, made: _Twins
) -> torch.Tensor:
    with torch.inference_mode(is_inference):
        tensor: torch.Tensor = bare(made)
        if is_tracked and is_leaf:
            made.leaves[path] = tensor.requires_grad_()
        elif is_tracked:
            made.leaves[path] = tensor.detach().requires_grad_()
            tensor = _Computed.apply(made.leaves[path], [tensor])  # type: ignore[no-untyped-call]
    made.tensors[path] = tensor
    return tensor


class _Computed(torch.autograd.Function):
    """Gives a tensor a history and leaves it in its memory, so that a graph may write to it."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor, held: Sequence[torch.Tensor]) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return held[0]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return grads[0], None
