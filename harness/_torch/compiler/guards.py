"""The guards of a compiled frame, with those that the program has dropped."""

from __future__ import annotations

import inspect
import re
import types
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo import eval_frame
from torch._dynamo.guards import CheckFunctionManager, strip_local_scope


@dataclass(frozen=True)
class AllGuards:
    _checker: Any
    _is_filtered: bool

    @classmethod
    def of(cls, build: Callable[..., None], *args: Any, **kwargs: Any) -> AllGuards:
        """Takes the arguments with which `build` has just made Dynamo's own."""
        given = inspect.signature(build).bind(*args, **kwargs).arguments
        if not given.get("guard_filter_fn"):
            return cls(given["self"].guard_manager, False)
        whole = CheckFunctionManager.__new__(CheckFunctionManager)
        build(whole, given["f_code"], given["output_graph"])
        return cls(whole.guard_manager, True)

    def were_skipped(self, caller: types.FrameType) -> bool:
        """Whether Dynamo has left some out of this call. `caller` is its frame around the graph."""
        if self._is_filtered or eval_frame._stance.skip_guard_eval_unsafe:
            return True
        # With no callback before it, the program has called the compiled bytecode itself.
        while _hides_subclasses(caller) and caller.f_back:
            caller = caller.f_back
        return caller.f_locals.get("prior", True) is None

    def refusal(self, variables: dict[str, object]) -> str:
        """Returns the guard that a frame's variables fail, if any."""
        outcome = self._checker.check_verbose(variables)
        failed = [] if outcome.result else outcome.verbose_code_parts or ["an unnamed guard"]
        bare = (re.split(r"\s+#", strip_local_scope(each))[0].strip() for each in failed)
        return " and ".join(list(dict.fromkeys(bare))[:3])


def is_on_tensors(refusal: str) -> bool:
    """Returns whether the guard is on a tensor's sizes, strides or kind, and on no other value."""
    return bool(re.search(r"^tensor '.* mismatch|\.(size|stride|storage_offset)\(\)", refusal))


def _hides_subclasses(caller: types.FrameType) -> bool:
    return bool(re.fullmatch(r"_tf_\w*disabled_wrapper", caller.f_code.co_name))


def as_at_entry(caller: types.FrameType) -> AbstractContextManager[object]:
    """Undoes what Dynamo switches off around a graph that has subclasses' code in it."""
    return torch._C._EnableTorchFunction() if _hides_subclasses(caller) else nullcontext()
