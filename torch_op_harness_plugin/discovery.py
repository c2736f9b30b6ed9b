"""Tells case files and goldens from a project's other files, without importing any."""

import ast
import importlib.util
import re
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import pytest

_MAGIC = b"# torch-op-harness golden"


def is_golden(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return _MAGIC in file.read(64)
    except OSError:
        return False


def root_of(config: pytest.Config) -> Path:
    """pytest's root, or on a worker that was sent the project, the copy of the controller's."""
    copied_as = getattr(config, "workerinput", {}).get("harness_copied_as")
    return config.invocation_params.dir / copied_as if copied_as else config.rootpath


def cases_folder(path: Path, config: pytest.Config) -> Path | None:
    """The `cases/` folder that holds the file. Folders above the project do not count."""
    root = root_of(config)
    # With `-c ci/pytest.ini`, pytest's root is beside the project's files, not above them.
    tops = [root] if path.is_relative_to(root) else [root, config.invocation_params.dir]
    for folder in reversed(path.parents):
        if folder.name != "cases":
            continue
        is_above = any(folder in top.parents for top in tops)
        # With no ini file, pytest's root is wherever it was started, which may be in `cases/`.
        started_inside = config.inipath is None and (folder.parent / "goldens").is_dir()
        if not is_above or started_inside:
            return folder
    return None


def is_case_file(path: Path, config: pytest.Config) -> bool:
    if path.suffix != ".py" or path.name in ("conftest.py", "__init__.py"):
        return False
    folder = cases_folder(path, config)
    return folder is not None and _imports_harness(path) and _harness_is_ours(path.parent, folder)


def _imports_harness(path: Path) -> bool:
    """Whether the file imports `harness`, directly or through a helper of the project's."""
    modules = imported_modules(path)
    helpers = filter(None, (_source_of(module, path) for module in modules))
    return _has_harness(modules) or any(
        _has_harness(imported_modules(helper)) for helper in helpers
    )


def _has_harness(modules: list[str]) -> bool:
    return any(module.partition(".")[0] == "harness" for module in modules)


def imported_modules(path: Path) -> list[str]:
    """The modules that the file's text imports. A relative import keeps its dots."""
    try:
        source = path.read_bytes()
    except OSError:
        return []
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        # Collecting it shows the syntax error, where skipping it would hide its cases.
        return ["harness"] if re.search(rb"(from|import) harness\b", source) else []
    modules = []
    for node in nodes:
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = "." * node.level + (f"{node.module}." if node.module else "")
            modules += [base.removesuffix("."), *(base + alias.name for alias in node.names)]
    return list(filter(None, modules))


def _source_of(module: str, importer: Path) -> Path | None:
    """Finds a module's file without importing it or its packages."""
    level = len(module) - len(module.lstrip("."))
    parts = module.lstrip(".").split(".")
    if parts[0] in sys.stdlib_module_names and not level:
        return None
    search_path = [importer.parent, *map(Path, sys.path)]
    folders = importer.parents[level - 1 : level] if level else search_path
    for folder in folders:
        base = Path(folder, *parts)
        for file in (Path(f"{base}.py"), base / "__init__.py"):
            with suppress(OSError):
                if file.is_file():
                    return file if b"harness" in file.read_bytes() else None
    return None


def _harness_is_ours(*folders: Path) -> bool:
    places = [folder / "harness" for folder in (*folders, folders[-1].parent)]
    rivals = [place.with_suffix(".py") for place in places]
    rivals += [place / "__init__.py" for place in places]
    if (spec := importlib.util.find_spec("harness")) and spec.origin:
        rivals.append(Path(spec.origin))
    # Ours, installed or in a checkout, is the package that stands beside this one.
    return not any(
        rival.is_file() and not (rival.parent.parent / Path(__file__).parent.name).is_dir()
        for rival in rivals
    )
