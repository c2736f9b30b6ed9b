"""Shows whether a run has depended on the version of auto-functionalization."""

import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.utils._config_module
from torch._subclasses.functional_tensor import FunctionalTensor

from harness._torch.compiler.settings import CONFIGS, V2_SETTING
from harness._torch.ops.library import Op, register
from harness._torch.ops.running import functionalizes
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
    config = CONFIGS["inductor"]
    # Its class may override both, and then the base class no longer sees who has asked.
    owner = type(config)
    read_one, read_all = (getattr(owner, x.attribute, None) for x in (Patch.READ, Patch.READ_ALL))

    def one(self: Any, name: str) -> Any:
        if name == V2_SETTING:
            code = sys._getframe(1).f_code
            if code is not _ONLY_NOTES and code.co_filename != _OF_SETTINGS:
                readers.append(code.co_name)
        assert read_one
        return read_one(self, name)

    def every(self: Any, *args: Any, **kwargs: Any) -> Any:
        codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe(1)))
        code = next(each for each in codes if each.co_filename != _OF_SETTINGS)
        if self is config and origin_of_file(code.co_filename) is not Origin.TORCH:
            readers.append(code.co_name)
        assert read_all
        return read_all(self, *args, **kwargs)

    with Patch.READ.replace(one, on=owner), Patch.READ_ALL.replace(every, on=owner):
        yield readers


@functools.cache
def _mutating_op() -> Op:
    return register(
        "harness_probe", "write", "(Tensor(a!) x) -> ()", lambda x: None, lambda x: None
    )


@functools.cache
def can_see_readers() -> bool:
    """Whether `noting_readers` sees each kind of read that is known to happen.

    If it does not, its empty list proves nothing.
    """
    op, config = _mutating_op(), CONFIGS["inductor"]

    def sees(read: Callable[[], object]) -> bool:
        with noting_readers() as readers:
            read()
        return bool(readers)

    return (
        sees(lambda: functionalizes(op, (torch.zeros(1, device="cpu"),), {}))
        and sees(lambda: getattr(config, V2_SETTING))
        and sees(lambda: config.get_config_copy())
    )
