"""A call of an op, frozen so that it can be made again on other memory."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import torch

from harness._torch.distributed import peers
from harness._torch.ops.interception import Args, Kwargs
from harness._torch.ops.library import Op, Schema, by_name, schema_of
from harness._torch.pytree import (
    plain_tensors,
    tree_leaves,
)
from harness._torch.tensors import is_plain, version
from harness.capture.frozen_args import CannotFreezeError, FrozenArgs, Tensors, freeze, with_tensors
from harness.capture.function_op import FunctionOp
from harness.compare.memory import equal
from harness.compare.snapshot import Snapshot, View
from harness.compare.values import is_inexact
from harness.graphs.canonical import display_op_name
from harness.model.raising import users_code

_NUMBERS = ("int", "SymInt", "float", "bool")


@dataclass(frozen=True)
class FrozenCall(FrozenArgs):
    """An op with the frozen arguments that it was passed, in the schema's order."""

    op: Op | FunctionOp
    autocast_dtype: torch.dtype | None = None

    @classmethod
    def of(cls, op: Op | FunctionOp, args: Args, kwargs: Kwargs) -> FrozenCall:
        """Freezes the call as it would be made now, with the grad mode and autocast."""
        if not isinstance(op, FunctionOp):
            named = {name: _as_lists(each) for name, each in by_name(op, args, kwargs).items()}
            for name in (each.name for each in schema_of(op).arguments if each.type in _NUMBERS):
                if isinstance(value := named.get(name), torch.Tensor) and is_plain(value):
                    named[name] = value.item()  # The kernel only ever gets the number.
        elif op.autograd_class and peers.world_size() > 1:
            raise CannotFreezeError("it may wait for other ranks")
        else:
            named = {**dict(zip(op.positional, args, strict=True)), **kwargs}
        call = cls(**vars(freeze(named)), op=op)
        # An op that writes a parameter is an optimizer's, and runs with no gradients.
        is_update = any(path in call.grads and call.traits[path].is_leaf for path in call.mutated)
        has_grads = torch.is_grad_enabled() and not is_update
        grads = tuple(path for path in call.views if has_grads and path in call.grads)
        is_cast = torch.is_autocast_enabled(call.device)
        autocast = torch.get_autocast_dtype(call.device) if is_cast else None
        return replace(call, grads=grads, autocast_dtype=autocast)

    @classmethod
    def outline(cls, op: Op, args: Args, kwargs: Kwargs) -> FrozenCall:
        """Describes the call for a message, and copies no memory."""
        named = {name: _as_lists(each) for name, each in by_name(op, args, kwargs).items()}
        storages = (each.untyped_storage() for each in plain_tensors(named))
        frozen = freeze(named, lent={each.data_ptr(): each for each in storages})
        return cls(**vars(replace(frozen, grads=(), lent={})), op=op)

    def with_values(self, values: Mapping[str, object]) -> FrozenCall:
        """Returns the call with other arguments. A tensor keeps the traits that its path had."""
        new = freeze(values)
        traits = {path: self.traits.get(path, each) for path, each in new.traits.items()}
        grads = tuple(
            p for p, view in new.views.items() if p in self.grads and is_inexact(view.dtype)
        )
        return replace(self, values=new.values, memory=new.memory, traits=traits, grads=grads)

    def seen_writes(self) -> list[str]:
        """Returns the arguments that a function writes in one call, since it declares none."""
        if not isinstance(self.op, FunctionOp):
            return []
        tensors, written = self.tensors(), set()
        # It may write only where there are gradients to prepare, and only autograd minds a leaf.
        for path in self.grads if self.op.autograd_class else ():
            tensors[path] = _computed(tensors[path], tensors[path].clone().requires_grad_())
        versions = {path: version(each) for path, each in tensors.items()}
        args, kwargs = self.bind(tensors)
        with self.autocasting(), torch.set_grad_enabled(bool(self.op.autograd_class)), users_code():
            self.op(*args, **kwargs)
        after = Snapshot.of(tensors.items())
        for path, view in self.views.items():
            is_same = equal(self.memory.bytes(view), after.bytes(after.views[path]))
            if not is_same or version(tensors[path]) != versions[path]:
                written.add(argument_of(path))
        return sorted(written)

    def writing(self, names: list[str]) -> FrozenCall:
        op = replace(self.op, mutated=names) if isinstance(self.op, FunctionOp) else self.op
        return replace(self, op=op)

    @property
    def name(self) -> str:
        return (
            self.op.name() if isinstance(self.op, FunctionOp) else display_op_name(self.op.name())
        )

    @property
    def overload(self) -> Op:
        """The op, where it is known to be a registered one."""
        assert not isinstance(self.op, FunctionOp)
        return self.op

    @property
    def schema(self) -> Schema:
        return self.op.schema if isinstance(self.op, FunctionOp) else schema_of(self.op)

    @property
    def device(self) -> str:
        return "cuda" if any(x.device.type == "cuda" for x in self.views.values()) else "cpu"

    def autocasting(self) -> AbstractContextManager[object]:
        dtype = self.autocast_dtype
        return torch.autocast(self.device, dtype, cache_enabled=False) if dtype else nullcontext()

    def tracked(self, tensors: Tensors) -> tuple[Tensors, Tensors]:
        """The tensors with a history where `grads` says so, and the leaves behind those."""
        tensors, leaves, mutated = dict(tensors), {}, self.mutated
        for path in (each for each in self.grads if not tensors[each].requires_grad):
            own = tensors[path]
            leaves[path] = (own.clone() if path in mutated else own.detach()).requires_grad_()
            tensors[path] = _computed(own, leaves[path]) if path in mutated else leaves[path]
            vars(tensors[path]).update(vars(own))
        return tensors, leaves

    @property
    def mutated(self) -> list[str]:
        """The paths of the tensors that the schema says are written."""
        names = self.schema.mutated
        return [path for path in self.views if argument_of(path) in names]

    def bind(self, tensors: Mapping[str, object]) -> tuple[Args, Kwargs]:
        return self.schema.arrange(with_tensors(self.values, tensors.get))

    def __str__(self) -> str:
        def show(path: str) -> Verbatim:
            return Verbatim(
                _describe(self.views[path]) + (" requires grad" if path in self.grads else "")
            )

        listed = [
            f"{name}={_short(with_tensors(value, show))}" for name, value in self.values.items()
        ]
        autocast = f" under autocast to {self.autocast_dtype}" if self.autocast_dtype else ""
        return f"{self.name}({', '.join(listed)}){autocast}"


def argument_of(path: str) -> str:
    return re.split(r"[\[.]", path)[0]


def would_differentiate(*arguments: object) -> bool:
    tensors = (each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor))
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors)


def _computed(memory: torch.Tensor, leaf: torch.Tensor) -> torch.Tensor:
    """The leaf's values in that memory, as a tensor that autograd allows writes to."""
    with torch.enable_grad():
        return memory.detach().copy_(leaf)


class Verbatim(str):
    """Text that a container prints without quotes."""

    def __repr__(self) -> str:
        return str(self)


def _describe(view: View) -> str:
    text = f"{str(view.dtype).removeprefix('torch.')}{list(view.shape)}"
    if not torch.empty_strided(view.shape, view.strides, device="meta").is_contiguous():
        text += f" strides {list(view.strides)}"
    return text + (f" offset {view.offset}" if view.offset else "")


def _short(value: object) -> str:
    text = "a tensor" if isinstance(value, torch.Tensor) else repr(value)
    return text if len(text) <= 120 else text[:117] + "..."


def _as_lists(value: object) -> object:
    """Turns tuples into lists, which an op, unlike a function, cannot tell apart."""
    return list(map(_as_lists, value)) if isinstance(value, list | tuple) else value
