"""The terminal's grid of failing cases by mode."""

import itertools
from collections.abc import Mapping, Sequence

from harness.model.modes import Mode, columns_for, describe
from harness.results.record import FINE_OUTCOMES, OUTCOME_LETTERS, Record

_ROWS_OF_CHANGES, _FINE = 8, set(FINE_OUTCOMES)
# For each word of a mode: how much of it is shown, and the space after its columns.
_LETTERS, _GAPS = (20, None, None, 1), (1, 0, 1, 1)


def grid(cells: Mapping[str, Record]) -> list[str]:
    """A row for each failing case, a column for each mode."""
    rows: dict[str, dict[Mode, str]] = {}
    for cell in cells.values():
        if not cell.lacks_compiler and cell.outcome != "not run":
            rows.setdefault(cell.case, {})[cell.parsed_mode] = cell.outcome
    failing = {case: rows[case] for case in sorted(rows) if {*rows[case].values()} - _FINE}
    # After an upgrade these may be hundreds, and the groups say more.
    worse = {cell.case for cell in cells.values() if _is_worse_than_a_change(cell)}
    if len(failing) - len(worse) > _ROWS_OF_CHANGES:
        failing = {case: row for case, row in failing.items() if case in worse}
    if not failing:
        return []
    tables: dict[tuple[Mode, ...], list[str]] = {}
    for case, row in failing.items():
        *heading, letters = _lines(columns := columns_for(row), row)
        failed = [mode for mode, outcome in row.items() if outcome not in FINE_OUTCOMES]
        table = tables.setdefault(columns, list(filter(None, map(str.rstrip, heading))))
        table.append(f"{letters}{case}: {describe(failed, row)}")
    used = {outcome for row in failing.values() for outcome in row.values()} | {"not run"}
    legend = "  ".join(f"{sign} {name}" for name, sign in OUTCOME_LETTERS.items() if name in used)
    return [*itertools.chain(*tables.values()), f"{legend}  (d default, i inference)"]


def _is_worse_than_a_change(cell: Record) -> bool:
    return cell.outcome not in (*FINE_OUTCOMES, "not run") and not cell.only_changed


def _lines(columns: Sequence[Mode], row: Mapping[Mode, str], level: int = 0) -> list[str]:
    """A line for each word of the columns' modes from `level` on, and one for the outcomes."""
    if level == len(_GAPS):
        return [OUTCOME_LETTERS[row.get(columns[0], "not run")]]
    blocks = []
    for word, group in itertools.groupby(columns, lambda mode: mode[level]):
        label, below = word[: _LETTERS[level]], _lines(list(group), row, level + 1)
        width = max(len(label) + 1, len(below[0]) + _GAPS[level])
        blocks.append([line.ljust(width) for line in (label, *below)])
    return list(map("".join, zip(*blocks, strict=True)))
