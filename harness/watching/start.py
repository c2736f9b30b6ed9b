"""Begins a watch. Dynamo may still be half imported, so the rest loads at the first compile."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import wrapt

from harness._torch.patches import Patch
from harness.model.modes import WATCH
from harness.model.raising import InternalError
from harness.model.watch_options import WatchOptions
from harness.results.graph_record import GraphRecord
from harness.results.journal import Journal
from harness.watching.internal_errors import reporting_internal_errors
from harness.watching.this_thread import this_thread

if TYPE_CHECKING:
    from harness.watching.other_compiles import OtherCompiles
    from harness.watching.watcher import Watcher

_watches: list[Watch] = []  # The last one gets the compiles.
# With the method of `OtherCompiles` that stands around each.
_OTHERS = {
    Patch.AOT_COMPILE: "aot_compile",
    Patch.AOT_FUNCTION: "aot_function",
    Patch.PRECOMPILED: "precompiled",
    Patch.STANDALONE: "standalone",
    Patch.INDUCTOR_CALL: "inductor_call",
    Patch.AOTI_LOAD: "aoti_load",
    Patch.AOTI_FILE: "aoti_file",
    Patch.AOTI_CALL: "aoti_call",
    Patch.CUDA_CAPTURE: "cuda_capture",
    Patch.CUDA_GRAPH: "cuda_replay",
}


class Watch:
    def __init__(
        self, options: WatchOptions, records_process: bool, is_inner: bool = False
    ) -> None:
        self._is_inner = is_inner
        self._options, self._records_process = options, records_process
        self._patch, self._has_ended = ExitStack(), False
        self._journal = Journal(Path(options.folder))

    @functools.cached_property
    def watcher(self) -> Watcher:
        from harness.watching.watcher import Watcher

        watcher = Watcher(self._options, self._records_process)
        watcher.state.watch_once = None if self._is_inner else watch_once
        return watcher

    @functools.cached_property
    def _others(self) -> OtherCompiles:
        from harness.watching.other_compiles import OtherCompiles

        return OtherCompiles(self.watcher)

    def begin(self, _: object = None) -> None:
        """Starts to see compiles. Call it once Dynamo has been imported."""
        if self._has_ended:
            return
        with reporting_internal_errors(self._journal):
            self._patch.enter_context(Patch.FRAME.wrap(self._around))
            _watches.append(self)
            self._patch.callback(_watches.remove, self)
            for patch in _OTHERS:
                wrapt.register_post_import_hook(functools.partial(self._add, patch), patch.module)

    def _add(self, patch: Patch, _: object) -> None:
        if not self._has_ended:
            with reporting_internal_errors(self._journal):
                self._patch.enter_context(patch.wrap(functools.partial(self._around_other, patch)))

    def _around_other(self, patch: Patch, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        around = None
        if _watches[-1:] == [self] and not (patch is Patch.INDUCTOR_CALL and this_thread.depth):
            with reporting_internal_errors(self._journal):
                around = getattr(self._others, _OTHERS[patch])
        return around(original, *args, **kwargs) if around else original(*args, **kwargs)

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
            watcher.compile(proceed, code, args[0], args[1], kwargs.get("compile_id"))
            if watcher
            else proceed()
        )


def watch_once(program: Callable[[], None], memory: int) -> list[GraphRecord]:
    """Watches a second compile, in the process that is there for it."""
    with tempfile.TemporaryDirectory() as folder:
        journal = Journal.create(Path(folder))
        watch = Watch(WatchOptions(folder, folder, memory=memory, blame=False), False, True)
        watch.begin()
        try:
            program()
        finally:
            watch.end()
        for each in journal.problems(WATCH):
            raise InternalError(each.findings[0])
        return journal.records(GraphRecord)


def begin_for_process(options: str) -> None:
    Watch(WatchOptions.from_text(options), records_process=True).begin()
