"""The pytest entry point of torch-op-harness: options, and noticing that a project has cases.

pytest loads this in every run of the environment. It stands outside the `harness` package and
imports it only for a project that uses it, since many projects have a `harness.py` of their own.
"""

from __future__ import annotations

import ast
import importlib.util
import re
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from harness.plugin.session import HarnessSession

_UPDATE_FLAG = "--update-goldens"
_REGISTRY = "__harness_cases__"
_MAGIC = b"# torch-op-harness golden"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("torch-op-harness").addoption(
        "--harness-logs",
        metavar="DIR",
        help="save each cell's raw graph_code, aot_graphs and post_grad_graphs logs under DIR",
    )


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(parser: pytest.Parser, args: list[str]) -> Generator[None]:
    yield
    # pytest-golden and many conftests have this flag too, and a second definition is an error.
    # So it is defined last, only if it is asked for, and only if nobody else has it.
    asked = [*args, _UPDATE_FLAG] if {"-h", "--help"} & set(args) else args
    with suppress(pytest.UsageError):
        if _UPDATE_FLAG in parser.parse_known_and_unknown_args(asked)[1]:
            parser.getgroup("torch-op-harness").addoption(
                _UPDATE_FLAG,
                action="store_true",
                help="record the graphs of the cells that pass (EXPECTTEST_ACCEPT=1 does the same)",
            )


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Gate(config), "torch-op-harness-gate")


class _Gate:
    """Starts the real plugin at the first sign of a case or a golden."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._session: HarnessSession | None = None
        self._imported: set[Path] = set()

    def _start(self) -> HarnessSession:
        if self._session is None:
            from harness.plugin.session import HarnessSession

            self._session = HarnessSession(self._config, self._imported)
        return self._session

    def pytest_sessionstart(self) -> None:
        # Goldens may be all that is left of a project's cases.
        if any(map(_is_golden, (self._config.rootpath / "goldens").rglob("*.golden"))):
            self._start()

    @pytest.hookimpl(wrapper=True)
    def pytest_collect_file(
        self, file_path: Path, parent: pytest.Collector
    ) -> Generator[None, list[pytest.Collector], list[pytest.Collector]]:
        collectors = yield
        if not _is_case_file(file_path, self._config):
            return collectors
        from harness.plugin.files import CaseFile

        others = [each for each in collectors if type(each) is not pytest.Module]
        return [*others, CaseFile.from_parent(parent, path=file_path)]

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(
        self, collector: pytest.Module | pytest.Class, name: str, obj: object
    ) -> list[pytest.Item] | None:
        if not isinstance(collector, pytest.Module):
            return None
        self._imported.add(collector.path)
        if name == _REGISTRY:
            from harness.plugin.collection import collect_cases

            return collect_cases(collector, self._start())
        # A case named test_... is not an ordinary test as well.
        cases = vars(collector.obj).get(_REGISTRY, ())
        return [] if any(obj is case.target for case in cases) else None

    # xdist's controller collects nothing, and learns of cases only from its workers.
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._session or hasattr(report, "harness_cell"):
            self._start().add_report(report)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if inventory := getattr(node, "workeroutput", {}).get("harness_inventory"):
            self._start().inventory.merge(inventory)


def _is_golden(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return _MAGIC in file.read(64)
    except OSError:
        return False


def cases_folder(path: Path, config: pytest.Config) -> Path | None:
    """The `cases/` folder that holds the file. Folders above the project do not count."""
    root = config.rootpath
    for folder in reversed(path.parents):
        if folder.name != "cases":
            continue
        # With no ini file, pytest's root is wherever it was started, which may be in `cases/`.
        started_inside = config.inipath is None and (folder.parent / "goldens").is_dir()
        if folder.is_relative_to(root) or started_inside:
            return folder
    return None


def _is_case_file(path: Path, config: pytest.Config) -> bool:
    if path.suffix != ".py" or path.name in ("conftest.py", "__init__.py"):
        return False
    folder = cases_folder(path, config)
    return folder is not None and _imports_harness(path) and _harness_is_ours(path.parent, folder)


def _imports_harness(path: Path) -> bool:
    try:
        source = path.read_bytes()
    except OSError:
        return False
    if b"harness" not in source:
        return False
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        # Collecting it shows the syntax error, where skipping it would hide its cases.
        return bool(re.search(rb"(from|import) harness\b", source))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [n.module or "" for n in nodes if isinstance(n, ast.ImportFrom) and not n.level]
    return any(module.partition(".")[0] == "harness" for module in modules)


def _harness_is_ours(*folders: Path) -> bool:
    places = [folder / "harness" for folder in (*folders, folders[-1].parent)]
    rivals = [place.with_suffix(".py") for place in places]
    rivals += [place / "__init__.py" for place in places]
    if (spec := importlib.util.find_spec("harness")) and spec.origin:
        rivals.append(Path(spec.origin))
    # Ours, installed or in a checkout, is the package that stands beside this file.
    return not any(
        rival.is_file() and not rival.parent.with_name(Path(__file__).name).is_file()
        for rival in rivals
    )
