"""The options of `case` and `check`, validated."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict, TypeVar

from harness._torch import devices
from harness._torch.compiler import settings
from harness.api.inputs import Inputs, Params, bind_inputs, parse_params
from harness.api.known_bug import KnownBug
from harness.checks.expectations import Calls, Expectation, Matches, Pieces
from harness.compare.tolerance import Tolerance
from harness.model.errors import DeclarationError, did_you_mean
from harness.model.modes import (
    AXIS_WORDS,
    BACKENDS,
    DEVICES,
    Mode,
    Selector,
    parse_selector,
    select,
)
from harness.model.stages import BACKWARD_STAGES

_T = TypeVar("_T")
Backend = str | Callable[..., Any]


class Options(TypedDict, total=False):
    """See docs/cases.md."""

    params: Mapping[str, Sequence[object]] | Sequence[Mapping[str, object]] | None
    sizes: Sequence[object] | None
    modes: Selector | None
    backend: Backend | None
    tolerance: float | Sequence[float] | Mapping[Any, Any] | None
    inductor_config: Mapping[str, object] | None
    dynamo_config: Mapping[str, object] | None
    expect: Expectation | Sequence[Expectation] | None
    known_bug: KnownBug | Sequence[KnownBug] | None
    blame: bool
    graph_breaks: int
    device: str | None
    cuda_graphs: bool


@dataclass(frozen=True)
class Spec:
    """How to run a function, for one set of params."""

    params_id: str
    params: Params
    inputs: list[Inputs]
    modes: list[Mode]
    backend: Backend | None
    tolerance: Tolerance
    inductor_config: Mapping[str, object]
    dynamo_config: Mapping[str, object]
    expectations: list[tuple[Expectation, list[Mode]]]
    known_bugs: list[tuple[KnownBug, list[Mode]]]  # Only those of the running torch.
    blame: bool
    graph_breaks: int
    device: str  # The one to run on.
    only_device: str | None
    cuda_graphs: bool

    def records_cuda_graphs(self, mode: Mode) -> bool:
        return self.cuda_graphs and self.device == "cuda" and mode.backend != "aot_eager"

    def inductor_settings(self, mode: Mode) -> Mapping[str, object]:
        # It is what mode="reduce-overhead" sets, and also reaches a backend that calls compile_fx.
        graphs = {"triton.cudagraphs": True} if self.records_cuda_graphs(mode) else {}
        return {**graphs, **self.inductor_config}

    def expected_in(self, mode: Mode) -> list[Expectation]:
        return [each for each, modes in self.expectations if mode in modes]

    def counted_in_result(self, mode: Mode) -> set[str] | None:
        """The bare names of the ops counted after a pass. None if matches or pieces are."""
        expected = self.expected_in(mode)
        if any(isinstance(each, Matches | Pieces) for each in expected):
            return None
        return {
            each.callee.bare_name
            for each in expected
            if isinstance(each, Calls) and each.at not in ("dynamo", "before_pass")
        }

    def bugs_in(self, mode: Mode) -> list[KnownBug]:
        return [bug for bug, modes in self.known_bugs if mode in modes]

    def label(self, mode: Mode) -> str:
        return f"{self.params_id}-{mode}" if self.params_id else str(mode)

    def idle_expectations(self) -> list[str]:
        return [
            f"expect[{index}] applies to none of the modes that run, so it is never checked. An "
            "expectation holds in the inductor modes unless its own modes= names aot_eager."
            for index, (_, modes) in enumerate(self.expectations)
            if not set(modes) & set(self.modes)
        ]


def parse_options(inputs: object, options: Mapping[str, Any], extra: Sequence[str]) -> list[Spec]:
    """`extra` names the caller's own options, for suggestions."""
    known = [*Options.__annotations__, *extra]
    for name in options:
        if name in ("rtol", "atol"):
            raise DeclarationError(f"Unknown option {name!r}. Use tolerance={{{name!r}: ...}}.")
        if name not in Options.__annotations__:
            raise DeclarationError(f"Unknown option {name!r}.{did_you_mean(name, known)}")
    backend = options.get("backend")
    backends = BACKENDS if backend is None else (_backend_word(backend),)
    expectations = _list_of(Expectation, options.get("expect"), "expect", "calls(my_op, 1)")
    bugs = _list_of(
        KnownBug, options.get("known_bug"), "known_bug", 'known_bug("URL", kinds="mutation")'
    )
    for name in ("blame", "cuda_graphs"):
        if not isinstance(options.get(name, True), bool):
            raise DeclarationError(f"{name}= takes True or False; got {options[name]!r}.")
    if (device := options.get("device")) not in (None, *DEVICES):
        raise DeclarationError(f'device= takes "cpu" or "cuda"; got {device!r}.')
    if type(breaks := options.get("graph_breaks", 0)) is not int or breaks < 0:
        raise DeclarationError(f"graph_breaks= takes their number, 0 or more; got {breaks!r}.")
    bug_modes = [(bug, select(bug.modes, backends)) for bug in bugs]
    return [
        Spec(
            params_id,
            params,
            bind_inputs(inputs, options.get("sizes"), params),
            select(options.get("modes"), backends),
            backend,
            Tolerance.parse(options.get("tolerance")),
            _parse_config("inductor", options.get("inductor_config")),
            _parse_config("dynamo", options.get("dynamo_config")),
            [(each, _expectation_modes(each, backends)) for each in expectations],
            [(bug, modes) for bug, modes in bug_modes if settings.torch_version() in bug.versions],
            options.get("blame", True),
            breaks,
            device or "cpu",
            device,
            options.get("cuda_graphs", False),
        )
        for params_id, params in parse_params(options.get("params")).items()
    ]


def require_device(spec: Spec) -> None:
    if problem := devices.why_unavailable(spec.device):
        raise DeclarationError(f"device={spec.device!r} cannot be used: {problem}.")


def _list_of(kind: type[_T], value: object, option: str, example: str) -> list[_T]:
    if value is None:
        return []
    items: list[Any] = list(value) if isinstance(value, list | tuple) else [value]
    for item in items:
        if not isinstance(item, kind):
            raise DeclarationError(
                f"{option}= takes values such as `{example}`, or a list of those; got {item!r}."
            )
    return items


def _expectation_modes(expectation: Expectation, backends: Sequence[str]) -> list[Mode]:
    modes = _named_modes(expectation.modes, backends)
    is_backward = isinstance(expectation, Calls) and expectation.at in BACKWARD_STAGES
    return [mode for mode in modes if not (is_backward and mode.inference)]


def _named_modes(selector: Selector | None, backends: Sequence[str]) -> list[Mode]:
    if len(backends) == 1:
        return select(selector, backends)
    alternatives = [()] if selector is None else parse_selector(selector, backends)
    narrowed = [words if "aot_eager" in words else ("inductor", *words) for words in alternatives]
    return select(["-".join(words) for words in narrowed], backends)


def _backend_word(backend: object) -> str:
    """The backend's name as it stands in the names of modes."""
    if isinstance(backend, str):
        if backend not in (names := settings.backend_names()):
            raise DeclarationError(f"Unknown backend {backend!r}.{did_you_mean(backend, names)}")
        name = backend
    elif callable(backend):
        while isinstance(backend, functools.partial):
            backend = backend.func
        name = getattr(backend, "__name__", type(backend).__name__)
    else:
        raise DeclarationError(f"backend= takes a backend's name or a callable; got {backend!r}.")
    word = re.sub(r"\W+", "_", name).strip("_") or "backend"
    return f"{word}_backend" if word in (*AXIS_WORDS, "all") else word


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
