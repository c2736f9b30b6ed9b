"""Goldens under updates that are killed, or that run at once."""

import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.goldens.store import GoldenError, Slot, inline_slots
from harness.goldens.table import Golden
from harness.goldens.text import MAGIC
from harness.model.modes import matrix

UPDATER = """
import itertools, sys
from harness.goldens.store import Slot
from harness.model.modes import matrix

for turn, name in ((turn, name) for turn in itertools.count(int(sys.argv[1])) for name in "abc"):
    with Slot(f"{name}.golden").editing() as slot:
        golden = slot.read()
        for mode in matrix():
            golden.record(mode, (2, 13), {"aot": "def f():" + f"\\n    op({turn})" * 500})
        print(flush=True)
        slot.write(golden)
"""


def test_fifty_kills_in_the_middle_of_writing(tmp_path):
    def record(name):
        with Slot(str(tmp_path / f"{name}.golden")).editing() as slot:
            golden = slot.read()
            for mode in matrix():
                golden.record(mode, (2, 13), {"aot": "def f():" + "\n    op(0)" * 500})
            slot.write(golden)

    list(map(record, "abc"))
    moments, seen = random.Random(0), set()
    for number in range(1, 51):
        command = [sys.executable, "-c", UPDATER, str(number * 1000)]
        with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as process:
            for _ in range(moments.randint(1, 4)):  # Each line comes just before a write.
                process.stdout.readline()
            process.kill()
        for name in "abc":
            golden = Slot(str(tmp_path / f"{name}.golden")).read()
            (text,) = {golden.graphs(mode, (2, 13))["aot"] for mode in matrix()}
            assert text.count("op(") == 500
            seen.add(text)
    assert len(seen) > 1
    (tmp_path / ".harness-draft.tmp").write_text("left by a kill")
    record("a")
    assert {path.name for path in tmp_path.iterdir()} == {"a.golden", "b.golden", "c.golden"}


@pytest.mark.parametrize("can_lock_folders", [True, False])
@pytest.mark.parametrize("is_inline", [False, True], ids=["file", "inline"])
def test_updates_at_once_lose_nothing(tmp_path, monkeypatch, is_inline, can_lock_folders):
    source = tmp_path / "ops.py"
    source.write_text('Expect("")\n')
    slot = Slot.of_literal(source, 1, "") if is_inline else Slot(str(tmp_path / "f.golden"))
    if not can_lock_folders:
        import filelock  # noqa: F401

        monkeypatch.setitem(sys.modules, "fcntl", None)

    def update(mode):
        with slot.editing() as current:
            golden = current.read()
            os.sched_yield()
            golden.record(mode, (2, 13), {"aot": "def f():"})
            current.write(golden)

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(update, matrix()))
    golden = (inline_slots(source)[0] if is_inline else slot).read()
    assert all(golden.graphs(mode, (2, 13)) for mode in matrix())


def test_an_inline_golden_that_has_moved_during_the_run_is_not_overwritten(tmp_path):
    source, texts = tmp_path / "ops.py", [f"{MAGIC} {name}" for name in "ab"]
    lines = [f"{name} = Expect({text!r})\n" for name, text in zip("ab", texts, strict=True)]
    source.write_text("".join(lines))
    slot = Slot.of_literal(source, 1, texts[0])
    source.write_text("".join(lines[::-1]))
    with pytest.raises(GoldenError, match="edited during the run"), slot.editing() as current:
        current.write(Golden())
