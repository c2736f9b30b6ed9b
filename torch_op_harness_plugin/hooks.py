"""The hooks that a project's conftest.py may define."""

from collections.abc import Mapping
from typing import Any


def pytest_harness_references() -> Mapping[Any, Any] | None:
    """Returns a mapping from op, or its name, to a reference, for `--harness-audit`.

    A value may also be a pair of a reference and a tolerance. All hooks' answers count.
    """
