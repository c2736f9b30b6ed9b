"""Reading the exceptions that the compiler raises."""

import re

from torch._dynamo.exc import Unsupported
from torch._inductor.exc import InvalidCxxCompiler

from harness.model.moved_names import causes

_NO_TOOLKIT = re.compile(
    r"CUDA_HOME environment variable is not set|nvcc not found|No such file or directory: '\S*nvcc'"
    r"|\b(cuda\w*|crt/\w+)\.h(: No such file|' file not found)"
)


def unwrapped(error: BaseException) -> BaseException:
    """The backend's own error, without the wrappers that Dynamo and Inductor put around it."""
    while isinstance(inner := getattr(error, "inner_exception", None), BaseException):
        error = inner
    return error


def lacks_compiler(error: BaseException) -> bool:
    return any(
        isinstance(cause, InvalidCxxCompiler) or "InvalidCxxCompiler" in str(cause)
        for cause in causes(error)
    )


def lacks_cuda_toolkit(error: BaseException) -> bool:
    return any(_NO_TOOLKIT.search(str(cause)) for cause in causes(error))


def found_no_frames(error: BaseException) -> bool:
    """Whether this is how `fullgraph=True` says that compiling is switched off."""
    return isinstance(error, RuntimeError) and "found no compiled frames" in str(error)


def is_graph_break(error: BaseException) -> bool:
    return isinstance(error, Unsupported)


def is_backends_failure(error: BaseException) -> bool:
    return hasattr(error, "inner_exception")
