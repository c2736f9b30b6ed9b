"""`harness drop-versions` and `harness migrate`, which edit goldens without running a case."""

import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from harness.cli.diff import TROUBLE
from harness.goldens.inline import InlineError
from harness.goldens.orphans import is_ours
from harness.goldens.paths import SUFFIX
from harness.goldens.store import GoldenError, Slot, inline_slots
from harness.goldens.table import Golden
from harness.model.report import count


def edit_goldens(command: str, paths: Sequence[Path], change: Callable[[Golden], bool]) -> int:
    errors = [f"{path} does not exist." for path in paths if not path.exists()]
    seen = written = 0
    for slot in _slots(paths or [Path("goldens"), Path("cases")], errors):
        seen += 1
        try:
            if slot.edit(change):
                written += 1
                print(f"updated {slot}")
        except GoldenError as error:
            errors.append(str(error))
    if seen:
        print(f"{count(written, 'golden')} written, of {seen}")
    elif not errors:
        errors.append("No golden was found. Run this beside goldens/, or name the folders.")
    for message in errors:
        print(f"harness {command}: {message}", file=sys.stderr)
    return TROUBLE if errors else 0


def _slots(paths: Sequence[Path], errors: list[str]) -> Iterator[Slot]:
    for path in filter(Path.exists, paths):
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            if file.suffix == ".py":
                try:
                    yield from inline_slots(file.absolute())
                except (OSError, InlineError) as error:
                    errors.append(f"Cannot read {file}: {error}.")
            elif file == path or (file.suffix == SUFFIX and is_ours(file)):
                yield Slot(str(file.absolute()))
