"""Fuzzing as pytest tests: a short run of one target, and a lane of a timed run."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from harness.fuzzing.board import Board
from harness.fuzzing.target import FuzzTarget
from harness.fuzzing.trials import UntestableError
from harness.fuzzing.worker import Lane
from harness.reporting.fuzz_summary import summary


class _FuzzItem(pytest.Item):
    def run_lane(self, lane: Lane) -> None:
        try:
            lane.run()
        except UntestableError as error:
            message = f"Fuzzing stopped, since nothing could be judged: {error}"
        else:
            return
        pytest.fail(message, pytrace=False)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, pytest.fail.Exception):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, None, str]:
        return self.path, None, self.name


class ShortFuzz(_FuzzItem):
    def __init__(self, *, target: FuzzTarget, parent: pytest.Module, **options: Any) -> None:
        super().__init__(parent=parent, **options)
        device = self.config.getoption("--harness-device")
        self.target = replace(target, home=f"{parent.obj.__name__}.{self.name}", device=device)

    def runtest(self) -> None:
        config, target = self.config, self.target
        out = config.invocation_params.dir / config.getoption("--harness-fuzz-out")
        known = config.getoption("--harness-fuzz-known")
        with tempfile.TemporaryDirectory() as folder:
            board, start = Board(Path(folder)), time.time()
            lane = Lane("short", [target], board, out, target.seed, known, start)
            lane.most_programs = target.programs
            self.run_lane(lane)
            lines = summary(board, time.time() - start, out)
            if board.has_failures():
                pytest.fail("\n".join(lines), pytrace=False)
        self.add_report_section("call", "fuzzing", "\n".join(lines))


class TimedFuzz(_FuzzItem):
    def __init__(self, *, make_lane: Callable[[], Lane], **options: Any) -> None:
        super().__init__(**options)
        self._make_lane = make_lane

    def runtest(self) -> None:
        lane = self._make_lane()
        self.run_lane(lane)
        if lane.board.has_failures():
            pytest.fail("Fuzzing found failures. They are listed below.", pytrace=False)
