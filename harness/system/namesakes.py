"""Keeps a project's own `harness/` folder importable, if it has no `__init__.py`.

Python prefers an installed package to such a folder, wherever each stands on the path.
"""

import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

OWN_FOLDER = Path(__file__).parent.parent


class SharedPath(list[str]):
    """This package's `__path__`: its own folder, and then those on `sys.path` as it is now."""

    def __iter__(self) -> Iterator[str]:
        yield from super().__iter__()
        for folder in (Path(entry, OWN_FOLDER.name).absolute() for entry in sys.path):
            if folder.is_dir() and not (folder / "__init__.py").exists():
                _warn_of_clashes(folder)
                yield str(folder)


def _warn_of_clashes(folder: Path) -> None:
    ours = {path.stem for path in OWN_FOLDER.iterdir()} - {"__pycache__"}
    for name in sorted(ours & {path.stem for path in folder.iterdir()}):
        warnings.warn(
            f"harness.{name} is torch-op-harness's, not the one in {folder}. Rename that module "
            "or its folder.",
            stacklevel=1,
        )
