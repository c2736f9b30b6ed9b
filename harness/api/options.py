"""The options of `case` and `check`, validated."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

import torch
from torch.nn.parameter import is_lazy

from harness._torch import devices
from harness._torch.compiler import settings
from harness.api.inputs import bind_inputs, misfit, with_rank
from harness.api.params import parse_params
from harness.api.runners import Runners
from harness.checks.contracts import rules
from harness.checks.expectations.compiles import GraphBreaks
from harness.checks.expectations.counting import Times, parse_count
from harness.compare.tolerance import Tolerance
from harness.diagnose.minimal import seconds_to_shrink
from harness.engine.cell import Expectation, Spec
from harness.engine.target import constructor_params
from harness.model.errors import DeclarationError, did_you_mean
from harness.model.known_bugs import KnownBug
from harness.model.modes import DEVICES, Selector
from harness.model.unchecked import POLICIES
from harness.variants import unsupported_words
from harness.variants.variant import FOR_STOCK

_WORDS = (rules.DERIVATIVE, rules.COTANGENT)


class Options(TypedDict, total=False):
    """The keyword options of `case` and `check`. docs/reference.md explains them."""

    params: Mapping[str, Sequence[object]] | Sequence[Mapping[str, object]] | None
    sizes: Sequence[object] | None
    modes: Selector | None
    backend: str | Callable[..., Any] | None
    compile: Callable[[Any], Any] | None
    autocast: torch.dtype | None
    tolerance: float | Sequence[float] | Mapping[Any, Any] | None
    inductor_config: Mapping[str, object] | None
    dynamo_config: Mapping[str, object] | None
    functorch_config: Mapping[str, object] | None
    expect: Expectation | Sequence[Expectation] | None
    known_bug: KnownBug | Sequence[KnownBug] | None
    blame: bool
    graph_breaks: Times | Literal["any"]
    device: str | None
    cuda_graphs: bool
    state: Callable[[], object] | None
    unchecked: Literal["list", "fail"] | None
    reference: Callable[..., object] | None


class CaseOptions(Options, total=False):
    """Those that `audit` lacks, or has with a meaning of its own."""

    strict: bool
    ranks: int | None
    rank_timeout: float
    sharing: bool
    unsupported: str | Sequence[str] | None


def parse_options(
    inputs: object, options: Mapping[str, Any], extra: Sequence[str], is_for_pytest: bool = False
) -> list[Spec]:
    """A Spec for each set of params. `extra` names the caller's own options, for suggestions.

    Only pytest can apply marks, and tell whether a factory's other parameters are fixtures.
    """
    known = [*CaseOptions.__annotations__, *extra]
    for name in options:
        if name in ("rtol", "atol"):
            raise DeclarationError(f"Unknown option {name!r}. Use tolerance={{{name!r}: ...}}.")
        if name not in CaseOptions.__annotations__:
            raise DeclarationError(f"Unknown option {name!r}.{did_you_mean(name, known)}")
    runners = Runners.of(options.get("backend"), options.get("compile"))
    expectations = _list_of(Expectation, options.get("expect"), "expect", "calls(my_op, 1)")
    bugs = _list_of(
        KnownBug, options.get("known_bug"), "known_bug", 'known_bug("URL", kinds="mutation")'
    )
    for name in ("blame", "cuda_graphs", "strict", "sharing"):
        if not isinstance(options.get(name, True), bool):
            raise DeclarationError(f"{name}= takes True or False; got {options[name]!r}.")
    if (device := options.get("device")) not in (None, *DEVICES):
        raise DeclarationError(f'device= takes "cpu" or "cuda"; got {device!r}.')
    times = options.get("graph_breaks", 0)
    breaks = parse_count("graph_breaks=", (0, None) if times == "any" else times)
    may_break = breaks.allowed != range(1)
    if (autocast := options.get("autocast")) not in (None, torch.float16, torch.bfloat16):
        raise DeclarationError(
            f"autocast= takes torch.bfloat16 or torch.float16; got {autocast!r}."
        )
    if (unchecked := options.get("unchecked")) not in (None, *POLICIES):
        raise DeclarationError(f'unchecked= takes "list" or "fail"; got {unchecked!r}.')
    state = options.get("state")
    if state is not None and not callable(state):
        raise DeclarationError(
            "state= takes a function that returns the tensors, as in `state=lambda: [cache]`; got "
            f"a {type(state).__name__}."
        )
    if (reference := options.get("reference")) is not None and not callable(reference):
        raise DeclarationError(
            f"reference= takes a function of the same arguments; got a {type(reference).__name__}."
        )
    ranks, rank_timeout = options.get("ranks"), options.get("rank_timeout", 30)
    if ranks is not None and (type(ranks) is not int or ranks < 1):
        raise DeclarationError(f"ranks= takes a number of processes, such as 2; got {ranks!r}.")
    if type(rank_timeout) not in (int, float) or not rank_timeout > 0:
        raise DeclarationError(f"rank_timeout= takes seconds; got {rank_timeout!r}.")
    seconds_to_shrink()  # A bad value is refused now, and not beside some failure.
    modes = runners.select(options.get("modes"))
    marks = [each for bug in bugs for each in runners.marked_by(bug, modes)]
    expected = [(each, runners.expecting(each)) for each in expectations]
    if times != "any" and "graph_breaks" in options:
        expected.append((GraphBreaks(None, breaks), runners.breaking(may_break)))
    configs = {
        name: _parse_config(name, options.get(f"{name}_config")) for name in settings.CONFIGS
    }
    specs = [
        Spec(
            params_id=params_id,
            params=params.values,
            marks=params.marks,
            inputs=bind_inputs(
                inputs, options.get("sizes"), with_rank(inputs, ranks, params.values)
            ),
            modes=modes,
            has_own_modes=options.get("modes") is not None,
            standard=runners.standard,
            runners=runners.by_name,
            tolerance=Tolerance.parse(options.get("tolerance")),
            configs=configs,
            expectations=expected,
            known_bugs=[each for each in marks if settings.torch_version() in each[0].versions],
            blame=options.get("blame", True),
            allows_graph_breaks=may_break,
            device=device or "cpu",
            only_device=device,
            cuda_graphs=options.get("cuda_graphs", False),
            state=state,
            unchecked=unchecked,
            autocast=autocast,
            strict=options.get("strict", False),
            unsupported=unsupported_words(options.get("unsupported") or (), FOR_STOCK, _WORDS),
            reference=reference,
            ranks=ranks,
            rank_timeout=rank_timeout,
            sharing=options.get("sharing", True),
        )
        for params_id, params in parse_params(options.get("params")).items()
    ]
    for spec in () if is_for_pytest else specs:
        require_fit(spec)
        if spec.marks:
            raise DeclarationError(
                f"params {spec.params_id} has pytest marks, which only `case` applies."
            )
    return specs


def require_fit(spec: Spec) -> None:
    if problem := misfit(spec.inputs, spec.params):
        raise DeclarationError(problem)


def check_target(target: object, spec: Spec) -> None:
    if not callable(target):
        raise DeclarationError(f"A case is a function or an nn.Module; got {target!r}.")
    if isinstance(target, torch.nn.Module) and any(map(is_lazy, target.parameters())):
        raise DeclarationError("A lazy module cannot be restored. Call it once beforehand.")
    accepted: Mapping[str, object]
    accepted = _check_class(target, spec.params) if inspect.isclass(target) else {}
    for name in spec.params:
        if name not in accepted and name not in spec.inputs[0].kwargs:
            raise DeclarationError(
                f"params= has {name!r}, which neither the inputs factory nor a module's "
                "constructor takes."
            )


def _check_class(target: type[Any], params: Mapping[str, object]) -> dict[str, object]:
    if not issubclass(target, torch.nn.Module):
        raise DeclarationError(f"A class must be an nn.Module to be a case; got {target!r}.")
    accepted = constructor_params(target, params)
    try:
        inspect.signature(target.__init__).bind(None, **accepted)
    except TypeError as error:
        raise DeclarationError(
            f"{target.__name__}() cannot be built: {error}. Name its arguments in params=, or "
            "pass an instance."
        ) from None
    return accepted


def require_device(spec: Spec) -> None:
    if problem := devices.why_unavailable(spec.device):
        raise DeclarationError(f"device={spec.device!r} cannot be used: {problem}.")


def _list_of(kind: type, value: object, option: str, example: str) -> list[Any]:
    if value is None:
        return []
    items: list[Any] = list(value) if isinstance(value, list | tuple) else [value]
    for item in items:
        if not isinstance(item, kind):
            raise DeclarationError(
                f"{option}= takes values such as `{example}`, or a list of those; got {item!r}."
            )
    return items


def _parse_config(config: str, value: object) -> dict[str, object]:
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise DeclarationError(f"{config}_config= takes a dict of settings; got {value!r}.")
    names = settings.setting_names(config)
    for name in value:
        if name not in names:
            raise DeclarationError(
                f"torch {settings.torch_version()} has no {config} setting {name!r}."
                + did_you_mean(name, names)
            )
    return dict(value)
