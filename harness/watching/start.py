"""Begins a watch. Dynamo may still be half imported, so the rest loads at the first compile."""

from __future__ import annotations

import functools
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness._torch.patches import Patch
from harness.model.watch_options import WatchOptions
from harness.results.journal import Journal
from harness.watching.internal_errors import reporting_internal_errors

if TYPE_CHECKING:
    from harness.watching.watcher import Watcher

_watches: list[Watch] = []  # The last one gets the compiles.


class Watch:
    def __init__(self, options: WatchOptions, records_process: bool) -> None:
        self._options, self._records_process = options, records_process
        self._patch, self._has_ended = ExitStack(), False
        self._journal = Journal(Path(options.folder))

    @functools.cached_property
    def watcher(self) -> Watcher:
        from harness.watching.watcher import Watcher

        return Watcher(self._options, self._records_process)

    def begin(self, _: object = None) -> None:
        """Starts to see compiles. Call it once Dynamo has been imported."""
        if self._has_ended:
            return
        with reporting_internal_errors(self._journal):
            self._patch.enter_context(Patch.FRAME.wrap(self._around))
            _watches.append(self)
            self._patch.callback(_watches.remove, self)

    def end(self) -> None:
        self._has_ended = True
        self._patch.close()
        if "watcher" in vars(self):
            self.watcher.finish()
            self.watcher.state.has_ended = True

    def _around(self, compile_frame: Any, code: Any, *args: Any, **kwargs: Any) -> Any:
        proceed = functools.partial(compile_frame, code, *args, **kwargs)
        watcher = None
        with reporting_internal_errors(self._journal):
            watcher = self.watcher if _watches[-1:] == [self] else None
        return (
            watcher.compile(proceed, code, args[1], kwargs.get("compile_id"))
            if watcher
            else proceed()
        )


def begin_for_process(options: str) -> None:
    Watch(WatchOptions.from_text(options), records_process=True).begin()
