"""Moves a golden from format 1 to format 2, and loses none of its sections.

Format 2 says more about a graph than its old text holds. So each old text stays in the file under a
mark, and is judged as before, until an update meets the same graph and knows the rest.
"""

from collections.abc import Mapping

from harness.goldens.table import FORMAT, IN_FORMAT_1, NO_GRAPH, Golden
from harness.model.modes import Mode


def migrate(golden: Golden) -> bool:
    """Returns whether there was anything to do."""
    if golden.format == FORMAT:
        return False
    for table in (golden, *golden.devices.values()):
        for history in table.histories.values():
            for since, text in history.items():
                history[since] = text if text in ("", NO_GRAPH) else IN_FORMAT_1 + text
    golden.format = FORMAT
    return True


def has_old_texts(golden: Golden, expected: Mapping[str, str]) -> bool:
    """Whether some of a cell's expected texts are in format 1."""
    return golden.format < FORMAT or any(each.startswith(IN_FORMAT_1) for each in expected.values())


def as_recorded(
    golden: Golden, expected: Mapping[str, str], graphs: Mapping[str, str], old: Mapping[str, str]
) -> dict[str, str]:
    """A cell's graphs, each in the format of the text that it is held against."""
    if golden.format < FORMAT:
        return dict(old)
    marked = {stage for stage, text in expected.items() if text.startswith(IN_FORMAT_1)}
    return {
        stage: IN_FORMAT_1 + old[stage] if stage in marked else graphs[stage] for stage in graphs
    }


def complete(
    golden: Golden, mode: Mode, device: str, graphs: Mapping[str, str], old: Mapping[str, str]
) -> bool:
    """Replaces each marked text that is this cell's graph, for all the versions that share it.

    Returns whether there was any.
    """
    table = golden if device == "cpu" else golden.devices.get(device, Golden())
    is_changed = False
    for stage, text in old.items():
        history = table.histories.get((stage, mode.spelled_out()), {})
        met = [since for since in history if history[since] == IN_FORMAT_1 + text]
        history.update(dict.fromkeys(met, graphs[stage]))
        is_changed |= bool(met)
    return is_changed


def to_record(
    golden: Golden, expected: Mapping[str, str], graphs: Mapping[str, str], old: Mapping[str, str]
) -> dict[str, str]:
    """As `as_recorded`, but a graph that has changed leaves format 1 if its file has."""
    alike = as_recorded(golden, expected, graphs, old)
    if golden.format < FORMAT:
        return alike
    return {stage: x if x == expected.get(stage) else graphs[stage] for stage, x in alike.items()}
