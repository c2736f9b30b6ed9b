"""Shows whether a run has depended on the version of auto-functionalization."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.utils._config_module
from torch._subclasses.functional_tensor import FunctionalTensor

from harness._torch.compiler.settings import CONFIGS, V2_SETTING
from harness._torch.patches import Patch
from harness.system.origins import Origin, origin_of_file

# Under v2 it notes each tensor's base, which only v2's ops use. So v2 can stand for v1, and not v1
# for v2.
_ONLY_NOTES = FunctionalTensor.__new__.__code__
_OF_SETTINGS = torch.utils._config_module.__file__


@contextmanager
def noting_readers() -> Iterator[list[str]]:
    """Lists who reads the setting. torch does so at each op that the versions treat differently."""
    readers: list[str] = []
    config, read_one, read_all = CONFIGS["inductor"], Patch.READ.original, Patch.READ_ALL.original

    def one(self: Any, name: str) -> Any:
        if name == V2_SETTING:
            code = sys._getframe(1).f_code
            if code is not _ONLY_NOTES and code.co_filename != _OF_SETTINGS:
                readers.append(code.co_name)
        return read_one(self, name)

    def every(self: Any, *args: Any, **kwargs: Any) -> Any:
        codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe(1)))
        code = next(each for each in codes if each.co_filename != _OF_SETTINGS)
        if self is config and origin_of_file(code.co_filename) is not Origin.TORCH:
            readers.append(code.co_name)
        return read_all(self, *args, **kwargs)

    with Patch.READ.replace(one), Patch.READ_ALL.replace(every):
        yield readers
