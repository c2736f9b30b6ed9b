"""`export`: `torch.export`, saved, loaded and decomposed. `aoti`: packaged by AOTInductor."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from harness.graphs.compilation import Compilation
from harness.model.findings import Finding
from harness.model.modes import Mode
from harness.model.report import count
from harness.model.unchecked import Unchecked
from harness.runners.export_steps import ANY_SIZE, DECOMPOSE, PACKAGE, RELOAD
from harness.runners.runner import Function, Runner, Settings, Suspect

_SOURCE = """
def exported(function):
    import io, os, tempfile

    class Module(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.function = function

        def forward(self, args, kwargs):
            return self.function(*args, **kwargs)

    def build(args, kwargs):
        program = torch.export.export(Module(), (args, kwargs), dynamic_shapes={shapes})
        state = {{**program.state_dict, **program.constants}}
{steps}

    built = {{}}

    def call(*args, **kwargs):
        key = repr(torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: {key}, (args, kwargs)))
        if key not in built:
            built[key] = build(args, kwargs)
        with {calling}:
            return built[key](args, kwargs)

    return call"""
_AUTO = (
    "torch.utils._pytree.tree_map(lambda x: [torch.export.Dim.AUTO] * x.dim() "
    "if torch.is_tensor(x) else None, (args, kwargs))"
)
_PLAIN = 'torch.autocast("cuda" if torch.is_autocast_enabled("cuda") else "cpu", enabled=False)'
_STEPS = {
    RELOAD: [
        "torch.export.save(program, file := io.BytesIO())",
        "program = torch.export.load(io.BytesIO(file.getvalue()))",
    ],
    DECOMPOSE: ["program = program.run_decompositions()"],
}
_RUN = [
    "for name, tensor in {**program.state_dict, **program.constants}.items():",
    "    if name in state:  # So that the program's writes can be seen.",
    "        state[name].data = tensor.data",
    "return program.module()",
]
_RUN_PACKAGE = [
    'path = os.path.join(tempfile.mkdtemp(), "model.pt2")',
    "torch._inductor.aoti_compile_and_package(program, package_path=path)",
    "model = torch._inductor.aoti_load_package(path)",
    "written = set(program.run_decompositions().graph_signature.buffers_to_mutate.values())",
    "shared = {name: state[name] for name in written & set(model.get_constant_fqns())}",
    "model.load_constants(shared, check_full_update=False, user_managed=True)",
    "return model",
]
_SUSPECTS = {
    RELOAD: (
        "serialization",
        "saving and loading the program",
        ["As torch.export returns it, the program is right."],
    ),
    DECOMPOSE: ("run_decompositions", "run_decompositions", ["Before that, the program is right."]),
    PACKAGE: ("aoti", "AOTInductor", ["The exported program is right."]),
}


@dataclass(frozen=True, kw_only=True)
class Export(Runner):
    steps: Sequence[str]

    def configured(self, settings: Settings) -> AbstractContextManager[object]:
        from harness._torch.compiler.settings import configured

        return configured(settings.v2, settings.inputs.calls, settings.configs)

    def wrap(self, function: Function, settings: Settings) -> Function:
        from harness.runners.exported import Exported

        return Exported(function, settings, self.steps)

    def source(self, settings: Settings, expression: Callable[[object], str]) -> list[str]:
        from harness._torch.compiler.settings import settings_as_code

        steps = [*(line for step in self.steps for line in _STEPS.get(step, ())), *_RUN]
        steps = _RUN_PACKAGE if PACKAGE in self.steps else steps
        definition = _SOURCE.format(
            shapes=_AUTO if settings.mode.dynamic else None,
            calling=_PLAIN if DECOMPOSE in self.steps else "torch.no_grad()",
            steps="\n".join(f"        {line}" for line in steps),
            key="(x.dim(), x.dtype)" if settings.mode.dynamic else "(x.shape, x.stride(), x.dtype)",
        )
        return [
            *settings_as_code(settings.v2, settings.configs, False, expression),
            definition,
            "exported",
        ]

    def confirm(self, compilations: Sequence[Compilation], settings: Settings) -> Iterable[Finding]:
        from harness.runners.confirm import missing_graphs

        return filter(None, [missing_graphs(compilations, self)])

    def notes(self, compilations: Sequence[Compilation], settings: Settings) -> Iterable[str]:
        if len(compilations) == 1:
            return []
        calls = ", ".join(str(each.call + 1) for each in compilations[1:])
        times = count(len(compilations), "time")
        return [f"The case was exported {times}, since no earlier program fits call {calls}."]

    def without_guards(self) -> Runner | None:
        return replace(self, steps=[*self.steps, ANY_SIZE]) if PACKAGE in self.steps else None

    def exemption(self, finding: Finding, eager: Any, compiled: Any) -> Unchecked | None:
        from harness.runners.export_exemption import export_exemption

        return export_exemption(finding, eager, compiled)

    def unchecked(self, compilations: Sequence[Compilation], mode: Mode) -> Iterable[Unchecked]:
        from harness.runners.confirm import overridden_by_torch

        return overridden_by_torch(compilations, mode)


def _after(earlier: Export, step: str, name: str) -> Export:
    suspect = Suspect(*_SUSPECTS[step], ["export"])
    return replace(
        earlier, name=name, steps=[*earlier.steps, step], simpler=earlier, suspect=suspect
    )


_TRACED = Export(
    name="export_alone",
    steps=[],
    axes=["shapes"],
    stages=["export"],
    suspect=Suspect("export", "torch.export", ["It is wrong before it is saved."], ["export"]),
    may_use_inductor=False,
    no_backward="An exported program has no backward pass",
    is_exported=True,
)
EXPORT = _after(_after(_TRACED, RELOAD, "export_reloaded"), DECOMPOSE, "export")
AOTI = replace(
    _after(_after(_TRACED, DECOMPOSE, "export_decomposed"), PACKAGE, "aoti"),
    stages=["export", "post_grad"],
    may_use_inductor=True,
)
