"""The runners of a case, and which of their modes each option means."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from harness._torch.compiler import settings
from harness.engine.cell import Expectation
from harness.model.errors import DeclarationError, did_you_mean
from harness.model.known_bugs import KnownBug
from harness.model.modes import PRODUCTION, Mode, matrix, select
from harness.runners import RUNNERS
from harness.runners.own import own_runner
from harness.runners.runner import Runner
from harness.runners.stock import stock_runners
from harness.runners.torch_compile import INDUCTOR, runner_for


@dataclass(frozen=True)
class Runners:
    by_name: dict[str, Runner]
    standard: list[Mode]
    expected: list[Mode]  # Those among which an expectation's own modes= chooses.

    @classmethod
    def of(cls, backend: object, compile: object) -> Runners:
        if compile is not None:
            if backend is not None:
                raise DeclarationError("compile= takes the place of backend=. Give one of them.")
            if not callable(compile):
                raise DeclarationError(
                    "compile= takes a function from the eager callable to the compiled one, as "
                    f"in `compile=lambda fn: torch.compile(fn, dynamic=True)`; got {compile!r}."
                )
            own = own_runner(compile)
            return cls({own.name: own}, own.modes, own.modes)
        if backend is None:
            return cls(dict(RUNNERS), matrix(), INDUCTOR.modes)
        if isinstance(backend, str):
            if backend not in (names := settings.backend_names()):
                raise DeclarationError(
                    f"Unknown backend {backend!r}.{did_you_mean(backend, names)}"
                )
        elif not callable(backend):
            raise DeclarationError(
                f"backend= takes a backend's name or a callable; got {backend!r}."
            )
        plain = runner_for(backend)
        others = {each.name: each for each in stock_runners(plain) if each.name != plain.name}
        return cls({plain.name: plain, **others}, plain.modes, plain.modes)

    @property
    def everything(self) -> list[Mode]:
        return [mode for runner in self.by_name.values() for mode in runner.modes]

    @property
    def production(self) -> list[Mode]:
        return [x for x in self.everything if x.runner in PRODUCTION and x not in self.standard]

    def select(self, selector: object) -> list[Mode]:
        return select(selector, self.standard, self.everything)

    def expecting(self, expectation: Expectation) -> list[Mode]:
        modes = select(expectation.modes, self.expected, self.everything)
        if expectation.modes is None:
            runners = ((x, self.by_name[x.runner]) for x in [*modes, *self.production])
            modes = [mode for mode, runner in runners if expectation.holds_by_default_in(runner)]
        return list(filter(expectation.applies_in, modes))

    def breaking(self, is_allowed: bool) -> list[Mode]:
        """The modes in which a graph can break, and not raise."""
        runners = ((mode, self.by_name[mode.runner]) for mode in self.everything)
        return [
            x for x, each in runners if each.is_automatic or (is_allowed and not each.is_exported)
        ]

    def marked_by(self, bug: KnownBug, chosen: list[Mode]) -> Iterator[tuple[KnownBug, list[Mode]]]:
        yield bug, self.select(bug.modes)
        if bug.modes is None:
            # A bug of every standard mode need not be one of export, say.
            is_strict = bug.strict and not set(chosen) & set(self.standard)
            yield replace(bug, strict=is_strict), self.production
