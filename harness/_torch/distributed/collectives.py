"""Stands between the dispatcher and the collectives of a cell on several ranks."""

import functools
import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from harness._torch.distributed import peers
from harness._torch.ops.dispatching import tensors_in
from harness._torch.ops.interception import without_modes
from harness._torch.ops.library import Op, by_name, find_op, is_composite, ops_in
from harness.graphs.collective_names import collective_of
from harness.graphs.parse import STRING
from harness.model.consensus import FindingError
from harness.model.findings import OUT_OF_STEP, Finding

_KEY = torch._C.DispatchKey.BackendSelect
# Of these, every rank gives as many elements.
_EVEN = re.compile(
    r"allreduce_\w*|broadcast_|reduce_|\w*(allgather|reduce_scatter)_(base|\w*tensor)\w*"
)

_Layout = tuple[torch.dtype, int, torch.Size, tuple[int, ...]]
# By storage, the results that have not been waited for.
_withheld: weakref.WeakKeyDictionary[torch.UntypedStorage, list[tuple[_Layout, torch.Tensor]]]
_withheld = weakref.WeakKeyDictionary()


class OutOfStepError(FindingError):
    """The ranks do not issue the same collective. None of them has issued it."""

    def __init__(self, said: str) -> None:
        headline = "Compiled, the ranks do not issue their collectives in one order"
        super().__init__(said, Finding("crash", OUT_OF_STEP, headline, [said], observed=said))


def noting_groups(groups: set[tuple[int, ...]]) -> Any:
    """Adds the ranks of each group that is used."""

    def note(op: Op, run: Callable[[], Any], named: dict[str, Any]) -> Any:
        groups.add(tuple(_members(named)))
        return run()

    return _around({op: note for op in _ops("c10d") if "process_group" in str(op._schema)})


def in_step() -> Any:
    """Has the ranks compare each collective before they issue it, and makes a missing wait show.

    A functional collective's result holds NaN, or zeros, until it is waited for.
    """
    arounds = {op: _take_turn for op in _ops("c10d") if collective_of(str(op))}
    for op in _ops("_c10d_functional"):
        if collective_of(str(op)) or op._opname.startswith("wait_tensor"):
            arounds[op] = _withhold if collective_of(str(op)) else _hand_over
    return _around(arounds)


def _ops(namespace: str) -> list[Op]:
    found = (find_op(name.replace("::", ".")) for name in ops_in(namespace))
    return [op for op in found if op and not is_composite(op)]


@contextmanager
def _around(arounds: dict[Op, Any]) -> Iterator[None]:
    def enter(op: Op, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        below = keys & torch._C._dispatch_keyset_full_after(_KEY)
        run = functools.partial(op.redispatch, below, *args, **kwargs)
        is_traced = below.has(torch._C.DispatchKey.Meta)
        return run() if is_traced else arounds[op](op, run, by_name(op, args, kwargs))

    with ExitStack() as stack:
        for op in arounds:
            library = torch.library.Library(op.namespace, "IMPL")
            stack.callback(library._destroy)
            library.impl(op, functools.partial(enter, op), _KEY.name, with_keyset=True)
        yield


def _members(named: dict[str, Any]) -> list[int]:
    group = torch.distributed.ProcessGroup.unbox(named["process_group"])
    return torch.distributed.get_process_group_ranks(group)


def _take_turn(op: Op, run: Callable[[], Any], named: dict[str, Any]) -> Any:
    own, members = peers.current(), _members(named)
    text = collective_of(str(op))
    if own and set(members) <= set(own.ranks):
        if _EVEN.fullmatch(op._opname) and (tensors := list(tensors_in(named))):
            dtype = str(tensors[-1].dtype).removeprefix("torch.")
            text += f" of {tensors[-1].numel()} {dtype}"
        said = own.take_turn(members, text)
        if len(set(said.values())) > 1:
            each = (f"rank {rank} issues {said[rank] or 'no more'}" for rank in members)
            raise OutOfStepError("; ".join(each))
    return run()


def _withhold(op: Op, run: Callable[[], Any], named: dict[str, Any]) -> Any:
    result = run()
    with without_modes(), torch.no_grad():
        for each in tensors_in(result):
            layout = each.dtype, int(each.storage_offset()), each.shape, each.stride()
            alias = torch.ops._c10d_functional.wait_tensor.default(
                _view(each.untyped_storage(), layout)
            )
            _withheld.setdefault(each.untyped_storage(), []).append((layout, alias.clone()))
            alias.fill_(torch.nan if each.is_floating_point() else 0)
    return result


def _hand_over(op: Op, run: Callable[[], Any], named: dict[str, Any]) -> Any:
    for each in tensors_in(named):
        _restore(each.untyped_storage())
    return run()


def _restore(storage: torch.UntypedStorage) -> None:
    with without_modes(), torch.no_grad():
        for layout, values in _withheld.pop(storage, ()):
            _view(storage, layout).copy_(values)


def _view(storage: torch.UntypedStorage, layout: _Layout) -> torch.Tensor:
    return torch.empty(0, dtype=layout[0], device=storage.device).set_(storage, *layout[1:])


def is_unwaited(value: object) -> bool:
    return bool(_withheld) and any(x.untyped_storage() in _withheld for x in tensors_in(value))


def wait_for_all() -> None:
    for storage in list(_withheld):
        _restore(storage)


def with_group_names(text: str) -> str:
    """Names each group in a graph's text by its ranks. Its own name counts the earlier groups."""
    own = peers.current()
    if not (own and own.names_groups):
        return text

    def named(match: re.Match[str]) -> str:
        with suppress(RuntimeError):  # It is no group's name.
            name: Any = match[0][1:-1]
            group = torch._C._distributed_c10d._resolve_process_group(name)
            ranks = torch.distributed.get_process_group_ranks(group)
            is_world = ranks == list(range(peers.world_size()))
            return repr("world" if is_world else f"ranks {', '.join(map(str, ranks))}")
        return match[0]

    def in_call(match: re.Match[str]) -> str:
        return re.sub(STRING, named, match[0])

    return re.sub(r" = torch\.ops\..*", in_call, text)
