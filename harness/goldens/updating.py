"""What a run does to goldens. Only the controller writes, once the run is over."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from harness.goldens.orphans import find_orphans
from harness.goldens.store import GoldenError, Slot
from harness.graphs.diff.edits import changes_between
from harness.model.errors import display_path
from harness.model.modes import Mode
from harness.model.report import count
from harness.plugin.records import CellRecord, Inventory

# Options with which a run may leave out cells.
_NARROWING = (
    *("keyword", "markexpr", "deselect", "ignore", "ignore_glob", "lf", "stepwise"),
    "harness_shard",
    *("collectonly", "setuponly", "setupplan"),
)


def is_update(config: pytest.Config) -> bool:
    accept = os.environ.get("EXPECTTEST_ACCEPT", "") not in ("", "0")
    return accept or bool(config.getoption("--update-goldens", default=False))


@dataclass
class GoldenNews:
    lines: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    is_interrupted: bool = False


def settle_goldens(
    config: pytest.Config, inventory: Inventory, records: Iterable[CellRecord], passed: bool
) -> GoldenNews:
    """The whole update policy.

    An update records the cells that ran and were right, and touches no other. Only one that ran
    a whole project, and passed, also removes what is no longer declared.
    """
    news = GoldenNews()
    updating = is_update(config)
    projects = sorted(inventory.projects | {config.rootpath})
    may_remove = updating and passed and not inventory.deselected
    whole = [project for project in projects if may_remove and _runs_whole(config, project)]
    if updating:
        _record(inventory, [record for record in records if record.slot], whole, news)
    claimed = {Path(slot.file) for slot in inventory.slots}
    kept = []
    for project in projects:
        for orphan in find_orphans(project, claimed, inventory.modules):
            name = display_path(orphan.file)
            if not orphan.is_certain:
                news.lines.append(
                    f"orphan: {name}, unless its case is declared only on other machines; "
                    "if not, delete it by hand"
                )
            elif project in whole and not news.errors:
                _remove(orphan.file, project / "goldens", news)
            else:
                kept.append(f"orphan: {name} (its case is gone)")
    if kept:
        news.lines += [*kept, "A full `pytest --update-goldens` that passes removes orphans."]
    return news


def _runs_whole(config: pytest.Config, project: Path) -> bool:
    if any(getattr(config.option, name, None) for name in _NARROWING):
        return False
    if config.args_source is pytest.Config.ArgsSource.TESTPATHS:
        return True
    folders = [(config.invocation_params.dir / argument).resolve() for argument in config.args]
    return any((project / "cases").resolve().is_relative_to(folder) for folder in folders)


def _record(
    inventory: Inventory, records: list[CellRecord], whole: list[Path], news: GoldenNews
) -> None:
    by_slot: dict[Slot, list[CellRecord]] = {}
    for record in records:
        if record.slot and record.graphs:
            by_slot.setdefault(record.slot, []).append(record)
    written = 0
    for done, slot in enumerate(sorted(by_slot, key=lambda slot: (slot.file, slot.line))):
        in_whole = any(Path(slot.file).is_relative_to(project) for project in whole)
        try:
            line = _update(slot, by_slot[slot], inventory.slots.get(slot) if in_whole else None)
        except GoldenError as error:
            news.errors.append(str(error))
            continue
        except KeyboardInterrupt:
            left = count(len(by_slot) - done, "golden")
            news.errors.append(f"Interrupted, with {left} still to update. Each file is whole.")
            news.is_interrupted = True
            return
        if line:
            news.lines.append(line)
            written += 1
    unchanged = len(by_slot) - written - len(news.errors)
    if records:
        news.lines.append(f"{count(written, 'golden')} written, {unchanged} unchanged")
    if refused := sum(not record.graphs for record in records):
        news.lines.append(f"{count(refused, 'cell')} not recorded: failed, or a known bug")


def _update(slot: Slot, records: list[CellRecord], declared: list[Mode] | None) -> str | None:
    with slot.editing() as current:
        golden = current.read()
        verb = "created" if golden.is_empty else "updated"
        cells = [(Mode.parse(record.mode), record) for record in records]
        earlier = [golden.graphs(mode, each.version, each.device) for mode, each in cells]
        changed = sum(golden.record(mode, r.version, r.graphs, r.device) for mode, r in cells)
        dropped = len(golden.keep_only(declared, records[0].device)) if declared else 0
        if not changed and not dropped:
            return None
        current.write(golden)
    for record, expected in zip(records, earlier, strict=True):
        record.changes = changes_between(expected, record.graphs) if expected else []
    parts = [f"{count(changed, 'mode')} recorded"] if changed else []
    parts += [f"{count(dropped, 'mode')} dropped"] if dropped else []
    return f"{verb} {slot} ({', '.join(parts)})"


def _remove(orphan: Path, top: Path, news: GoldenNews) -> None:
    try:
        orphan.unlink()
    except OSError as error:
        news.errors.append(f"Cannot remove the golden {display_path(orphan)}: {error.strerror}.")
        return
    news.lines.append(f"removed {display_path(orphan)} (its case is gone)")
    with suppress(OSError):  # Ends at the first folder that holds something else.
        for folder in orphan.parents[: orphan.parents.index(top)]:
            folder.rmdir()
