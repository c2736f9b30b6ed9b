"""What the plugin keeps on pytest's items."""

import pytest

from harness.reporting.cells import CellRecord

RECORD = pytest.StashKey[CellRecord]()
IS_LEFT_OUT = pytest.StashKey[bool]()  # By the modes of the run.
SHARD_KEY = pytest.StashKey[str]()  # Equal for the cells whose goldens lie in one file.
