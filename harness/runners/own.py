"""`own`: runs the function through the user's `compile=`, with torch's caches on."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from harness.graphs.compilation import Compilation
from harness.model.findings import Finding
from harness.model.modes import OWN, Mode
from harness.model.unchecked import Unchecked
from harness.runners.runner import Function, Settings, Suspect
from harness.runners.stock import STOCK
from harness.runners.torch_compile import TorchCompile

COMPILE = "compile"  # The stage.
_REASON = "torch.compile(fn), with no option, gets this right."
_SUSPECT = Suspect(COMPILE, "your compile= function", [_REASON], ["dynamo"], is_torchs=False)


@dataclass(frozen=True, kw_only=True)
class Own(TorchCompile):
    compile: Callable[[Function], Function]

    def wrap(self, function: Function, settings: Settings) -> Function:
        compiled = self.compile(function)
        if not callable(compiled):
            raise TypeError(f"compile= must return the compiled callable; got {compiled!r}")
        return compiled

    def source(self, settings: Settings, expression: Callable[[object], str]) -> list[str]:
        return [*self.settings_source(settings, expression), expression(self.compile)]

    def confirm(self, compilations: Sequence[Compilation], settings: Settings) -> Iterable[Finding]:
        # An engine may choose its own version of auto-functionalization, which `unchecked` lists.
        found = super().confirm(compilations, settings)
        return [each for each in found if each.code != "functionalization"]

    def unchecked(self, compilations: Sequence[Compilation], mode: Mode) -> Iterator[Unchecked]:
        from harness.runners.confirm import other_version

        yield from super().unchecked(compilations, mode)
        if evidence := other_version(compilations, mode):
            yield Unchecked("mode", f"{mode.functionalization} did not apply: {evidence}.")


def own_runner(compile: Callable[[Function], Function]) -> Own:
    return Own(
        name=OWN,
        compile=compile,
        backend="",
        axes=["functionalization", "grad"],
        simpler=STOCK,
        suspect=_SUSPECT,
        may_rewrite=True,
        is_automatic=True,
        uses_caches=True,
    )
