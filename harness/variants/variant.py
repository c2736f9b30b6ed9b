"""`Variant`: another call, made up from a given one. `VariantKind`: what makes them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from harness._torch.ops.library import Schema
from harness._torch.pytree import leaves_by_path, map_leaves
from harness._torch.tensors import is_plain
from harness.capture.frozen_args import Tensors

FOR_STOCK, FOR_AUDIT = "stock", "audit"
PATHS = "{paths}"  # In a label, where the paths go.


@dataclass(frozen=True)
class CallArgs:
    """A call as a variant sees it. A variant makes new tensors, and never writes to these."""

    values: Mapping[str, object]  # By the argument's name.
    autocast: torch.dtype | None = None  # Only an audit follows a change of it.
    # The paths of the tensors that share no memory with another, and so can be replaced.
    movable: Sequence[str] = ()
    sample: Sequence[str] = ()  # Those of them that are worth a variant of their own.
    written: Collection[str] = ()
    schema: Schema | None = None  # Only in an audit.
    is_interpreted: bool = False  # Whether Triton's interpreter runs it, which is slow.
    is_declared: Callable[[str, Sequence[str]], bool] = lambda word, paths: False  # Unsupported.

    @cached_property
    def leaves(self) -> dict[str, object]:
        """The values by path, such as `caches[1]`."""
        named = self.values.items()
        return {path: x for name, each in named for path, x in leaves_by_path(each, name).items()}

    @cached_property
    def tensors(self) -> Tensors:
        return {p: x for p, x in self.leaves.items() if isinstance(x, torch.Tensor) and is_plain(x)}

    def replacing(self, changes: Mapping[str, object]) -> CallArgs:
        """Returns the call with other values at these paths, or for these whole arguments."""
        values = {name: map_leaves(changes.get, each, name) for name, each in self.values.items()}
        whole = {
            name: x for name, x in changes.items() if name in values or name not in self.leaves
        }
        return replace(self, values=values | whole)


Change = Callable[[CallArgs], CallArgs]


@dataclass(frozen=True)
class Variant:
    label: str  # In words, with "{paths}" where those go.
    paths: Sequence[str]  # Of the arguments that it changes.
    change: Change
    later: Sequence[Change] = ()  # For further calls of one compiled function.
    keeps_values: bool = False  # If so, the results must be those of the given call.
    # False if the arguments may no longer fit together, so that a crash would be our doing.
    is_surely_valid: bool = True
    combines: bool = False  # Whether those of its kind can be made in one call, to save compiles.
    # Whether it has values or sizes that the function may well not be meant for. Eager's refusal
    # is then no gap, and its overflows are nobody's fault.
    is_guess: bool = False
    fallback: Variant | None = None  # To try if eager refuses this one.
    size: int | None = None  # The new one, if it changes a size.
    # Whether it has equal or infinite values, at which sound kernels may choose other indices
    # and other gradients.
    has_ties: bool = False
    tries_derivative: bool | None = None  # By default, if it is surely valid and has no ties.
    padding: int | None = None  # The index that it has put in to mean "none".
    # Moves the tensor just before each call, to memory that is too large to copy.
    place: Callable[[torch.Tensor], torch.Tensor] | None = None
    word: str = ""  # That of its kind.

    @property
    def title(self) -> str:
        return self.label.replace(PATHS, listed(self.paths))


@dataclass(frozen=True)
class VariantKind:
    word: str  # For `unsupported=`.
    make: Callable[[CallArgs], Iterable[Variant]]
    used_by: Collection[str] = (FOR_STOCK, FOR_AUDIT)
    covered_by: str = ""  # A word that declares this one unsupported too.

    @classmethod
    def of_tensors(
        cls,
        word: str,
        change: Callable[[torch.Tensor], torch.Tensor | None],
        keeps_values: bool = False,
        **options: Any,
    ) -> VariantKind:
        """Makes a kind that changes one tensor at a time. `change` returns None where it can't."""

        def apply(path: str, args: CallArgs) -> CallArgs:
            return args.replacing({path: change(args.tensors[path])})

        def make(args: CallArgs) -> Iterator[Variant]:
            # One at a time, so that one which is refused does not hide the others.
            for path in args.sample:
                if change(args.tensors[path]) is not None:
                    own = functools.partial(apply, path)
                    yield Variant(f"{word} {PATHS}", [path], own, (), keeps_values, combines=True)

        return cls(word, make, **options)

    def in_audits(self, make: Callable[[CallArgs], Iterable[Variant]]) -> VariantKind:
        """Returns the kind with other variants for audits, which compile none and can try more."""
        return replace(
            self,
            make=lambda args: (make if args.schema else self.make)(args),
            used_by=(*self.used_by, FOR_AUDIT),
        )

    def variants(self, args: CallArgs) -> Iterator[Variant]:
        return map(self._with_word, self.make(args))

    def _with_word(self, variant: Variant) -> Variant:
        fallback = variant.fallback and self._with_word(variant.fallback)
        return replace(variant, word=self.word, fallback=fallback)


def combined(variants: Iterable[Variant]) -> list[Variant]:
    """Joins those of each kind that can be joined."""
    groups: dict[object, list[Variant]] = {}
    for each in variants:
        groups.setdefault(each.word if each.combines else id(each), []).append(each)
    joined = []
    for group in groups.values():
        calls = zip(*([each.change, *each.later] for each in group), strict=True)
        first, *later = (functools.partial(_one_after_another, changes) for changes in calls)
        paths = [path for each in group for path in each.paths]
        joined.append(replace(group[0], paths=paths, change=first, later=later))
    return joined


def _one_after_another(changes: Sequence[Change], args: CallArgs) -> CallArgs:
    return functools.reduce(lambda each, change: change(each), changes, args)


def listed(paths: Iterable[str]) -> str:
    return ", ".join(f"`{path}`" for path in paths)
