"""Turns a module's declared cases into one pytest item per mode."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import pytest

from harness.api.case import REGISTRY, Case
from harness.api.check import TemporaryFolder
from harness.api.inputs import with_fixtures
from harness.engine.cell import Spec
from harness.engine.target import own_name
from harness.goldens.inventory import Inventory
from harness.goldens.paths import SUFFIX, file_stems, golden_folder
from harness.goldens.store import Slot
from harness.model.errors import DeclarationError
from harness.model.modes import Mode
from harness.plugin.item import CellTest, make_items, marks_of
from harness.plugin.mode_selection import modes_of_run
from torch_op_harness_plugin.discovery import cases_folder, root_of


def collect_cases(module: pytest.Module, inventory: Inventory) -> list[pytest.Item]:
    cases = _by_name(module)
    project = _project_of(module.path, module.config)
    folder = golden_folder(module.path, project)
    variants = [(name, case, spec) for name, case in cases.items() for spec in case.specs]
    titles = ["-".join(filter(None, (name, spec.params_id))) for name, _, spec in variants]
    cells: dict[str, list[CellTest]] = {name: [] for name in cases}
    for (name, case, spec), stem in zip(variants, file_stems(titles), strict=True):
        slot = _slot(case, folder / f"{stem}{SUFFIX}")
        if slot and not inventory.claim(slot, spec.possible_modes):
            raise module.CollectError(
                case.location.annotate(f"Another case already keeps its graphs in {slot}.")
            )
        selector = modes_of_run(module.config)
        in_run = spec.modes_in_run(selector) if selector else spec.modes
        chosen = _for_run(_bound(case, spec, module), in_run, module.config)
        for text in chosen.idle_expectations():
            warnings.warn_explicit(text, UserWarning, case.location.file, case.location.line)
        scripts = _reproducer_folder(module)
        for mode, cell in chosen.cells(case.target, name).items():
            own_slot = slot if cell.runner.has_golden else None
            cells[name].append(CellTest(case, cell, own_slot, scripts, mode not in in_run))
    inventory.add_module(module.path, project, cases)
    return [item for of_case in cells.values() for item in make_items(module, of_case)]


def _bound(case: Case, spec: Spec, module: pytest.Module) -> Spec:
    def is_fixture(name: str) -> bool:
        # pytest has no public way to ask before an item exists.
        manager = module.session._fixturemanager  # noqa: SLF001
        return name == "request" or bool(manager.getfixturedefs(name, module))

    try:
        return with_fixtures(spec, case.sizes, is_fixture)
    except DeclarationError as error:
        raise module.CollectError(case.location.annotate(str(error))) from None


def _for_run(spec: Spec, modes: list[Mode], config: pytest.Config) -> Spec:
    return replace(
        spec,
        modes=list(dict.fromkeys([*spec.modes, *modes])),
        blame=spec.blame and not config.getoption("--harness-no-blame"),
        sharing=spec.sharing and not config.getoption("--harness-no-sharing"),
        device=config.getoption("--harness-device"),
        unchecked=spec.unchecked or config.getoption("--harness-unchecked"),
        strict=spec.strict or config.getoption("--harness-strict"),
    )


def _by_name(module: pytest.Module) -> dict[str, Case]:
    variables = vars(module.obj)
    bound = {id(value): name for name, value in reversed(variables.items())}
    cases: dict[str, Case] = {}
    for case in variables[REGISTRY]:
        name = case.name or bound.get(id(case.target)) or own_name(case.target)
        # pytest reads `::` and `[` in an id as syntax.
        name = re.sub(r"[^\w .,+/<>=-]", "_", name)
        if name in cases:
            raise module.CollectError(
                case.location.annotate(
                    f"Two cases are named {name!r}; the first is on line "
                    f"{cases[name].location.line}. Rename one, or give it name=."
                )
            )
        if any(mark.name == "parametrize" for mark in marks_of(case)):
            raise module.CollectError(
                case.location.annotate("A case takes params=, not pytest.mark.parametrize.")
            )
        cases[name] = case
    return cases


def _project_of(path: Path, config: pytest.Config) -> Path:
    """The folder that holds `goldens/`: beside `cases/`, or else pytest's root."""
    if folder := cases_folder(path, config):
        return folder.parent
    return root if path.is_relative_to(root := root_of(config)) else path.parent


def _reproducer_folder(module: pytest.Module) -> Callable[[], Path]:
    config = module.config
    names = [file_stems([name])[0] for name in module.nodeid.removesuffix(".py").split("/")]
    if chosen := config.getoption("--harness-repro"):
        return lambda: config.invocation_params.dir.joinpath(chosen, *names)
    if config.pluginmanager.has_plugin("cacheprovider"):
        return lambda: config.cache.mkdir("reproducers").joinpath(*names)
    return TemporaryFolder()


def _slot(case: Case, file: Path) -> Slot | None:
    if isinstance(case.golden, bool):
        return Slot(str(file)) if case.golden else None
    position = case.golden.pos
    return Slot.of_literal(
        Path(position.filename).absolute(), position.lineno, case.golden.expected
    )
