"""The pytest entry point of torch-op-harness: options, and noticing that a project has cases.

pytest loads this in every run of the environment. It stands outside the `harness` package and
imports it only for a project that uses it, since many projects have a `harness.py` of their own.
"""

from __future__ import annotations

from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from torch_op_harness_plugin import hooks
from torch_op_harness_plugin.discovery import is_case_file, is_golden

if TYPE_CHECKING:
    from harness.plugin.session import HarnessSession

_UPDATE_FLAG = "--update-goldens"
_REGISTRY = "__harness_cases__"
# With the name of the value that each takes, if any.
_FLAGS = {
    "device {cpu,cuda}": "the device that cases and fuzzing run on (default: cpu)",
    "modes A,B": "the modes of this run, such as quick, or eager for audits (default: a case's)",
    "strict": "let the torch bugs that only a varied call of `stock` shows fail its cell",
    "logs DIR": "save each cell's raw graph_code, aot_graphs and post_grad_graphs logs under DIR",
    "report FILE": "write the run as one .html page, as .json or as .md; may be repeated",
    "shard K/N": "run the Kth of N parts of the tests; no two parts update the same golden",
    "repro DIR": "write the reproducers of failures under DIR (default: in pytest's cache folder)",
    "no-blame": "report failures at once, without their stage or a reproducer",
    "no-sharing": "give each cell its own eager run and its own compile",
    "unchecked {list,fail}": "list what a cell did not check (default), or fail the cell for it",
    "audit NAME": "audit a namespace's ops, or a package's Functions, from the tests' calls",
    "audit-strict": "let the uses that torch miscompiles for any op fail an audit too",
    "watch": "check the compiled calls that the tests make themselves against eager",
    "watch-calls N": "check only a graph's first N calls, or all (default: 3, then 8, 16, 32...)",
    "watch-layouts N": "and N later ones with new sizes, strides or aliasing (default: all)",
    "watch-memory MIB": "the most that those checks may hold (default: 8192)",
    "watch-require PATTERN": "watch, and fail unless the functions that fit this glob were checked",
    "baseline FILE": "the findings of a watch or an audit that are accepted, and do not fail",
    "update-baseline": "write this run's findings to that file",
    "watch-goldens": "watch, and hold each test's graphs against a golden",
    "fuzz SECONDS": "fuzz schemas and programs for this long, in place of running the tests",
    "fuzz-out DIR": "write each finding's case.py and repro.py under DIR (default: fuzz-findings)",
    "fuzz-known": "do not steer round the bugs in the catalogue",
    "fuzz-seed N": "generate the programs of that run again",
}
_PARSING: dict[str, dict[str, Any]] = {
    "device": {"choices": ["cpu", "cuda"], "default": "cpu"},
    "unchecked": {"choices": ["list", "fail"], "default": "list"},
    "report": {"action": "append", "default": []},
    "audit": {"action": "append"},
    "watch-require": {"action": "append", "default": []},
    "watch-memory": {"type": int},
    "fuzz": {"type": float},
    "fuzz-out": {"default": "fuzz-findings"},
    "fuzz-seed": {"type": int},
}


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hooks)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("torch-op-harness")
    for usage, text in _FLAGS.items():
        name, _, value = usage.partition(" ")
        parsing = {"metavar": value} if value else {"action": "store_true"}
        group.addoption(f"--harness-{name}", help=text, **parsing | _PARSING.get(name, {}))
    parser.addini(
        "harness_gpu_mib_per_worker",
        "the free GPU memory that -n auto needs for each worker",
        default="2048",
    )
    parser.addini("harness_modes", "the modes of a run that has no --harness-modes", default="")
    parser.addini("harness_audit_calls", "how many calls of each op get a whole audit", default="3")
    parser.addini(
        "harness_audit_unsupported",
        "lines such as `mylib::* noncontiguous`: the variants that an audit leaves out",
        type="linelist",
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


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> Generator[None, int, int]:
    workers = yield
    if config.getoption("--harness-device") == "cpu":
        return workers
    from harness.plugin.device import room_for_workers

    return max(min(workers, sum(room_for_workers(config))), 1)


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_make_scheduler(config: pytest.Config, log: Any) -> Generator[None, Any, Any]:
    from torch_op_harness_plugin.scheduling import LoadByCase

    chosen = yield
    return LoadByCase(config, log) if type(chosen) in LoadByCase.__bases__ else chosen


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Gate(config), "torch-op-harness-gate")
    if config.getoption("--harness-device") == "cuda":
        from harness.plugin.device import DeviceSession

        config.pluginmanager.register(DeviceSession(config), "torch-op-harness-device")
    if config.getoption("--harness-modes") is not None or config.getini("harness_modes"):
        from harness.plugin.mode_selection import ModeSelection

        config.pluginmanager.register(ModeSelection(config), "torch-op-harness-modes")
    if (shard := config.getoption("--harness-shard")) is not None:
        from harness.plugin.shard import Sharding

        config.pluginmanager.register(Sharding(shard), "torch-op-harness-shard")
    if config.getoption("--harness-audit"):
        from harness.plugin.audit_session import AuditSession

        config.pluginmanager.register(AuditSession(config), "torch-op-harness-audit")
    if any(config.getoption(f"--harness-watch{each}") for each in ("", "-goldens", "-require")):
        from harness.plugin.watch_session import WatchSession

        config.pluginmanager.register(WatchSession(config), "torch-op-harness-watch")
    elif not config.getoption("--harness-audit") and any(
        config.getoption(f"--harness-{each}baseline") for each in ("", "update-")
    ):
        raise pytest.UsageError("A baseline needs --harness-watch or --harness-audit.")
    if config.getoption("--harness-fuzz") is not None:
        from harness.plugin.fuzz_session import FuzzSession

        config.pluginmanager.register(FuzzSession(config), "torch-op-harness-fuzz")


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
        if self._config.getoption("--harness-report") and not hasattr(self._config, "workerinput"):
            from harness.plugin.journal_session import journal_session
            from harness.plugin.report_paths import check_report_paths

            check_report_paths(self._config)
            journal_session(self._config).on_findings = self._start().write_reports
        # Goldens may be all that is left of a project's cases.
        if any(map(is_golden, (self._config.rootpath / "goldens").rglob("*.golden"))):
            self._start()

    @pytest.hookimpl(wrapper=True)
    def pytest_collect_file(
        self, file_path: Path, parent: pytest.Collector
    ) -> Generator[None, list[pytest.Collector], list[pytest.Collector]]:
        collectors = yield
        if not is_case_file(file_path, self._config):
            return collectors
        from harness.plugin.case_file import CaseFile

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

            self._imported.remove(collector.path)  # Its cases are not known if this fails.
            items = collect_cases(collector, self._start().inventory)
            self._imported.add(collector.path)
            return items
        if "__harness_fuzz__" in vars(type(obj)):
            from harness.plugin.fuzz_items import ShortFuzz

            return [ShortFuzz.from_parent(collector, name=name, target=obj)]
        # A case named test_... is not an ordinary test as well.
        cases = vars(collector.obj).get(_REGISTRY, ())
        return [] if any(obj is case.target for case in cases) else None

    # xdist's controller collects nothing, and learns of cases only from its workers.
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._session or hasattr(report, "harness_cell"):
            self._start().add_report(report)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        root = self._config.rootpath
        if node.gateway.spec.chdir and root in getattr(node.nodemanager, "roots", ()):
            node.workerinput["harness_copied_as"] = root.name  # By --rsyncdir.

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if inventory := getattr(node, "workeroutput", {}).get("harness_inventory"):
            self._start().inventory.merge(inventory, self._config.rootpath)
