"""`--harness-shard=K/N`: one of N parts of the tests, for a CI job."""

import hashlib
import re

import pytest
from pytest import Item

from harness.plugin.stash import SHARD_KEY


class Sharding:
    def __init__(self, text: str) -> None:
        found = re.fullmatch(r"(\d+)/(\d+)", text)
        if not found or not 1 <= int(found[1]) <= int(found[2]):
            raise pytest.UsageError(f"--harness-shard takes K/N, with K from 1 to N; got {text!r}.")
        self._part, self._parts = int(found[1]) - 1, int(found[2])

    def _is_mine(self, item: Item) -> bool:
        """Whether the item is in this part. It goes by name, so that all jobs agree."""
        key = item.stash.get(SHARD_KEY, item.nodeid).encode(errors="replace")
        return int.from_bytes(hashlib.sha256(key).digest(), "big") % self._parts == self._part

    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[Item]) -> None:
        config.hook.pytest_deselected(items=[item for item in items if not self._is_mine(item)])
        items[:] = filter(self._is_mine, items)

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        # A small project leaves some parts empty. The first still fails if it is.
        if exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and self._part:
            session.exitstatus = pytest.ExitCode.OK
