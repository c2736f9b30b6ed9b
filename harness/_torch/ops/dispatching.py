"""A dispatch mode that sees every op that runs on plain tensors, inside kernels too."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from harness._torch.ops.interception import Args, Kwargs
from harness._torch.ops.library import Op, is_composite, is_opaque, is_tagged_random, schema_of
from harness._torch.tensors import is_plain, kernel_keys, storages_kept
from harness._torch.triton.launches import LAUNCH
from harness.model.raising import harness_code, run_hook

_ALLOCATORS = re.compile("(new_)?empty(_like|_permuted|_strided)?")
# The higher-order ops that only call the functions which they are given.
_CONTROL_FLOW = ("cond", "while_loop", "scan", "map_impl", "invoke_subgraph")
# Those that AOTAutograd puts around the call of a custom op.
_WRAPPERS = ("auto_functionalized", "auto_functionalized_v2", "with_effects")
_PLAIN_DISPATCH = vars(torch.Tensor)["__torch_dispatch__"]
_TRACERS = list(torch._C._TorchDispatchModeKey.__members__.values())


@dataclass(frozen=True)
class OpFacts:
    name: str  # With no namespace or overload.
    is_kernel: bool = False  # The compiler does not look into it.
    is_view: bool = False
    is_random: bool = False
    allocates: bool = False  # It returns uninitialised memory.
    mutated: tuple[tuple[int, str], ...] = ()  # Positions and names.
    defaults: dict[str, Any] = field(default_factory=dict)  # Of each argument, or None.


@functools.cache
def facts_of(op: Op) -> OpFacts:
    arguments, is_kernel = enumerate(schema_of(op).arguments), is_opaque(op)
    return OpFacts(
        op._opname,
        is_kernel,
        op.is_view or op._opname == "_unsafe_view" or torch.Tag.inplace_view in op.tags,
        is_tagged_random(op),
        not is_kernel and bool(_ALLOCATORS.fullmatch(op._opname)),
        tuple((position, each.name) for position, each in arguments if each.mutated),
        {each.name: each.default for each in schema_of(op).arguments},
    )


@dataclass(frozen=True)
class Dispatched:
    """One call of an op, which `run` makes, on these arguments or on others."""

    op: Any
    facts: OpFacts
    args: Args
    kwargs: Kwargs
    run: Callable[[Args, Kwargs], Any]

    @functools.cached_property
    def tensors(self) -> list[torch.Tensor]:
        return list(tensors_in([self.args, self.kwargs]))

    @property
    def written(self) -> list[torch.Tensor]:
        if not self.facts.mutated:
            return []
        args, kwargs = self.args, self.kwargs
        values = [args[at] if at < len(args) else kwargs.get(n) for at, n in self.facts.mutated]
        return list(tensors_in(values))

    @property
    def statistics(self) -> list[torch.Tensor]:
        """Returns the running statistics that the op updates, which its schema may not say."""
        if "running_mean" not in self.facts.defaults or "backward" in self.facts.name:
            return []
        named = self.named
        running = [named["running_mean"], named.get("running_var")]
        return list(tensors_in(running)) if named.get("training", True) else []

    @property
    def named(self) -> dict[str, Any]:
        return self.by_name(self.args, self.kwargs)

    def by_name(self, args: Args, kwargs: Kwargs) -> dict[str, Any]:
        """Returns all the arguments, defaults included, in the schema's order."""
        defaults = self.facts.defaults
        return defaults | dict(zip(defaults, args, strict=False)) | kwargs

    def replacing(self, new: Kwargs, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """Returns the arguments, with new values for some of those that are given."""
        if not new:
            return args, kwargs
        pairs = zip(self.facts.defaults, args, strict=False)
        return tuple(new.get(*each) for each in pairs), {
            n: new.get(n, x) for n, x in kwargs.items()
        }

    def changed(self, change: Callable[[torch.Tensor], torch.Tensor]) -> tuple[Args, Kwargs]:
        """The arguments, with `change` applied to each plain tensor."""

        def visit(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(visit, value))
            return change(value) if isinstance(value, torch.Tensor) and is_plain(value) else value

        return visit(self.args), {name: visit(value) for name, value in self.kwargs.items()}


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    """The plain tensors that have elements. For each op, pytree would be too slow."""
    if isinstance(value, torch.Tensor):
        if is_plain(value) and value.numel():
            yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


class EveryOp(TorchDispatchMode):
    """Calls `around` in the place of each op, and `fill` on what `torch.empty` and its kin make."""

    supports_higher_order_operators = True

    def __init__(
        self,
        around: Callable[[Dispatched], Any] | None = None,
        fill: Callable[[torch.Tensor], None] | None = None,
        enters_kernels: bool = True,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.around, self.fill, self._enters_kernels = around, fill, enters_kernels
        self._pauses = ExitStack()
        self.see_launch: Callable[[list[torch.Tensor]], None] | None = None  # Of a Triton kernel.

    def __enter__(self) -> Any:
        _add_rules()
        self._pauses.enter_context(storages_kept())
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *details: Any) -> None:
        self._pauses.close()
        super().__exit__(*details)  # type: ignore[no-untyped-call]

    def turn_on(self) -> None:
        """Turns it on for this thread alone. `with` would also make Dynamo skip all frames."""
        _add_rules()
        torch._C._push_on_torch_dispatch_stack(self)

    def turn_off(self) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    @contextmanager
    def pushed(self) -> Iterator[None]:
        self.turn_on()
        try:
            yield
        finally:
            self.turn_off()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_tracing():
            return func(*args, **kwargs)
        if not isinstance(func, OpOverload):
            return self._higher_order(func, args, kwargs)
        if any(each.__torch_dispatch__ is not _PLAIN_DISPATCH for each in types):
            return NotImplemented  # The subclass goes first, and its parts come back here.
        if _is_only_composite(func):
            with self.pushed():  # Where autograd is on, it has taken these apart already.
                # Not `decompose`, whose Python forms copy where eager returns its argument.
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        return self._call(func, facts_of(func), args, kwargs)

    def _call(self, op: Any, facts: OpFacts, args: Args, kwargs: Kwargs) -> Any:
        def run(args: Args, kwargs: Kwargs) -> Any:
            if facts.is_kernel and self._enters_kernels:
                # A mode is off while it handles a call, so enter it and step below it.
                with self.pushed():
                    return op.redispatch(kernel_keys(op, args, kwargs), *args, **kwargs)
            result = op(*args, **kwargs)
            if self.fill and facts.allocates and is_plain(result):
                with harness_code():
                    self.fill(result)
            return result

        if not (around := self.around):
            return run(args, kwargs)
        return run_hook(lambda run: around(Dispatched(op, facts, args, kwargs, run)), run)

    def _higher_order(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        def seen(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with self.pushed():
                return function(*args, **kwargs)

        if op.name() in _CONTROL_FLOW:
            args = tuple(functools.partial(seen, each) if callable(each) else each for each in args)
        elif op.name() in _WRAPPERS:
            return seen(
                op.py_kernels[torch._C.DispatchKey.CompositeExplicitAutograd], *args, **kwargs
            )
        elif op.name().startswith("flex_attention"):  # Others may write, and have no schema.
            return self._call(op, OpFacts(op.name()), args, kwargs)
        elif op.name() == LAUNCH and self.see_launch:
            self.see_launch(list(tensors_in(kwargs)))
        return op(*args, **kwargs)


class Recorder(EveryOp):
    """Dynamo compiles under it as it would with no mode, as a backend may have it do in a call."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def _add_rules() -> None:
    """On torch 2.8, a mode sees only the higher-order ops for which it has a rule."""

    def rule(op: Any, mode: EveryOp, /, *args: Any, **kwargs: Any) -> Any:
        return mode.__torch_dispatch__(op, (), args, kwargs)

    if not hasattr(TorchDispatchMode, "supports_higher_order_operators"):
        for op in torch._ops._higher_order_ops.values():
            for mode in {EveryOp, Recorder} - op.python_key_table.keys():
                op.py_impl(mode)(functools.partial(rule, op))


@functools.cache
def _is_only_composite(op: Op) -> bool:
    keys = torch._C.DispatchKey
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    is_dispatched = op.namespace != "prim" and is_composite(op)
    own = (keys.CPU, keys.CUDA, keys.CompositeExplicitAutograd)
    return is_dispatched and has(keys.CompositeImplicitAutograd) and not any(map(has, own))


def is_tracing() -> bool:
    return any(torch._C._get_dispatch_mode(each) is not None for each in _TRACERS)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def decomposition_of(op: object) -> Callable[..., Any] | None:
    """The ops into which Inductor takes this one apart."""
    from torch._inductor.decomposition import select_decomp_table

    # Some, such as interpolation, are taken apart already while they are traced.
    traced = getattr(op, "py_kernels", {}).get(torch._C.DispatchKey.Autograd)
    found: Callable[..., Any] | None = select_decomp_table().get(op, traced)
    return found


def dispatched(op: Op, *args: Any, **kwargs: Any) -> Dispatched:
    """Returns a call that the harness makes on eager's behalf."""
    return Dispatched(op, facts_of(op), args, kwargs, lambda args, kwargs: op(*args, **kwargs))


def is_compiling() -> bool:
    return torch._guards.TracingContext.try_get() is not None
