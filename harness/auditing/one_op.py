"""`audit`: reads its arguments, and freezes the calls that its factory makes."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from harness._torch.autograd import function_class
from harness._torch.isolation import isolated, on_one_thread
from harness._torch.ops.interception import Args, Kwargs, chosen_overload
from harness._torch.ops.library import (
    Op,
    coordinates,
    find_overloads,
    is_opaque,
    overloads_of,
    schema_of,
)
from harness._torch.triton.interpreter import interpreting_triton
from harness.api.options import Options, parse_options, require_device
from harness.auditing.auditing import Auditor
from harness.auditing.unsupported import Unsupported
from harness.capture.frozen_args import CannotFreezeError
from harness.capture.frozen_call import FrozenCall
from harness.capture.function_op import FunctionOp
from harness.engine.cell import Spec
from harness.engine.scenario import INPUT_SEEDS, Inputs, making_tensors
from harness.model.errors import (
    DeclarationError,
    first_line,
    points_at_user,
)
from harness.model.modes import EAGER, ONLY_EAGER
from harness.model.report import AuditReport

if TYPE_CHECKING:
    from typing_extensions import Unpack


@points_at_user
def audit(
    op: object,
    inputs: Callable[..., object],
    *,
    unsupported: str | Sequence[str] | Mapping[str, str | Sequence[str]] | None = None,
    strict: bool = False,
    **options: Unpack[Options],
) -> AuditReport:
    """Tests `op` in the programs and layouts that it should survive, from one valid call.

    It may be an op, a `torch.autograd.Function` or any callable. `inputs` makes the call's
    arguments. Only the op's own faults fail the report, unless `strict` is set. See docs/audit.md.
    """
    overloads = _overloads(op)
    for name in ("expect", "known_bug", "ranks", "rank_timeout"):
        if name in options:
            raise DeclarationError(f"audit writes its own programs, so it takes no {name}=.")
    if not overloads:
        options = {"graph_breaks": "any", **options}
    options, compiles = _without_eager(options)
    specs = parse_options(inputs, options, extra=("inputs", "unsupported", "strict"))
    if inspect.isgeneratorfunction(inputs):
        raise DeclarationError(
            "audit starts from one call, so inputs= is no generator. Use `check`."
        )
    for name in specs[0].params.keys() - specs[0].inputs[0].kwargs.keys():
        raise DeclarationError(f"params= has {name!r}, which the inputs factory does not take.")
    require_device(specs[0])
    calls = [
        (_freeze(op, overloads, factory, spec), spec, factory.label)
        for spec in specs
        for factory in spec.inputs
    ]
    schemas = [*map(schema_of, overloads), *(call.schema for call, _, _ in calls)]
    arguments = [argument.name for each in schemas for argument in each.arguments]
    auditor = Auditor(
        Unsupported.parse(unsupported, arguments),
        bool(strict),
        uses_every_mode=any(options.get(x) is not None for x in ("modes", "backend", "compile")),
        compiles=compiles,
    )
    for call, spec, size in calls:
        labels = [spec.params_id and f"params {spec.params_id}", size]
        auditor.audit(call, spec, ", ".join(filter(None, labels)))
    return auditor.finish(specs[0].unchecked)


def _without_eager(options: Options) -> tuple[Options, bool]:
    """Takes "eager", which every audit runs, out of `modes`. Says whether anything is compiled."""
    modes = options.get("modes")
    if modes is None:
        has_compiler = options.get("backend") is not None or options.get("compile") is not None
        return options, has_compiler or not os.environ.get(ONLY_EAGER)
    if modes != EAGER and not (isinstance(modes, list | tuple | set) and EAGER in modes):
        return options, True
    others = [] if isinstance(modes, str) else [each for each in modes if each != EAGER]
    return {**options, "modes": others or None}, bool(others)


def _overloads(op: object) -> list[Op]:
    """Returns the op's overloads; none for a callable that is no registered op."""
    found = find_overloads(op.replace("::", ".")) if isinstance(op, str) else overloads_of(op)
    if not (found or callable(op)) or (inspect.isclass(op) and not function_class(op)):
        raise DeclarationError(
            f'audit takes an op, "namespace::name", an autograd Function or a callable; got {op!r}.'
        )
    if found and (not is_opaque(found[0]) or coordinates(found[0])):
        raise DeclarationError(f"{found[0].name()} is one of torch's own ops. Use `check` for it.")
    return found


@on_one_thread()
def _freeze(target: Any, overloads: list[Op], factory: Inputs, spec: Spec) -> FrozenCall:
    with interpreting_triton(spec.device), isolated(), making_tensors(spec.device, INPUT_SEEDS):
        try:
            args, kwargs = factory.make()
        except Exception as error:
            raise DeclarationError(f"The inputs factory raised {first_line(error)}") from None
    if kwargs and function_class(target):
        raise DeclarationError("A Function's `apply` takes no keywords, so inputs= gives a tuple.")
    op = (
        _fitting(overloads, args, kwargs)
        if overloads
        else FunctionOp.of(target, len(args), [*kwargs])
    )
    try:
        call = FrozenCall.of(op, args, kwargs)
    except CannotFreezeError as error:
        raise DeclarationError(f"audit needs tensors that it can copy, but {error}.") from None
    return replace(call, autocast_dtype=spec.autocast or call.autocast_dtype)


def _fitting(overloads: list[Op], args: Args, kwargs: Kwargs) -> Op:
    op: Op | None = overloads[0]
    if len(overloads) > 1:
        op = chosen_overload(overloads[0].overloadpacket, args, kwargs)
    names = [argument.name for argument in schema_of(op).arguments] if op else []
    if op is None or len(args) > len(names) or kwargs.keys() - names[len(args) :]:
        raise DeclarationError(f"The factory's arguments do not fit {overloads[0].name()}.")
    return op
