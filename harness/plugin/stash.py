"""What the plugin keeps on pytest's items and its config."""

import pytest

from harness.reporting.watched_run import WatchedRun
from harness.results.record import Record

RECORD = pytest.StashKey[Record]()
IS_LEFT_OUT = pytest.StashKey[bool]()  # By the modes of the run.
SHARD_KEY = pytest.StashKey[str]()  # Equal for the cells whose goldens lie in one file.
WATCHED = pytest.StashKey[WatchedRun]()  # On the config, once a watched run has ended.
