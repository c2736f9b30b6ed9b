"""What a run does to goldens. Only the controller writes, once the run is over."""

import copy
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from harness.goldens.certainty import declares_plainly
from harness.goldens.inventory import Inventory
from harness.goldens.judging import CellGraphs
from harness.goldens.migration import complete, has_old_texts, migrate, to_record
from harness.goldens.orphans import find_orphans
from harness.goldens.paths import possible_sources
from harness.goldens.store import GoldenError, Slot
from harness.goldens.table import FORMAT, Golden
from harness.graphs.diff.changes import GraphChange
from harness.model.errors import display_path
from harness.model.modes import Mode
from harness.model.report import count


@dataclass
class GoldenNews:
    lines: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    accepted: dict[tuple[Slot, Mode], list[GraphChange]] = field(default_factory=dict)
    is_interrupted: bool = False


def settle_goldens(
    inventory: Inventory, updates: Sequence[CellGraphs], is_whole: Callable[[Path], bool]
) -> GoldenNews:
    """Records the cells that ran and were right, touches no other, and lists the orphans.

    Only in a project that `is_whole`, by a full update that passed, is anything removed.
    """
    projects = sorted(inventory.projects)
    whole = [project for project in projects if not inventory.deselected and is_whole(project)]
    news = _record(inventory, updates, whole)
    claimed = {Path(slot.file) for slot in inventory.slots}
    kept = []
    for project in projects:
        for orphan in find_orphans(project, claimed, inventory.modules):
            name = display_path(orphan.file)
            if not orphan.is_certain:
                news.lines.append(
                    f"orphan: {name}, unless its case is declared only on other machines; "
                    f"if it is gone: rm {shlex.quote(name)}"
                )
            elif project in whole and not news.errors:
                _remove(orphan.file, project / "goldens", news)
            else:
                kept.append(f"orphan: {name} (its case is gone)")
    if kept:
        news.lines += [*kept, "A full `pytest --update-goldens` that passes removes orphans."]
    return news


def record_goldens(updates: Sequence[CellGraphs]) -> GoldenNews:
    """Records graphs that no case declares, so that none is ever an orphan."""
    return _record(Inventory(), updates, [])


def _record(inventory: Inventory, cells: Sequence[CellGraphs], whole: list[Path]) -> GoldenNews:
    news = GoldenNews()
    by_slot: dict[Slot, list[CellGraphs]] = {}
    for cell in cells:
        if cell.graphs:
            by_slot.setdefault(cell.slot, []).append(cell)
    for slot in inventory.slots:  # A case that ran in no mode here moves to the new format too.
        if slot not in by_slot and _sources(slot, whole):
            _migrate_idle(slot, news)
    written = 0
    for done, slot in enumerate(sorted(by_slot, key=lambda slot: (slot.file, slot.line))):
        sources = _sources(slot, whole)
        declared = inventory.slots.get(slot) if sources else None
        is_certain = all(map(declares_plainly, sources))
        try:
            line = _update(by_slot[slot], declared, is_certain, news)
        except GoldenError as error:
            news.errors.append(str(error))
            continue
        except KeyboardInterrupt:
            left = count(len(by_slot) - done, "golden")
            news.errors.append(f"Interrupted, with {left} still to update. Each file is whole.")
            news.is_interrupted = True
            return news
        if line:
            news.lines.append(line)
            written += 1
    unchanged = len(by_slot) - written - len(news.errors)
    if cells:
        news.lines.append(f"{count(written, 'golden')} written, {unchanged} unchanged")
    if refused := sum(not cell.graphs for cell in cells):
        news.lines.append(f"{count(refused, 'cell')} not recorded: failed, or a known bug")
    return news


def _sources(slot: Slot, projects: list[Path]) -> list[Path]:
    """The modules that may declare the slot's case, if it is in one of these projects."""
    file = Path(slot.file)
    if slot.inline is not None:
        return [file] if any(map(file.is_relative_to, projects)) else []
    homes = (each for each in projects if file.is_relative_to(each / "goldens"))
    return [path for each in homes for path in possible_sources(file, each) if path.is_file()]


def _update(
    cells: list[CellGraphs], declared: list[Mode] | None, is_certain: bool, news: GoldenNews
) -> str | None:
    slot = cells[0].slot
    with slot.editing() as current:
        golden = current.read()
        verb = "created" if golden.is_empty else "updated"
        accepted = {(slot, cell.mode): _changes(cell, golden) for cell in cells}
        # Only a full update changes a file's format, so that a narrow one has a narrow diff.
        is_moved = declared is not None and migrate(golden)
        for cell in cells:
            is_moved |= complete(golden, cell.mode, cell.device, cell.graphs, cell.in_format_1)
        changed = sum(_record_cell(golden, cell) for cell in cells)
        pruned = golden if is_certain else copy.deepcopy(golden)
        dropped = len(pruned.keep_only(declared, cells[0].device)) if declared else 0
        if dropped and not is_certain:
            news.lines.append(
                f"kept {count(dropped, 'mode')} of {slot} that other machines may declare; to drop "
                "them, delete it and run pytest --update-goldens"
            )
            dropped = 0
        if not (changed or dropped or is_moved):
            return None
        current.write(golden)
    news.accepted |= accepted
    parts = [f"moved to format {FORMAT}"] if is_moved else []
    parts += [f"{count(changed, 'mode')} recorded"] if changed else []
    parts += [f"{count(dropped, 'mode')} dropped"] if dropped else []
    return f"{verb} {slot} ({', '.join(parts)})"


def _changes(cell: CellGraphs, golden: Golden) -> list[GraphChange]:
    expected = golden.graphs(cell.mode, cell.version, cell.device)
    if has_old_texts(golden, expected) and not cell.in_format_1:
        raise GoldenError(f"Cannot write the golden {cell.slot}: it was replaced during the run.")
    return cell.changes_from(golden)


def _record_cell(golden: Golden, cell: CellGraphs) -> bool:
    expected = golden.graphs(cell.mode, cell.version, cell.device)
    graphs = to_record(golden, expected, cell.graphs, cell.in_format_1)
    return golden.record(cell.mode, cell.version, graphs, cell.device)


def _migrate_idle(slot: Slot, news: GoldenNews) -> None:
    try:
        if slot.read().format < FORMAT and slot.edit(migrate):
            news.lines.append(f"updated {slot} (moved to format {FORMAT})")
    except GoldenError as error:  # No cell of this run depends on it.
        news.lines.append(str(error))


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
