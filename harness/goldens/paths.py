"""Which golden file belongs to which case."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

SUFFIX = ".golden"

_LONGEST = 120  # In bytes, well below file systems' 255.
_RESERVED = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)


def golden_folder(source: Path, project: Path) -> Path:
    """The folder of a source file's goldens, such as `goldens/views` for `cases/views.py`."""
    parts = source.relative_to(project).with_suffix("").parts
    return project.joinpath("goldens", *(parts[1:] if parts[0] == "cases" and parts[1:] else parts))


def possible_sources(golden: Path, project: Path) -> list[Path]:
    """The inverse of `golden_folder`."""
    module = f"{golden.parent.relative_to(project / 'goldens')}.py"
    return [project / "cases" / module, project / module]


def file_stems(names: Sequence[str]) -> list[str]:
    """Makes names that are distinct on any file system. A changed one gets a hash appended."""
    folded = Counter(name.casefold() for name in names)
    stems = []
    for name in names:
        stem = re.sub(r"[^A-Za-z0-9_.+@-]|^[.-]", "_", name)[:_LONGEST]
        if _RESERVED.fullmatch(stem):
            stem = f"_{stem}"
        if stem != name or folded[name.casefold()] > 1:
            stem += "~" + hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
        stems.append(stem)
    return stems
